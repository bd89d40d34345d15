"""Adding to a step's trace what its allocation events do not tell of memory, for every GPU that the step uses."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import Any

import torch
from msgspec import structs

from lightning_gpuprof.analysis.memory.peaks import raised
from lightning_gpuprof.analysis.memory.several_gpus import GpuFacts, add_up
from lightning_gpuprof.capture.device import DeviceInterface
from lightning_gpuprof.schema.memory import Block, KnownTensor, KnownTensors, Peak
from lightning_gpuprof.schema.records import Step
from lightning_gpuprof.schema.trace import Kind, Span, Trace
from lightning_gpuprof.torch_internals.cuda_graphs import PoolSegment, PrivatePools, of_live_graphs
from lightning_gpuprof.torch_internals.kineto import allocated_blocks

_LIKE_PEAKS = 0.01  # a peak that is no more than this share higher than another holds the same


class DeviceMemory:
    """Reads the allocator before and after each step. It is only for one whose allocations Kineto sees."""

    def __init__(self, device: DeviceInterface) -> None:
        self._device = device
        self._pools = PrivatePools()
        self._allocated: dict[int, int] = {}
        self._reserved: dict[int, int] = {}
        self._segments: list[PoolSegment] = []

    def before_step(self) -> None:
        """Note how much is allocated and reserved as the step begins."""
        gpus = self._device.gpus
        self._allocated = {index: gpu.allocated_bytes() or 0 for index, gpu in gpus.items()}
        self._reserved = {index: gpu.reserved_bytes() for index, gpu in gpus.items()}
        self._segments = self._pool_segments()

    def locate(self, tensor: torch.Tensor) -> tuple[int, int] | None:
        gpu = self._device.gpus.get(tensor.device.index)
        return None if gpu is None else gpu.locate(tensor)

    def add_to(self, trace: Trace, result: Any, find_tensors: Callable[[], list[KnownTensors]]) -> None:
        """Give the trace its starting level, and the addresses and owners of its blocks if it may have a new peak.

        `result` is the stopped Kineto session's. The trace must have its `explained_bytes` already.
        """
        allocation = Kind.ALLOCATION
        spans = [span for spans in trace.threads.values() for span in spans if span.kind is allocation]
        spans.sort(key=attrgetter("start"))
        self._add_new_gpus(spans)
        gpus, segments = self._device.gpus, of_live_graphs(self._pool_segments())
        at_start = dict(self._allocated)
        reserved = {index: max(self._reserved.get(index, 0), gpu.reserved_bytes()) for index, gpu in gpus.items()}
        highest = max(accumulate(map(attrgetter("number"), spans), initial=sum(at_start.values())))
        # Reading addresses takes a second walk through all events, so only a step that may go higher gets them.
        may_go_higher = highest > trace.explained_bytes or bool(segments) or len(gpus) > 1
        if may_go_higher:
            trace.known_tensors, blocks = find_tensors(), allocated_blocks(result, {span.start for span in spans})
            for span in spans:
                gpu = _gpu_of(span)
                span.block = block = blocks.get((span.start, span.number, gpu)) or Block(gpu=gpu)
                reserved[gpu] = max(reserved[gpu], block.reserved_bytes or 0)
        if segments:
            pools = _GraphPools(self._segments, segments)
            pools.count_whole(spans)
            trace.known_tensors = pools.as_one_kind(trace.known_tensors)
            at_start = {index: size + pools.unseen_at_start[index] for index, size in at_start.items()}
        facts = {
            index: GpuFacts(at_start[index], reserved[index], gpu.capacity_bytes() if may_go_higher else None)
            for index, gpu in gpus.items()
        }
        add_up(trace, spans, facts)

    def _add_new_gpus(self, allocations: list[Span]) -> None:
        """Add the GPUs that allocate although they hold none of the model, such as that of a frozen teacher."""
        for index in set(map(attrgetter("block.gpu"), allocations)) - self._allocated.keys():
            net_bytes = sum(span.number for span in allocations if _gpu_of(span) == index)
            self._device.add_gpu(index)
            self._allocated[index] = (self._device.gpus[index].allocated_bytes() or 0) - net_bytes

    def _pool_segments(self) -> list[PoolSegment]:
        gpus = self._device.gpus
        segments = self._pools.segments(sum(gpu.ever_reserved_bytes() for gpu in gpus.values()))
        return [segment for segment in segments if segment.gpu in gpus]


class ExplainedPeak:
    """The highest peak so far whose contents are known.

    The allocations of a light backward lie in no operator, so Kineto gives no addresses for them. Such a step's peak
    can only borrow its contents from this one.
    """

    def __init__(self) -> None:
        self._peak: Peak | None = None

    @property
    def total_bytes(self) -> int:
        return 0 if self._peak is None else self._peak.moment.total_bytes

    def follow(self, step: Step, has_addresses: bool) -> bool:
        """Take in the next step, and return whether its peak is explained.

        A step without addresses that goes only a little higher, and in the same phase, is given the known contents.
        """
        excess = max(step.peak_bytes.values(), default=0) - self.total_bytes
        if has_addresses or excess <= 0:
            self._peak = step.peak if step.timed and step.peak is not None else self._peak
            return True
        if (peak := self._peak) is not None and excess <= _LIKE_PEAKS * self.total_bytes:
            is_in_same_phase = step.peak_bytes.get(peak.moment.phase) == self.total_bytes + excess
            step.peak = raised(peak, excess) if is_in_same_phase else None
        return step.peak is not None


def _gpu_of(allocation: Span) -> int:
    assert allocation.block is not None
    return allocation.block.gpu


class _GraphPools:
    """Counts the private pools of CUDA graphs as allocated in full, as a replay uses them without allocating.

    It is given the pools' segments from before the step and from after it.

    Attributes:
        unseen_at_start: For each GPU, the part of its pools that did not count as allocated as the step began.
    """

    def __init__(self, before: Sequence[PoolSegment], after: Sequence[PoolSegment]) -> None:
        self._segments = sorted(after, key=lambda segment: segment.address)
        self._addresses = [segment.address for segment in self._segments]
        allocated = {segment.address: segment.allocated for segment in before}
        self._old = {segment for segment in after if segment.address in allocated}
        self.unseen_at_start: Counter[int] = Counter()
        for segment in self._old:
            self.unseen_at_start[segment.gpu] += segment.size - allocated[segment.address]

    def count_whole(self, allocations: Sequence[Span]) -> None:
        """Turn a segment's first allocation into that of all of it, and empty its others. They are in order of time."""
        creations = self._creations(allocations)
        existing, unseen = set(self._old), self.unseen_at_start.copy()
        for span in allocations:
            if (block := span.block) is None:
                continue
            segment = self._segment_at(block.address)
            if segment is not None and (segment in existing or creations.get(segment) is span):
                size = 0 if segment in existing else segment.size
                existing.add(segment)
                unseen[block.gpu] += size - span.number
                span.number = size
            if block.allocated_bytes is not None:
                block.allocated_bytes += unseen[block.gpu]

    def _creations(self, allocations: Sequence[Span]) -> dict[PoolSegment, Span]:
        """The allocation that made each new segment. A capture empties the cache, so its addresses may be old ones."""
        creations: dict[PoolSegment, Span] = {}
        reserved: dict[int, int | None] = {}
        for span in allocations:
            if (block := span.block) is not None and block.address is not None:
                segment = self._segment_at(block.address)
                is_first_block = segment is not None and segment.address == block.address and span.number > 0
                if segment is not None and is_first_block and block.reserved_bytes != reserved.get(block.gpu):
                    creations[segment] = span
                reserved[block.gpu] = block.reserved_bytes
        return creations

    def as_one_kind(self, known: Sequence[KnownTensors]) -> list[KnownTensors]:
        """List each segment as one tensor. Those inside take turns at its addresses, at moments that no event shows."""
        outside = [
            structs.replace(found, tensors=[held for held in found.tensors if not self._segment_at(held.address)])
            for found in known
        ]
        return [
            *outside,
            KnownTensors("graphs", [KnownTensor(segment.address, segment.size) for segment in self._segments]),
        ]

    def _segment_at(self, address: int | None) -> PoolSegment | None:
        if address is None or not (following := bisect_right(self._addresses, address)):
            return None
        segment = self._segments[following - 1]
        return segment if address < segment.address + segment.size else None
