"""The ``events`` timer against ``kernels``, torch.compile, CUDA graphs and NCCL."""

import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from lightning_gpuprof import GPUProfiler, profile
from tests.gpu.test_kernels import kernel_us_by_phase
from tests.support.gpu import PASSES, gpu_trainer
from tests.support.training import MLP_BACKWARD, MLP_FORWARD, Task, batches, flops, rows

pytestmark = pytest.mark.gpu

SIDE = 4096
MATMUL = 2 * SIDE**3


def network():
    return nn.Sequential(nn.Linear(SIDE, SIDE), nn.GELU(), nn.Linear(SIDE, SIDE)).cuda()


def summary_of(model, **options):
    x = torch.randn(SIDE, SIDE, device="cuda")
    with profile(model, steps="3-5", **options) as prof:
        for _ in range(6):
            with prof.step():
                torch.cuda._sleep(400_000_000)  # the host gets ahead, so that events time no gaps
                model(x).sum().backward()
                model.zero_grad()
    return prof.result.to_dict()


def test_events_agree_with_kernels_on_layers_over_100_microseconds():
    model = network()
    kernels, events = (rows(summary_of(model, timer=timer)) for timer in ("kernels", "events"))
    long = [(name, phase) for name in "012" for phase in PASSES if kernels[name][phase]["time_s"] > 3 * 100e-6]
    assert len(long) >= 4
    for name, phase in long:
        assert events[name][phase]["time_s"] == pytest.approx(kernels[name][phase]["time_s"], rel=0.1), (name, phase)
        assert events[name][phase]["flops"] == kernels[name][phase]["flops"]


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_kernels_keep_their_time(mode):
    torch.compiler.reset()
    summary = summary_of(torch.compile(network(), mode=mode, fullgraph=True), timer="kernels", keep_trace=True)
    kernel_us = sum(sum(kernel_us_by_phase(file).values()) for file in Path().rglob("*.trace.json"))
    assert sum(cost["time_s"] for cost in summary["phases"].values()) * 1e6 == pytest.approx(kernel_us, rel=1e-3)
    assert min(summary["phases"][phase]["time_s"] for phase in ("forward", "backward")) > 0
    assert [entry["op"] for entry in summary["uncounted"]] == ["(kernels outside operators)"]  # the test's own wait
    assert flops(summary) == (3 * 2 * MATMUL, 3 * 3 * MATMUL, 0)


@pytest.mark.parametrize("timer", ["kernels", "events"])
@pytest.mark.parametrize("captured_in_step", [0, 1])
def test_the_users_own_cuda_graph_is_captured_and_replayed_as_without_us(timer, captured_in_step):
    model, x, graph = network(), torch.ones(SIDE, SIDE, device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad(), profile(model, steps="1-2", timer=timer) as profiler:
        model(x)  # cuBLAS cannot start during a capture
        for number in range(3):
            with profiler.step():
                if number == captured_in_step:
                    with torch.cuda.graph(graph):
                        model(x)
                if number >= captured_in_step:
                    graph.replay()
    summary = profiler.result.to_dict()
    forward = summary["phases"]["forward"]
    assert summary["steps"] == [1, 2]
    assert forward["time_s"] > 0
    assert forward["kernels"] is None or forward["kernels"] >= 2 * len(model)
    assert forward["flops"] is None  # a replay runs no operators, and a capture no kernels
    assert not {"kernels-missing", "no-shapes"} & {finding["id"] for finding in summary["findings"]}
    assert {"kernels": "(CUDA graph)", "events": "CUDAGraph::replay"}[timer] in [
        entry["op"] for entry in summary["uncounted"]
    ]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_one_rank_on_nccl(strategy):
    profiler = GPUProfiler(steps="3-5", timer="kernels")
    with mock.patch.dict(os.environ, NCCL_SOCKET_IFNAME="lo", TMPDIR=os.getcwd()):  # Lightning sets more
        gpu_trainer(profiler, strategy=strategy, limit_val_batches=0).fit(Task(), batches(8))
    torch.distributed.destroy_process_group()
    summary = profiler.result.to_dict()
    assert flops(summary) == (3 * MLP_FORWARD, 3 * MLP_BACKWARD, 0)
    assert {name for name, row in rows(summary).items() if row["type"]} == {"", "net", "net.0", "net.1", "net.2"}
    assert rows(summary)["net.2"]["backward"]["kernels"] > 0
