"""Replaying a step's allocations by the rules of torch's CUDA caching allocator, with its default settings.

The allocator reserves segments from the driver, splits them into blocks, and gives each request the smallest free block
that holds it. So what it reserves depends on the order of the requests, and can be far more than the tensors need. A
step is replayed until it leaves the blocks as it found them: up to three times for an estimate, and up to six to tell
whether it fits.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, chain
from math import inf
from typing import NamedTuple

from msgspec import Struct

from lightning_gpuprof.estimation.events import Allocation, Free, LogEvent

_MIB = 2**20
_ALIGNMENT = 512
LARGEST_SMALL = _MIB  # allocations up to this size have segments of their own
_STEPS = 3  # the second has the optimizer's state throughout, and the third starts from the second's free blocks
_MOST_STEPS = 6  # blocks that outlive a step can wander, and run out of memory only in a later one


class ReplayedMemory(NamedTuple):
    """The memory of a step in steady state."""

    at_start: dict[int, int]  # the bytes of each allocation that is alive then, by identity
    changes: dict[int, int]  # the bytes allocated or, if negative, freed, by the index of the event
    peak_bytes: int
    reserved_bytes: int  # the most in any step


def replay(residents: Sequence[Allocation], events: Sequence[LogEvent], capacity: int) -> ReplayedMemory:
    """Replay a step on a GPU. One that cannot keep within `capacity` goes on, and reserves more bytes than that."""
    allocator = _CachingAllocator(capacity, raises=False)
    at_start, changes = _until_settled(allocator, residents, events, _STEPS)
    return ReplayedMemory(at_start, changes, _peak(at_start, changes), allocator.most_reserved)


def fits(residents: Sequence[Allocation], events: Sequence[LogEvent], capacity: int) -> bool:
    """Whether the step can repeat without running out of memory."""
    try:
        _until_settled(_CachingAllocator(capacity, raises=True), residents, events, _MOST_STEPS)
    except _OutOfMemory:
        return False
    return True


def exact_sizes(residents: Sequence[Allocation], events: Sequence[LogEvent]) -> ReplayedMemory:
    """Replay a step without an allocator, as for an estimate with no device: each tensor takes just its own bytes."""
    last = {
        event.identity: event for event in chain(residents, events) if type(event) is Allocation or type(event) is Free
    }
    at_start = {identity: event.size for identity, event in last.items() if type(event) is Allocation}
    alive, changes = dict(at_start), {}
    for index, event in enumerate(events):
        if type(event) is Free:
            if event.identity in alive:
                changes[index] = -alive.pop(event.identity)
        elif type(event) is Allocation and not (event.once and event.identity in alive):
            changes[index] = event.size - alive.get(event.identity, 0)
            alive[event.identity] = event.size
    peak = _peak(at_start, changes)
    return ReplayedMemory(at_start, changes, peak, peak)


class _CachedBlock(Struct, eq=False):
    """A part of a segment, which is either in use or free."""

    pool: "_Pool"  # the free blocks that it may join
    address: int
    size: int
    is_free: bool = False
    before: "_CachedBlock | None" = None  # its neighbours in the segment
    after: "_CachedBlock | None" = None


_Pool = list[tuple[int, int, _CachedBlock]]  # as (size, address, block), in order


class _OutOfMemory(Exception):
    pass


class _CachingAllocator:
    """A model of torch's allocator. Out of memory, it raises or, without `raises`, goes on with no limit."""

    def __init__(self, capacity: float, *, raises: bool) -> None:
        self.most_reserved = self._reserved = self._next_address = 0
        self._capacity, self._raises = capacity, raises
        self._pools: dict[tuple[str, bool], _Pool] = defaultdict(list)
        self._blocks: dict[int, _CachedBlock] = {}

    def sizes(self) -> dict[int, int]:
        """The size of each block in use, which is what torch counts as allocated."""
        return {identity: block.size for identity, block in self._blocks.items()}

    def layout(self) -> tuple[int, dict[int, int]]:
        """Where the blocks in use lie. If a step leaves this as it was, all later steps repeat that one."""
        return self._next_address, {identity: block.address for identity, block in self._blocks.items()}

    def run(self, events: Sequence[LogEvent]) -> dict[int, int]:
        """Serve the events, and return the bytes allocated or freed at each index.

        An identity that is allocated again frees its old block afterwards, as assigning to a variable does.
        """
        blocks, changes = self._blocks, {}
        for index, event in enumerate(events):
            if type(event) is Free:
                if event.identity in blocks:
                    changes[index] = -_free(blocks.pop(event.identity))
            elif type(event) is Allocation and event.size:
                old = blocks.get(event.identity)
                if old is None or not event.once:
                    block = blocks[event.identity] = self._allocate(event)
                    changes[index] = block.size if old is None else block.size - _free(old)
        return changes

    def _allocate(self, allocation: Allocation) -> _CachedBlock:
        size = allocation.size + -allocation.size % _ALIGNMENT
        is_small = size <= LARGEST_SMALL
        pool = self._pools[allocation.stream, is_small]
        best = bisect_left(pool, (size,))
        block = pool.pop(best)[2] if best < len(pool) else self._new_segment(pool, size)
        block.is_free = False
        rest = block.size - size
        if rest > (0 if is_small else LARGEST_SMALL):
            remainder = _CachedBlock(pool, block.address + size, rest, True, block, block.after)
            if block.after is not None:
                block.after.before = remainder
            block.size, block.after = size, remainder
            insort(pool, (rest, remainder.address, remainder))
        return block

    def _new_segment(self, pool: _Pool, size: int) -> _CachedBlock:
        is_shared = LARGEST_SMALL < size < 10 * _MIB  # several blocks of a middling size share a segment
        size = 20 * _MIB if is_shared else size + -size % (2 * _MIB)
        if self._reserved + size > self._capacity:
            self._release_unused_segments()
        if self._reserved + size > self._capacity:
            if self._raises:
                raise _OutOfMemory
            self._capacity = inf
        self._reserved += size
        self.most_reserved = max(self.most_reserved, self._reserved)
        self._next_address += size
        return _CachedBlock(pool, self._next_address - size, size)

    def _release_unused_segments(self) -> None:
        for pool in self._pools.values():
            unused = {block for _, _, block in pool if block.before is None and block.after is None}
            self._reserved -= sum(block.size for block in unused)
            pool[:] = [entry for entry in pool if entry[2] not in unused]


