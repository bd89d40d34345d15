"""Real hardware counters. These need ncu, and the permission to read counters."""

import json
import os
import subprocess
import sys

import pytest
import torch

from lightning_gpuprof.formats.nsight_executables import find_tool
from tests.support.reference import python_path

pytestmark = [pytest.mark.gpu, pytest.mark.real_gpu("ncu reads hardware counters")]

SIDE = 2048
PRODUCT = 2 * SIDE**3
OBSTACLES = {
    "ERR_NVGPUCTRPERM": "the permission to read GPU counters",
    "LibraryNotLoaded": "a driver whose profiling library this ncu can load",
}
SCRIPT = f"""import sys, torch, lightning_gpuprof
dtype = getattr(torch, sys.argv[1])
net = torch.nn.Sequential(torch.nn.Linear({SIDE}, {SIDE}, bias=False)).to("cuda", dtype)
x = torch.randn({SIDE}, {SIDE}, device="cuda", dtype=dtype, requires_grad=True)
with lightning_gpuprof.profile(net) as prof:
    for _ in range(3):
        with prof.step():
            y = net(x)
            with torch.cuda.nvtx.range("mine"):
                y.backward(torch.ones_like(y))
"""


def measure(dtype, *flags):
    if not find_tool("ncu") or torch.version.hip:
        pytest.skip("needs Nsight Compute and an NVIDIA GPU")
    ours = [sys.executable, "-m", "lightning_gpuprof", "ncu"]
    flags = ["--steps", "1", "--dirpath", "out", "--replay-mode", "kernel", *flags]
    command, environment = [sys.executable, "-c", SCRIPT, dtype], {**os.environ, "PYTHONPATH": python_path()}
    done = subprocess.run([*ours, *flags, "--", *command], capture_output=True, text=True, env=environment)
    for error, needed in OBSTACLES.items():
        if error in done.stdout + done.stderr:
            pytest.skip(f"needs {needed}")
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(subprocess.check_output([*ours, "--show", "out", "--format", "json"], env=environment))


def hardware(row):
    return row["tensor_flops"] + row["scalar_flops"]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_hardware_counts_what_we_count(dtype):
    layers = {row["phase"]: row for row in measure(dtype)["layers"] if row["name"] == "0"}
    for phase, expected in (("forward", PRODUCT), ("backward", 2 * PRODUCT)):
        assert layers[phase]["flops"] == expected
        assert hardware(layers[phase]) == pytest.approx(expected, rel=0.1)  # tiles may be padded
    assert layers["forward"]["dram_bytes"] >= 0.9 * 2 * SIDE**2 * getattr(torch, dtype).itemsize  # both operands


@pytest.mark.parametrize("flags", ["--phase backward", "--phase backward --layer 0", "--range mine"])
def test_filters_reach_the_autograd_thread(flags):
    phases = {row["name"]: row for row in measure("float16", *flags.split())["phases"]}
    assert hardware(phases["backward"]) == pytest.approx(2 * PRODUCT, rel=0.1)
    assert phases.keys() == {"backward"} or "--range" in flags
