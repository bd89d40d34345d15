"""Replaying a step's allocations by the rules of torch's CUDA caching allocator, with its default settings."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from msgspec import Struct

from lightning_gpuprof.estimation.events import Derived, Landmark
from lightning_gpuprof.schema.fake_call import Operation

_MIB = 2**20
_ALIGNMENT = 512
_LARGEST_SMALL = _MIB
_STEPS = 3  # the second has the optimizer's state throughout, and the third starts from the second's free blocks


class Allocation(Struct, gc=False):
    identity: int
    size: int
    stream: str = ""  # each stream has its own cache
    once: bool = False  # it is made only if it is not alive yet


class Free(Struct, gc=False):
    identity: int


Event = Allocation | Free | Operation | Landmark | Derived


class Replay(NamedTuple):
    """Memory in a step in steady state."""

    at_start: dict[int, int]  # the bytes of each allocation that is alive then, by identity
    changes: dict[int, int]  # the bytes allocated or, if negative, freed, by the index of the event
    peak_bytes: int
    reserved_bytes: int  # the most in any step


@dataclass(slots=True, eq=False)
class _Block:
    pool: list[tuple[int, int, "_Block"]]  # the free blocks that it may join, as (size, address, block) in order
    address: int
    size: int
    is_free: bool = False
    before: "_Block | None" = None  # its neighbours in the segment
    after: "_Block | None" = None


class _OutOfMemory(Exception):
    pass


class _CachingAllocator:
    def __init__(self, capacity: float) -> None:
        self.most_reserved = 0
        self._capacity, self._reserved, self._next_address = capacity, 0, 0
        self._pools: dict[tuple[str, bool], list[tuple[int, int, _Block]]] = {}
        self._blocks: dict[int, _Block] = {}

    def allocate(self, allocation: Allocation) -> int:
        """The size of the block that it gets, which is what torch counts as allocated."""
        size = _rounded_up(allocation.size, _ALIGNMENT)
        is_small = size <= _LARGEST_SMALL
        pool = self._pools.setdefault((allocation.stream, is_small), [])
        best = bisect_left(pool, (size,))
        block = pool.pop(best)[2] if best < len(pool) else self._new_segment(pool, size)
        block.is_free = False
        rest = block.size - size
        if rest >= _ALIGNMENT if is_small else rest > _LARGEST_SMALL:
            remainder = _Block(pool, block.address + size, rest, is_free=True, before=block, after=block.after)
            if block.after is not None:
                block.after.before = remainder
            block.size, block.after = size, remainder
            insort(pool, (rest, remainder.address, remainder))
        self._blocks[allocation.identity] = block
        return block.size

    def free(self, identity: int) -> None:
        block = self._blocks.pop(identity)
        if block.before is not None and block.before.is_free:
            block = _joined(_taken(block.before), block)
        if block.after is not None and block.after.is_free:
            block = _joined(block, _taken(block.after))
        block.is_free = True
        insort(block.pool, (block.size, block.address, block))

    def _new_segment(self, pool: list[tuple[int, int, _Block]], size: int) -> _Block:
        is_shared = _LARGEST_SMALL < size < 10 * _MIB  # several blocks of a middling size share a segment
        size = 20 * _MIB if is_shared else _rounded_up(size, 2 * _MIB)
        if self._reserved + size > self._capacity:
            self._release_unused_segments()
        if self._reserved + size > self._capacity:
            raise _OutOfMemory
        self._reserved += size
        self.most_reserved = max(self.most_reserved, self._reserved)
        self._next_address += size
        return _Block(pool, self._next_address - size, size)

    def _release_unused_segments(self) -> None:
        for pool in self._pools.values():
            unused = {block for _, _, block in pool if block.before is None and block.after is None}
            self._reserved -= sum(block.size for block in unused)
            pool[:] = [entry for entry in pool if entry[2] not in unused]


def _taken(block: _Block) -> _Block:
    del block.pool[bisect_left(block.pool, (block.size, block.address))]
    return block


def _joined(first: _Block, second: _Block) -> _Block:
    first.size += second.size
    first.after = second.after
    if second.after is not None:
        second.after.before = first
    return first


def _rounded_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def replay(residents: Sequence[Allocation], events: Sequence[Event], capacity: int) -> Replay:
    """A step that cannot keep within `capacity` is replayed without a limit, so its reserved bytes exceed that."""
    try:
        return _replay(residents, events, _CachingAllocator(capacity))
    except _OutOfMemory:
        return _replay(residents, events, _CachingAllocator(inf))


def fits(residents: Sequence[Allocation], events: Sequence[Event], capacity: int) -> bool:
    try:
        _replay(residents, events, _CachingAllocator(capacity))
    except _OutOfMemory:
        return False
    return True


def exact_sizes(residents: Sequence[Allocation], events: Sequence[Event]) -> Replay:
    """With no device there is no allocator to follow: each tensor takes its own bytes."""
    return _replay(residents, events, None)


def _replay(residents: Sequence[Allocation], events: Sequence[Event], allocator: _CachingAllocator | None) -> Replay:
    alive: dict[int, int] = {}

    def allocate(allocation: Allocation) -> int:
        size = alive[allocation.identity] = allocator.allocate(allocation) if allocator else allocation.size
        return size

    def free(identity: int) -> int:
        if allocator is not None:
            allocator.free(identity)
        return alive.pop(identity)

    for allocation in residents:
        if allocation.size:
            allocate(allocation)
    for _ in range(_STEPS):
        at_start, changes = dict(alive), {}
        for index, event in enumerate(events):
            if type(event) is Free:
                if event.identity in alive:
                    changes[index] = -free(event.identity)
            elif type(event) is Allocation and event.size and not (event.once and event.identity in alive):
                replaced = free(event.identity) if event.identity in alive else 0  # what the last step left behind
                changes[index] = allocate(event) - replaced
    level = peak = sum(at_start.values())
    for change in changes.values():
        level += change
        peak = max(peak, level)
    return Replay(at_start, changes, peak, allocator.most_reserved if allocator else peak)
