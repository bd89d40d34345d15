"""How much CUPTI slows the steps after a window on a real GPU, what we report of it, and whether teardown undoes it."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from statistics import median

import torch

from benchmarks.measure import NEEDS_A_REAL_GPU, has_real_gpu, quiet
from benchmarks.workloads import large_lora_llama, resnet50
from lightning_gpuprof import profile
from lightning_gpuprof.units import seconds
from tests.support.training import first_output

WORKLOADS = {"LoRA Llama": large_lora_llama, "ResNet-50": resnet50}
# By name: the timer, and TEARDOWN_CUPTI.
VARIANTS = {"attached": ("kernels", "0"), "torn down": ("kernels", "1"), "events timer": ("events", "0")}
STEPS = 60


def measure(workload: str, timer: str, teardown: str) -> dict[str, object]:
    """A stopwatch on the job before any profiler has run, and again after a profile with the default window."""
    os.environ["TEARDOWN_CUPTI"] = teardown
    model, data = (part.cuda() for part in WORKLOADS[workload]())
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])

    def step() -> float:
        start = time.perf_counter()
        first_output(model(data)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    before = median(step() for _ in range(STEPS))
    with tempfile.TemporaryDirectory() as folder, quiet(), profile(model, dirpath=folder, timer=timer) as profiler:
        for _ in range(STEPS):
            with profiler.step():
                step()
    after = median(step() for _ in range(STEPS))
    summary = profiler.result.to_dict()
    notes = [finding["message"] for finding in summary["findings"] if "cupti" in finding["id"]]
    return {"before": before, "after": after, "reported": summary["step_time_s"], "notes": notes}


def run() -> Iterator[str]:
    if not has_real_gpu():
        yield NEEDS_A_REAL_GPU
        return
    fresh_processes = multiprocessing.get_context("forkserver")
    fresh_processes.set_forkserver_preload([__name__, "peft", "torchvision"])
    for workload in WORKLOADS:
        for name, variant in VARIANTS.items():
            with ProcessPoolExecutor(1, fresh_processes) as process:
                found = process.submit(measure, workload, *variant).result()
            before = found["before"]
            yield (
                f"{workload}, {name}: {seconds(before)} before. Over that: {found['after'] / before:.2f} afterwards, "
                f"and {found['reported'] / before:.2f} as reported. {' '.join(found['notes'])}"
            )
