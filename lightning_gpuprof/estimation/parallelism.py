"""What one rank does around forward and backward under gradient accumulation, DDP, ZeRO and FSDP.

A schedule walks through the traced passes, and adds allocations, copies, collectives and waits in the order in which
torch would issue them. The sharded schedules follow ``fully_shard``: each repeated block is a unit that is gathered and
reduced as one, and all other weights make up the root unit.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import structs

from lightning_gpuprof.estimation.events import (
    JOB_IDS,
    LATER_BATCH_IDS,
    Allocation,
    BackwardStart,
    BlockBoundary,
    BufferCopy,
    CollectiveLaunch,
    Free,
    GradientReady,
    LogEvent,
    StreamRecord,
    StreamWait,
    TracedPasses,
    TracedWeight,
)

_FIRST_BUCKET_BYTES, _BUCKET_BYTES = 2**20, 25 * 2**20  # DDP's defaults
_Unit = int | None  # a block's index, or the root
_ROOT = None
# The host time that ``fully_shard`` takes for a unit and for each of its weights, in units of one plain operator.
# Both were timed side by side on tiny layers, under a fake process group.
_TO_GATHER, _TO_GATHER_EACH = 70, 2
_TO_REDUCE, _TO_REDUCE_EACH = 25, 1


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    """How a job spreads over ranks and batches. The counts are the keywords of `estimate`."""

    accumulate: int = 1
    shards: int = 1
    replicas: int = 1
    zero: int = 3
    master_weights: bool = False  # ZeRO 1 or 2 updates a float32 copy of this rank's part, as in DeepSpeed

    @property
    def ranks(self) -> int:
        return self.shards * self.replicas

    @property
    def splits_gradients(self) -> bool:
        return self.shards > 1 and self.zero >= 2

    @property
    def splits_weights(self) -> bool:
        return self.shards > 1 and self.zero == 3


class RankSchedule:
    """Walks through the traced passes. A subclass adds its events at block boundaries and finished gradients.

    Attributes:
        gradients: The allocations that hold gradients from the first step until the update.
    """

    def __init__(self, passes: TracedPasses, parallelism: Parallelism) -> None:
        self.gradients: list[Allocation] = []
        self._passes, self._parallelism = passes, parallelism
        self._trained = [weight for weight in passes.weights if weight.trainable]
        self._events: list[LogEvent] = []
        self._numbers = itertools.count(JOB_IDS)  # for allocations and CUDA events
        self._is_first = self._is_last = True

    def residents(self) -> list[Allocation]:
        """The allocations that this rank holds throughout. ZeRO may update a copy of its part of the weights."""
        if self._parallelism.master_weights:
            size = sum(map(self._master_shard, self._trained))
        elif self._parallelism.splits_gradients:
            size = sum(map(self._stored_shard, self._trained))
        else:
            return self._passes.residents
        return [*self._passes.residents, Allocation(next(self._numbers), size)]

    def step(
        self, forward: list[LogEvent], backward: list[LogEvent], *, is_first: bool, is_last: bool
    ) -> list[LogEvent]:
        """The events of one batch. The flags say whether it is the first and the last of its update."""
        self._is_first, self._is_last = is_first, is_last
        events = self._events = []
        self._begin_forward()
        for event in forward:
            if type(event) is BlockBoundary:
                self._in_forward(event)
            else:
                events.append(event)
        events.append(BackwardStart())
        self._begin_backward()
        for event in self._backward_of_this_step(backward):
            if type(event) is BlockBoundary:
                self._in_backward(event)
            elif type(event) is GradientReady:
                self._on_gradient(event)
            else:
                events.append(event)
        self._end_backward()
        return events

    def update(self, optimizer_step: list[LogEvent]) -> list[LogEvent]:
        """The events of the update. Under ZeRO 1 and 2 each rank updates its part of the weights, and gathers all."""
        self._events = []
        master_gradients = self._cast_gradients() if self._parallelism.master_weights else None
        self._events += optimizer_step
        self._free(master_gradients)
        shards = self._parallelism.shards
        trained_bytes = sum(weight.stored_bytes for weight in self._trained)
        if shards > 1 and trained_bytes and not self._parallelism.splits_weights:
            self._events.append(
                StreamWait(self._launch("all_gather", trained_bytes, shards, after=self._record_event()))
            )
        return self._events

    def _cast_gradients(self) -> Allocation:
        """Copy this rank's part of the gradients into one buffer for the master weights, and free the originals."""
        cast = self._allocate(sum(map(self._master_shard, self._trained)))
        self._events.append(BufferCopy("aten::copy_", sum(map(self._stored_shard, self._trained)) + cast.size))
        for gradient in self.gradients:
            self._free(gradient)
        return cast

    def _stored_shard(self, weight: TracedWeight) -> int:
        return weight.shard(weight.stored_bytes, self._parallelism.shards)

    def _master_shard(self, weight: TracedWeight) -> int:
        return weight.shard(weight.master_bytes, self._parallelism.shards)

    def _backward_of_this_step(self, backward: list[LogEvent]) -> list[LogEvent]:
        return backward

    def _begin_forward(self) -> None: ...

    def _in_forward(self, boundary: BlockBoundary) -> None: ...

    def _begin_backward(self) -> None: ...

    def _in_backward(self, boundary: BlockBoundary) -> None: ...

    def _on_gradient(self, gradient: GradientReady) -> None: ...

    def _end_backward(self) -> None: ...

    def _allocate(self, size: int, stream: str = "") -> Allocation:
        allocation = Allocation(next(self._numbers), size, stream)
        self._events.append(allocation)
        return allocation

    def _free(self, allocation: Allocation | None) -> None:
        if allocation is not None:
            self._events.append(Free(allocation.identity))

    def _record_event(self) -> int:
        record = StreamRecord(next(self._numbers))
        self._events.append(record)
        return record.cuda_event

    def _launch(self, name: str, size: int, ranks: int, *, after: int, stride: int = 1) -> int:
        """Launch a collective, and return the CUDA event that completes with it."""
        collective = CollectiveLaunch(name, size, ranks, stride, after, next(self._numbers))
        self._events.append(collective)
        return collective.cuda_event


