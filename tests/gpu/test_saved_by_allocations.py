"""Saved bytes where torch does not show what the autograd graph holds, as before 2.10."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from lightning_gpuprof import estimate
from lightning_gpuprof.torch_internals import autograd
from tests.support.compiled import profiled
from tests.support.gpu_ranks import BACKEND, WORLD_SIZE, run_on_two_ranks
from tests.support.training import finding_ids, rows

pytestmark = pytest.mark.gpu

ROWS, WIDTH, DEPTH = 512, 128, 3
ACTIVATION_BYTES = 4 * ROWS * WIDTH


@pytest.fixture(autouse=True)
def _graph_out_of_sight(monkeypatch):
    monkeypatch.setattr(autograd.SAVED_TENSORS, "needs", ("torch:_absent",))


def network(device="cuda"):
    """Each block keeps its Tanh's output, and nothing else that it allocates."""
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh()) for _ in range(DEPTH))
    return nn.Sequential(*blocks).to(device)


def loss(device="cuda"):
    x = torch.ones(ROWS, WIDTH, device=device)
    return lambda call: call(x).sum()


def saved_by_layer(summary):
    return {name: row["saved_bytes"] for name, row in rows(summary).items() if row["saved_bytes"]}


def check_known(summary, activations):
    assert summary["memory"]["saved_bytes"] == activations * ACTIVATION_BYTES
    assert finding_ids(summary) & {"saved-bytes-partly", "no-saved-bytes"} == {"saved-bytes-partly"}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_what_forward_allocates_and_backward_frees_is_saved(compiled):
    model = network()
    summary = profiled(model, loss(), torch.compile(model) if compiled else None)
    check_known(summary, DEPTH)
    allocator = "0" if compiled else "1"  # Inductor's Tanh overwrites the result of the Linear
    assert saved_by_layer(summary) == {f"{index}.{allocator}": ACTIVATION_BYTES for index in range(DEPTH)}


def test_an_estimate_has_them_too():
    model, batch_loss = network("cpu"), loss("cpu")
    check_known(estimate(model, lambda: batch_loss(model), device="L40S").to_dict(), DEPTH)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_keeps_only_its_input(reentrant):
    model = network()
    summary = profiled(model, loss(), lambda x: checkpoint(model[1:], model[0](x), use_reentrant=reentrant))
    check_known(summary, 1)


def test_two_passes_in_turn_do_not_add_up():
    model, batch_loss = network(), loss()

    def twice(call):
        batch_loss(call).backward()
        return batch_loss(call)

    check_known(profiled(model, twice), DEPTH)


@pytest.mark.simulated(devices=WORLD_SIZE)
def test_the_weights_that_fsdp_gathers_are_not_saved_bytes():
    def job(rank):
        torch.cuda.set_device(rank)
        torch.distributed.init_process_group(BACKEND)
        mesh, model = init_device_mesh("cuda", (WORLD_SIZE,)), network()
        for module in (*model, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=False)
        summary = profiled(model, loss())
        if rank == 0:
            check_known(summary, DEPTH)

    run_on_two_ranks(job)


@pytest.mark.parametrize("reason", ["a CUDA graph allocates nothing", "the timer records no allocations"])
def test_they_are_unknown_without_allocations(reason):
    model = network()
    if "graph" in reason:
        compiled = torch.compile(model, mode="reduce-overhead")
        summary = profiled(model, loss(), lambda x: compiled(x).tanh(), warm_up=3)
    else:
        summary = profiled(model, loss(), timer="events")
    assert summary["memory"]["saved_bytes"] is None
    assert finding_ids(summary) & {"saved-bytes-partly", "no-saved-bytes"} == {"no-saved-bytes"}
