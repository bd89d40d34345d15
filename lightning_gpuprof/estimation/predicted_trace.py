"""Turning the trace of a fake step into that of a real one, so that the same analysis serves both.

The fake trace has the layers, the operators and the autograd nodes. The log adds allocations, and the clock adds
kernels and gives everything its predicted time.
"""

from collections.abc import Sequence
from copy import copy

from msgspec import structs

from lightning_gpuprof.estimation.clock import StepClock
from lightning_gpuprof.estimation.events import Allocation, Free, LogEvent, TraceMarker
from lightning_gpuprof.estimation.step_log import MARK
from lightning_gpuprof.schema.memory import Block
from lightning_gpuprof.schema.trace import Kind, Span, Trace


def filled_in(fake: Trace, events: Sequence[LogEvent], changes: Sequence[int], clock: StepClock | None) -> Trace:
    """A copy of the trace with the events in the place of their marks. `changes` has each one's bytes."""
    threads = {thread: list(map(copy, spans)) for thread, spans in fake.threads.items()}
    spans = [span for thread in threads.values() for span in thread]
    places = _places(events, {span.name for span in spans})
    allocations: list[Span] = []
    now = 0
    for span, is_start in _edges(spans):
        now += 1
        if not is_start:
            span.end = now
            continue
        span.start = now
        for index in places.get(span.name, ()):
            event = events[index]
            if isinstance(event, Allocation | Free):
                if changes[index]:
                    now += 1
                    allocations.append(Span(Kind.ALLOCATION, "", now, now, changes[index], block=Block(event.identity)))
            elif clock is not None:
                clock.host = now
                clock.run(event)
                now = clock.host
    main = max(threads, key=lambda thread: len(threads[thread]))
    threads[main] = [span for span in threads[main] if not span.name.startswith(MARK)] + allocations
    threads[main] += clock.spans if clock else []
    return structs.replace(fake, threads=threads, activities=clock.activities if clock else [])


def _places(events: Sequence[LogEvent], recorded: set[str]) -> dict[str, range]:
    """The indices of the events by the name of the last recorded mark before them, or else of the first."""
    logged = [(index, f"{MARK}{event.number}") for index, event in enumerate(events) if type(event) is TraceMarker]
    marks = [(index, name) for index, name in logged if name in recorded]
    starts = [0, *(index for index, _ in marks[1:]), len(events)]
    return {name: range(starts[position], starts[position + 1]) for position, (_, name) in enumerate(marks)}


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
