"""Counting FLOPs with no CUPTI, on as little of a window as is needed.

A window's first step is recorded. A later step is only compared with that record, range by range and with each layer's
input shapes. Recording starts again at the first difference, and the part before it is taken from the old record.
"""

import contextlib
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import torch
from msgspec import structs

from lightning_gpuprof.analysis.attribution.join import with_unknown_flops
from lightning_gpuprof.analysis.attribution.steps import reduce_trace
from lightning_gpuprof.capture.step.model_map import tensors_in
from lightning_gpuprof.capture.step.ranges import Mark
from lightning_gpuprof.capture.timers.base import WeightGradients
from lightning_gpuprof.capture.timers.kernels import _kineto_log, tf32_allowed
from lightning_gpuprof.capture.timers.live_trace import to_trace
from lightning_gpuprof.schema.records import Note, Step
from lightning_gpuprof.schema.trace import Kind, Span, Trace
from lightning_gpuprof.torch_internals import host_profiler, private

_MARKS = (Kind.STEP, Kind.PHASE, Kind.LAYER, Kind.RANGE, Kind.OVERHEAD)
_INPUTS_COMPARED = 64
_MISSED = Note(
    "count-missed",
    "One step differed from the step before it too late to be counted, so some FLOPs are unknown. "
    "Select that step alone, or first in its window.",
)


@dataclass
class _Record:
    """What is known of one step."""

    first_node: int
    keys: list[tuple[Any, ...]] = field(default_factory=list)  # of each range that opened on the main thread
    backward: list[str] = field(default_factory=list)  # the layers, as backward went through them
    first_inputs: int | None = None  # the first key that has shapes
    trace: Trace = field(default_factory=lambda: Trace(marked=True))
    marks: list[Span] = field(default_factory=list)  # one for each key


class _Open:
    __slots__ = ("index", "mark", "record")

    def __init__(self, mark: Mark, index: int | None) -> None:
        self.mark, self.index = mark, index
        self.record: Any = None

    def begin(self) -> None:
        self.record = private.record_function(self.mark.trace_name)
        self.record.__enter__()


