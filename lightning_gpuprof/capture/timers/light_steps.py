"""Recording a step lightly: without its operators, where an earlier step of its kind has shown them.

Recording operators with their shapes is most of what profiling costs, and most steps repeat the one before. A session's
settings are fixed as it starts, but its operators can be switched off at any moment. So they are off inside each
*call*, which here is an outermost layer's forward, or a run of backward.

As the step goes, each *edge*, the opening or closing of a range, is compared with the earlier step's. At the first that
differs, operators are recorded again. Afterwards ``analysis/attribution/repeats.py`` checks the kernels and allocations
of the light part against the earlier step, and fills in its operators from there. The ``events`` and ``nsight`` timers
see no kernels, so they check only layers, shapes and requested bytes.

A step's kind is its batch's shapes, its place in the update cycle, and which modules and parameters train.
`RunRecording._kind_of_step` says which steps have none, and so are recorded in full. So are all the steps of a model
that takes gradients of matmuls outside its modules.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from threading import get_ident
from typing import Any, NamedTuple

import torch
from msgspec import Struct

from lightning_gpuprof.analysis.attribution import compiled
from lightning_gpuprof.analysis.attribution.intervals import Intervals
from lightning_gpuprof.analysis.attribution.repeats import Cut, StepTemplate, template_of
from lightning_gpuprof.analysis.attribution.steps import steps_of
from lightning_gpuprof.analysis.attribution.sweep import attribute
from lightning_gpuprof.capture.device import DeviceInterface
from lightning_gpuprof.capture.step.ranges import RangeMark
from lightning_gpuprof.capture.timers.base import KindOfStep
from lightning_gpuprof.schema.records import Step
from lightning_gpuprof.schema.trace import Kind, Trace
from lightning_gpuprof.torch_internals import autograd, kineto
from lightning_gpuprof.torch_internals.tensors import tensors_in

_COMPARED = (Kind.LAYER, Kind.RANGE, Kind.PHASE)
_BACKWARD, _COMPILING = (Kind.PHASE, "backward"), (Kind.OVERHEAD, "compile")
_INPUTS_COMPARED = 64
_MOST_KINDS = 4
_LIKE_LEVELS = 0.005  # a step that begins higher than the earlier one by this share of its peak is recorded in full


class _RangeEdge(Struct, frozen=True, gc=False):
    """All that is known as a range opens or closes."""

    opens: tuple[Kind, str] | None  # None as one closes
    nodes: int  # how many autograd has made in the step so far
    facts: Hashable  # a layer's inputs. At either end of a call, more: see `_before_call` and `_after_call`


@dataclass
class _RangeSequence:
    """The edges of one step, in order."""

    first_node: int
    level: int  # the device's allocated bytes as it began
    edges: list[_RangeEdge] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)  # where each of them stands among `all_edges`
    calls: list[tuple[int, int]] = field(default_factory=list)  # the indices of each one's first and last edge
    all_edges: int = 0  # how many there are of the compared kinds, also outside calls
    has_compiled_code: bool = False
    times: list[int] = field(default_factory=list)  # of each edge, once the trace is read

    def read_times(self, trace: Trace) -> bool:
        """Find the time of each edge in the step's trace. Returns whether that has every range."""
        spans = next((spans for spans in trace.threads.values() if any(span.kind is Kind.STEP for span in spans)), [])
        times = sorted(time for span in spans if span.kind in _COMPARED for time in (span.start, span.end))
        self.times = [times[position] for position in self.positions] if len(times) == self.all_edges else []
        return bool(self.times)

    def calls_until(self, edge: int) -> Intervals:
        """The times of the calls, as far as they lie before the edge of this index."""
        return [(self.times[first], self.times[min(last, edge)]) for first, last in self.calls if first < edge]

    def is_in_a_call(self, edge: int) -> bool:
        """Whether the time just before the edge of this index lies in a call."""
        return any(first < edge <= last for first, last in self.calls)


class _FullStep(NamedTuple):
    """A step that was recorded with its operators, and that later ones may repeat."""

    sequence: _RangeSequence
    template: StepTemplate
    highest_level: float  # the most allocated bytes with which a step that repeats it may begin


@dataclass
class _Repetition:
    """How far the running step has repeated an earlier one."""

    earlier: _FullStep
    edges: int  # how many of its first edges are the earlier step's
    ended_in_backward: bool = False


