"""The blocks of one step, each with its lifetime.

Time is counted in moments: moment 0 is the step's start, and moment n follows its nth event.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from lightning_gpuprof.analysis.attribution.places import Place
from lightning_gpuprof.analysis.attribution.sweep_state import PlacedAllocation


@dataclass(slots=True, eq=False)
class BlockLifetime:
    """A block, alive from moment `born` until just before `died`."""

    size: int
    born: int
    died: int
    address: int | None
    origin: PlacedAllocation | None = None  # None if it is older than the step
    kind: str = "other"

    def is_from(self, *phases: str) -> bool:
        return self.origin is not None and self.origin.place.phase in phases


class LiveBytes(NamedTuple):
    """Bytes that count from moment `start` until just before `end`."""

    start: int
    end: int
    size: int


class AllocationHistory:
    """One step's events in order of time.

    Attributes:
        levels: The bytes allocated at each moment.
        never: The moment at which a block dies that outlives the step.
    """

    def __init__(self, events: list[PlacedAllocation], allocated_at_start: int) -> None:
        self.events = events
        self.never = len(events) + 1
        level = allocated_at_start
        self.levels = [level]
        for event in events:  # the allocator's own total also has what threads that are not recorded allocate
            total = event.block.allocated_bytes if event.block else None
            level = level + event.size if total is None else total
            self.levels.append(level)

    def event_at(self, moment: int) -> PlacedAllocation:
        return self.events[max(0, moment - 1)]

    def place_at(self, moment: int) -> Place:
        return self.event_at(moment).place

    def summed(self, stretches: Iterable[LiveBytes]) -> list[int]:
        """Their bytes at each moment."""
        changes = [0] * (self.never + 1)
        for start, end, size in stretches:
            if start < end:
                changes[start] += size
                changes[end] -= size
        return list(accumulate(changes[:-1]))

    @cached_property
    def blocks(self) -> list[BlockLifetime]:
        """All that the step allocates or frees. A free with no address ends the youngest block of its size."""
        blocks = []
        alive: dict[int, dict[int, BlockLifetime]] = defaultdict(dict)  # by size, then by address
        for moment, event in enumerate(self.events, 1):
            address = event.block.address if event.block else None
            if event.size > 0:
                block = BlockLifetime(event.size, born=moment, died=self.never, address=address, origin=event)
                alive[event.size][-moment if address is None else address] = block
                blocks.append(block)
            elif event.size < 0:
                same_size = alive[-event.size]
                if address is None and same_size:
                    same_size.popitem()[1].died = moment
                elif address in same_size:
                    same_size.pop(address).died = moment
                else:
                    blocks.append(BlockLifetime(-event.size, born=0, died=moment, address=address))
        return blocks

    def dies_in(self, block: BlockLifetime, *phases: str) -> bool:
        return block.died < self.never and self.place_at(block.died).phase in phases
