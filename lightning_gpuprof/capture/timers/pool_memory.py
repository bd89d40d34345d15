"""Counting a CUDA graph's pool whole. A replay uses all of it, and the allocator sees none of that."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence

from msgspec import structs

from lightning_gpuprof.schema.memory import Held, Holdings
from lightning_gpuprof.schema.trace import Span
from lightning_gpuprof.torch_internals.graph_pools import Segment


class StepPools:
    """The pools' segments as a step ends, given also those from before it.

    Attributes:
        unseen_at_start: For each GPU, the part of its pools that did not count as allocated as the step began.
    """

    def __init__(self, before: Sequence[Segment], after: Sequence[Segment]) -> None:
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

    def _creations(self, allocations: Sequence[Span]) -> dict[Segment, Span]:
        """A capture first empties the cache, so a new segment's addresses may have been ordinary ones before."""
        creations: dict[Segment, Span] = {}
        reserved: dict[int, int | None] = {}
        for span in allocations:
            if (block := span.block) is not None and block.address is not None:
                segment = self._segment_at(block.address)
                is_first_block = segment is not None and segment.address == block.address and span.number > 0
                if segment is not None and is_first_block and block.reserved_bytes != reserved.get(block.gpu):
                    creations[segment] = span
                reserved[block.gpu] = block.reserved_bytes
        return creations

    def as_one_kind(self, holdings: Sequence[Holdings]) -> list[Holdings]:
        """The tensors in a pool take turns at its addresses, at moments that no event shows."""
        outside = [
            structs.replace(found, tensors=[held for held in found.tensors if not self._segment_at(held.address)])
            for found in holdings
        ]
        return [*outside, Holdings("graphs", [Held(segment.address, segment.size) for segment in self._segments])]

    def _segment_at(self, address: int | None) -> Segment | None:
        if address is None or not (following := bisect_right(self._addresses, address)):
            return None
        segment = self._segments[following - 1]
        return segment if address < segment.address + segment.size else None
