"""Giving the launches of compiled graphs to their layers, as no module hook runs inside ``torch.compile``.

Each graph got a map when it was compiled (``torch_internals/inductor``). That names modules by paths from the compiled
function's variables, so one graph may serve several blocks. Here the paths are followed to the layers of one call, and
each launch gets a range whose name lists its layers. ``analysis/attribution`` reads those names back.
"""

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from msgspec import structs
from torch import nn

from lightning_gpuprof.analysis.attribution.places import OUTSIDE
from lightning_gpuprof.capture.step import ranges
from lightning_gpuprof.capture.step.inputs import StepInputs
from lightning_gpuprof.capture.step.ranges import OpenRange, RangeMark, RangeStack, StepRanges, mark_of
from lightning_gpuprof.formats.kineto import event_names
from lightning_gpuprof.schema.compiled import REPLAY, HiddenCall, Launch, common_ancestor, launch_name, replay_name
from lightning_gpuprof.schema.trace import Call, Kind
from lightning_gpuprof.torch_internals import autograd, tensors
from lightning_gpuprof.torch_internals.inductor import graph_map, wrapper_code
from lightning_gpuprof.torch_internals.inductor.graph_map import CompiledFrame, GraphMap, ModuleOrigin, ModulePath
from lightning_gpuprof.torch_internals.inductor.wrapper_code import Capture, MappedGraph

_NameOf = Callable[[Any], str | None]  # a module's layer; None for anything that is not part of the model
_SHAPES_KEPT = 64

_SCOPE = "_lightning_gpuprof_scope"  # on an autograd node: the scope of the forward call that made it
_Guard = Callable[..., Any]


class GraphCalls:
    """Runs one step's compiled graphs with a range around each launch. A graph that has no map runs as it is.

    Attributes:
        layer_calls: The calls of layers that the graphs stood for.
        saved_for: The layer of each storage that a graph saved, by the autograd node's number and the storage.
    """

    def __init__(self, known: "KnownGraphs", open_ranges: StepRanges, inputs: StepInputs, guard: _Guard) -> None:
        self.layer_calls: Counter[str] = Counter()
        self.saved_for: dict[tuple[int, int], str] = {}
        self._known, self._ranges, self._inputs, self._guard = known, open_ranges, inputs, guard
        self._thread = _GraphOfThread()

    def run(self, graph: Any, inputs: Sequence[Any], original: Callable[..., Any]) -> Any:
        """Call a compiled graph in place of Inductor's own `original`."""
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
        """Replay a CUDA graph in place of torch's own `original`, inside a range that lists its launches."""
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
    ) -> "_LaunchMarks | None":
        """Find this call's layers, and leave them on its autograd node for backward. `again` is for a recomputation."""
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
    ) -> "_LaunchMarks | None":
        scope = getattr(node, _SCOPE, None)
        if scope is None:  # its forward ran in a step that was not recorded
            return None
        marks, number = self._known.marks(graph, scope, stack), autograd.sequence_number(node)
        for index, layer in marks.saved_for.items():
            saved = inputs[index]
            if type(saved) is torch.Tensor and saved.layout is torch.strided:
                self.saved_for[number, tensors.storage_of(saved)[0]] = layer
        return marks


class _GraphOfThread(threading.local):
    call: "_RunningGraph | None" = None


class _RunningGraph:
    """One call of a graph, while it runs. A launch's range lasts until the next launch's begins."""

    def __init__(
        self, graph: MappedGraph, marks: "_LaunchMarks", symbols: dict[str, int], stack: RangeStack, guard: _Guard
    ) -> None:
        self.graph, self._marks = graph, marks
        self._symbols, self._by_line = symbols, marks.by_line(symbols)
        self._stack, self._entry, self._guard = stack, stack.entries[-1], guard
        self._open: RangeMark | None = None
        self._shows_layers = ranges.tool_is_listening()
        self._shown: list[RangeMark] = []

    def announce(self, line: int) -> None:
        """The graph's wrapper is about to run the statement on this line."""
        launch = self._by_line[line]
        if launch.mark is not self._open:
            self._guard(self._switch_to, launch)

    def begin_replay(self, capture: wrapper_code.Capture | None) -> OpenRange:
        return self._stack.push(self._marks.replay(capture, self._symbols))

    def _switch_to(self, launch: "_LaunchMark") -> None:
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
        """Open these layers' ranges for NVTX alone. Those that the last launch shares with this one stay open."""
        shown, domain = self._shown, ranges.domain()
        while shown and tuple(shown) != tuple(layers[: len(shown)]):
            shown.pop()
            domain.pop_range()
        for mark in layers[len(shown) :]:
            domain.push_range(mark.attributes)
            shown.append(mark)