@dataclass(eq=False)
class _Bucket:
    """The weights, by index, whose gradients DDP averages in one all-reduce."""

    weights: list[int] = field(default_factory=list)
    size: int = 0


class DdpSchedule(RankSchedule):
    """One GPU alone, or a rank of DDP, which averages the gradients in buckets during an update's last backward."""

    def __init__(self, passes: TracedPasses, parallelism: Parallelism) -> None:
        super().__init__(passes, parallelism)
        ready = [event for event in passes.backward if type(event) is GradientReady]
        self._identities = {event.identity for event in ready}
        self.gradients = [
            event for event in passes.backward if type(event) is Allocation and event.identity in self._identities
        ]
        self._buckets = _buckets(passes.weights, ready) if parallelism.ranks > 1 else []
        self._bucket_ended_by = {bucket.weights[-1]: bucket for bucket in self._buckets}
        self._cuda_events: dict[_Bucket, int] = {}
        self._bucket_memory = [Allocation(next(self._numbers), bucket.size) for bucket in self._buckets]

    def residents(self) -> list[Allocation]:
        return [*super().residents(), *self._bucket_memory]

    def _backward_of_this_step(self, backward: list[LogEvent]) -> list[LogEvent]:
        """A later batch allocates its gradients beside those of the first, and then adds them to those."""
        if self._is_first:
            return backward
        return [
            structs.replace(event, identity=LATER_BATCH_IDS + event.identity)
            if type(event) is Allocation and event.identity in self._identities
            else event
            for event in backward
        ]

    def _on_gradient(self, gradient: GradientReady) -> None:
        if gradient.identity is None:
            return
        size = self._passes.weights[gradient.weight].stored_bytes
        if not self._is_first:
            self._events += [BufferCopy("aten::add_", 3 * size), Free(LATER_BATCH_IDS + gradient.identity)]
        if self._is_last and self._buckets:
            self._events.append(BufferCopy("aten::copy_", 2 * size))
            if (bucket := self._bucket_ended_by.get(gradient.weight)) is not None:
                self._average(bucket)

    def _end_backward(self) -> None:
        if not self._is_last:
            return
        for bucket in self._buckets:
            self._average(bucket)  # if a weight of it got no gradient
        for bucket in self._buckets:
            self._events += [
                StreamWait(self._cuda_events[bucket]),
                BufferCopy("aten::copy_", 2 * bucket.size, len(bucket.weights)),
            ]

    def _average(self, bucket: _Bucket) -> None:
        if bucket not in self._cuda_events:
            ranks = self._parallelism.ranks
            self._cuda_events[bucket] = self._launch("all_reduce", bucket.size, ranks, after=self._record_event())