class LightSteps:
    """Follows the ranges of a timer's steps, switches operators off and on, and reduces each step.

    Besides the ranges, it compares the bytes that the device's allocator is asked for, as they tell of shapes that no
    layer's inputs show. So a device whose allocator keeps no sum of them has no light steps.

    Attributes:
        has_light_backward: Whether the running step, or else the last one, had a backward without operators.
    """

    def __init__(self, device: DeviceInterface) -> None:
        self._device = device
        self._earlier: dict[Hashable, _FullStep] = {}  # by the kind of step
        self._has_differed = False  # once a light step has differed inside a call, no later one is light
        self.start(None)

    def forget(self) -> None:
        """Record the next step of each kind in full."""
        self._earlier.clear()

    def start(self, kind_of_step: KindOfStep | None) -> None:
        """Begin a step. Without a `kind_of_step` it is recorded in full, and its ranges are not followed."""
        may_be_light = kind_of_step is not None and not self._has_differed
        self._requested_bytes = self._device.ever_requested_bytes() if may_be_light else 0  # at the last call's edge
        self._kind_of_step = kind_of_step if self._requested_bytes else None
        self._thread = None if self._kind_of_step is None else get_ident()  # whose ranges are followed
        level = (self._device.allocated_bytes() or 0) if may_be_light else 0
        self._sequence = _RangeSequence(autograd.next_sequence_number(), level)
        self._kind: Hashable | None = None  # known from the first call on
        self._repetition: _Repetition | None = None  # likewise, if there is an earlier step of that kind
        self.has_light_backward = False
        self._open: list[RangeMark] = []
        self._inputs: Hashable = ()  # of the layer that is about to open
        self._backward_layers: list[str] = []  # those of the running call, for a timer that has their ranges
        self._call_depth = 0  # how many ranges were open as the running call began; 0 outside calls
        self._call_start = 0  # the index of that call's first edge

    # While the step runs

    def layer_inputs(self, args: tuple[Any, ...]) -> None:
        """Note the arguments of the layer that is about to open."""
        if get_ident() != self._thread:
            return
        if len(args) == 1 and isinstance(args[0], torch.Tensor):  # as for most layers
            self._inputs = _described(args[0])
        else:
            self._inputs = tuple(map(_described, islice(tensors_in(args), _INPUTS_COMPARED)))

    def backward_reached(self, layer: str) -> None:
        """Note that backward has come to this layer."""
        self._backward_layers.append(layer)

    def repeats_backward(self) -> bool:
        """Whether a backward that begins now, or lies inside a running one, is light."""
        if self._repetition is None or not self._is_repeating():
            return False
        if self._is_in_backward():
            return True
        nodes = autograd.next_sequence_number() - self._sequence.first_node
        facts = () if self._call_depth else self._before_call(self._device.ever_requested_bytes())
        index, expected = self._repetition.edges, self._repetition.earlier.sequence.edges
        return index < len(expected) and expected[index] == _RangeEdge(_BACKWARD, nodes, facts)

    def opened(self, mark: RangeMark) -> None:
        """Follow a range that has just opened in the trace."""
        if get_ident() != self._thread:
            return
        sequence, begins_call = self._sequence, False
        if mark.kind not in _COMPARED:
            sequence.has_compiled_code |= mark.kind in compiled.KINDS or mark.meaning == _COMPILING
            self._open.append(mark)
            return
        is_backward = mark.meaning == _BACKWARD
        if self._call_depth:
            self._add(mark.meaning, self._inputs)
        elif is_backward or (mark.kind is Kind.LAYER and self._phase() == "forward"):
            begins_call, requested_bytes = True, self._device.ever_requested_bytes()
            self._add(mark.meaning, self._before_call(requested_bytes))
            self._requested_bytes = requested_bytes
        elif mark.kind is Kind.RANGE and self._phase() == "forward":
            self._add(mark.meaning, ())
        self._open.append(mark)
        sequence.all_edges, self._inputs = sequence.all_edges + 1, ()
        if begins_call:
            self._begin_call()
        self.has_light_backward |= is_backward and self._is_repeating()

    def closed(self) -> None:
        """Follow the innermost range's end in the trace."""
        if get_ident() != self._thread:
            return
        sequence, kind = self._sequence, self._open[-1].kind
        if len(self._open) == self._call_depth:
            self._add(None, self._after_call())
            sequence.calls.append((self._call_start, len(sequence.edges) - 1))
            self._call_depth = 0
            kineto.show_operators()
        elif (self._call_depth and kind in _COMPARED) or (kind is Kind.RANGE and self._phase() == "forward"):
            self._add(None, ())
        sequence.all_edges += kind in _COMPARED
        self._open.pop()

    def _is_repeating(self) -> bool:
        """Whether all the step's edges so far are those of an earlier step."""
        return self._repetition is not None and self._repetition.edges == len(self._sequence.edges)

    def _phase(self) -> str | None:
        return next((mark.name for mark in reversed(self._open) if mark.kind is Kind.PHASE), None)

    def _is_in_backward(self) -> bool:
        return any(mark.meaning == _BACKWARD for mark in self._open)

    def _before_call(self, requested_bytes: int) -> Hashable:
        """What must be the same as a call begins, with the bytes requested since the last, as for a batch or a loss."""
        around = tuple(outer.meaning for outer in self._open if outer.kind in _COMPARED)
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled(self._device.torch_device.type)
        return self._inputs, around, modes, requested_bytes - self._requested_bytes

    def _after_call(self) -> Hashable:
        """What must be the same as a call ends: the layers that backward reached, and the bytes requested."""
        bytes_before, self._requested_bytes = self._requested_bytes, self._device.ever_requested_bytes()
        layers, self._backward_layers = tuple(self._backward_layers), []
        return layers, self._requested_bytes - bytes_before

    def _add(self, opens: tuple[Kind, str] | None, facts: Hashable) -> None:
        """Add an edge. If it is the first that differs from the earlier step's, show the operators again."""
        sequence, repetition = self._sequence, self._repetition
        index, edge = (
            len(sequence.edges),
            _RangeEdge(opens, autograd.next_sequence_number() - sequence.first_node, facts),
        )
        sequence.edges.append(edge)
        sequence.positions.append(sequence.all_edges)
        if repetition is not None and repetition.edges == index:
            expected = repetition.earlier.sequence.edges
            if index < len(expected) and expected[index] == edge:
                repetition.edges += 1
            else:
                repetition.ended_in_backward = self._is_in_backward()
                kineto.show_operators()

    def _begin_call(self) -> None:
        """Hide the operators of a call that repeats an earlier step's. The step's first call tells which step."""
        sequence = self._sequence
        if not sequence.calls and self._kind_of_step is not None:
            if (kind := self._kind_of_step()) is None:
                self._thread = None
                return
            self._kind = kind, tuple(sequence.edges)
            earlier = self._earlier.get(self._kind)
            if earlier is not None and sequence.level <= earlier.highest_level:
                self._repetition = _Repetition(earlier, len(sequence.edges))
        self._call_depth, self._call_start = len(self._open), len(sequence.edges) - 1
        if self._is_repeating():
            kineto.hide_operators()

    # Afterwards

    def reduce(self, trace: Trace, *, host_time: bool, is_whole: bool) -> Step | None:
        """Reduce the stopped step's trace, light or not.

        A step that was recorded in full is kept for later ones to repeat, if its trace `is_whole`. Returns None for a
        light step that has turned out not to repeat the earlier one.
        """
        sequence, self._thread = self._sequence, None
        repetition, self._repetition = self._repetition, None
        if repetition is not None:
            step = self._reduce_light(trace, repetition)
            self._has_differed |= step is None or sequence.is_in_a_call(repetition.edges)
            return step
        sweep = attribute(trace, host_time=host_time)
        (step,) = steps_of(sweep)
        self._earlier.pop(self._kind, None)
        has_room = self._kind is not None and len(self._earlier) < _MOST_KINDS
        if has_room and is_whole and not sequence.has_compiled_code and sequence.read_times(trace):
            template = template_of(sweep, step, sequence.calls_until(len(sequence.edges)))
            highest_level = sequence.level + _LIKE_LEVELS * max(step.peak_bytes.values(), default=inf)
            if template is not None:
                self._earlier[self._kind] = _FullStep(sequence, template, highest_level)
        return step

    def _reduce_light(self, trace: Trace, repetition: _Repetition) -> Step | None:
        """Borrow the earlier step's operators, up to the first edge that differs."""
        sequence, alike, followed = self._sequence, repetition.edges, repetition.earlier
        earlier, template = followed.sequence, followed.template
        if sequence.has_compiled_code or repetition.ended_in_backward or not sequence.read_times(trace):
            return None
        if sequence.edges == earlier.edges:
            return template.reduce(trace, sequence.calls_until(alike), cut=None)
        if sequence.is_in_a_call(alike) and not _differs_only_from(alike, sequence, followed):
            return None
        last_borrowed = alike if sequence.is_in_a_call(alike) else alike - 1
        cut = Cut(
            time=earlier.times[last_borrowed],
            node=earlier.first_node + earlier.edges[last_borrowed].nodes,
            node_shift=sequence.first_node - earlier.first_node,
        )
        del self._earlier[self._kind]  # the next step of its kind is recorded in full
        return template.reduce(trace, sequence.calls_until(alike), cut)


def _differs_only_from(index: int, sequence: _RangeSequence, followed: _FullStep) -> bool:
    """Whether the work just before the first edge that differs was still the earlier step's.

    It may not be if it has matmuls, as those may be what gave the next layer other inputs.
    """
    edge, expected, times = sequence.edges[index], followed.sequence.edges[index], followed.sequence.times
    both_close = edge.opens is None and expected.opens is None
    has_matmuls = followed.template.has_matmuls(times[index - 1], times[index])
    return edge.nodes == expected.nodes and not both_close and not has_matmuls


def _described(tensor: torch.Tensor) -> Hashable:
    """What is compared of a layer's input."""
    if tensor.is_nested or tensor.layout is not torch.strided:
        return object()  # its shape does not tell its work, so it equals no other
    return tensor.shape, tensor.dtype, tensor.requires_grad
