"""CUPTI after a window: the step time is the job's own, the slowdown is told, and teardown happens once or never."""

import os
import re
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_gpuprof import GPUProfiler, compare, profile
from lightning_gpuprof.torch_internals import kineto
from tests.support.gpu import gpu_trainer
from tests.support.training import Task, batches, finding_ids

pytestmark = [pytest.mark.gpu, pytest.mark.simulated()]

# CUPTI makes a step several times as long, so that a busy machine cannot blur the two.
LAUNCHES, DELAY_S, OWN_S = 20, 0.003, 0.015
COST_S = LAUNCHES * DELAY_S


@pytest.fixture
def slowing(simulation, monkeypatch):
    simulation(cupti_delay_us=round(DELAY_S * 1e6))
    monkeypatch.setenv("TEARDOWN_CUPTI", "0")


def trained(count=24, *, accumulation=1, own_s=lambda step: OWN_S, loader=None, **options):
    model = nn.Linear(8, 8).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    with profile(model, **options) as profiler:
        for step, _ in enumerate(loader or range(count)):
            with profiler.step():
                time.sleep(own_s(step))
                for _ in range(LAUNCHES):
                    torch.cuda._sleep(0)
                model(torch.ones(1, 8, device="cuda")).sum().backward()
                if (step + 1) % accumulation == 0:
                    optimizer.step()
    return profiler.result


def notes(summary):
    return {finding["id"]: finding["message"] for finding in summary["findings"] if "cupti" in finding["id"]}


JOBS = {
    "default": {},
    "chosen steps": {"steps": "10-12"},
    "repeating": {"steps": "10-11", "every": 8, "count": 30},
    "no update before the window": {"accumulation": 16, "count": 48},
    "prefetched": {"loader": DataLoader(range(36), num_workers=2, prefetch_factor=5)},
}


@pytest.mark.parametrize("job", JOBS)
def test_the_step_time_is_the_jobs_own_and_the_slowdown_is_told(job, slowing):
    summary = trained(**JOBS[job]).to_dict()
    assert OWN_S * 0.9 < summary["step_time_s"] < OWN_S + COST_S / 2
    told_ms = float(re.search(r"\(([\d.]+) ms\) slower", notes(summary)["cupti-attached"])[1])
    assert told_ms / 1e3 > COST_S / 2


def test_a_job_that_slows_down_by_itself_is_not_blamed_on_cupti():
    summary = trained(40, own_s=lambda step: OWN_S if step < 13 else OWN_S + COST_S).to_dict()
    assert notes(summary) == {}
    assert summary["step_time_s"] > OWN_S + COST_S / 2


def test_runs_of_one_process_are_compared_on_steps_that_are_slowed_alike(slowing):
    first, second = trained(), trained()
    assert list(notes(second.to_dict())) == ["cupti-in-step-time"]
    comparison = compare({"first": first, "second": second}).to_dict()
    assert [run["per_step"]["step_time_s"] > OWN_S + COST_S / 2 for run in comparison["runs"]] == [True, True]
    assert "cupti-in-step-time" in [mismatch["id"] for mismatch in comparison["warnings"]]


@pytest.mark.parametrize(
    ("selection", "recorded"),
    [({"steps": "2-4"}, [2, 3, 4]), ({"steps": "2,5-6"}, [2, 5, 6]), ({"steps": 1, "every": 3}, [1, 4, 7])],
)
def test_the_users_teardown_happens_once_after_the_last_step(selection, recorded, cuda_log, monkeypatch):
    monkeypatch.setenv("TEARDOWN_CUPTI", "1")

    class Logging(Task):
        def on_train_batch_start(self, batch, batch_idx):
            cuda_log.add("selected" if batch_idx in recorded else "other")

    profiler = GPUProfiler(**selection)
    gpu_trainer(profiler, limit_val_batches=0).fit(Logging(), batches(9))
    summary = profiler.result.to_dict()
    assert summary["steps"] == recorded
    assert not finding_ids(summary) & {"kernels-missing", "steps-without-kernels"}
    assert cuda_log.calls("selected", "cuptiFinalize") == ["selected"] * 3 + ["cuptiFinalize"]
    assert os.environ["TEARDOWN_CUPTI"] == "1"


def test_after_a_teardown_each_run_of_a_process_has_its_own_step_time(slowing, monkeypatch):
    monkeypatch.setenv("TEARDOWN_CUPTI", "1")
    for summary in (trained().to_dict(), trained().to_dict()):
        assert (summary["timer"], notes(summary)) == ("kernels", {})
        assert summary["step_time_s"] < OWN_S + COST_S / 2


def test_there_is_no_teardown_while_a_cuda_graph_exists(cuda_log, monkeypatch):
    monkeypatch.setenv("TEARDOWN_CUPTI", "1")
    values, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        values += 1
    trained(3, steps=1)
    assert cuda_log.calls("cuptiFinalize") == []


@pytest.mark.parametrize(("tried", "variable", "teardowns"), [(True, None, 1), (True, "0", 0), (False, None, 0)])
def test_by_default_only_a_case_that_has_passed_on_hardware_is_torn_down(
    tried, variable, teardowns, cuda_log, monkeypatch
):
    this_case = (re.match(r"\d+\.\d+", torch.__version__)[0], torch.version.cuda, torch.cuda.get_device_name())
    monkeypatch.setattr(kineto, "_TRIED_ON_HARDWARE", {this_case} if tried else set())
    if variable is not None:
        monkeypatch.setenv("TEARDOWN_CUPTI", variable)
    trained(3, steps=1)
    assert len(cuda_log.calls("cuptiFinalize")) == teardowns
    assert os.environ.get("TEARDOWN_CUPTI") == variable
