"""How a job spreads over ranks and batches, and a rank that holds whole weights and gradients."""

import itertools
from dataclasses import dataclass, field

from msgspec import structs

from lightning_gpuprof.estimation.events import (
    OF_JOB,
    OF_LATER_BATCHES,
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


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    """The keywords of `estimate` that say so."""

    accumulate: int = 1
    shards: int = 1
    replicas: int = 1
    zero: int = 3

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
    """Goes through the traced passes, and lets a subclass add to them at each landmark.

    Attributes:
        gradients: The allocations that hold gradients from the first step until the update.
    """

    def __init__(self, passes: TracedPasses, parallelism: Parallelism) -> None:
        self.gradients: list[Allocation] = []
        self._passes, self._parallelism = passes, parallelism
        self._events: list[LogEvent] = []
        self._numbers = itertools.count(OF_JOB)  # for allocations and tickets
        self._is_first = self._is_last = True

    def residents(self) -> list[Allocation]:
        return self._passes.residents

    def step(
        self, forward: list[LogEvent], backward: list[LogEvent], *, is_first: bool, is_last: bool
    ) -> list[LogEvent]:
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
        """Where ranks with whole weights have each updated a part of them, they then exchange those parts."""
        self._events = list(optimizer_step)
        shards = self._parallelism.shards
        trained_bytes = sum(weight.stored_bytes for weight in self._passes.weights if weight.trainable)
        if shards > 1 and trained_bytes and not self._parallelism.splits_weights:
            self._events.append(StreamWait(self._launch("all_gather", trained_bytes, shards, after=self._signal())))
        return self._events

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

    def _signal(self) -> int:
        signal = StreamRecord(next(self._numbers))
        self._events.append(signal)
        return signal.ticket

    def _launch(self, name: str, size: int, ranks: int, *, after: int, stride: int = 1) -> int:
        """Gives the ticket to wait for."""
        collective = CollectiveLaunch(name, size, ranks, stride, after, next(self._numbers))
        self._events.append(collective)
        return collective.ticket


@dataclass(eq=False)
class _Bucket:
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
        self._tickets: dict[_Bucket, int] = {}
        self._bucket_memory = [Allocation(next(self._numbers), bucket.size) for bucket in self._buckets]

    def residents(self) -> list[Allocation]:
        return [*super().residents(), *self._bucket_memory]

    def _backward_of_this_step(self, backward: list[LogEvent]) -> list[LogEvent]:
        """A later batch makes its gradients beside those of the first, which it then adds them to."""
        if self._is_first:
            return backward
        return [
            structs.replace(event, identity=OF_LATER_BATCHES + event.identity)
            if type(event) is Allocation and event.identity in self._identities
            else event
            for event in backward
        ]

    def _on_gradient(self, gradient: GradientReady) -> None:
        if gradient.identity is None:
            return
        size = self._passes.weights[gradient.weight].stored_bytes
        if not self._is_first:
            self._events += [BufferCopy("aten::add_", 3 * size), Free(OF_LATER_BATCHES + gradient.identity)]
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
                StreamWait(self._tickets[bucket]),
                BufferCopy("aten::copy_", 2 * bucket.size, len(bucket.weights)),
            ]

    def _average(self, bucket: _Bucket) -> None:
        if bucket not in self._tickets:
            ranks = self._parallelism.ranks
            self._tickets[bucket] = self._launch("all_reduce", bucket.size, ranks, after=self._signal())


def _buckets(weights: list[TracedWeight], ready: list[GradientReady]) -> list[_Bucket]:
    """After its first step, DDP fills them in the order in which the gradients are complete. Sparse ones get none."""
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
