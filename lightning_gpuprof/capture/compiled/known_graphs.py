"""What is worked out about compiled graphs once for many steps."""

import contextlib
from collections.abc import Iterator
from types import CodeType
from typing import Any

from lightning_gpuprof.capture.compiled import layer_names
from lightning_gpuprof.capture.compiled.launch_marks import LaunchMarks
from lightning_gpuprof.capture.compiled.layer_names import LayerNames, Scope
from lightning_gpuprof.capture.step.ranges import Mark, MarkStack, mark_of
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.torch_internals.inductor import module_paths, running
from lightning_gpuprof.torch_internals.inductor.module_paths import Caller, Path
from lightning_gpuprof.torch_internals.inductor.running import MappedGraph


class KnownGraphs:
    """It holds for as long as the model has the same layers. What takes a while runs as our own overhead."""

    def __init__(self, layers: dict[int, Mark]) -> None:
        self.layers = layers  # by the id of each module
        self._roots: dict[MappedGraph, tuple[Path, ...]] = {}
        self._marks: dict[tuple[Any, ...], LaunchMarks] = {}
        self._first_graphs: dict[CodeType, MappedGraph] = {}

    def mapped(self, compiled: Any, stack: MarkStack) -> MappedGraph | None:
        if running.is_prepared(compiled):
            return running.mapped(compiled)
        with _as_overhead(stack):
            return running.mapped(compiled)

    def scope(self, graph: MappedGraph, caller: Caller, owner: str) -> Scope:
        with module_paths.variables_of(caller.function) as variables:
            if graph not in self._roots:
                self._roots[graph] = layer_names.root_paths(graph.map, variables)
            return layer_names.scope_of(owner, self._roots[graph], variables)

    def is_first_of_function(self, graph: MappedGraph, caller: Caller) -> bool:
        """DDP cuts a function's graph into several, and each has the module calls of the whole function."""
        return self._first_graphs.setdefault(caller.function.f_code, graph) is graph

    def marks(self, graph: MappedGraph, scope: Scope, stack: MarkStack) -> LaunchMarks:
        key = (graph, *scope.key())
        if key not in self._marks:
            with _as_overhead(stack):
                self._marks[key] = LaunchMarks(LayerNames(graph.map, scope, self._name_of))
        return self._marks[key]

    def _name_of(self, module: Any) -> str | None:
        mark = self.layers.get(id(module))
        return None if mark is None else mark.name


@contextlib.contextmanager
def _as_overhead(stack: MarkStack) -> Iterator[None]:
    entry = stack.push(mark_of(Kind.OVERHEAD, "profiler"))
    try:
        yield
    finally:
        stack.close(entry)
