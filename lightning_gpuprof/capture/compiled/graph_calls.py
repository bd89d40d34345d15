"""One step's calls of compiled graphs: a mark around each launch, and what the module hooks would have learnt."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, Protocol

import torch

from lightning_gpuprof.analysis.attribution.places import OUTSIDE
from lightning_gpuprof.capture.compiled import layer_names
from lightning_gpuprof.capture.compiled.launch_marks import LaunchMark, LaunchMarks
from lightning_gpuprof.capture.compiled.layer_names import LayerNames, NameOf, Scope
from lightning_gpuprof.capture.step import ranges
from lightning_gpuprof.capture.step.ranges import Mark, MarkStack, mark_of
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.torch_internals import tensors
from lightning_gpuprof.torch_internals.inductor import cuda_graphs, module_paths, running
from lightning_gpuprof.torch_internals.inductor.module_paths import Path
from lightning_gpuprof.torch_internals.inductor.running import MappedGraph

_SCOPE = "_lightning_gpuprof_scope"  # on an autograd node: the scope of the forward call that made it


class Recording(Protocol):
    """What we need of the step's recorder."""

    def stack(self) -> MarkStack: ...

    def guard(self, action: Callable[..., Any], *args: Any) -> Any: ...

    def begin_forward(self) -> None: ...


class KnownGraphs:
    """What holds for as long as the model's layers stay the same."""

    def __init__(self, name_of: NameOf) -> None:
        self._name_of = name_of
        self._roots: dict[MappedGraph, tuple[Path, ...]] = {}
        self._marks: dict[tuple[Any, ...], LaunchMarks] = {}
        self._first_graphs: dict[CodeType, MappedGraph] = {}

    def scope(self, graph: MappedGraph, caller: module_paths.Caller, owner: str) -> Scope:
        with module_paths.variables_of(caller.function) as variables:
            if graph not in self._roots:
                self._roots[graph] = layer_names.root_paths(graph.map, variables)
            return layer_names.scope_of(owner, self._roots[graph], variables)

    def is_first_of_function(self, graph: MappedGraph, caller: module_paths.Caller) -> bool:
        """DDP cuts a function's graph into several, and each has the module calls of the whole function."""
        return self._first_graphs.setdefault(caller.function.f_code, graph) is graph

    def marks(self, graph: MappedGraph, scope: Scope, stack: MarkStack) -> LaunchMarks:
        key = (graph, *scope.key())
        if key not in self._marks:
            with _as_overhead(stack):
                self._marks[key] = LaunchMarks(LayerNames(graph.map, scope, self._name_of))
        return self._marks[key]


class _Thread(threading.local):
    call: "_Call | None" = None


class GraphCalls:
    def __init__(self, recording: Recording, known: KnownGraphs) -> None:
        self.layer_calls: Counter[str] = Counter()
        self.saved_for: dict[tuple[int, int], str] = {}  # by the autograd node's number and the storage
        self._recording, self._known = recording, known
        self._thread = _Thread()

    def run(self, graph: Any, inputs: Sequence[Any], original: Callable[..., Any]) -> Any:
        guard = self._recording.guard
        stack = guard(self._recording.stack)
        if stack is None:
            return original(graph, inputs)
        outer = self._thread.call
        call = self._thread.call = guard(self._begin, graph, inputs, stack)
        try:
            if call is None:
                return original(graph, inputs)
            with call.graph.announcing(call.announce):
                return original(graph, inputs)
        finally:
            self._thread.call = outer
            if call is not None:
                call.end()

    def replay(self, cuda_graph: Any, original: Callable[[Any], None]) -> None:
        call = self._thread.call
        if call is None:
            return original(cuda_graph)
        self._recording.guard(call.begin_replay, cuda_graphs.capture_of(cuda_graph))
        try:
            return original(cuda_graph)
        finally:
            self._recording.guard(call.switch_to, call.marks.whole)

    def _begin(self, compiled: Any, inputs: Sequence[Any], stack: MarkStack) -> "_Call | None":
        if not running.is_prepared(compiled):
            with _as_overhead(stack):
                running.mapped(compiled)
        graph = running.mapped(compiled)
        if graph is None:
            return None
        if not graph.map.backward and graph.map.module_calls:
            self._recording.begin_forward()
        entry = stack.push(mark_of(Kind.GRAPH, "compiled graph"))
        marks = self._backward(graph, inputs, stack) if graph.map.backward else self._forward(graph, stack)
        if marks is None:
            stack.close(entry)
            return None
        return _Call(self._recording, graph, marks, graph.map.symbol_values(inputs))

    def _forward(self, graph: MappedGraph, stack: MarkStack) -> LaunchMarks | None:
        caller = module_paths.find_caller()
        if caller is None:
            return None
        owner = stack.entries[-1].layer
        scope = self._known.scope(graph, caller, OUTSIDE if owner is None else owner)
        marks = self._known.marks(graph, scope, stack)
        if caller.node is not None:
            setattr(caller.node, _SCOPE, scope)
        if running.current_node() is None and self._known.is_first_of_function(graph, caller):
            self.layer_calls.update(marks.calls)
        return marks

    def _backward(self, graph: MappedGraph, inputs: Sequence[Any], stack: MarkStack) -> LaunchMarks | None:
        node = running.current_node()
        scope = getattr(node, _SCOPE, None)
        if scope is None:  # its forward ran before this step
            return None
        marks, number = self._known.marks(graph, scope, stack), node._sequence_nr()
        for index, layer in marks.saved_for.items():
            if type(inputs[index]) is torch.Tensor:
                self.saved_for[number, tensors.storage_of(inputs[index])[0]] = layer
        return marks


class _Call:
    """A running graph. A launch's range lasts until the next one's begins."""

    def __init__(self, recording: Recording, graph: MappedGraph, marks: LaunchMarks, symbols: dict[str, int]) -> None:
        self.graph, self.marks = graph, marks
        self._guard, self._stack = recording.guard, recording.stack()
        self._entry = self._stack.entries[-1]
        self._symbols, self._by_line = symbols, marks.by_line(symbols)
        self._open: Mark | None = None
        self._shows_layers = ranges.tool_is_listening()
        self._shown: list[Mark] = []

    def announce(self, line: int) -> None:
        launch = self._by_line[line]
        if launch.mark is not self._open:
            self._guard(self.switch_to, launch)

    def begin_replay(self, capture: cuda_graphs.Capture | None) -> None:
        self.switch_to(LaunchMark(self.marks.replay(capture, self._symbols), ()))

    def switch_to(self, launch: LaunchMark) -> None:
        stack = self._stack
        while stack.entries[-1] is not self._entry:
            stack.pop()
        if self._shows_layers:
            self._show(launch.layers)
        self._open = launch.mark
        stack.push(launch.mark)

    def end(self) -> None:
        self._guard(self._close)

    def _close(self) -> None:
        while self._stack.entries[-1] is not self._entry:
            self._stack.pop()
        self._show(())
        self._stack.pop()

    def _show(self, layers: Sequence[Mark]) -> None:
        """These ranges go to NVTX alone. Those that the last launch shares with this one stay open."""
        shown, domain = self._shown, ranges.domain()
        while shown and tuple(shown) != tuple(layers[: len(shown)]):
            shown.pop()
            domain.pop_range()
        for mark in layers[len(shown) :]:
            domain.push_range(mark.attributes)
            shown.append(mark)


@contextlib.contextmanager
def _as_overhead(stack: MarkStack) -> Iterator[None]:
    entry = stack.push(mark_of(Kind.OVERHEAD, "profiler"))
    try:
        yield
    finally:
        stack.close(entry)