def _free(block: _CachedBlock) -> int:
    """Return a block to its pool, merged with its free neighbours. Gives the size that it had."""
    pool, size, before, after = block.pool, block.size, block.before, block.after
    if before is not None and before.is_free:
        del pool[bisect_left(pool, (before.size, before.address))]
        block.address, block.size, block.before = before.address, block.size + before.size, before.before
        if block.before is not None:
            block.before.after = block
    if after is not None and after.is_free:
        del pool[bisect_left(pool, (after.size, after.address))]
        block.size, block.after = block.size + after.size, after.after
        if block.after is not None:
            block.after.before = block
    block.is_free = True
    insort(pool, (block.size, block.address, block))
    return size


def _until_settled(
    allocator: _CachingAllocator, residents: Sequence[Allocation], events: Sequence[LogEvent], most_steps: int
) -> tuple[dict[int, int], dict[int, int]]:
    """Repeat the step until the layout stays the same. Returns the last one's blocks at its start, and its changes."""
    allocator.run(residents)
    allocator.run(events)
    for _ in range(most_steps - 1):
        layout, at_start = allocator.layout(), allocator.sizes()
        changes = allocator.run(events)
        if allocator.layout() == layout:
            break
    return at_start, changes


def _peak(at_start: dict[int, int], changes: dict[int, int]) -> int:
    return max(accumulate(changes.values(), initial=sum(at_start.values())))
