"""The memory of a process that uses several GPUs: one level for all of them, and the peak of each."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from lightning_gpuprof.schema.memory import GpuMemory
from lightning_gpuprof.schema.trace import Span, Trace


class GpuFacts(NamedTuple):
    """What a trace's source knows of one GPU, beside its allocations."""

    allocated_at_start: int
    reserved_bytes: int | None
    capacity_bytes: int | None


def add_up(trace: Trace, allocations: Iterable[Span], gpus: Mapping[int, GpuFacts]) -> None:
    """Make the trace's memory figures, and the levels in its `allocations`, the totals of all these GPUs.

    The allocations must be in order of time. With several GPUs, `Trace.gpus` also gets the peak of each.
    """
    levels = {index: gpu.allocated_at_start for index, gpu in gpus.items()}
    trace.allocated_at_start = sum(levels.values())
    trace.reserved_bytes = _total([gpu.reserved_bytes for gpu in gpus.values()])
    trace.capacity_bytes = _total([gpu.capacity_bytes for gpu in gpus.values()])
    if len(gpus) == 1:
        return
    peaks = dict(levels)
    for span in allocations:
        if (block := span.block) is not None:
            level = levels[block.gpu] + span.number if block.allocated_bytes is None else block.allocated_bytes
            levels[block.gpu], peaks[block.gpu] = level, max(level, peaks[block.gpu])
            block.allocated_bytes = sum(levels.values())
    trace.gpus = [
        GpuMemory(index, peaks[index], gpu.reserved_bytes, gpu.capacity_bytes) for index, gpu in sorted(gpus.items())
    ]


def _total(sizes: list[int | None]) -> int | None:
    return None if None in sizes else sum(filter(None, sizes))
