"""The ``events`` timer: a CUDA event at each edge of a range, and one synchronisation when the step has ended."""

import threading
from collections.abc import Hashable
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from lightning_gpuprof.capture.timers.base import WeightGradients
from lightning_gpuprof.capture.timers.range_timer import CountingTimer
from lightning_gpuprof.schema.records import Note, Step
from lightning_gpuprof.schema.trace import Activity, Kind, Span

_MEANING = Note(
    "event-times",
    "Times are those between CUDA events on the step's stream. They include the gaps in which the GPU waited for "
    "the host, which profiling widens, so short layers read high. Collectives, copies and other streams are not "
    "timed apart: a wait for them counts where it happened.",
)


class _Edge(NamedTuple):
    host_ns: int
    thread: Hashable
    event: Any


class EventTimer(CountingTimer):
    name = "events"

    def __init__(self, device: torch.device, notes: tuple[Note, ...] = ()) -> None:
        super().__init__(device, (*notes, _MEANING))
        self._device = device
        self._edges: list[_Edge] = []
        self._spare: list[Any] = []
        self._lock = threading.Lock()  # so that the list has the stream's order

    def start(self, step: int) -> None:
        self._edges = []
        self._stream = torch.cuda.current_stream(self._device)  # only events of one stream are in order
        super().start(step)

    def _edge(self) -> int:
        with self._lock:
            now = super()._edge()
            if not torch.cuda.is_current_stream_capturing():  # an event would spoil the user's CUDA graph
                event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
                event.record(self._stream)
                self._edges.append(_Edge(now, threading.get_ident(), event))
        return now

    def reduce(self, weight_gradients: WeightGradients) -> Step:
        """The time from each edge to the next becomes a piece of work, launched right after the first of the two."""
        edges, self._edges = self._edges, []
        edges[-1].event.synchronize()
        trace, start = self._trace, 0
        for number, (edge, following) in enumerate(pairwise(edges)):
            end = start + max(0, round(edge.event.elapsed_time(following.event) * 1e6))
            trace.activities.append(Activity("", start, end, number))
            trace.threads[edge.thread].append(Span(Kind.LAUNCH, "", edge.host_ns + 1, edge.host_ns + 1, number))
            start = end
        self._spare += [edge.event for edge in edges]
        step = super().reduce(weight_gradients)
        step.elapsed_ns = start  # from the first event to the last
        for table in (step.layers, step.ranges):
            for rows in table.values():
                for work in rows.values():
                    work.kernels = 0
        return step