class FlopCounter:
    def __init__(self, device: torch.device) -> None:
        self.notes: tuple[Note, ...] = ()
        self._device = device
        self._last: _Record | None = None  # the step that later ones are compared with
        self._step = -2
        self._recording: contextlib.ExitStack | None = None
        self._result: Any = None

    def start(self, step: int) -> None:
        if step != self._step + 1 or self.notes:
            self._last = None
        self._step, self._thread = step, threading.get_ident()
        self._now = _Record(private.next_sequence_number())
        self._open: list[_Open] = []
        self._inputs: tuple[Any, ...] = ()
        self._same = 0  # how many keys were as in the last record
        self._resumed: list[int] = []  # the ranges that were open when recording began
        self._missed, self._result = False, None
        if self._last is None:
            self._record()

    def layer_inputs(self, args: tuple[Any, ...]) -> None:
        if threading.get_ident() == self._thread:
            self._inputs = tuple(map(_described, islice(tensors_in(args), _INPUTS_COMPARED)))

    def enter(self, mark: Mark) -> _Open | None:
        if mark.kind is Kind.LAYER_BACKWARD:  # the trace has the nodes themselves
            self._now.backward.append(mark.name)
            seen = len(self._now.backward)
            if self._recording is None and self._last is not None:
                self._missed |= self._last.backward[seen - 1 : seen] != [mark.name]
            return None
        entry = _Open(mark, None)
        if threading.get_ident() == self._thread:
            entry.index = self._compare(mark)
            self._open.append(entry)
        if self._recording is not None:
            entry.begin()
        return entry

    def exit(self, entry: _Open | None) -> None:
        if entry is not None and entry.record is not None:
            entry.record.__exit__(None, None, None)
        if entry is not None and entry.index is not None:
            self._open.pop()

    def _compare(self, mark: Mark) -> int:
        now, inputs = self._now, self._inputs
        index, self._inputs = len(now.keys), ()
        name = "" if mark.kind is Kind.STEP else mark.name
        key = (mark.kind, name, len(self._open), private.next_sequence_number() - now.first_node, inputs)
        now.keys.append(key)
        if inputs and now.first_inputs is None:
            now.first_inputs = index
        if self._recording is None and self._last is not None and not self._missed:
            if self._last.keys[index : index + 1] == [key]:
                self._same += 1
            elif any(entry.mark.meaning == (Kind.PHASE, "backward") for entry in self._open):
                self._missed = True  # autograd would undo a profiler that started inside it
            else:
                self._record()
        return index

    def _record(self) -> None:
        with _kineto_log([]):
            host_profiler.start()
        self._recording = contextlib.ExitStack()
        self._recording.enter_context(host_profiler.graph_replays_shown())
        for entry in self._open:
            entry.begin()
        self._resumed = [entry.index for entry in self._open if entry.index is not None]

    def stop(self) -> None:
        recording, self._recording = self._recording, None
        if recording is not None:
            with recording, _kineto_log([]):
                self._result = host_profiler.stop()

    def reduce(self, weight_gradients: WeightGradients) -> Step:
        """The stopped step's FLOPs. Its times mean nothing."""
        result, self._result = self._result, None
        now = self._now
        if result is not None:
            now.trace = to_trace(result.events(), None)
        trace = now.trace
        trace.weight_gradients = dict(weight_gradients)
        if self._last is not None:
            self._complete(self._last)
        trace.tf32 = tf32_allowed() if self._device.type == "cuda" else frozenset()
        (step,), _ = reduce_trace(trace, host_time=True)
        if self._missed:
            self.notes = (_MISSED,)  # from now on every step is recorded
            return with_unknown_flops(step)
        if result is not None:
            now.marks = _marks_of(trace)
            self._last = now if _can_be_compared(now) else None
        return step

    def _complete(self, last: _Record) -> None:
        """Put the last record's spans from before the first difference ahead of those that were recorded."""
        now, same = self._now, self._same
        cut = last.marks[same].start if same < len(last.marks) else last.marks[0].end
        if self._resumed and now.keys[same][0] is Kind.LAYER:
            # Products since the last range's edge lead up to the new inputs, so they may have changed too.
            edge = max(time for span in last.marks[:same] for time in (span.start, span.end) if time < cut)
            self._missed |= _has_products(last.trace, edge, cut)
        recorded = _marks_of(now.trace)
        shift = recorded[0].start - cut - 1 if recorded else 0
        for index, span in zip(self._resumed, recorded, strict=False):
            span.start = last.marks[index].start + shift
        resumed = {id(last.marks[index]) for index in self._resumed}
        nodes = now.first_node - last.first_node
        for thread, spans in last.trace.threads.items():
            now.trace.threads.setdefault(thread, []).extend(
                structs.replace(
                    span,
                    start=span.start + shift,
                    end=min(span.end, cut) + shift,
                    number=span.number + nodes if span.number >= 0 else -1,
                )
                for span in spans
                if span.start < cut and id(span) not in resumed
            )
        # Autograd's own thread numbers the nodes of a reentrant checkpoint, and has advanced by another amount.
        everything = chain(*last.trace.threads.values())
        reused = {span.number for span in everything if span.kind is Kind.NODE and span.start < cut}
        for (thread, number), gradients in last.trace.weight_gradients.items():
            if number in reused:
                now.trace.weight_gradients[thread, number + nodes] = gradients


def _described(tensor: torch.Tensor) -> Hashable:
    if tensor.is_nested or tensor.layout is not torch.strided:
        return object()  # its shape does not tell its work, so it equals no other
    return tuple(tensor.shape), tensor.dtype, tensor.requires_grad


def _marks_of(trace: Trace) -> list[Span]:
    """Our ranges on the step's thread, in the order in which they opened."""
    for spans in trace.threads.values():
        marks = sorted((span for span in spans if span.kind in _MARKS), key=lambda span: (span.start, -span.end))
        if marks and marks[0].kind is Kind.STEP:
            return marks
    return []


def _has_products(trace: Trace, start: int, end: int) -> bool:
    return any(
        span.call is not None and start <= span.start < end for spans in trace.threads.values() for span in spans
    )


def _can_be_compared(record: _Record) -> bool:
    """Layer inputs vouch only for the products that come after them."""
    if record.first_inputs is None or len(record.marks) != len(record.keys):
        return False
    return not _has_products(record.trace, 0, record.marks[record.first_inputs].start)
