"""What the ``nsight`` and ``events`` timers share: their FLOPs come from a counter, and their frame from our ranges."""

import threading
import time
from typing import Any

from msgspec import structs

from lightning_gpuprof.analysis.attribution.join import joined, with_unknown_flops
from lightning_gpuprof.analysis.attribution.steps import reduce_trace
from lightning_gpuprof.capture.device import Device
from lightning_gpuprof.capture.step.ranges import Mark
from lightning_gpuprof.capture.timers.base import Timer, WeightGradients
from lightning_gpuprof.capture.timers.flop_counter import FlopCounter
from lightning_gpuprof.schema.records import Note, Step
from lightning_gpuprof.schema.trace import Kind, Span, Trace

_OPEN = 2**62


class RangeTimer(Timer):
    """Notes when each of our ranges opens and closes. Subclasses say what the device did in between."""

    needs_backward_ranges = True

    def __init__(self, device: Device, notes: tuple[Note, ...] = ()) -> None:
        self.notes = self._own_notes = notes
        self._counter = FlopCounter(device)
        self._counting = False
        self._trace = Trace(marked=True)
        self._last_ns = 0

    def start(self, step: int) -> None:
        self._begin(step, counting=True)

    def _begin(self, step: int, counting: bool) -> None:
        self._trace, self._counting = Trace(marked=True), counting
        if counting:
            self._counter.start(step)

    def layer_inputs(self, mark: Mark, args: tuple[Any, ...]) -> None:
        if self._counting:
            self._counter.layer_inputs(args)

    def enter(self, mark: Mark) -> Any:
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
        """A range opens or closes now. There is always a free nanosecond between two edges."""
        self._last_ns = now = max(time.perf_counter_ns(), self._last_ns + 2)
        return now

    def _as_measured(self, step: Step) -> Step:
        """Without what only the kernels themselves could tell."""
        return structs.replace(
            step, kernels={}, busy_ns=None, elapsed_ns=None, exposed_communication_ns=None, stalls=[], timeline=None
        )

    def stop(self) -> None:
        self._counter.stop()

    def reduce(self, weight_gradients: WeightGradients) -> Step:
        trace, self._trace = self._trace, Trace(marked=True)
        for spans in trace.threads.values():
            for span in spans:
                span.end = min(span.end, self._last_ns)
        (step,), _ = reduce_trace(trace, host_time=False)
        step = self._as_measured(step)
        if not self._counting:
            return with_unknown_flops(step)
        counts = self._counter.reduce(weight_gradients)
        self.notes = self._own_notes + self._counter.notes
        return joined(step, counts=counts, times=step)
