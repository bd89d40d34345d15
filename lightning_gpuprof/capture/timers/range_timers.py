"""The ``events`` and ``nsight`` timers, which do without CUPTI.

Both build a trace from our own ranges, and take their FLOPs from a `FlopCounter` that runs beside them.
"""

import contextlib
import os
import threading
import time
from collections.abc import Hashable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from lightning_gpuprof.analysis.attribution.steps import joined, reduce_trace, with_unknown_flops
from lightning_gpuprof.capture.device import DeviceInterface, has_nvtx
from lightning_gpuprof.capture.step import ranges
from lightning_gpuprof.capture.step.ranges import RangeMark
from lightning_gpuprof.capture.timers.base import FindTensors, KindOfStep, Timer, WeightGradients
from lightning_gpuprof.capture.timers.kernels import FlopCounter
from lightning_gpuprof.errors import warn
from lightning_gpuprof.formats import nvtx_names
from lightning_gpuprof.schema.records import Note, Step, WorkTable
from lightning_gpuprof.schema.trace import Activity, Kind, Span, Trace
from lightning_gpuprof.torch_internals import kineto, other_profilers

_OPEN = 2**62  # the end of a range until it closes
_MEANING = Note(
    "event-times",
    "Times are those between CUDA events on the step's stream. They include the gaps in which the GPU waited for "
    "the host, which profiling widens, so short layers read high. Collectives, copies and other streams are not "
    "timed apart: a wait for them counts where it happened.",
)
_REPORT = "The kernel times are in Nsight Systems' report. Join them with: lightning-gpuprof report FILE.nsys-rep"


class RangeTimer(Timer):
    """Notes when each of our ranges opens and closes. Subclasses say what the device did in between."""

    needs_backward_ranges = True

    def __init__(self, device: DeviceInterface, notes: tuple[Note, ...] = ()) -> None:
        self.notes = notes
        self._counter = FlopCounter(device)
        self._counting = False
        self._trace = Trace(marked=True)
        self._last_ns = 0

    def start(self, step: int, kind_of_step: KindOfStep | None = None) -> None:
        self._begin(step, kind_of_step, counting=True)

    def _begin(self, step: int, kind_of_step: KindOfStep | None, counting: bool) -> None:
        self._trace, self._counting = Trace(marked=True), counting
        if counting:
            self._counter.start(step, kind_of_step)

    def forget_steps(self) -> None:
        self._counter.forget_steps()

    def layer_inputs(self, mark: RangeMark, args: tuple[Any, ...]) -> None:
        if self._counting:
            self._counter.layer_inputs(mark, args)

    def enter(self, mark: RangeMark) -> Any:
        counted = self._counter.enter(mark) if self._counting else None
        kind, name = mark.meaning
        span = Span(kind, name, self._edge(), _OPEN, int(name) if kind is Kind.STEP else -1)
        self._spans().append(span)
        return span, counted

    def exit(self, token: Any) -> None:
        span, counted = token
        span.end = self._edge()
        self._counter.exit(counted)

    def _spans(self) -> list[Span]:
        return self._trace.threads.setdefault(threading.get_ident(), [])

    def _edge(self) -> int:
        """The time at which a range opens or closes now. One nanosecond stays free after each, for a launch."""
        self._last_ns = now = max(time.perf_counter_ns(), self._last_ns + 2)
        return now

    def _as_measured(self, step: Step) -> Step:
        """The step without the figures that only the kernels themselves could tell."""
        return structs.replace(
            step, kernels={}, busy_ns=None, elapsed_ns=None, exposed_communication_ns=None, stalls=[], timeline=None
        )

    def stop(self) -> None:
        self._counter.stop()

    def reduce(self, weight_gradients: WeightGradients, find_tensors: FindTensors) -> Step | None:
        trace, self._trace = self._trace, Trace(marked=True)
        for spans in trace.threads.values():
            for span in spans:
                span.end = min(span.end, self._last_ns)
        (step,), _ = reduce_trace(trace, host_time=False)
        step = self._as_measured(step)
        if not self._counting:
            return with_unknown_flops(step)
        counts = self._counter.reduce(weight_gradients, find_tensors)
        return counts and joined(step, counts=counts, times=step)


class _RecordedEvent(NamedTuple):
    """A CUDA event that was recorded as a range opened or closed."""

    host_ns: int
    thread: Hashable
    timestamp: Any


class EventTimer(RangeTimer):
    """Times the device with a CUDA event wherever a range opens or closes."""

    name = "events"

    def __init__(self, device: DeviceInterface, notes: tuple[Note, ...] = ()) -> None:
        super().__init__(device, (*notes, _MEANING))
        self._device = device
        self._edges: list[_RecordedEvent] = []
        self._spare: list[Any] = []
        self._elapsed_ns = 0
        self._lock = threading.Lock()  # so that the list has the stream's order

    def start(self, step: int, kind_of_step: KindOfStep | None = None) -> None:
        self._edges = []
        self._stream = self._device.current_stream()  # only events of one stream are in order
        super().start(step, kind_of_step)

    def _edge(self) -> int:
        with self._lock:
            now = super()._edge()
            if not self._device.is_capturing_graph():
                timestamp = self._device.timestamp(self._stream, reuse=self._spare.pop() if self._spare else None)
                self._edges.append(_RecordedEvent(now, threading.get_ident(), timestamp))
        return now

    def reduce(self, weight_gradients: WeightGradients, find_tensors: FindTensors) -> Step | None:
        """Treat the time from each event to the next as a kernel, launched right after the first of the two."""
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
        return super().reduce(weight_gradients, find_tensors)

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


class NsightTimer(RangeTimer):
    """Leaves the timing to nsys or ncu, and marks in their report where the FLOP counts are saved."""

    name = "nsight"

    def __init__(self, device: DeviceInterface, tool: str | None) -> None:
        super().__init__(device, (Note(nvtx_names.AWAITS_REPORT, _REPORT),) if tool == "nsys" else ())
        self._profile: str | None = None
        self._operators = os.environ.get(nvtx_names.OPERATORS_VARIABLE) == "1"
        if self._operators and not has_nvtx():
            self._operators = False
            warn("operators get no ranges, as this torch was built without CUDA. The rest is recorded.")
        self._ranges = contextlib.ExitStack()

    def saves_to(self, folder: Path, rank: int) -> None:
        self._profile = nvtx_names.profile_mark(folder, rank)

    def start(self, step: int, kind_of_step: KindOfStep | None = None) -> None:
        if self._profile is not None:
            domain = ranges.domain()
            domain.mark(domain.get_event_attributes(message=self._profile, category=nvtx_names.PROFILE))
        if self._operators and not other_profilers.holds_this_thread():
            self._ranges.enter_context(kineto.operator_ranges())
        # torch runs one profiler at a time. With a range for each operator, the report itself has the shapes.
        self._begin(step, kind_of_step, counting=not other_profilers.holds_this_thread())

    def stop(self) -> None:
        with self._ranges:
            super().stop()
