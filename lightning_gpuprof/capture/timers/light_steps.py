"""Recording a step lightly: with no operators inside its calls, where an earlier step of its kind has shown them.

A call is an outermost layer's forward, or a run of backward. As a step goes, each opening and closing of a range in
those is compared with the earlier step's. At the first that differs, operators are recorded again. Afterwards,
``analysis/attribution/repeats.py`` checks the kernels and allocations of the light part, and fills in its operators.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import islice
from threading import get_ident
from typing import Any

import torch
from msgspec import Struct

from lightning_gpuprof.analysis.attribution import compiled
from lightning_gpuprof.analysis.attribution.intervals import Intervals
from lightning_gpuprof.analysis.attribution.repeats import Cut, Template, template_of
from lightning_gpuprof.analysis.attribution.steps import steps_of
from lightning_gpuprof.analysis.attribution.sweep import attribute
from lightning_gpuprof.capture.step.model_map import tensors_in
from lightning_gpuprof.capture.step.ranges import Mark
from lightning_gpuprof.capture.timers.base import KindOfStep
from lightning_gpuprof.schema.records import Step
from lightning_gpuprof.schema.trace import Kind, Trace
from lightning_gpuprof.torch_internals import autograd, kineto

_COMPARED = (Kind.LAYER, Kind.RANGE, Kind.PHASE)
_BACKWARD, _COMPILING = (Kind.PHASE, "backward"), (Kind.OVERHEAD, "compile")
_INPUTS_COMPARED = 64
_MOST_KINDS = 4


class _Edge(Struct, frozen=True, gc=False):
    """All that is known as a range opens or closes."""

    opens: tuple[Kind, str] | None
    nodes: int  # that autograd has made in the step so far
    facts: Hashable  # a layer's inputs, the ranges around a call, or the bytes that a call has asked for


@dataclass
class _Course:
    """How one step went."""

    first_node: int
    edges: list[_Edge] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)  # of each, among all the edges of compared ranges
    calls: list[tuple[int, int]] = field(default_factory=list)  # the indices of each one's first and last edge
    backward_layers: list[str] = field(default_factory=list)  # for a timer that has their ranges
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

    def backward_starts(self) -> list[int]:
        return [index for index, edge in enumerate(self.edges) if edge.opens == _BACKWARD]


class LightSteps:
    """Follows the ranges of a timer's steps, and turns operators off and on.

    Args:
        requested_bytes: Gives the sum of all the sizes that the device's allocator has been asked for. It tells of
            shapes that no layer's inputs show.
    """

    def __init__(self, requested_bytes: Callable[[], int]) -> None:
        self._requested_bytes = requested_bytes
        self._earlier: dict[Hashable, tuple[_Course, Template]] = {}  # by the kind of step
        self._has_differed = False
        self.start(None)

    def forget(self) -> None:
        """The next step of each kind is recorded in full."""
        self._earlier.clear()

    def start(self, kind_of_step: KindOfStep | None) -> None:
        self._kind_of_step = None if self._has_differed else kind_of_step
        self._thread = None if self._kind_of_step is None else get_ident()  # while there is reason to follow the step
        self._course = _Course(autograd.next_sequence_number())
        self._kind: Hashable | None = None
        self._followed: tuple[_Course, Template] | None = None
        self._is_alike = False  # all edges so far are those of the followed step
        self._alike_edges = 0
        self._open: list[Mark] = []
        self._inputs: Hashable = ()
        self._call_depth = self._call_start = self._bytes_before_call = 0  # the depth is 0 outside calls

    @property
    def is_light(self) -> bool:
        """Whether the running step, or else the last one, follows an earlier one."""
        return self._followed is not None

    def layer_inputs(self, args: tuple[Any, ...]) -> None:
        if get_ident() != self._thread:
            return
        if len(args) == 1 and isinstance(args[0], torch.Tensor):  # as for most layers
            self._inputs = _described(args[0])
        else:
            self._inputs = tuple(map(_described, islice(tensors_in(args), _INPUTS_COMPARED)))

    def backward_reached(self, layer: str) -> None:
        self._course.backward_layers.append(layer)

    def repeats_backward(self) -> bool:
        """Whether a backward that begins now is light."""
        if self._followed is None or not self._is_alike:
            return False
        nodes, facts = autograd.next_sequence_number() - self._course.first_node, self._surroundings()
        expected = self._followed[0].edges[self._alike_edges : self._alike_edges + 1]
        return expected == [_Edge(_BACKWARD, nodes, () if self._call_depth else facts)]

    def opened(self, mark: Mark) -> None:
        """The range is in the trace."""
        if get_ident() != self._thread:
            return
        course, begins_call = self._course, False
        if mark.kind not in _COMPARED:
            course.has_compiled_code |= mark.kind in compiled.KINDS or mark.meaning == _COMPILING
            self._open.append(mark)
            return
        if self._call_depth:
            self._add(mark.meaning, self._inputs)
        elif mark.meaning == _BACKWARD or (mark.kind is not Kind.PHASE and self._phase() == "forward"):
            begins_call = mark.kind is not Kind.RANGE
            self._add(mark.meaning, self._surroundings())
        self._open.append(mark)
        course.all_edges, self._inputs = course.all_edges + 1, ()
        if begins_call:
            self._begin_call()

    def closed(self) -> None:
        """The innermost range has ended in the trace."""
        if get_ident() != self._thread:
            return
        ends_call = len(self._open) == self._call_depth
        mark, course = self._open.pop(), self._course
        if mark.kind not in _COMPARED:
            return
        if self._call_depth or (mark.kind is Kind.RANGE and self._phase() == "forward"):
            call_bytes = self._requested_bytes() - self._bytes_before_call if ends_call else ()
            self._add(None, call_bytes)
        course.all_edges += 1
        if ends_call:
            course.calls.append((self._call_start, len(course.edges) - 1))
            self._call_depth = 0
            kineto.show_operators()

    def _phase(self) -> str | None:
        return next((mark.name for mark in reversed(self._open) if mark.kind is Kind.PHASE), None)

    def _surroundings(self) -> Hashable:
        return self._inputs, tuple(outer.meaning for outer in self._open if outer.kind in _COMPARED)

    def _add(self, opens: tuple[Kind, str] | None, facts: Hashable) -> None:
        course = self._course
        edge = _Edge(opens, autograd.next_sequence_number() - course.first_node, facts)
        course.edges.append(edge)
        course.positions.append(course.all_edges)
        if self._is_alike and self._followed is not None:
            expected, index = self._followed[0].edges, self._alike_edges
            if index < len(expected) and expected[index] == edge:
                self._alike_edges += 1
            else:
                self._is_alike = False
                kineto.show_operators()

    def _begin_call(self) -> None:
        course = self._course
        if not course.calls and self._kind_of_step is not None:
            if (kind := self._kind_of_step()) is None:
                self._thread = None
                return
            self._kind = kind, tuple(course.edges)
            self._followed = self._earlier.get(self._kind)
            self._is_alike, self._alike_edges = self._followed is not None, len(course.edges)
        self._call_depth, self._call_start = len(self._open), len(course.edges) - 1
        self._bytes_before_call = self._requested_bytes()
        if self._is_alike:
            kineto.hide_operators()

    def reduce(self, trace: Trace, *, host_time: bool, is_whole: bool) -> Step | None:
        """The stopped step. None if it is light, and has turned out not to repeat the earlier one."""
        course, self._thread = self._course, None
        if self._followed is not None:
            step = self._reduce_light(trace, *self._followed)
            self._has_differed |= step is None
            return step
        sweep = attribute(trace, host_time=host_time)
        (step,) = steps_of(sweep)
        if self._kind is not None and is_whole and not course.has_compiled_code and course.read_times(trace):
            template = template_of(sweep, step, course.calls_until(len(course.edges)))
            if template is not None and len(self._earlier) < _MOST_KINDS:
                self._earlier[self._kind] = course, template
        return step

    def _reduce_light(self, trace: Trace, earlier: _Course, template: Template) -> Step | None:
        course, alike = self._course, self._alike_edges
        if course.has_compiled_code or not course.read_times(trace):
            return None
        light, backward_starts = course.calls_until(alike), course.backward_starts()
        differs_in_a_call = any(first < alike <= last for first, last in course.calls)
        self._has_differed |= differs_in_a_call
        if backward_starts and backward_starts[0] < alike:  # its graph was not read, so all of it must be the same
            has_same_calls = alike > earlier.calls[-1][1] and backward_starts == earlier.backward_starts()
            is_same = has_same_calls and course.backward_layers == earlier.backward_layers
            return template.reduce(trace, light, cut=None) if is_same else None
        if course.edges == earlier.edges:
            return template.reduce(trace, light, cut=None)
        if differs_in_a_call and not _differs_only_from(alike, course, earlier, template):
            return None
        del self._earlier[self._kind]
        last = alike if differs_in_a_call else alike - 1
        next_node, node_shift = earlier.first_node + earlier.edges[last].nodes, course.first_node - earlier.first_node
        return template.reduce(trace, light, Cut(earlier.times[last], next_node, node_shift))


def _differs_only_from(index: int, course: _Course, earlier: _Course, template: Template) -> bool:
    """Whether the work since the last edge was still the same. Matmuls there may have made a layer's new inputs."""
    edge, expected = course.edges[index], earlier.edges[index]
    both_close = edge.opens is None and expected.opens is None
    has_matmuls = template.has_matmuls(earlier.times[index - 1], earlier.times[index])
    return edge.nodes == expected.nodes and not both_close and not has_matmuls


def _described(tensor: torch.Tensor) -> Hashable:
    if tensor.is_nested or tensor.layout is not torch.strided:
        return object()  # its shape does not tell its work, so it equals no other
    return tensor.shape, tensor.dtype, tensor.requires_grad
