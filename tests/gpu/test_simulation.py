"""The simulated GPU's settings do what they say, as torch's own profiler and allocator see it."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tests.support.reference import python_path

pytestmark = pytest.mark.gpu


@pytest.mark.simulated(devices=2, memory_mib=64, name="NVIDIA L4", capability=89)
def test_a_fresh_process_has_the_devices_that_the_test_asks_for():
    assert not torch.cuda.is_initialized()
    assert (torch.cuda.device_count(), torch.cuda.get_device_name(1)) == (2, "NVIDIA L4")
    assert torch.cuda.get_device_capability() == (8, 9)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(65 << 20, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize("capability", [80, 89, 90, 100])
@pytest.mark.simulated()
def test_cubs_algorithms_run_on_each_generation(simulation, capability):
    simulation(capability=capability)
    values, order = torch.ones(8192, device="cuda").sort()
    assert values.shape == order.shape == (8192,)


def test_a_child_process_finds_the_project_and_the_packages_on_pythonpath(monkeypatch):
    Path("packages").mkdir()
    Path("packages/elsewhere.py").touch()
    monkeypatch.setenv("PYTHONPATH", "packages", prepend=os.pathsep)
    command = [sys.executable, "-c", "import elsewhere, tests.simgpu"]
    assert subprocess.run(command, env={**os.environ, "PYTHONPATH": python_path()}).returncode == 0


def traced(work):
    """The launches and the kernels that torch's profiler records."""
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as session:
        work()
    session.export_chrome_trace("trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    launches = [event for event in events if event.get("cat") == "cuda_runtime" and "Launch" in event["name"]]
    return launches, [event for event in events if event.get("cat") == "kernel"]


def adding(times):
    values = torch.ones(8, device="cuda")
    return lambda: [values.add_(1) for _ in range(times)]


def test_a_replayed_graph_can_lose_its_kernels_while_other_launches_keep_theirs(simulation):
    add_thrice, add_once, graph = adding(3), adding(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        add_thrice()
    _, all_kernels = traced(lambda: (graph.replay(), add_once()))
    simulation(lost_graph_kernels=1)
    launches, kernels = traced(lambda: (graph.replay(), add_once()))
    assert len(all_kernels) - len(kernels) == 3
    assert [launch["name"] for launch in launches[-2:]] == ["cudaGraphLaunch", "cudaLaunchKernel"]
    assert kernels[-1]["args"]["correlation"] == launches[-1]["args"]["correlation"]


def test_each_session_keeps_only_its_first_records(simulation):
    records_of_a_launch = len(["link", "call", "kernel"])
    simulation(cupti_records=4 * records_of_a_launch)
    for _ in range(2):
        launches, kernels = traced(adding(10))
        assert (len(launches), len(kernels)) == (4, 4)


DELAY_S = 0.2  # so long that no busy machine is mistaken for it


def is_delayed(launch):
    """Whether even the quickest of a few launches takes the delay."""
    for _ in range(3):
        began = time.perf_counter()
        launch()
        if time.perf_counter() - began < DELAY_S:
            return False
    return True


@pytest.mark.simulated(cupti_delay_us=int(DELAY_S * 1e6))
def test_cupti_slows_launches_from_the_first_session_on(cuda_log):
    add = adding(1)
    assert not is_delayed(add)
    (launch,), (kernel,) = traced(add)
    assert launch["dur"] >= 0.99 * DELAY_S * 1e6  # Kineto converts between clocks
    assert kernel["dur"] == pytest.approx(4, rel=0.01)
    assert is_delayed(add)
    assert cuda_log.calls("cuptiFinalize") == []


@pytest.mark.simulated(cupti_delay_us=int(DELAY_S * 1e6))
def test_teardown_detaches_cupti_inside_a_later_call_and_the_next_session_attaches_it_again(cuda_log, monkeypatch):
    monkeypatch.setenv("TEARDOWN_CUPTI", "1")
    add = adding(1)
    for sessions in (1, 2):
        (launch,), (_,) = traced(add)
        assert launch["dur"] >= 0.99 * DELAY_S * 1e6
        deadline = time.monotonic() + 30
        while len(cuda_log.calls("cuptiFinalize")) < sessions and time.monotonic() < deadline:
            torch.cuda.current_stream().query()
        assert len(cuda_log.calls("cuptiFinalize")) == sessions
        assert not is_delayed(add)
        time.sleep(0.2)  # Kineto's thread ends


def test_the_stream_ordered_allocator_counts_what_is_in_use_and_its_peak(simulation):
    script = """
import torch
assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
kept = torch.empty(3 << 20, dtype=torch.uint8, device="cuda")
torch.empty(5 << 20, dtype=torch.uint8, device="cuda")
print(torch.cuda.memory_allocated() >> 20, torch.cuda.max_memory_allocated() >> 20)
torch.cuda.reset_peak_memory_stats()
print(torch.cuda.max_memory_allocated() >> 20)
try:
    torch.empty(62 << 20, dtype=torch.uint8, device="cuda")
except torch.OutOfMemoryError:
    print("full")
"""
    simulation(memory_mib=64)
    environment = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.split() == ["3", "8", "3", "full"]
