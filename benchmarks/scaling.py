"""Growth with the number of modules and of ranks, and the start-up time of a report."""

import gc
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from benchmarks.measure import Result, in_fresh_process, interleaved, megabytes, quiet, ratio, wall_time_s
from benchmarks.workloads import mobilenet
from lightning_gpuprof import profile


def analysis_time(model: nn.Module, data: torch.Tensor, folder: str, steps: int = 1) -> float:
    """All the time that profiling takes outside the steps themselves: set-up, analysis and reports."""
    gc.collect()
    start, inside = time.perf_counter(), 0.0
    with quiet(), profile(model, range(steps), dirpath=folder) as prof:
        for _ in range(steps):
            with prof.step():
                began = time.perf_counter()
                model(data).sum().backward()
                inside += time.perf_counter() - began
    return time.perf_counter() - start - inside


def blocks(modules: int) -> nn.Module:
    return nn.Sequential(*(nn.Sequential(*(nn.Linear(4, 4) for _ in range(9))) for _ in range(modules // 10)))


def as_ranks(file: Path, count: int) -> Path:
    folder = file.parents[2] / f"{count} ranks"
    folder.mkdir()
    content = file.read_bytes()
    for rank in range(count):
        header = f'"rank":{rank},"world_size":{count}'.encode()
        (folder / f"rank{rank}.jsonl").write_bytes(content.replace(b'"rank":0,"world_size":1', header, 1))
    return folder


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        models = {str(size): blocks(size) for size in (1_000, 10_000)}
        data = torch.ones(2, 4)
        times = interleaved(
            {size: lambda it=it: analysis_time(it, data, f"{folder}/x") for size, it in models.items()}, 7
        )
        yield ratio("analysis of 10,000 modules / 1,000", times["10000"], times["1000"], 11)

        analysis_time(*mobilenet(), f"{folder}/saved", steps=3)
        (file,) = Path(folder).glob("saved/*/rank0.jsonl")
        lines = file.read_bytes().splitlines()
        step_bytes = max(len(line) for line in lines if line.startswith(b'{"record":"step"'))
        yield Result("disk for each step of MobileNetV2, kB", step_bytes / 1e3, None, "213 modules, on one rank")

        commands = {
            "report": ("-m", "lightning_gpuprof", "report", str(file.parent)),
            "import": ("-c", "import lightning"),
        }
        times = interleaved({name: lambda it=it: wall_time_s(sys.executable, *it) for name, it in commands.items()}, 5)
        yield ratio("report, whole process / import lightning", times["report"], times["import"], 0.1)

        loads = {str(count): f"str(load({str(as_ranks(file, count))!r}))" for count in (8, 1024)}
        setup = "from lightning_gpuprof import load"
        usage = interleaved({count: lambda it=it: in_fresh_process(setup, it) for count, it in loads.items()}, 3)
        few, many = (list(zip(*usage[count], strict=True)) for count in ("8", "1024"))
        yield ratio("report of 1,024 ranks / 8, time", many[0], few[0], 128)
        yield megabytes("report of 1,024 ranks / 8, memory", many[1], few[1], 128)
