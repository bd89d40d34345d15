"""A model over two GPUs of one process, as under a ``device_map``."""

import pytest
import torch
from torch import nn

from lightning_gpuprof import load, profile
from lightning_gpuprof.errors import ProfilerWarning
from tests.support.gpu import profile_loop, spin
from tests.support.training import finding_ids

pytestmark = [pytest.mark.gpu, pytest.mark.simulated(devices=3, memory_mib=1024)]

ROWS, WIDTH = 1024, 1024
WEIGHT = WIDTH * WIDTH * 4
FIRST, SECOND = 1, 2  # GPU 0 stays unused


class Split(nn.Module):
    def __init__(self, scratch_bytes=0):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH, bias=False, device=FIRST)
        self.second = nn.Linear(WIDTH, 3 * WIDTH, bias=False, device=SECOND)
        self.scratch_bytes = scratch_bytes

    def forward(self, x):
        x = self.first(x).to(SECOND)
        torch.empty(self.scratch_bytes, dtype=torch.uint8, device=SECOND)
        return self.second(x)


def trained(model, steps=3, **options):
    x, optimizer = torch.ones(ROWS, WIDTH, device=FIRST), torch.optim.Adam(model.parameters())
    with profile(model, steps=1, **options) as profiler:
        for _ in range(steps):
            with profiler.step():
                model(x).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
    return profiler.result


def test_unlike_gpus_are_not_rated_against_the_peak_of_one(monkeypatch):
    names = {FIRST: "NVIDIA H100 80GB HBM3", SECOND: "NVIDIA L4"}
    monkeypatch.setattr(torch.cuda, "get_device_name", names.get)
    summary = trained(Split(), steps=20).to_dict()
    assert summary["device"]["name"] == "NVIDIA H100 80GB HBM3 and NVIDIA L4"
    assert summary["step_time_s"] and summary["mfu"] is None and "no-peak" in finding_ids(summary)


def test_each_gpu_is_synchronised_and_counted_and_no_other_is_touched(cuda_log):
    result = trained(Split(), steps=40, keep_trace=True)
    summary = result.to_dict()
    memory, peaks = summary["memory"], {index: torch.cuda.max_memory_allocated(index) for index in (FIRST, SECOND)}
    assert set(cuda_log.devices("cudaDeviceSynchronize")) == {FIRST, SECOND} and torch.cuda.memory_reserved(0) == 0
    assert {gpu["index"]: gpu["peak_bytes"] for gpu in memory["gpus"]} == peaks
    assert max(peaks.values()) + 3 * WEIGHT < memory["peak_bytes"] <= sum(peaks.values())
    assert memory["reserved_bytes"] == torch.cuda.max_memory_reserved(FIRST) + torch.cuda.max_memory_reserved(SECOND)
    at_peak = memory["at_peak"]["bytes"]
    assert (at_peak["parameters"], at_peak["optimizer"]) == (4 * WEIGHT, 8 * WEIGHT)
    assert sum(at_peak.values()) == memory["peak_bytes"] and memory["fits"]
    assert {"several-gpus", "memory-tight", "kernels-missing"} & finding_ids(summary) == {"several-gpus"}
    flops = 2 * ROWS * WIDTH * WIDTH * (2 + 3 * 3)  # the input needs no gradient
    assert summary["mfu"] == pytest.approx(flops / summary["step_time_s"] / (2 * 66.9e12))
    from_trace = load(next(result.path.glob("*.trace.json"))).to_dict()["memory"]
    assert from_trace["peak_bytes"] == memory["peak_bytes"]
    assert {gpu["index"]: gpu["peak_bytes"] for gpu in from_trace["gpus"]} == peaks


def test_one_full_gpu_is_tight_though_the_two_have_room():
    model = Split()
    model.second.register_buffer("table", torch.empty(780 * 2**20, dtype=torch.uint8, device=SECOND))
    result = trained(model)
    summary = result.to_dict()
    assert summary["memory"]["peak_bytes"] < 0.6 * summary["memory"]["capacity_bytes"]
    (message,) = (finding["message"] for finding in summary["findings"] if finding["id"] == "memory-tight")
    assert message.startswith(f"Memory on GPU {SECOND} peaks") and f"GPU {FIRST} peaks at" in message
    assert "Each GPU at its own peak" in str(result)


def test_running_out_of_memory_describes_the_gpu_that_is_full():
    with pytest.warns(ProfilerWarning, match="parameters 12.6 MB"), pytest.raises(torch.OutOfMemoryError):
        trained(Split(scratch_bytes=2**31))


def test_a_gpu_that_holds_none_of_the_model_counts_once_the_step_uses_it():
    model, x = nn.Linear(WIDTH, WIDTH, device=FIRST), torch.ones(ROWS, WIDTH, device=FIRST)
    target = torch.ones(ROWS, WIDTH, device=SECOND)
    summary = profile_loop(model, lambda: (model(x).to(SECOND) - target).sum().backward(), recorded=2)
    peaks = [torch.cuda.max_memory_allocated(index) for index in (FIRST, SECOND)]
    assert [gpu["peak_bytes"] for gpu in summary["memory"]["gpus"]] == peaks


def test_a_step_lasts_until_the_second_gpu_has_done_its_work():
    model = Split()

    def step():
        with torch.cuda.device(SECOND):
            spin(0.05)

    summary = profile_loop(model, step, recorded=2)
    assert summary["device"]["busy_s"] == pytest.approx(0.1, rel=0.01)
