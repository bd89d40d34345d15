"""Giving a graph's map the names of the layers that one call of it works for."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from lightning_gpuprof.schema.compiled import HiddenCall, Launch
from lightning_gpuprof.torch_internals.inductor import module_paths
from lightning_gpuprof.torch_internals.inductor.graph_map import GraphMap, Origin
from lightning_gpuprof.torch_internals.inductor.module_paths import Path

NameOf = Callable[[Any], str | None]  # a module's layer; None for anything that is not part of the model


class Scope(NamedTuple):
    """All that tells two calls of one graph apart, such as those for two blocks."""

    owner: str  # the row of the code that is in no module's call
    roots: tuple[tuple[Path, "weakref.ref[nn.Module]"], ...]  # the first module on each path

    def key(self) -> tuple[Any, ...]:
        return self.owner, *(id(module()) for _, module in self.roots)


def root_paths(graph_map: GraphMap, variables: Mapping[str, Any]) -> tuple[Path, ...]:
    """Dynamo's guards keep the way to each module as it is, so this holds for every call of the graph."""
    origins = (origin for statement in graph_map.statements.values() for origin in statement.origins)
    paths = {*graph_map.module_calls, *(path for origin in origins for path in origin.modules)}
    found = (module_paths.first_module(variables, module_paths.parse(path)) for path in paths)
    return tuple(sorted({root for root, _ in filter(None, found)}))


def scope_of(owner: str, roots: tuple[Path, ...], variables: Mapping[str, Any]) -> Scope:
    modules = ((root, module_paths.follow(variables[root[0]], root[1:])) for root in roots)
    return Scope(owner, tuple((root, weakref.ref(module)) for root, module in modules if module is not None))


class LayerNames:
    """One graph's statements in one scope."""

    def __init__(self, graph_map: GraphMap, scope: Scope, name_of: NameOf) -> None:
        self.map, self.scope, self._name_of = graph_map, scope, name_of
        self._roots = dict(scope.roots)
        self._names: dict[str, str | None] = {}

    def layer(self, origin: Origin) -> str:
        """The innermost module that is a layer of the model. A module that is made on the fly is none."""
        names = (self._name(path) for path in reversed(origin.modules))
        return next((name for name in names if name is not None), self.scope.owner)

    def calls(self) -> dict[str, int]:
        """In the order of their first call. The owner's own call was seen from outside."""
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
        """For work that belongs to no statement."""
        return Launch("backward" if self.map.backward else "forward", (self.scope.owner,))

    def launch(self, line: int, symbols: Mapping[str, int], *, replayed: bool = False) -> Launch:
        """A replay runs no operators, so then those of library calls are hidden too."""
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

    def _phase(self, origins: tuple[Origin, ...]) -> str:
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
        steps = module_paths.parse(path)
        length = next((length for length in range(len(steps) + 1) if steps[:length] in self._roots), None)
        return None if length is None else module_paths.follow(self._roots[steps[:length]](), steps[length:])
