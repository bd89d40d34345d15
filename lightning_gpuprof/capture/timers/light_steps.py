"""Recording a step lightly: with no operators inside its calls, where an earlier step of its kind has shown them.

A call is an outermost layer's forward, or a run of backward. As a step goes, each opening and closing of a range in
those is compared with the earlier step's. At the first that differs, operators are recorded again. Afterwards,
``analysis/attribution/repeats.py`` checks the kernels and allocations of the light part, and fills in its operators.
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
_LIKE_LEVELS = 0.005  # of a step's peak: one that begins with more memory than that in addition has a peak to explain


class _RangeEdge(Struct, frozen=True, gc=False):
    """All that is known as a range opens or closes."""

    opens: tuple[Kind, str] | None
    nodes: int  # that autograd has made in the step so far
    facts: Hashable  # a layer's inputs. At either end of a call, more: see `_before_call` and `_after_call`


@dataclass
class _RangeSequence:
    """How one step went."""

    first_node: int
    level: int  # the device's allocated bytes as it began
    edges: list[_RangeEdge] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)  # of each, among all the edges of compared ranges
    calls: list[tuple[int, int]] = field(default_factory=list)  # the indices of each one's first and last edge
    all_edges: int = 0
    has_compiled_code: bool = False
    times: list[int] = field(default_factory=list)  # of each edge, once the trace is read

    def read_times(self, trace: Trace) -> bool:
        """Returns whether the trace has every range."""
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
    course: _RangeSequence
    template: StepTemplate
    highest_level: float  # with which a step that repeats it may begin


class LightSteps:
    """Follows the ranges of a timer's steps, and turns operators off and on.

    The sum of the sizes that the device's allocator is asked for tells of shapes that no layer's inputs show. So a
    device whose allocator keeps no such sum has no light steps.

    Attributes:
        has_light_backward: Of the running step, or else of the last one.
    """

    def __init__(self, device: DeviceInterface) -> None:
        self._device = device
        self._earlier: dict[Hashable, _FullStep] = {}  # by the kind of step
        self._has_differed = False
        self.start(None)

    def forget(self) -> None:
        """The next step of each kind is recorded in full."""
        self._earlier.clear()

    def start(self, kind_of_step: KindOfStep | None) -> None:
        may_be_light = kind_of_step is not None and not self._has_differed
        self._requested_bytes = self._device.ever_requested_bytes() if may_be_light else 0
        self._kind_of_step = kind_of_step if self._requested_bytes else None
        self._thread = None if self._kind_of_step is None else get_ident()  # while there is reason to follow the step
        self._course = _RangeSequence(
            autograd.next_sequence_number(), (may_be_light and self._device.allocated_bytes()) or 0
        )
        self._kind: Hashable | None = None
        self._followed: _FullStep | None = None
        self._is_alike = False  # all edges so far are those of the followed step
        self._alike_edges = 0
        self.has_light_backward = self._differs_in_backward = False
        self._open: list[RangeMark] = []
        self._inputs: Hashable = ()
        self._backward_layers: list[str] = []  # of the running call, for a timer that has their ranges
        self._call_depth = self._call_start = 0  # the depth is 0 outside calls

    # While the step runs

    def layer_inputs(self, args: tuple[Any, ...]) -> None:
        if get_ident() != self._thread:
            return
        if len(args) == 1 and isinstance(args[0], torch.Tensor):  # as for most layers
            self._inputs = _described(args[0])
        else:
            self._inputs = tuple(map(_described, islice(tensors_in(args), _INPUTS_COMPARED)))

    def backward_reached(self, layer: str) -> None:
        self._backward_layers.append(layer)

    def repeats_backward(self) -> bool:
        """Whether a backward that begins now, or lies inside a running one, is light."""
        if self._followed is None or not self._is_alike:
            return False
        if self._is_in_backward():
            return True
        nodes = autograd.next_sequence_number() - self._course.first_node
        facts = () if self._call_depth else self._before_call(self._device.ever_requested_bytes())
        expected = self._followed.course.edges[self._alike_edges : self._alike_edges + 1]
        return expected == [_RangeEdge(_BACKWARD, nodes, facts)]

    def opened(self, mark: RangeMark) -> None:
        """The range is in the trace."""
        if get_ident() != self._thread:
            return
        course, begins_call = self._course, False
        if mark.kind not in _COMPARED:
            course.has_compiled_code |= mark.kind in compiled.KINDS or mark.meaning == _COMPILING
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
        course.all_edges, self._inputs = course.all_edges + 1, ()
        if begins_call:
            self._begin_call()
        self.has_light_backward |= is_backward and self._is_alike

    def closed(self) -> None:
        """The innermost range has ended in the trace."""
        if get_ident() != self._thread:
            return
        course, kind = self._course, self._open[-1].kind
        if len(self._open) == self._call_depth:
            self._add(None, self._after_call())
            course.calls.append((self._call_start, len(course.edges) - 1))
            self._call_depth = 0
            kineto.show_operators()
        elif (self._call_depth and kind in _COMPARED) or (kind is Kind.RANGE and self._phase() == "forward"):
            self._add(None, ())
        course.all_edges += kind in _COMPARED
        self._open.pop()

    def _phase(self) -> str | None:
        return next((mark.name for mark in reversed(self._open) if mark.kind is Kind.PHASE), None)

    def _is_in_backward(self) -> bool:
        return any(mark.meaning == _BACKWARD for mark in self._open)

    def _before_call(self, requested_bytes: int) -> Hashable:
        """With what was allocated since the last call, such as a batch or a loss."""
        around = tuple(outer.meaning for outer in self._open if outer.kind in _COMPARED)
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled(self._device.torch_device.type)
        return self._inputs, around, modes, requested_bytes - self._requested_bytes

    def _after_call(self) -> Hashable:
        bytes_before, self._requested_bytes = self._requested_bytes, self._device.ever_requested_bytes()
        layers, self._backward_layers = tuple(self._backward_layers), []
        return layers, self._requested_bytes - bytes_before

    def _add(self, opens: tuple[Kind, str] | None, facts: Hashable) -> None:
        course = self._course
        edge = _RangeEdge(opens, autograd.next_sequence_number() - course.first_node, facts)
        course.edges.append(edge)
        course.positions.append(course.all_edges)
        if self._is_alike and self._followed is not None:
            expected, index = self._followed.course.edges, self._alike_edges
            if index < len(expected) and expected[index] == edge:
                self._alike_edges += 1
            else:
                self._is_alike, self._differs_in_backward = False, self._is_in_backward()
                kineto.show_operators()

    def _begin_call(self) -> None:
        course = self._course
        if not course.calls and self._kind_of_step is not None:
            if (kind := self._kind_of_step()) is None:
                self._thread = None
                return
            self._kind = kind, tuple(course.edges)
            earlier = self._earlier.get(self._kind)
            if earlier is not None and course.level <= earlier.highest_level:
                self._followed, self._is_alike, self._alike_edges = earlier, True, len(course.edges)
        self._call_depth, self._call_start = len(self._open), len(course.edges) - 1
        if self._is_alike:
            kineto.hide_operators()

    # Afterwards

    def reduce(self, trace: Trace, *, host_time: bool, is_whole: bool) -> Step | None:
        """The stopped step. None if it is light, and has turned out not to repeat the earlier one."""
        course, self._thread = self._course, None
        followed, self._followed = self._followed, None
        if followed is not None:
            step = self._reduce_light(trace, followed)
            self._has_differed |= step is None or course.is_in_a_call(self._alike_edges)
            return step
        sweep = attribute(trace, host_time=host_time)
        (step,) = steps_of(sweep)
        self._earlier.pop(self._kind, None)
        has_room = self._kind is not None and len(self._earlier) < _MOST_KINDS
        if has_room and is_whole and not course.has_compiled_code and course.read_times(trace):
            template = template_of(sweep, step, course.calls_until(len(course.edges)))
            highest_level = course.level + _LIKE_LEVELS * max(step.peak_bytes.values(), default=inf)
            if template is not None:
                self._earlier[self._kind] = _FullStep(course, template, highest_level)
        return step

    def _reduce_light(self, trace: Trace, followed: _FullStep) -> Step | None:
        course, alike, (earlier, template, _) = self._course, self._alike_edges, followed
        if course.has_compiled_code or self._differs_in_backward or not course.read_times(trace):
            return None
        if course.edges == earlier.edges:
            return template.reduce(trace, course.calls_until(alike), cut=None)
        if course.is_in_a_call(alike) and not _differs_only_from(alike, course, followed):
            return None
        last_borrowed = alike if course.is_in_a_call(alike) else alike - 1
        cut = Cut(
            time=earlier.times[last_borrowed],
            node=earlier.first_node + earlier.edges[last_borrowed].nodes,
            node_shift=course.first_node - earlier.first_node,
        )
        del self._earlier[self._kind]  # the next step of its kind is recorded in full
        return template.reduce(trace, course.calls_until(alike), cut)


def _differs_only_from(index: int, course: _RangeSequence, followed: _FullStep) -> bool:
    """Whether the work since the last edge was still the same. Matmuls there may have made a layer's new inputs."""
    edge, expected, times = course.edges[index], followed.course.edges[index], followed.course.times
    both_close = edge.opens is None and expected.opens is None
    has_matmuls = followed.template.has_matmuls(times[index - 1], times[index])
    return edge.nodes == expected.nodes and not both_close and not has_matmuls


def _described(tensor: torch.Tensor) -> Hashable:
    if tensor.is_nested or tensor.layout is not torch.strided:
        return object()  # its shape does not tell its work, so it equals no other
    return tensor.shape, tensor.dtype, tensor.requires_grad