class KnownGraphs:
    """Caches the marks of each graph from step to step, for as long as the model has the same layers.

    Working them out takes a while, which counts as our own overhead.
    """

    def __init__(self, layers: dict[int, RangeMark]) -> None:
        self.layers = layers  # by the id of each module
        self._roots: dict[MappedGraph, tuple[ModulePath, ...]] = {}
        self._marks: dict[tuple[Any, ...], _LaunchMarks] = {}
        self._first_graphs: dict[CodeType, MappedGraph] = {}

    def mapped(self, compiled: Any, stack: RangeStack) -> MappedGraph | None:
        if wrapper_code.is_prepared(compiled):
            return wrapper_code.mapped(compiled)
        with _as_overhead(stack):
            return wrapper_code.mapped(compiled)

    def scope(self, graph: MappedGraph, caller: CompiledFrame, owner: str) -> "_CallScope":
        with graph_map.variables_of(caller.function) as variables:
            if graph not in self._roots:
                self._roots[graph] = _root_paths(graph.map, variables)
            return _scope_of(owner, self._roots[graph], variables)

    def is_first_of_function(self, graph: MappedGraph, caller: CompiledFrame) -> bool:
        """Whether this graph counts its function's module calls. DDP cuts one graph into several that all have them."""
        return self._first_graphs.setdefault(caller.function.f_code, graph) is graph

    def marks(self, graph: MappedGraph, scope: "_CallScope", stack: RangeStack) -> "_LaunchMarks":
        key = (graph, *scope.key())
        if key not in self._marks:
            with _as_overhead(stack):
                self._marks[key] = _LaunchMarks(_LayerNames(graph.map, scope, self._name_of))
        return self._marks[key]

    def _name_of(self, module: Any) -> str | None:
        mark = self.layers.get(id(module))
        return None if mark is None else mark.name


class _CallScope(NamedTuple):
    """All that tells two calls of one graph apart, such as those for two blocks."""

    owner: str  # the row of the code that is in no module's call
    roots: tuple[tuple[ModulePath, "weakref.ref[nn.Module]"], ...]  # the first module on each path

    def key(self) -> tuple[Any, ...]:
        return self.owner, *(id(module()) for _, module in self.roots)


def _root_paths(mapping: GraphMap, variables: Mapping[str, Any]) -> tuple[ModulePath, ...]:
    """The shortest paths to the modules that a graph uses. Dynamo's guards keep them valid for all its calls."""
    origins = (origin for statement in mapping.statements.values() for origin in statement.origins)
    paths = {*mapping.module_calls, *(path for origin in origins for path in origin.modules)}
    found = (graph_map.first_module(variables, graph_map.parse_path(path)) for path in paths)
    return tuple(sorted({root for root, _ in filter(None, found)}))


def _scope_of(owner: str, roots: tuple[ModulePath, ...], variables: Mapping[str, Any]) -> _CallScope:
    modules = ((root, graph_map.follow_path(variables[root[0]], root[1:])) for root in roots)
    return _CallScope(owner, tuple((root, weakref.ref(module)) for root, module in modules if module is not None))


class _LayerNames:
    """Turns the module paths in a graph's map into the names of layers, for one scope."""

    def __init__(self, mapping: GraphMap, scope: _CallScope, name_of: _NameOf) -> None:
        self.map, self.scope, self._name_of = mapping, scope, name_of
        self._roots = dict(scope.roots)
        self._names: dict[str, str | None] = {}

    def layer(self, origin: ModuleOrigin) -> str:
        """The innermost module that is a layer of the model. A module that is made on the fly is none."""
        names = (self._name(path) for path in reversed(origin.modules))
        return next((name for name in names if name is not None), self.scope.owner)

    def calls(self) -> dict[str, int]:
        """How often the graph calls each layer, in order. The owner is left out, as its hook has counted it."""
        calls: dict[str, int] = {}
        for path, count in self.map.module_calls.items():
            name = self._name(path)
            if name is not None and name != self.scope.owner and not self._is_wrapped_in_itself(path, name):
                calls[name] = calls.get(name, 0) + count
        return calls

    def lookups(self, symbols: Mapping[str, int]) -> Iterator[tuple[nn.Embedding, tuple[int, ...]]]:
        """Each embedding that the graph calls, and the shape of its ids."""
        for lookup in self.map.lookups:
            module = self._module(lookup.origin.modules[-1]) if lookup.origin.modules else None
            shapes = lookup.call(symbols).shapes
            if isinstance(module, nn.Embedding) and shapes:
                yield module, shapes[1]

    def whole(self) -> Launch:
        """The launch for work that belongs to no statement."""
        return Launch("backward" if self.map.backward else "forward", (self.scope.owner,))

    def launch(self, line: int, symbols: Mapping[str, int], *, replayed: bool = False) -> Launch:
        """Describe the statement on this line.

        In a CUDA graph's replay no operator runs, so all its calls are hidden.
        """
        statement = self.map.statements[line]
        hidden = [
            HiddenCall(self._phase((operation.origin,)), self.layer(operation.origin), operation.call(symbols))
            for operation in statement.operations
        ]
        if statement.traced and not replayed and len({call.layer for call in hidden}) < 2:
            hidden = []
        if not statement.origins:
            whole = self.whole()
            return Launch(whole.phase, whole.layers, tuple(hidden), statement.kernel)
        layers = tuple(sorted({self.layer(origin) for origin in statement.origins}))
        return Launch(self._phase(statement.origins), layers, tuple(hidden), statement.kernel)

    def _phase(self, origins: tuple[ModuleOrigin, ...]) -> str:
        """A kernel that mixes recomputation and backward counts as backward."""
        if not self.map.backward:
            return "forward"
        return "backward" if any(origin.backward for origin in origins) else "recompute"

    def _is_wrapped_in_itself(self, path: str, name: str) -> bool:
        """A wrapper and the module in it have one name, and make one call."""
        outer = path.rpartition(".")[0]
        return outer in self.map.module_calls and self._name(outer) == name

    def _name(self, path: str) -> str | None:
        if path not in self._names:
            self._names[path] = self._name_of(self._module(path))
        return self._names[path]

    def _module(self, path: str) -> Any:
        steps = graph_map.parse_path(path)
        length = next((length for length in range(len(steps) + 1) if steps[:length] in self._roots), None)
        return None if length is None else graph_map.follow_path(self._roots[steps[:length]](), steps[length:])


