"""What we learn about a graph while Inductor compiles it. The map travels with the graph through torch's caches.

Modules are named by Dynamo's paths, such as ``L['self'].blocks.0``, which start at the variables of the compiled
function. So one map serves every block that shares the graph.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct, field

from lightning_gpuprof.schema.trace import Call

VERSION = 2  # part of the cache key: raise it with any change to what a map holds
_ATTRIBUTE = "_lightning_gpuprof_map"

Size = int | str  # a number, or a Python expression of the graph's symbols


class ModuleOrigin(Struct, frozen=True, array_like=True):
    """Where in the model an operation comes from."""

    modules: tuple[str, ...]  # the calls that were open, outermost first
    backward: bool


class GraphOperation(Struct, frozen=True, array_like=True):
    """An operator call that may have FLOPs. The fields are those of a `Call`."""

    origin: ModuleOrigin
    name: str
    shapes: tuple[tuple[Size, ...], ...] = ()
    dtypes: tuple[str | None, ...] = ()
    scalars: tuple[Any, ...] = ()

    def call(self, symbols: Mapping[str, int]) -> Call:
        """With no shapes if a size depends on tensor values."""
        try:
            shapes = tuple(tuple(_evaluate(size, symbols) for size in shape) for shape in self.shapes)
        except NameError:
            return Call(self.name, ())
        return Call(self.name, shapes, self.dtypes, self.scalars)


class Statement(Struct, array_like=True):
    """A statement of the graph's Python wrapper that does work."""

    origins: tuple[ModuleOrigin, ...] = ()  # none: it works for the graph as a whole
    operations: tuple[GraphOperation, ...] = ()
    traced: bool = False  # it calls an operator, which a trace shows
    kernel: str = ""  # the name of a generated kernel


class GraphMap(Struct):
    backward: bool
    statements: dict[int, Statement]  # by line
    module_calls: dict[str, int] = field(default_factory=dict)  # of the whole compiled function
    lookups: tuple[GraphOperation, ...] = ()  # of embeddings, which tell the number of tokens
    symbols: dict[str, tuple[int, int | None]] = field(default_factory=dict)  # the input that has each, and its axis
    saved_for: dict[int, ModuleOrigin] = field(default_factory=dict)  # the first to need each input of a backward graph

    def symbol_values(self, inputs: Sequence[Any]) -> dict[str, int]:
        return {
            name: inputs[index] if axis is None else inputs[index].shape[axis]
            for name, (index, axis) in self.symbols.items()
        }


def attach(graph: Any, graph_map: GraphMap) -> None:
    """As bytes, so that a cache entry holds no class of ours."""
    setattr(graph, _ATTRIBUTE, msgspec.msgpack.encode(graph_map))


def is_attached(graph: Any) -> bool:
    return hasattr(graph, _ATTRIBUTE)


def read(graph: Any) -> GraphMap:
    return msgspec.msgpack.decode(getattr(graph, _ATTRIBUTE), type=GraphMap)


def _evaluate(size: Size, symbols: Mapping[str, int]) -> int:
    """Inductor printed the expression, as it does those of the wrapper that it runs."""
    return size if isinstance(size, int) else int(eval(_compiled(size), {"math": math}, symbols))


@functools.lru_cache(maxsize=1024)
def _compiled(expression: str) -> Any:
    return compile(expression, "<size>", "eval")
