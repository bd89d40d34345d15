"""Counting FLOPs with no CUPTI, on as little of a window as is needed.

A window's first step is recorded. A later step is only compared with that record, range by range and with each layer's
input shapes. Recording starts again at the first difference, and the part before it is taken from the old record.
"""

import contextlib
import functools
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from msgspec import structs

from lightning_gpuprof.analysis.attribution import compiled
from lightning_gpuprof.analysis.attribution.join import with_unknown_flops
from lightning_gpuprof.analysis.attribution.steps import reduce_trace
from lightning_gpuprof.capture.device import Device
from lightning_gpuprof.capture.step.model_map import tensors_in
from lightning_gpuprof.capture.step.ranges import Mark
from lightning_gpuprof.capture.timers.base import WeightGradients
from lightning_gpuprof.capture.timers.live_trace import TraceReader
from lightning_gpuprof.schema.records import Note, Step
from lightning_gpuprof.schema.trace import Kind, Span, Trace
from lightning_gpuprof.torch_internals import autograd, kineto

_INPUTS_COMPARED = 64
_MISSED = Note(
    "count-missed",
    "One step differed from the step before it too late to be counted, so some FLOPs are unknown. "
    "Select that step alone, or first in its window.",
)
_OUR_KINDS = (Kind.STEP, Kind.PHASE, Kind.LAYER, Kind.RANGE, Kind.OVERHEAD, *compiled.KINDS)


class _OpenRange:
    """One of our ranges, which is in the trace only from when recording begins."""

    __slots__ = ("index", "mark", "record")

    def __init__(self, mark: Mark) -> None:
        self.mark = mark
        self.index: int | None = None  # among the ranges of the step's thread
        self.record: Any = None

    def begin(self) -> None:
        self.record = kineto.record_function(self.mark.trace_name)
        self.record.__enter__()


class FlopCounter:
    """Gives each step's FLOPs, from a host-only Kineto session or from the last step that had one."""

    def __init__(self, device: Device) -> None:
        self.notes: tuple[Note, ...] = ()
        self._device = device
        self._reader = TraceReader(on_device=False)
        self._last: CountedStep | None = None  # the step that later ones are compared with
        self._step = -2
        self._session: kineto.KinetoSession | None = None
        self._recording = contextlib.ExitStack()

    def start(self, step: int) -> None:
        self._reader.check_no_range_was_left_open()
        if step != self._step + 1 or self.notes:
            self._last = None
        self._step, self._thread = step, threading.get_ident()
        self._now = CountedStep(autograd.next_sequence_number())
        self._open: list[_OpenRange] = []
        self._inputs: tuple[Hashable, ...] = ()
        self._missed, self._session = False, None
        if self._last is None:
            self._record()

    def layer_inputs(self, args: tuple[Any, ...]) -> None:
        if threading.get_ident() == self._thread:
            self._inputs = tuple(map(_described, islice(tensors_in(args), _INPUTS_COMPARED)))

    def enter(self, mark: Mark) -> _OpenRange | None:
        if mark.kind is Kind.LAYER_BACKWARD:  # the trace has the nodes themselves
            self._compare_backward(mark.name)
            return None
        entry = _OpenRange(mark)
        if threading.get_ident() == self._thread:
            entry.index = len(self._now.keys)
            self._compare(mark)
            self._open.append(entry)
        if self._session is not None:
            entry.begin()
        return entry

    def exit(self, entry: _OpenRange | None) -> None:
        if entry is not None and entry.record is not None:
            entry.record.__exit__(None, None, None)
        if entry is not None and entry.index is not None:
            self._open.pop()

    def _compare_backward(self, layer: str) -> None:
        index = len(self._now.backward)
        self._now.backward.append(layer)
        if self._session is None and self._last is not None:
            self._missed |= self._last.backward[index : index + 1] != [layer]

    def _compare(self, mark: Mark) -> None:
        now, index = self._now, len(self._now.keys)
        key = RangeKey(
            kind=mark.kind,
            name="" if mark.kind is Kind.STEP else mark.name,
            depth=len(self._open),
            nodes_before=autograd.next_sequence_number() - now.first_node,
            inputs=self._inputs,
        )
        now.keys.append(key)
        self._inputs = ()
        if self._session is not None or self._last is None or self._missed:
            return
        if self._last.keys[index : index + 1] == [key]:
            now.repeated += 1
        elif any(entry.mark.meaning == (Kind.PHASE, "backward") for entry in self._open):
            self._missed = True  # autograd would undo a profiler that started inside it
        else:
            self._record()

    def _record(self) -> None:
        self._session = kineto.KinetoSession()
        self._recording.callback(self._session.stop)
        self._session.start()
        self._recording.enter_context(self._device.graph_replays_shown())
        for entry in self._open:
            entry.begin()
        self._now.resumed = [entry.index for entry in self._open if entry.index is not None]

    def stop(self) -> None:
        self._recording.close()

    def reduce(self, weight_gradients: WeightGradients) -> Step:
        """The stopped step's FLOPs. Its times mean nothing."""
        session, self._session = self._session, None
        now = self._now
        if session is not None:
            now.trace = self._reader.read(session.result.events())
        now.trace.weight_gradients = dict(weight_gradients)
        now.trace.tf32 = self._device.tf32_allowed()
        if self._last is not None:
            now.take_start_from(self._last)
            self._missed |= now.may_differ_earlier(self._last)
        (step,), _ = reduce_trace(now.trace, host_time=True)
        if self._missed:
            self.notes = (_MISSED,)  # from now on every step is recorded
            return with_unknown_flops(step)
        if session is not None:
            self._last = now if now.can_be_repeated() else None
        return step


