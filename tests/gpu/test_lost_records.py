"""A profiler that loses the kernels of graphs, or all records once its buffers are full."""

import pytest
import torch
from torch import nn

from tests.support.gpu import profile_loop
from tests.support.training import finding_ids

pytestmark = pytest.mark.gpu


def model_and_step(how="eager"):
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.Tanh()))).cuda()
    x, forward = torch.ones(8, 64, device="cuda"), model
    if how == "reduce-overhead":
        forward = torch.compile(model[:4], mode="reduce-overhead")
    elif how == "graphed":
        forward = torch.cuda.make_graphed_callables(model, (x,))

    def step():
        model.zero_grad()
        forward(x).sum().backward()

    return model, step


def kernels(summary):
    return sum(phase["kernels"] or 0 for phase in summary["phases"].values())


@pytest.mark.parametrize("how", ["eager", "graphed"])
def test_a_healthy_run_has_no_note(how):
    summary = profile_loop(*model_and_step(how), warm_up=0, recorded=5)
    assert "kernels-missing" not in finding_ids(summary) and summary["device"]["busy_s"] > 0


@pytest.mark.parametrize("how", ["reduce-overhead", "graphed"])
def test_a_replay_without_kernels_is_noted_and_is_no_idle_time(how, simulation):
    simulation(lost_graph_kernels=1)
    summary = profile_loop(*model_and_step(how), warm_up=3)
    assert "kernels-missing" in finding_ids(summary)
    assert (summary["device"]["busy_s"], summary["stalls"], summary["timeline"]) == (None, [], None)
    assert summary["phases"]["backward"]["flops"] != 0 and summary["phases"]["backward"]["flops_per_s"] is None


def test_wherever_the_buffers_fill_the_kernels_are_all_there_or_noted(simulation):
    model, step = model_and_step()
    whole = kernels(profile_loop(model, step))
    outcomes = set()
    for records in range(150, 600, 61):
        simulation(cupti_records=records)
        summary = profile_loop(model, step)
        outcomes.add((kernels(summary) == whole, "kernels-missing" in finding_ids(summary)))
    assert (False, False) not in outcomes and outcomes >= {(False, True), (True, False)}
