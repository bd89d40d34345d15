"""Growth of resident memory over 20,000 steps. Each run has a process of its own."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.measure import Result, on_simulated_gpu, quiet
from lightning_gpuprof.formats.nsight_executables import find_tool
from tests.simgpu import library

STEPS = 20_000
SETTLED = 500  # by then everything is imported, and the allocator's pools are filled


def resident_growth(options: dict[str, Any]) -> float:
    import psutil

    from lightning_gpuprof import GPUProfiler
    from tests.support.training import Task, batches, trainer

    sizes = []

    class Sampling(Task):
        def on_train_batch_end(self, outputs: Any, batch: torch.Tensor, batch_idx: int) -> None:
            if batch_idx >= SETTLED and batch_idx % 100 == 99:
                sizes.append(psutil.Process().memory_info().rss)

    with tempfile.TemporaryDirectory() as folder, quiet():
        trainer(GPUProfiler(dirpath=folder, **options), accelerator="auto").fit(Sampling(), batches(STEPS))
    return (max(sizes) - sizes[0]) / 1e6


def run() -> Iterator[Result]:
    nsys = find_tool("nsys")
    runs = [("200 windows", {"steps": "10-12", "every": 100}, False), ("every step", {"steps": "0-1000000"}, False)]
    runs += [("one window under nsys", {"steps": "10-12"}, True)] if nsys else []
    if library.is_loaded():
        runs = runs[:1]
    for name, options, under_nsys in runs:
        with tempfile.TemporaryDirectory() as folder:
            tool = [str(nsys), "profile", "-t", "nvtx", "-s", "none", "-o", f"{folder}/capture"] if under_nsys else []
            command = [*tool, sys.executable, "-m", __name__, json.dumps(options), f"{folder}/growth"]
            subprocess.run(command, check=True, capture_output=True)
            with open(f"{folder}/growth") as file:
                yield Result(
                    f"memory growth over 20,000 steps, {name}, MB", json.load(file), 20, f"from step {SETTLED} on"
                )
    if not torch.cuda.is_available():
        on_simulated_gpu("long_run")


if __name__ == "__main__":
    with open(sys.argv[2], "w") as output:
        json.dump(resident_growth(json.loads(sys.argv[1])), output)