def _buckets(weights: list[TracedWeight], ready: list[GradientReady]) -> list[_Bucket]:
    """Fill the buckets as DDP does after its first step, in the order in which the dense gradients finish."""
    trainable = [index for index, weight in enumerate(weights) if weight.trainable]
    sparse = {gradient.weight for gradient in ready if gradient.identity is None}
    in_order = dict.fromkeys([*(gradient.weight for gradient in ready), *trainable])
    dense = [index for index in in_order if index not in sparse]
    buckets = [_Bucket()]
    for index in dense:
        if buckets[-1].size >= (_FIRST_BUCKET_BYTES if len(buckets) == 1 else _BUCKET_BYTES):
            buckets.append(_Bucket())
        buckets[-1].weights.append(index)
        buckets[-1].size += weights[index].stored_bytes
    return buckets if dense else []


class _InFlight(NamedTuple):
    """A collective that was launched, with its full-size buffer."""

    buffer: Allocation
    cuda_event: int


class Zero2Schedule(RankSchedule):
    """ZeRO-2. As a unit's backward ends, its gradients are copied into one buffer and reduce-scattered."""

    def __init__(self, passes: TracedPasses, parallelism: Parallelism) -> None:
        super().__init__(passes, parallelism)
        self._shards = parallelism.shards
        self._complete: dict[_Unit, list[GradientReady]] = defaultdict(list)
        self._has_shards: set[int] = set()  # the weights whose gradient this rank holds a part of
        self._current: _Unit = _ROOT  # the unit whose backward is running
        self._reduction: _InFlight | None = None  # only the latest keeps its buffer
        self._averaging: list[int] = []  # the CUDA events of the all-reduces between replicas
        self._added: list[Allocation] = []  # their results in a later batch, which stay until backward ends

    def _on_gradient(self, gradient: GradientReady) -> None:
        self._complete[self._passes.weights[gradient.weight].block].append(gradient)

    def _in_backward(self, boundary: BlockBoundary) -> None:
        """Follow which block's backward is running. Under checkpointing a boundary can come twice, or be missing."""
        is_current = boundary.block == self._current
        if boundary.starts and not is_current:
            self._leave_current()
            self._current = boundary.block
            self._enter(boundary.block)
        elif is_current and not boundary.starts:
            self._leave_current()

    def _end_backward(self) -> None:
        self._leave_current()
        self._leave(_ROOT)
        for unit in list(self._complete):  # blocks whose weights were also used outside them
            self._reduce(unit)
        self._end_reduction()
        self._events += map(StreamWait, self._averaging)
        self._events += [Free(result.identity) for result in self._added]
        self._averaging, self._added = [], []

    def _enter(self, block: int) -> None: ...

    def _leave(self, unit: _Unit) -> None:
        self._reduce(unit)

    def _leave_current(self) -> None:
        if self._current is not _ROOT:
            self._leave(self._current)
        self._current = _ROOT

    def _reduce(self, unit: _Unit) -> None:
        """Reduce-scatter the unit's finished gradients, and then average this rank's part over the replicas."""
        gradients = self._complete.pop(unit, None)
        if not gradients:
            return
        self._end_reduction()
        weights = [self._passes.weights[gradient.weight] for gradient in gradients]
        own_bytes = sum(map(self._stored_shard, weights))
        buffer = self._allocate(self._shards * own_bytes)
        read_bytes = sum(weight.gathered_bytes for weight in weights)
        host_operators = _TO_REDUCE + _TO_REDUCE_EACH * len(weights)
        self._events.append(BufferCopy("aten::_chunk_cat", read_bytes + buffer.size, host_operators))
        self._events += [Free(gradient.identity) for gradient in gradients if gradient.identity is not None]
        own = self._allocate(own_bytes, "reduce-scatter")
        cuda_event = self._launch("reduce_scatter", buffer.size, self._shards, after=self._record_event())
        self._reduction = _InFlight(buffer, cuda_event)
        if (replicas := self._parallelism.replicas) > 1:
            self._averaging.append(
                self._launch("all_reduce", own_bytes, replicas, after=cuda_event, stride=self._shards)
            )
        if any(gradient.weight not in self._has_shards for gradient in gradients):
            self._has_shards.update(gradient.weight for gradient in gradients)
            self.gradients.append(own)
        elif replicas > 1:
            self._added.append(own)
        else:
            self._free(own)

    def _end_reduction(self) -> None:
        if self._reduction is not None:
            self._events.append(StreamWait(self._reduction.cuda_event))
            self._free(self._reduction.buffer)
        self._reduction = None


