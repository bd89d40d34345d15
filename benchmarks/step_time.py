"""The reported step time and data wait, against a stopwatch on a run with no profiler. Real workers, real clock."""

import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.measure import Result, quiet
from lightning_gpuprof import profile

STEPS, SETTLED = 200, 80  # the stopwatch gets 120 steps: whole turns and periods in every case


class Job(NamedTuple):
    name: str
    workers: int
    prefetch: int | None
    batch_s: float
    step_s: float = 0.002
    stall_s: float = 0.0  # in every tenth batch
    accumulation: int = 1
    recompiles: bool = False


JOBS = (
    Job("1 worker", workers=1, prefetch=2, batch_s=0.03, step_s=0.01),
    Job("2 workers that almost keep up", workers=2, prefetch=4, batch_s=0.05, step_s=0.015),
    Job("4 workers", workers=4, prefetch=2, batch_s=0.1),
    Job("8 workers, prefetch factor 1", workers=8, prefetch=1, batch_s=0.2),
    Job("8 workers, prefetch factor 4", workers=8, prefetch=4, batch_s=0.2),
    Job("a stall in every tenth batch", workers=0, prefetch=None, batch_s=0.005, stall_s=0.15),
    Job("4 workers, accumulation of 3", workers=4, prefetch=2, batch_s=0.1, accumulation=3),
    Job("2 workers, 4 recompilations", workers=2, prefetch=2, batch_s=0.05, recompiles=True),
)


class Slow(Dataset):
    def __init__(self, job: Job) -> None:
        self.job = job

    def __len__(self) -> int:
        return STEPS + 1

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(self.job.batch_s + (self.job.stall_s if index % 10 == 0 else 0))
        return torch.ones(4, 8)


def train(job: Job, folder: str | None) -> tuple[float, float]:
    """The step time and the data wait: ours if there is a folder to save in, else the stopwatch's."""
    torch.compiler.reset()
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    scaled = torch.compile(lambda x, name: x * len(name), backend="eager", disable=not job.recompiles)
    loader = DataLoader(Slow(job), batch_size=None, num_workers=job.workers, prefetch_factor=job.prefetch)
    begins, ends = [], []
    with quiet(), profile(model, enabled=folder is not None, dirpath=folder) as prof:
        for index, batch in enumerate(loader):
            begins.append(time.perf_counter())
            with prof.step():
                time.sleep(job.step_s)
                model(scaled(batch, "x" * min(index // 8, 4))).sum().backward()
                if (index + 1) % job.accumulation == 0:
                    optimizer.step()
            ends.append(time.perf_counter())
    if prof.result is not None:
        summary = prof.result.to_dict()
        return summary["step_time_s"], summary["data_wait_s"]
    waited = sum(begin - end for begin, end in zip(begins[SETTLED + 1 :], ends[SETTLED:], strict=False))
    return (ends[-1] - ends[SETTLED]) / (STEPS - SETTLED), waited / (STEPS - SETTLED)


def run() -> Iterator[Result]:
    for job in JOBS:
        with tempfile.TemporaryDirectory() as folder:
            figures = zip(("step time", "data wait"), train(job, folder), train(job, None), strict=True)
        for what, ours, stopwatch in figures:
            detail = f"{ours * 1e3:.1f} ms against {stopwatch * 1e3:.1f} ms"
            yield Result(f"{job.name}: error of the {what}", abs(ours / stopwatch - 1), 0.15, detail)