class _LaunchMark(NamedTuple):
    mark: RangeMark
    layers: tuple[
        RangeMark, ...
    ]  # the ranges of the layers around it, outermost first, for Nsight's viewers and filters


class _LaunchMarks:
    """The range of each statement of one graph, for one scope."""

    def __init__(self, names: _LayerNames) -> None:
        self.names, self.calls = names, names.calls()
        self.saved_for = {index: names.layer(origin) for index, origin in names.map.saved_for.items()}
        self._made: dict[str, _LaunchMark] = {}
        self._by_line = {line: self._mark(names.launch(line, {})) for line in names.map.statements}
        # Hidden calls have shapes in their marks, so those marks differ with the graph's symbols.
        self._with_shapes = [line for line in self._by_line if names.map.symbols and names.launch(line, {}).hidden]
        self._by_symbols: dict[tuple[Any, ...], Any] = {}

    def by_line(self, symbols: Mapping[str, int]) -> dict[int, _LaunchMark]:
        """The range of each statement, given the sizes of the graph's symbols in this call."""
        if not self._with_shapes:
            return self._by_line
        key = tuple(symbols.values())
        if key not in self._by_symbols:
            sized = {line: self._mark(self.names.launch(line, symbols)) for line in self._with_shapes}
            self._remember(key, self._by_line | sized)
        marks: dict[int, _LaunchMark] = self._by_symbols[key]
        return marks

    def replay(self, capture: Capture | None, symbols: Mapping[str, int]) -> RangeMark:
        """The mark around a CUDA graph's replay. Without its capture, the work is uncounted."""
        if capture is None:
            whole = self.names.whole()
            unknown = HiddenCall(whole.phase, whole.layers[0], Call(REPLAY, ()))
            return self._mark(structs.replace(whole, hidden=(unknown,))).mark
        key = (capture, *symbols.values())
        if key not in self._by_symbols:
            launches = [
                structs.replace(self.names.launch(line, symbols, replayed=True), activities=nodes)
                for line, nodes in capture
            ]
            mark = RangeMark(Kind.GRAPH_REPLAY, "CUDA graph")
            mark.trace_name = event_names.mark_name(Kind.GRAPH_REPLAY, replay_name(launches))
            self._remember(key, mark)
        replay: RangeMark = self._by_symbols[key]
        return replay

    def _remember(self, key: tuple[Any, ...], value: Any) -> None:
        if len(self._by_symbols) >= _SHAPES_KEPT:
            self._by_symbols.clear()
        self._by_symbols[key] = value

    def _mark(self, launch: Launch) -> _LaunchMark:
        """Launches that follow each other with one mark share a range, unless each has FLOPs to tell."""
        name = launch_name(launch, details=False)
        if launch.hidden:
            mark = RangeMark(Kind.GRAPH_LAUNCH, name)
            mark.trace_name = event_names.mark_name(Kind.GRAPH_LAUNCH, launch_name(launch, details=True))
            return _LaunchMark(mark, self._layers_around(launch))
        if name not in self._made:
            self._made[name] = _LaunchMark(RangeMark(Kind.GRAPH_LAUNCH, name), self._layers_around(launch))
        return self._made[name]

    def _layers_around(self, launch: Launch) -> tuple[RangeMark, ...]:
        row, owner = common_ancestor(launch.layers), self.names.scope.owner
        if row == OUTSIDE or (row == owner and launch.phase != "recompute"):
            return ()
        parts = row.split(".")
        ancestors = (".".join(parts[:length]) for length in range(1, len(parts)))
        inside_owner = [name for name in ancestors if owner == OUTSIDE or len(name) > len(owner)]
        kind = Kind.LAYER_BACKWARD if launch.phase == "backward" else Kind.LAYER
        return tuple(mark_of(kind, name) for name in (*inside_owner, row))


@contextlib.contextmanager
def _as_overhead(stack: RangeStack) -> Iterator[None]:
    entry = stack.push(mark_of(Kind.OVERHEAD, "profiler"))
    try:
        yield
    finally:
        stack.close(entry)
