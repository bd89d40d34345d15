"""The ``events`` timer: a CUDA event at each edge of a range, and one synchronisation when the step has ended."""

import threading
from collections.abc import Hashable
from itertools import pairwise
from typing import Any, NamedTuple

from msgspec import structs

from lightning_gpuprof.capture.device import Device
from lightning_gpuprof.capture.timers.base import WeightGradients
from lightning_gpuprof.capture.timers.range_timer import RangeTimer
from lightning_gpuprof.schema.records import Note, Step, WorkTable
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
    timestamp: Any


class EventTimer(RangeTimer):
    """Times the device from each edge of a range to the next."""

    name = "events"

    def __init__(self, device: Device, notes: tuple[Note, ...] = ()) -> None:
        super().__init__(device, (*notes, _MEANING))
        self._device = device
        self._edges: list[_Edge] = []
        self._spare: list[Any] = []
        self._elapsed_ns = 0
        self._lock = threading.Lock()  # so that the list has the stream's order

    def start(self, step: int) -> None:
        self._edges = []
        self._stream = self._device.current_stream()  # only events of one stream are in order
        super().start(step)

    def _edge(self) -> int:
        with self._lock:
            now = super()._edge()
            if not self._device.is_capturing_graph():
                timestamp = self._device.timestamp(self._stream, reuse=self._spare.pop() if self._spare else None)
                self._edges.append(_Edge(now, threading.get_ident(), timestamp))
        return now

    def reduce(self, weight_gradients: WeightGradients) -> Step:
        """The time from each edge to the next becomes a piece of work, launched right after the first of the two."""
        edges, self._edges = self._edges, []
        self._device.wait_for(edges[-1].timestamp)
        trace, start = self._trace, 0
        for number, (edge, following) in enumerate(pairwise(edges)):
            end = start + max(0, self._device.elapsed_ns(edge.timestamp, following.timestamp))
            trace.activities.append(Activity("", start, end, number))
            trace.threads[edge.thread].append(Span(Kind.LAUNCH, "", edge.host_ns + 1, edge.host_ns + 1, number))
            start = end
        self._elapsed_ns = start
        self._spare += [edge.timestamp for edge in edges]
        return super().reduce(weight_gradients)

    def _as_measured(self, step: Step) -> Step:
        return structs.replace(
            super()._as_measured(step),
            elapsed_ns=self._elapsed_ns,
            layers=_without_kernel_counts(step.layers),
            ranges=_without_kernel_counts(step.ranges),
        )


def _without_kernel_counts(table: WorkTable) -> WorkTable:
    return {
        phase: {row: structs.replace(work, kernels=0) for row, work in rows.items()} for phase, rows in table.items()
    }
