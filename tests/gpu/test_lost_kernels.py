"""The ``kernels`` timer under a CUPTI that loses each session's first kernels, as those of CUDA 12.6 to 13.0 do."""

import pytest
import torch
from torch import nn

from lightning_gpuprof import profile
from lightning_gpuprof.errors import ProfilerWarning
from tests.support.gpu import KERNEL_S, profile_loop
from tests.support.training import finding_ids

pytestmark = [pytest.mark.gpu, pytest.mark.simulated()]

KERNELS = 3


def model_and_step():
    model = nn.Sequential(*(nn.PReLU() for _ in range(KERNELS))).cuda()
    x = torch.ones(4, device="cuda")
    return model, lambda: model(x)


def test_a_step_keeps_its_kernels_and_no_other_while_the_loss_grows(simulation):
    model, step = model_and_step()
    steps = 200
    with profile(model, steps=range(steps), timer="kernels") as profiler:
        for number in range(steps):
            simulation(lost_kernels=number)
            with profiler.step():
                step()
    summary = profiler.result.to_dict()
    forward = summary["phases"]["forward"]
    assert forward["kernels"] == sum(phase["kernels"] for phase in summary["phases"].values()) == steps * KERNELS
    assert forward["time_range_s"] == pytest.approx([KERNELS * KERNEL_S] * 2, rel=0.01)
    assert "kernels-missing" not in finding_ids(summary)


@pytest.mark.parametrize("lost", [0, 1, 150])
def test_a_cupti_that_loses_some_kernels_is_still_used(simulation, lost):
    simulation(lost_kernels=lost)
    summary = profile_loop(*model_and_step())
    assert (summary["timer"], summary["phases"]["forward"]["kernels"]) == ("kernels", KERNELS)


def test_a_cupti_that_loses_every_kernel_counts_as_missing(simulation):
    simulation(lost_kernels=10**9)
    with pytest.warns(ProfilerWarning, match="records no kernels"):
        assert profile_loop(*model_and_step())["timer"] == "events"
