"""Runs, timers, estimates and the user's own profiler in one process: none of them spoils a later one."""

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity
from torch.utils.checkpoint import checkpoint

from lightning_gpuprof import estimate
from lightning_gpuprof.errors import ProfilerWarning
from tests.support.gpu import profile_loop
from tests.support.training import flops

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.simulated(),
    pytest.mark.filterwarnings("ignore:.*neither nsys nor ncu"),
]

BATCH, WIDTH = 32, 256
MATMUL = 2 * BATCH * WIDTH * WIDTH
# The recomputation stops before the last matmul, whose result backward does not need.
STEP_FLOPS = (2 * MATMUL, 4 * MATMUL, MATMUL)


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False)


def loss_of(model):
    device = next(model.parameters()).device
    return model(torch.ones(BATCH, WIDTH, device=device, requires_grad=True)).sum()


def summary_on(device, timer):
    model = Checkpointed().to(device)
    return profile_loop(model, lambda: loss_of(model).backward(), timer=timer)


def run(timer, device="cuda"):
    summary = summary_on(device, timer)
    assert (summary["timer"], flops(summary)) == (timer, STEP_FLOPS)
    if timer == "kernels":
        assert summary["phases"]["recompute"]["kernels"] == 2


def run_estimate():
    model = Checkpointed()
    assert flops(estimate(model, lambda: loss_of(model)).to_dict()) == STEP_FLOPS


def kernels_that_torch_sees():
    x = torch.ones(4, device="cuda")
    with torch.profiler.profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as recording:
        x.neg_()
        torch.cuda.synchronize()
    return [event.device_type for event in recording.events()].count(torch.autograd.DeviceType.CUDA)


def run_users_profiler():
    assert kernels_that_torch_sees() == 1


ACTIONS = {
    "estimate": run_estimate,
    "kernels": lambda: run("kernels"),
    "events": lambda: run("events"),
    "nsight": lambda: run("nsight"),
    "cpu timer": lambda: run("cpu"),
    "cpu model": lambda: run("cpu", device="cpu"),
    "torch.profiler": run_users_profiler,
}


@pytest.mark.parametrize("first", ACTIONS)
def test_whatever_comes_first_the_others_work_in_either_order(first):
    """A process's first session of Kineto decides what later ones can see."""
    for name in (first, *ACTIONS, *reversed(ACTIONS)):
        ACTIONS[name]()


@pytest.mark.parametrize("action", ["events", "estimate", "cpu timer", "cpu model"])
def test_what_needs_no_kernels_does_not_attach_cupti(action, cuda_log):
    ACTIONS[action]()
    assert cuda_log.calls("cuptiActivityEnable") == []


def test_where_the_users_own_session_has_shut_cupti_out_the_note_says_so():
    with torch.profiler.profile(activities=[ProfilerActivity.CPU]):
        pass
    if kernels_that_torch_sees():
        pytest.skip("in this torch a first session for the CPU does not hide kernels from later ones")
    with pytest.warns(ProfilerWarning, match="earlier"):
        summary = summary_on("cuda", "auto")
    assert (summary["timer"], flops(summary)) == ("events", STEP_FLOPS)