def _described(tensor: torch.Tensor) -> Hashable:
    if tensor.is_nested or tensor.layout is not torch.strided:
        return object()  # its shape does not tell its work, so it equals no other
    return tuple(tensor.shape), tensor.dtype, tensor.requires_grad


class RangeKey(NamedTuple):
    """All that is known of a range as it opens. Steps with equal keys did equal work."""

    kind: Kind
    name: str
    depth: int
    nodes_before: int
    inputs: tuple[Hashable, ...]  # for a layer


@dataclass
class CountedStep:
    first_node: int
    keys: list[RangeKey] = field(default_factory=list)  # of each range that opened on the step's thread
    backward: list[str] = field(default_factory=list)  # the layers, as backward went through them
    repeated: int = 0  # how many keys, from the first on, were as in the last step
    resumed: list[int] = field(default_factory=list)  # the ranges that were open when recording began
    trace: Trace = field(default_factory=lambda: Trace(marked=True))

    @functools.cached_property
    def ranges(self) -> list[Span]:
        """The span of each key, once the trace is whole."""
        return _our_ranges(self.trace)

    def can_be_repeated(self) -> bool:
        """Layer inputs vouch only for the matmuls that come after them."""
        first_inputs = next((index for index, key in enumerate(self.keys) if key.inputs), None)
        if first_inputs is None or len(self.ranges) != len(self.keys):
            return False
        return not _has_matmuls(self.trace, 0, self.ranges[first_inputs].start)

    def take_start_from(self, last: "CountedStep") -> None:
        """Fill in the part of this step that was not recorded, with `last`'s spans from before the first difference."""
        differs_at = last.start_of_range(self.repeated)
        recorded = _our_ranges(self.trace)
        time_shift = 0
        if recorded:  # the copies must end just before the recording begins
            time_shift = (recorded[0].start - 1) - differs_at
        # The recording began by opening the ranges that were open already. They get their true starts back.
        for index, span in zip(self.resumed, recorded[: len(self.resumed)], strict=True):
            span.start = last.ranges[index].start + time_shift
        self._copy_spans(last, differs_at, time_shift)
        self._copy_weight_gradients(last, differs_at)

    def start_of_range(self, index: int) -> int:
        """After the last range comes the end of the step."""
        whole_step = self.ranges[0]
        return self.ranges[index].start if index < len(self.ranges) else whole_step.end

    def _copy_spans(self, last: "CountedStep", until: int, time_shift: int) -> None:
        recorded_again = {id(last.ranges[index]) for index in self.resumed}
        node_shift = self.first_node - last.first_node
        for thread, spans in last.trace.threads.items():
            copies = self.trace.threads.setdefault(thread, [])
            for span in spans:
                if span.start < until and id(span) not in recorded_again:
                    start, end = span.start + time_shift, min(span.end, until) + time_shift
                    number = span.number + node_shift if span.number >= 0 else -1
                    copies.append(structs.replace(span, start=start, end=end, number=number))

    def _copy_weight_gradients(self, last: "CountedStep", until: int) -> None:
        """Copy the entries of the nodes whose spans were copied, and shift their numbers as those of the spans were.

        They are chosen by span, not by their numbers: autograd's own thread numbers a reentrant checkpoint's nodes.
        """
        node_shift = self.first_node - last.first_node
        earlier = (span for span in chain(*last.trace.threads.values()) if span.start < until)
        copied_nodes = {span.number for span in earlier if _is_of_backward(span)}
        for (thread, number), gradients in last.trace.weight_gradients.items():
            if number in copied_nodes:
                self.trace.weight_gradients[thread, number + node_shift] = gradients

    def may_differ_earlier(self, last: "CountedStep") -> bool:
        """Matmuls since the last edge of a range lead up to a layer's new inputs, so they may have changed too."""
        if not self.resumed or self.keys[self.repeated].kind is not Kind.LAYER:
            return False
        differs_at = last.start_of_range(self.repeated)
        edges = (time for span in last.ranges[: self.repeated] for time in (span.start, span.end))
        return _has_matmuls(last.trace, max(time for time in edges if time < differs_at), differs_at)


def _is_of_backward(span: Span) -> bool:
    """A node, or the event of its function: only those name a forward thread."""
    return span.kind is Kind.NODE or bool(span.forward_thread)


def _our_ranges(trace: Trace) -> list[Span]:
    """Those on the step's thread, in the order in which they opened."""
    for spans in trace.threads.values():
        ours = sorted((span for span in spans if span.kind in _OUR_KINDS), key=lambda span: (span.start, -span.end))
        if ours and ours[0].kind is Kind.STEP:
            return ours
    return []


def _has_matmuls(trace: Trace, start: int, end: int) -> bool:
    return any(span.call is not None and start <= span.start < end for span in chain(*trace.threads.values()))
