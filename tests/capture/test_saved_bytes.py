"""What the autograd graph holds, where one graph's plain saved tensors are not all of it."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from lightning_gpuprof import estimate, profile
from tests.support.training import BATCH, HIDDEN, IN, OUT, SEES_SAVED

pytestmark = pytest.mark.skipif(not SEES_SAVED, reason="this torch does not show what the graph holds")

X = torch.ones(BATCH, IN)


def branch(inputs=IN, outputs=HIDDEN):
    """It saves its input and its output."""
    return nn.Sequential(nn.Linear(inputs, outputs), nn.Tanh())


def floats_saved(model, step):
    with profile(model, steps=0) as prof, prof.step():
        step()
    return prof.result.to_dict()["memory"]["saved_bytes"] / 4


def test_outputs_that_selective_checkpointing_keeps():
    model = nn.Sequential(branch(), branch(HIDDEN, OUT))
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])

    def loss():
        return checkpoint(model, X, use_reentrant=False, context_fn=contexts).sum()

    expected = BATCH * (IN + HIDDEN + OUT)
    assert floats_saved(model, lambda: loss().backward()) == expected
    assert estimate(model, loss).to_dict()["memory"]["saved_bytes"] == 4 * expected


def test_graphs_add_up_only_if_they_were_alive_together():
    model = nn.ModuleList([branch(), branch(IN, OUT)])

    def together():
        for loss in [part(X).sum() for part in model]:
            loss.backward()

    def in_turn():
        for part in model:
            part(X).sum().backward()

    assert floats_saved(model, together) == BATCH * (IN + HIDDEN + OUT)
    assert floats_saved(model, in_turn) == BATCH * (IN + HIDDEN)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_weights_of_another_model_are_left_out(frozen):
    model, critic = branch(), branch(HIDDEN, OUT).requires_grad_(not frozen)
    assert floats_saved(model, lambda: critic(model(X)).sum().backward()) == BATCH * (IN + HIDDEN + OUT)
