"""The allocator's blocks in one step: when each is alive, and what kind of tensor it holds.

Time is counted in moments: moment 0 is the step's start, and moment n follows its nth allocation or free.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from lightning_gpuprof.analysis.attribution.places import Place
from lightning_gpuprof.analysis.attribution.sweep_state import PlacedAllocation
from lightning_gpuprof.schema.memory import STEP_END, STEP_START, KnownTensor, KnownTensors
from lightning_gpuprof.schema.trace import Kind, Span

_PRECEDENCE = ("parameters", "optimizer", "gradients", "saved", "graphs")  # a block of several kinds gets the first


@dataclass(slots=True, eq=False)
class BlockLifetime:
    """One block of the allocator, which is alive from moment `born` until just before `died`."""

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
    """One step's allocations and frees, in order of time.

    Attributes:
        levels: The bytes that are allocated at each moment.
        never: The moment after the last, which is when a block dies that outlives the step.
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
        """The event that led to this moment; for the step's start, the first."""
        return self.events[max(0, moment - 1)]

    def place_at(self, moment: int) -> Place:
        return self.event_at(moment).place

    def summed(self, parts: Iterable[LiveBytes]) -> list[int]:
        """The total of these bytes at each moment."""
        changes = [0] * (self.never + 1)
        for start, end, size in parts:
            if start < end:
                changes[start] += size
                changes[end] -= size
        return list(accumulate(changes[:-1]))

    @cached_property
    def blocks(self) -> list[BlockLifetime]:
        """Every block that the step allocates or frees. A free with no address ends the youngest block of its size."""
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


class TensorInBlock(NamedTuple):
    """The part of a block that is of its kind. The rest is the allocator's rounding, which counts as "other"."""

    live: LiveBytes
    tensor: KnownTensor | None = None


class BlockKinds:
    """Works out what each block holds: parameters, gradients, optimizer state or tensors saved for backward.

    It goes by the addresses of the model's tensors where the trace has them, and else by the block's lifetime.

    Attributes:
        blocks: The history's blocks, and those of known tensors that the step never allocates or frees.
        claims: For each block that has a kind, how much of it is of that kind, and for how long.
        known: The kinds that the trace can tell.
    """

    def __init__(
        self, history: AllocationHistory, known_tensors: Sequence[KnownTensors], marks: Sequence[Span]
    ) -> None:
        self.blocks = list(history.blocks)
        self.claims: dict[BlockLifetime, TensorInBlock] = {}
        self._history = history
        self._times = [event.time for event in history.events]
        self._backward_ends = sorted(span.end for span in marks if span.kind is Kind.PHASE and span.name == "backward")
        self._by_address: dict[int | None, list[BlockLifetime]] = defaultdict(list)
        for block in self.blocks:
            self._by_address[block.address].append(block)
        if self._by_address.keys() == {None}:  # what the step allocates cannot be recognised
            known_tensors = [found for found in known_tensors if found.kind in ("parameters", "optimizer", "graphs")]
        times_by_name = {span.name: span.start for span in marks if span.kind is Kind.NOTE}
        for found in sorted(known_tensors, key=lambda found: _PRECEDENCE.index(found.kind)):
            if found.when in times_by_name or found.when in (STEP_START, STEP_END):
                self._claim_all(found, times_by_name.get(found.when))
        self.known = {found.kind for found in known_tensors}
        self._infer()
        if "parameters" in self.known:  # the model was in sight, so a kind of which nothing was found has no bytes
            self.known.update(_PRECEDENCE)

    def sizes(self, kind: str) -> list[int]:
        """The bytes of a kind at each moment."""
        return self._history.summed(claim.live for block, claim in self.claims.items() if block.kind == kind)

    def _claim_all(self, known_tensors: KnownTensors, time: int | None) -> None:
        """Give their kind to the blocks of these tensors.

        `time` is when they were seen, unless at a step's start or end.
        """
        never = self._history.never
        if time is not None:
            moment = bisect_right(self._times, time)
        else:
            moment = 0 if known_tensors.when == STEP_START else never - 1
        until = self._end_of_backward(time) if known_tensors.kind == "saved" and time is not None else never
        for tensor in known_tensors.tensors:
            block = self._block_at(tensor, moment)
            if block.kind in ("other", known_tensors.kind):
                block.kind = known_tensors.kind
                live = LiveBytes(block.born, min(block.died, until), min(tensor.bytes, block.size))
                self.claims[block] = TensorInBlock(live, tensor)

    def _end_of_backward(self, time: int) -> int:
        """The first moment after the backward that follows. What the user keeps beyond it is no longer saved."""
        following = bisect_left(self._backward_ends, time)
        if following == len(self._backward_ends):
            return self._history.never
        return bisect_right(self._times, self._backward_ends[following]) + 1

    def _block_at(self, tensor: KnownTensor, moment: int) -> BlockLifetime:
        """The block that had the tensor's address at that moment. One that no event shows is added."""
        same_address = self._by_address[tensor.address]
        for block in same_address:
            if block.born <= moment < block.died:
                return block
        born = max((block.died for block in same_address if block.died <= moment), default=0)
        died = min((block.born for block in same_address if block.born > moment), default=self._history.never)
        block = BlockLifetime(tensor.bytes, born=born, died=died, address=tensor.address)
        same_address.append(block)
        self.blocks.append(block)
        return block

    def _infer(self) -> None:
        inferred = set()
        for block in self.blocks:
            if block.kind == "other" and (kind := self._by_lifetime(block)) is not None:
                block.kind = kind
                inferred.add(kind)
                self.claims[block] = TensorInBlock(LiveBytes(block.born, block.died, block.size))
        self.known |= inferred

    def _by_lifetime(self, block: BlockLifetime) -> str | None:
        """Guess a block's kind: backward frees the saved tensors that forward made, and leaves gradients behind."""
        if self._history.dies_in(block, "backward"):
            savers = ("recompute",) if "saved" in self.known else ("recompute", "forward")
            return "saved" if block.is_from(*savers) else None
        is_left_behind = block.is_from("backward") and not self._history.dies_in(block, "recompute")
        return "gradients" if is_left_behind and "gradients" not in self.known else None
