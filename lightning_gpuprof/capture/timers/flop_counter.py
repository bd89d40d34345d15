"""Counting FLOPs with no CUPTI, on as little of a window as is needed.

A window's first step is recorded. A later step is only compared with that record, range by range and with each layer's
input shapes. Recording starts again at the first difference, and the part before it is taken from the old record.
"""

import contextlib
import threading
from collections.abc import Hashable
from itertools import islice
from typing import Any

import torch

from lightning_gpuprof.analysis.attribution.join import with_unknown_flops
from lightning_gpuprof.analysis.attribution.steps import reduce_trace
from lightning_gpuprof.capture.device import Device
from lightning_gpuprof.capture.step.model_map import tensors_in
from lightning_gpuprof.capture.step.ranges import Mark
from lightning_gpuprof.capture.timers.base import WeightGradients
from lightning_gpuprof.capture.timers.counted_step import CountedStep, RangeKey
from lightning_gpuprof.capture.timers.live_trace import TraceReader
from lightning_gpuprof.schema.records import Note, Step
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.torch_internals import autograd, kineto

_INPUTS_COMPARED = 64
_MISSED = Note(
    "count-missed",
    "One step differed from the step before it too late to be counted, so some FLOPs are unknown. "
    "Select that step alone, or first in its window.",
)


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
