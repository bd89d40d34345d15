"""Sweeps of an unedited script. Each trial asserts that the one before it has left nothing alive."""

import gc
import itertools
import weakref

import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support.training import BATCH, IN, mlp

STEPS = 4  # of a trial


def trial(build=mlp, device="cpu", feed="loader"):
    """Trains a new model, and returns weak references to all that it used."""
    model = build().to(device)
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(torch.ones(STEPS * BATCH, IN), BATCH)
    feeds = {"loader": loader, "cut short": itertools.islice(loader, STEPS), "list": loader.dataset.split(BATCH)}
    used = [optimizer, loader, loader.dataset, *model.modules(), *model.parameters()]
    references = list(map(weakref.ref, used))
    for batch in feeds[feed]:
        batch = batch.to(device)
        optimizer.zero_grad()
        loss = model(batch).sum()
        loss.backward()
        optimizer.step()
        references += [weakref.ref(batch), weakref.ref(loss)]
    states = (tensor for state in optimizer.state.values() for tensor in state.values())
    return references + [weakref.ref(tensor) for tensor in (*states, *(p.grad for p in model.parameters()))]


def alive(references, collect=False):
    if collect:
        gc.collect()
    return [type(reference()) for reference in references if reference() is not None]


def referring_to_itself():
    model = mlp()
    vars(model)["owner"] = [model]
    return model


def wide(width):
    return nn.Sequential(nn.Linear(IN, width, bias=False), nn.Linear(width, width, bias=False))
