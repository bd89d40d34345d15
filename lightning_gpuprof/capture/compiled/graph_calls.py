"""One step's calls of compiled graphs: a mark around each launch, and what the module hooks would have learnt."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lightning_gpuprof.analysis.attribution.places import OUTSIDE
from lightning_gpuprof.capture.compiled.launch_marks import KnownGraphs, LaunchMark, LaunchMarks
from lightning_gpuprof.capture.step import ranges
from lightning_gpuprof.capture.step.inputs import StepInputs
from lightning_gpuprof.capture.step.ranges import OpenRange, RangeMark, RangeStack, StepRanges, mark_of
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.torch_internals import autograd, tensors
from lightning_gpuprof.torch_internals.inductor import graph_map, wrapper_code
from lightning_gpuprof.torch_internals.inductor.wrapper_code import MappedGraph

_SCOPE = "_lightning_gpuprof_scope"  # on an autograd node: the scope of the forward call that made it
_Guard = Callable[..., Any]


class _GraphOfThread(threading.local):
    call: "_RunningGraph | None" = None


class GraphCalls:
    """Runs each graph that has a map with its launches marked. Any other runs as it is.

    Attributes:
        layer_calls: The calls of layers that the graphs stood for.
        saved_for: The layer of each storage that a graph saved, by the autograd node's number and the storage.
    """

    def __init__(self, known: KnownGraphs, open_ranges: StepRanges, inputs: StepInputs, guard: _Guard) -> None:
        self.layer_calls: Counter[str] = Counter()
        self.saved_for: dict[tuple[int, int], str] = {}
        self._known, self._ranges, self._inputs, self._guard = known, open_ranges, inputs, guard
        self._thread = _GraphOfThread()

    def run(self, graph: Any, inputs: Sequence[Any], original: Callable[..., Any]) -> Any:
        outer = self._thread.call
        call = self._thread.call = self._guard(self._begin, graph, inputs)
        try:
            if call is None:
                return original(graph, inputs)
            with call.graph.announcing(call.announce):
                return original(graph, inputs)
        finally:
            self._thread.call = outer
            if call is not None:
                self._guard(call.end)

    def replay(self, cuda_graph: Any, original: Callable[[Any], None]) -> None:
        call = self._thread.call
        if call is None:
            return original(cuda_graph)
        entry = self._guard(call.begin_replay, wrapper_code.capture_of(cuda_graph))
        try:
            return original(cuda_graph)
        finally:
            self._guard(self._ranges.close, entry)

    def _begin(self, compiled: Any, inputs: Sequence[Any]) -> "_RunningGraph | None":
        stack = self._ranges.stack()
        graph = self._known.mapped(compiled, stack)
        if graph is None:
            return None
        node = wrapper_code.current_node()
        if node is None and graph.map.module_calls:
            self._ranges.resume_forward()
        entry = stack.push(mark_of(Kind.GRAPH, "compiled graph"))
        symbols = graph.map.symbol_values(inputs)
        if graph.map.backward:
            marks = self._begin_backward(graph, node, inputs, stack)
        else:
            marks = self._begin_forward(graph, symbols, stack, again=node is not None)
        if marks is None:
            stack.close(entry)
            return None
        return _RunningGraph(graph, marks, symbols, stack, self._guard)

    def _begin_forward(
        self, graph: MappedGraph, symbols: dict[str, int], stack: RangeStack, *, again: bool
    ) -> LaunchMarks | None:
        caller = graph_map.find_caller()
        if caller is None:
            return None
        owner = stack.entries[-1].layer
        scope = self._known.scope(graph, caller, OUTSIDE if owner is None else owner)
        marks = self._known.marks(graph, scope, stack)
        if caller.node is not None:
            setattr(caller.node, _SCOPE, scope)
        if not again:
            if self._known.is_first_of_function(graph, caller):
                self.layer_calls.update(marks.calls)
            for embedding, shape in marks.names.lookups(symbols):
                self._inputs.note_lookup(embedding, shape)
        return marks

    def _begin_backward(
        self, graph: MappedGraph, node: Any, inputs: Sequence[Any], stack: RangeStack
    ) -> LaunchMarks | None:
        scope = getattr(node, _SCOPE, None)
        if scope is None:  # its forward ran in a step that was not recorded
            return None
        marks, number = self._known.marks(graph, scope, stack), autograd.sequence_number(node)
        for index, layer in marks.saved_for.items():
            saved = inputs[index]
            if type(saved) is torch.Tensor and saved.layout is torch.strided:
                self.saved_for[number, tensors.storage_of(saved)[0]] = layer
        return marks


class _RunningGraph:
    """A running graph, whose own range is the innermost. A launch's range lasts until the next one's begins."""

    def __init__(
        self, graph: MappedGraph, marks: LaunchMarks, symbols: dict[str, int], stack: RangeStack, guard: _Guard
    ) -> None:
        self.graph, self._marks = graph, marks
        self._symbols, self._by_line = symbols, marks.by_line(symbols)
        self._stack, self._entry, self._guard = stack, stack.entries[-1], guard
        self._open: RangeMark | None = None
        self._shows_layers = ranges.tool_is_listening()
        self._shown: list[RangeMark] = []

    def announce(self, line: int) -> None:
        launch = self._by_line[line]
        if launch.mark is not self._open:
            self._guard(self._switch_to, launch)

    def begin_replay(self, capture: wrapper_code.Capture | None) -> OpenRange:
        return self._stack.push(self._marks.replay(capture, self._symbols))

    def _switch_to(self, launch: LaunchMark) -> None:
        self._close_launch()
        if self._shows_layers:
            self._show(launch.layers)
        self._open = launch.mark
        self._stack.push(launch.mark)

    def end(self) -> None:
        self._close_launch()
        self._show(())
        self._stack.pop()

    def _close_launch(self) -> None:
        stack = self._stack
        while stack.entries[-1] is not self._entry:
            stack.pop()

    def _show(self, layers: Sequence[RangeMark]) -> None:
        """These ranges go to NVTX alone. Those that the last launch shares with this one stay open."""
        shown, domain = self._shown, ranges.domain()
        while shown and tuple(shown) != tuple(layers[: len(shown)]):
            shown.pop()
            domain.pop_range()
        for mark in layers[len(shown) :]:
            domain.push_range(mark.attributes)
            shown.append(mark)
