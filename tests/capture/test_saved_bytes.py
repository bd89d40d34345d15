"""What the autograd graph holds, where one graph's plain saved tensors are not all of it."""

import contextlib
import dataclasses
import functools

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from lightning_gpuprof import estimate, profile
from lightning_gpuprof.capture.step import autograd_graph
from tests.support.training import BATCH, HIDDEN, IN, OUT, SEES_SAVED, finding_ids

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


def test_an_in_place_activation_after_a_linear_layer_on_sequences():
    """Given three axes, a linear layer returns a view. It saves its input, and the activation its output."""
    model = nn.Sequential(nn.Linear(IN, HIDDEN), nn.ReLU(inplace=True))
    with profile(model, steps=0) as prof, prof.step():
        model(torch.ones(2, BATCH, IN)).sum().backward()
    summary = prof.result.to_dict()
    if torch.__version__ < "2.14":
        assert "saved-bytes-partly" in finding_ids(summary)
    else:
        assert {row["name"]: row["saved_bytes"] for row in summary["layers"] if row["saved_bytes"]} == {
            "0": 4 * 2 * BATCH * IN,
            "1": 4 * 2 * BATCH * HIDDEN,
        }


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


@dataclasses.dataclass
class Boxed:
    tensor: torch.Tensor
    dtype: torch.dtype


class Slotted:
    __slots__ = ("tensor",)

    def __init__(self, tensor):
        self.tensor = tensor


def saved_under(hooks, run=lambda model: model(X)):
    model = nn.Sequential(branch(), branch(HIDDEN, OUT))
    with profile(model, steps=0) as prof, prof.step():
        with hooks:
            loss = run(model).sum()
        loss.backward()
    summary = prof.result.to_dict()
    assert ("no-saved-bytes" in finding_ids(summary)) == (summary["memory"]["saved_bytes"] is None)
    return summary["memory"]["saved_bytes"]


@pytest.mark.parametrize("pack", [lambda tensor: Boxed(tensor.detach(), tensor.dtype), lambda it: Slotted(it.detach())])
def test_tensors_that_a_pack_hook_keeps_in_an_object(pack):
    assert saved_under(saved_tensors_hooks(pack, lambda packed: packed.tensor)) == 4 * BATCH * (IN + HIDDEN + OUT)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("form", ["key", "object with a key", "closure", "array"])
def test_what_a_pack_hook_keeps_out_of_sight_is_unknown(form, checkpointed):
    store = []

    def key_of(tensor):
        store.append(tensor.detach())
        return len(store) - 1

    pack, unpack = {
        "key": (key_of, store.__getitem__),
        "object with a key": (lambda tensor: Slotted(key_of(tensor)), lambda packed: store[packed.tensor]),
        "closure": (lambda tensor: tensor.detach().clone, lambda packed: packed()),
        "array": (lambda tensor: (torch.ones(()), tensor.detach().numpy()), lambda it: torch.from_numpy(it[1])),
    }[form]

    def run(model):
        return checkpoint(model, X, use_reentrant=False) if checkpointed else model(X)

    assert saved_under(saved_tensors_hooks(pack, unpack), run) is None


def test_a_tensor_of_an_opaque_layout_is_unknown():
    if not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    assert saved_under(contextlib.nullcontext(), lambda model: model(X).to_mkldnn().relu().to_dense()) is None


def test_what_a_custom_function_keeps_on_its_context():
    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, module):
            ctx.masks, ctx.weight, ctx.module = [x > 0], module[0][0].weight, module
            return x * ctx.masks[0]

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.masks[0], None

    saved = saved_under(contextlib.nullcontext(), lambda model: Gate.apply(model(X), model))
    assert saved == 4 * BATCH * (IN + HIDDEN + OUT) + BATCH * OUT


@pytest.mark.parametrize("is_in_sight", [True, False])
def test_optimizer_state_in_an_object(is_in_sight):
    class Projecting(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                basis = torch.ones(3, 5)
                self.state[weight]["projector"] = Boxed(basis if is_in_sight else basis.numpy(), basis.dtype)

    model = nn.Linear(IN, OUT, bias=False)
    optimizer = Projecting(model.parameters())
    with profile(model, steps=range(2)) as prof:
        for step in range(2):
            with prof.step():
                model(X).sum().backward()
                if step:
                    optimizer.step()
    assert prof.result.to_dict()["memory"]["optimizer_bytes"] == (4 * 3 * 5 if is_in_sight else None)
