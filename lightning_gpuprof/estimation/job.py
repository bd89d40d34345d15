"""The steps of one rank's update, derived from one traced batch.

Accumulation and data parallelism change no operator of forward or backward. They add buffers, copies and collectives
where a block starts or ends or a gradient is complete, and they change how long gradients live. So one fake step serves
for any number of GPUs and any accumulation.
"""

from collections.abc import Iterable
from typing import NamedTuple

from lightning_gpuprof.analysis.flops.known_gpus import Gpu
from lightning_gpuprof.estimation import temporaries
from lightning_gpuprof.estimation.events import (
    KERNEL_IDS,
    Allocation,
    BackwardStart,
    Free,
    LogEvent,
    MemoryLog,
    TracedPasses,
    TracedUpdate,
)
from lightning_gpuprof.estimation.parallelism import DdpSchedule, FsdpSchedule, Parallelism, RankSchedule, Zero2Schedule
from lightning_gpuprof.schema.fake_call import Operation


class JobStep(NamedTuple):
    """The events of one batch, and how many batches of the update run just like it."""

    events: list[LogEvent]
    repeats: int  # the steps between an update's first and its last are alike


class PredictedJob(NamedTuple):
    """One update on one rank: its first batch, those in the middle, and the last, which ends with the optimizer."""

    residents: list[Allocation]
    steps: list[JobStep]  # at most three
    gradients: list[Allocation]  # those that the optimizer reads

    @property
    def memory_log(self) -> MemoryLog:
        return MemoryLog(self.residents, [event for step in self.steps for event in step.events])


def job_of(passes: TracedPasses, update: TracedUpdate, parallelism: Parallelism, gpu: Gpu | None) -> PredictedJob:
    """Derive an update under this parallelism from a traced batch, with the buffers of this GPU's kernels."""
    schedule = _schedule_of(passes, parallelism)
    forward = _with_buffers(passes.forward, gpu, thread=0)
    backward = _with_buffers(passes.backward, gpu, thread=1)
    accumulate = parallelism.accumulate
    counts = [1, accumulate - 2, 1] if accumulate > 2 else [1] * accumulate
    steps = [
        JobStep(schedule.step(forward, backward, is_first=index == 0, is_last=index == len(counts) - 1), count)
        for index, count in enumerate(counts)
    ]
    steps[-1].events.extend(schedule.update(_with_buffers(update.events, gpu, thread=0)))
    zero_grad = [Free(gradient.identity, is_zero_grad=True) for gradient in schedule.gradients]
    if passes.under_lightning:
        position = steps[0].events.index(BackwardStart())
        steps[0].events[position:position] = zero_grad
    else:
        steps[-1].events.extend(zero_grad)
    return PredictedJob([*schedule.residents(), *update.residents], steps, schedule.gradients)


def _schedule_of(passes: TracedPasses, parallelism: Parallelism) -> RankSchedule:
    if parallelism.splits_weights:
        return FsdpSchedule(passes, parallelism)
    return Zero2Schedule(passes, parallelism) if parallelism.splits_gradients else DdpSchedule(passes, parallelism)


def _with_buffers(events: list[LogEvent], gpu: Gpu | None, thread: int) -> list[LogEvent]:
    """Add the buffers of each operator's kernels. Backward's thread, number 1, has a cuBLAS workspace of its own."""
    if gpu is None:
        return events
    around: dict[Operation, list[LogEvent]] = {}
    needs_workspace = temporaries.keeps_cublas_workspaces()
    expanded: list[LogEvent] = []
    for event in events:
        if type(event) is not Operation or event.on_host:
            expanded.append(event)
            continue
        if needs_workspace and event.name in temporaries.USE_CUBLAS:
            needs_workspace = False
            expanded.append(Allocation(KERNEL_IDS + thread, temporaries.cublas_workspace_bytes(gpu), once=True))
        if event not in around:
            around[event] = _between_buffers(event, temporaries.buffers_of(event, gpu))
        expanded += around[event]
    return expanded


def _between_buffers(operation: Operation, sizes: Iterable[int]) -> list[LogEvent]:
    after_workspaces = KERNEL_IDS + 2
    buffers = [Allocation(identity, size) for identity, size in enumerate(sizes, after_workspaces)]
    return [*buffers, operation, *(Free(buffer.identity) for buffer in buffers)]
