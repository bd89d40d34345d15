"""The ``events`` timer, torch.compile, CUDA graphs and NCCL on a real GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_gpuprof import load, profile
from tests.gpu.test_kernels import kernel_us_by_phase
from tests.support.reference import ROOT
from tests.support.training import MLP_BACKWARD, MLP_FORWARD, flops, rows

pytestmark = pytest.mark.gpu

SIDE = 4096
PRODUCT = 2 * SIDE**3


def network():
    return nn.Sequential(nn.Linear(SIDE, SIDE), nn.GELU(), nn.Linear(SIDE, SIDE)).cuda()


def summary_of(model, **options):
    x = torch.randn(SIDE, SIDE, device="cuda")
    with profile(model, steps="5-7", **options) as prof:
        for _ in range(8):
            with prof.step():
                torch.cuda._sleep(100_000_000)  # the host gets ahead, so that events time no gaps
                model(x).sum().backward()
                model.zero_grad()
    return prof.result.to_dict()


def test_events_agree_with_kernels_on_layers_over_100_microseconds():
    model = network()
    kernels, events = (rows(summary_of(model, timer=timer)) for timer in ("kernels", "events"))
    long = [(name, it) for name in "012" for it in ("forward", "backward") if kernels[name][it]["time_s"] > 3 * 100e-6]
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
    region = rows(summary)[""]
    assert min(region["forward"]["time_s"], region["backward"]["time_s"]) > 0
    assert any(("triton" if mode == "default" else "graph") in it["op"].lower() for it in summary["uncounted"])
    if mode == "default":
        assert flops(summary) == (3 * 2 * PRODUCT, 3 * 3 * PRODUCT, 0)
    else:  # a replay runs no operators
        assert (region["forward"]["flops"], region["backward"]["flops"]) == (None, None)


ONE_RANK = """
import sys
from lightning_gpuprof import GPUProfiler
from tests.support.training import Task, batches, trainer

profiler = GPUProfiler(steps="3-5", dirpath="out", timer="kernels")
trainer(profiler, accelerator="cuda", strategy=sys.argv[1], limit_val_batches=0).fit(Task(), batches(8))
"""


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_one_rank_on_nccl(strategy):
    Path("train.py").write_text(ONE_RANK)
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "NCCL_SOCKET_IFNAME": "lo"}
    done = subprocess.run([sys.executable, "train.py", strategy], capture_output=True, text=True, env=environment)
    assert done.returncode == 0 and "lightning-gpuprof:" not in done.stderr, done.stderr
    summary = load("out").to_dict()
    assert flops(summary) == (3 * MLP_FORWARD, 3 * MLP_BACKWARD, 0)
    assert {name for name, row in rows(summary).items() if row["type"]} == {"", "net", "net.0", "net.1", "net.2"}
    assert rows(summary)["net.2"]["backward"]["kernels"] > 0
