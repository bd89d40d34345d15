"""Turning the trace of a fake step into that of a real one, so that the same analysis serves both.

The fake trace has the layers, the operators and the autograd nodes. The log adds allocations, and kernels with
predicted durations. The host's clock is predicted too: it moves on for each operator, and waits where the GPU makes it.
"""

from collections import deque
from collections.abc import Iterable, Sequence

from lightning_gpuprof.estimation.allocator import Event, Replay
from lightning_gpuprof.estimation.kernels import kernels_of
from lightning_gpuprof.estimation.timing import TimeModel
from lightning_gpuprof.schema.fake_call import Operation
from lightning_gpuprof.schema.memory import Block
from lightning_gpuprof.schema.trace import Activity, Kind, Span, Trace

_QUEUE_LENGTH = 1024  # kernels that the driver lets wait before it blocks the host
_READ_BY_THE_HOST = frozenset(
    f"aten::{name}" for name in ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount")
)
_SCALAR_SHARE = 0.2  # an operator that launches nothing takes this much of the host's time for one that does


class Clock:
    """The host and one stream of the GPU, in nanoseconds."""

    def __init__(self, model: TimeModel, tf32: frozenset[str]) -> None:
        self.host = 0
        self.activities: list[Activity] = []
        self._model, self._tf32 = model, tf32
        self._queued: deque[int] = deque([0], maxlen=_QUEUE_LENGTH)  # when each of the latest kernels ends
        self._durations: dict[Operation, list[tuple[str, int, str]]] = {}

    @property
    def done(self) -> int:
        return max(self.host, self._queued[-1])

    def run(self, operation: Operation) -> list[Span]:
        """The launches of one operator."""
        if operation not in self._durations:
            self._durations[operation] = self._kernels(operation)
        kernels, launches = self._durations[operation], []
        self.host += round(self._model.host_s * 1e9 * (1 if kernels else _SCALAR_SHARE))
        for name, duration, bound in kernels:
            self.host = max(self.host, self._queued[0]) + 1
            start, correlation = self.done, len(self.activities) + 1
            launches.append(Span(Kind.LAUNCH, "cudaLaunchKernel", self.host, self.host, correlation))
            self.activities.append(Activity(name, start, start + duration, correlation, bound=bound))
            self._queued.append(start + duration)
        if operation.name in _READ_BY_THE_HOST and not operation.on_host:
            waited = Span(Kind.LAUNCH, "cudaStreamSynchronize", self.host + 1, self.done + 1, 0)
            launches.append(waited)
            self.host = waited.end
        return launches

    def _kernels(self, operation: Operation) -> list[tuple[str, int, str]]:
        found = []
        for kernel in kernels_of(operation, self._tf32):
            seconds, bound = self._model.duration(kernel)
            name = f"predicted {kernel.kind.replace('_', ' ')}"
            found += [(name, round(seconds / kernel.launches * 1e9), bound)] * kernel.launches
        return found


def step_time_s(operations: Iterable[Operation], model: TimeModel, tf32: frozenset[str]) -> float:
    clock = Clock(model, tf32)
    for operation in operations:
        clock.run(operation)
    return clock.done / 1e9


def fill_in(trace: Trace, marks: dict[int, Span], events: Sequence[Event], memory: Replay, clock: Clock | None) -> None:
    """Give a trace the events in the place of `marks`, which are keyed by the index of their first event."""
    starts = sorted(marks)
    ends = dict(zip(starts, [*starts[1:], len(events)], strict=False))
    first_events = {id(span): index for index, span in marks.items()}
    spans = [span for thread in trace.threads.values() for span in thread]
    added: list[Span] = []
    now = 0
    for span, is_start in _edges(spans):
        now += 1
        if not is_start:
            span.end = now
            continue
        span.start = now
        first = first_events.get(id(span))
        for index in range(first, ends[first]) if first is not None else ():
            event = events[index]
            if index in memory.changes and not isinstance(event, Operation):
                now += 1
                added.append(Span(Kind.ALLOCATION, "", now, now, memory.changes[index], block=Block(event.identity)))
            elif clock is not None and isinstance(event, Operation):
                clock.host = now
                added += clock.run(event)
                now = clock.host
    main = max(trace.threads, key=lambda thread: len(trace.threads[thread]))
    trace.threads[main] = [span for span in trace.threads[main] if id(span) not in first_events] + added
    trace.activities = clock.activities if clock else []
    trace.allocated_at_start = sum(memory.at_start.values())


def _edges(spans: list[Span]) -> list[tuple[Span, bool]]:
    """Each span as it starts and as it ends, properly nested even where times are equal."""
    edges: list[tuple[Span, bool]] = []
    open_spans: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        while open_spans and open_spans[-1].end < span.end:
            edges.append((open_spans.pop(), False))
        edges.append((span, True))
        open_spans.append(span)
    return edges + [(span, False) for span in reversed(open_spans)]
