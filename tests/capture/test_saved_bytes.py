"""What the autograd graph holds, where one graph's plain saved tensors are not all of it."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from lightning_gpuprof import estimate, profile
from lightning_gpuprof.capture.step import autograd_graph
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


def test_a_slice_of_a_dataset_counts_with_its_own_bytes():
    model, dataset = branch(), torch.ones(1000, IN)
    assert floats_saved(model, lambda: model(dataset[8 : 8 + BATCH]).sum().backward()) == BATCH * (IN + HIDDEN)


@pytest.mark.parametrize("differentiable", [False, True])
def test_a_slice_of_what_the_step_made_keeps_all_of_it(differentiable):
    model, scale = branch(), torch.ones((), requires_grad=differentiable)

    def step():
        model((torch.ones(10 * BATCH, IN) + scale)[:BATCH]).sum().backward()

    assert floats_saved(model, step) == BATCH * (10 * IN + HIDDEN)


def test_a_buffer_is_not_saved_bytes_too():
    model = branch()
    model.register_buffer("mask", torch.ones(BATCH, HIDDEN))
    assert floats_saved(model, lambda: (model(X) * model.mask).sum().backward()) == BATCH * (IN + HIDDEN)


@pytest.mark.parametrize("keeps_graph", [False, True])
def test_gradients_of_a_growing_graph_hold_what_is_alive_at_the_last(keeps_graph):
    model, turns = branch(IN, IN), 5

    def step():
        x = X.clone().requires_grad_()
        for _ in range(turns):
            y = model(x)
            torch.autograd.grad(y.sum(), x, retain_graph=keeps_graph)
            x = y

    assert floats_saved(model, step) == BATCH * IN * (turns + 1 if keeps_graph else 2)


def test_each_node_of_a_growing_graph_is_read_at_most_twice(monkeypatch):
    model, read = nn.Linear(IN, IN), []
    monkeypatch.setattr(autograd_graph, "weight_gradients", lambda nodes: read.append(len(nodes)) or {})

    def step():
        x = X.clone().requires_grad_()
        for _ in range(50):
            x = x + torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)[0]
        x.sum().backward()

    floats_saved(model, step)
    *inner, whole = read
    assert sum(inner) < 2 * whole