class FsdpSchedule(Zero2Schedule):
    """ZeRO-3, or FSDP. A block is gathered for each pass, while the one before it runs. The root stays gathered."""

    def __init__(self, passes: TracedPasses, parallelism: Parallelism) -> None:
        super().__init__(passes, parallelism)
        self._weights_of: dict[_Unit, list[TracedWeight]] = defaultdict(list)
        for weight in passes.weights:
            self._weights_of[weight.block].append(weight)
        self._gathered: dict[_Unit, list[Allocation]] = {}
        self._prefetched: dict[_Unit, _InFlight] = {}
        self._forward_order: list[int] = []
        self._last_buffer: Allocation | None = None  # forward keeps it, so that the next all-gather overlaps its copy
        self._copied_out = 0  # the CUDA event of the latest copy out of a buffer
        self._may_gather = 0  # the CUDA event that the next all-gather waits for

    def residents(self) -> list[Allocation]:
        shards = {
            weight.identity: Allocation(weight.identity, self._stored_shard(weight), first_size=weight.stored_bytes)
            for weight in self._passes.weights
        }
        return [shards.get(each.identity, each) for each in self._passes.residents]

    def _begin_forward(self) -> None:
        self._forward_order = []
        self._copied_out = self._may_gather = self._record_event()
        self._gather_in_forward(_ROOT)

    def _in_forward(self, boundary: BlockBoundary) -> None:
        if boundary.starts:
            self._gather_in_forward(boundary.block)
        else:
            self._reshard(boundary.block)
            self._forward_order.append(boundary.block)

    def _gather_in_forward(self, unit: _Unit) -> None:
        """Forward needs no prefetch: the host runs ahead, and the all-gather waits only for a buffer to be free."""
        if not self._weights_of[unit] or unit in self._gathered:
            return
        gathering = self._all_gather(unit)
        self._free(self._last_buffer)
        self._last_buffer, self._may_gather = gathering.buffer, self._copied_out
        self._copy_out(unit, gathering)

    def _begin_backward(self) -> None:
        self._free(self._last_buffer)
        self._last_buffer, self._may_gather = None, self._copied_out
        self._prefetch()

    def _enter(self, block: int) -> None:
        if self._weights_of[block]:
            gathering = self._prefetched.pop(block, None) or self._all_gather(block)
            self._copy_out(block, gathering)
            self._free(gathering.buffer)
            self._may_gather = self._copied_out
        if block in self._forward_order:  # backward is now past its last call, and past all that came after that
            last_call = max(position for position, other in enumerate(self._forward_order) if other == block)
            del self._forward_order[last_call:]
        self._prefetch()

    def _leave(self, unit: _Unit) -> None:
        self._reshard(unit)
        super()._leave(unit)

    def _end_backward(self) -> None:
        super()._end_backward()
        while self._prefetched:  # blocks that were gathered in vain, as backward did not reach them
            _, gathering = self._prefetched.popitem()
            self._events.append(StreamWait(gathering.cuda_event))
            self._free(gathering.buffer)

    def _prefetch(self) -> None:
        """Gather the block that backward is expected to reach next."""
        if not self._forward_order:
            return
        block = self._forward_order[-1]
        if self._weights_of[block] and block not in self._prefetched and block not in self._gathered:
            self._prefetched[block] = self._all_gather(block)

    def _all_gather(self, unit: _Unit) -> _InFlight:
        weights = self._weights_of[unit]
        own_bytes = sum(weight.shard(weight.gathered_bytes, self._shards) for weight in weights)
        is_cast = any(weight.gathered_bytes != weight.stored_bytes for weight in weights)
        cast = self._allocate(own_bytes, "all-gather") if is_cast else None
        buffer = self._allocate(self._shards * own_bytes, "all-gather")
        self._free(cast)
        return _InFlight(buffer, self._launch("all_gather", buffer.size, self._shards, after=self._may_gather))

    def _copy_out(self, unit: _Unit, gathering: _InFlight) -> None:
        """Wait for an all-gather, and copy each weight out of its buffer into a tensor of its own."""
        sizes = [self._shards * weight.shard(weight.gathered_bytes, self._shards) for weight in self._weights_of[unit]]
        self._gathered[unit] = [self._allocate(size) for size in sizes]
        host_operators = _TO_GATHER + _TO_GATHER_EACH * len(sizes)
        copy = BufferCopy("aten::split_with_sizes_copy", 2 * gathering.buffer.size, host_operators)
        self._events += [StreamWait(gathering.cuda_event), copy]
        self._copied_out = self._record_event()

    def _reshard(self, unit: _Unit) -> None:
        for allocation in self._gathered.pop(unit, ()):
            self._free(allocation)
