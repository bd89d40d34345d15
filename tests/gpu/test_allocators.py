"""Allocators that do not report to torch's profiler. A process chooses its allocator as CUDA starts."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.reference import python_path
from tests.support.training import flops

pytestmark = pytest.mark.gpu

MATMUL = 2 * 8 * 16 * 32
SCRIPT = """
import json, sys, torch
from lightning_gpuprof import profile

if sys.argv[1:]:
    torch.cuda.change_current_allocator(torch.cuda.CUDAPluggableAllocator(sys.argv[1], "take", "give_back"))
model, x = torch.nn.Linear(16, 32).cuda(), torch.ones(8, 16, device="cuda")
with profile(model, steps=0) as profiler, profiler.step():
    model(x).sum().backward()
with open("summary.json", "w") as file:
    json.dump(profiler.result.to_dict(), file)
"""
PLUGGABLE = """
#include <cstddef>
extern "C" {
int cudaMalloc(void**, size_t);
int cudaFree(void*);
void* take(size_t size) { void* block = nullptr; cudaMalloc(&block, size); return block; }
void give_back(void* block) { cudaFree(block); }
}
"""


def check_peak_is_unknown(folder, reason, *arguments, **variables):
    environment = os.environ | variables | {"PYTHONPATH": python_path()}
    subprocess.run([sys.executable, "-c", SCRIPT, *arguments], cwd=folder, env=environment, check=True, timeout=300)
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["timer"], flops(summary)) == ("kernels", (MATMUL, MATMUL, 0))
    memory, forward = summary["memory"], summary["phases"]["forward"]
    unknown = [memory[key] for key in ("peak_bytes", "reserved_bytes", "fits", "at_peak")]
    assert [*unknown, forward["peak_bytes"], forward["net_bytes"]] == [None] * 6 and memory["param_bytes"] == (
        16 + 1
    ) * 32 * 4
    (message,) = (finding["message"] for finding in summary["findings"] if finding["id"] == "no-peak-memory")
    assert reason in message


def test_cuda_malloc_async(tmp_path):
    check_peak_is_unknown(tmp_path, "cudaMallocAsync", PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")


def test_no_caching(tmp_path):
    check_peak_is_unknown(tmp_path, "PYTORCH_NO_CUDA_MEMORY_CACHING", PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def test_a_pluggable_allocator(tmp_path):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    library = tmp_path / "allocator.so"
    subprocess.run(["g++", "-shared", "-fPIC", "-xc++", "-", "-o", library], input=PLUGGABLE, text=True, check=True)
    check_peak_is_unknown(tmp_path, "pluggable", library)
