"""What we learn about a graph while Inductor compiles it. The map travels with the graph through torch's caches.

Modules are named by Dynamo's paths, such as ``L['self'].blocks.0``, which start at the variables of the compiled
function. So one map serves every block that shares the graph.
"""

import ast
import contextlib
import functools
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, field
from torch import nn

from lightning_gpuprof.schema.trace import Call

REWRITTEN_CODE = "torch._dynamo.utils:orig_code_map"
_GETATTR = re.compile(r"getattr\(((?:(?!getattr\().)*?), '([^']*)'\)")
_STEP = re.compile(r"\.(?P<name>[^.\[]+)|\[slice\((?P<bounds>[^)]*)\)\]|\[(?P<key>'[^']*'|\"[^\"]*\"|[^\]]*)\]")

ModulePath = tuple[str, ...]  # "L" or "G", and then each step as Dynamo writes it

VERSION = 2  # part of the cache key: raise it with any change to what a map holds
_ATTRIBUTE = "_lightning_gpuprof_map"

Size = int | str  # a number, or a Python expression of the graph's symbols


class CompiledFrame(NamedTuple):
    """The Python frames around a forward graph's call."""

    function: FrameType  # of the compiled function, as Dynamo rewrote it
    node: Any  # the autograd node that will run the backward graph, if any


def find_caller() -> CompiledFrame | None:
    """Find, up the stack, the compiled function that is calling a forward graph."""
    rewritten = sys.modules["torch._dynamo.utils"].orig_code_map
    frame: FrameType | None = sys._getframe(1)
    node = None
    while frame is not None:
        code: CodeType = frame.f_code
        if code in rewritten:
            return CompiledFrame(frame, node)
        if node is None and code.co_name == "forward" and code.co_varnames[:1] == ("ctx",):
            with variables_of(frame) as variables:
                node = variables["L"].get("ctx")
        frame = frame.f_back
    return None


@contextlib.contextmanager
def variables_of(frame: FrameType) -> Iterator[dict[str, Any]]:
    """Yield the local and the global variables of a frame, where paths start.

    Before Python 3.13 a frame keeps the copy of its locals, which would keep tensors alive, so it is cleared
    afterwards.
    """
    variables = frame.f_locals
    try:
        yield {"L": variables, "G": frame.f_globals}
    finally:
        if isinstance(variables, dict):
            variables.clear()


@functools.lru_cache(maxsize=65536)
def parse_path(path: str) -> ModulePath:
    """Split a path into its steps; none if we cannot follow it. It is no Python: ``.0`` is a child's name."""
    replaced = 1
    while replaced:
        path, replaced = _GETATTR.subn(r"\1.\2", path)
    steps = (path[:1], *(match[0] for match in _STEP.finditer(path, 1)))
    return steps if steps[0] in ("L", "G") and "".join(steps) == path else ()


def first_module(variables: Mapping[str, Any], path: ModulePath) -> tuple[ModulePath, nn.Module] | None:
    """The shortest start of a path that leads to a module, and that module."""
    value = variables.get(path[0]) if path else None
    for length, step in enumerate(path[1:], start=2):
        value = follow_path(value, (step,))
        if isinstance(value, nn.Module):
            return path[:length], value
    return None


def follow_path(value: Any, steps: ModulePath) -> Any:
    """The object that these steps lead to from `value`; None if there is none."""
    try:
        for step in steps:
            value = _take_step(value, step)
    except (AttributeError, LookupError, TypeError, ValueError, SyntaxError):
        return None
    return value


def _take_step(value: Any, step: str) -> Any:
    is_name, key = _read_step(step)
    if not is_name:
        return value[key]
    if isinstance(value, nn.Module):
        with contextlib.suppress(AttributeError):
            return nn.Module.__getattr__(value, key)  # a child, also one whose name a method has
    return getattr(value, key)


@functools.lru_cache(maxsize=4096)
def _read_step(step: str) -> tuple[bool, Any]:
    """Whether it is an attribute, and its name or key."""
    match = _STEP.fullmatch(step)
    assert match is not None
    if match["name"] is not None:
        return True, match["name"]
    if match["bounds"] is not None:
        return False, slice(*ast.literal_eval(match["bounds"]))
    return False, ast.literal_eval(match["key"])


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
        """The call, given the sizes of the graph's symbols. It has no shapes if one depends on a tensor's values."""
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
    """What one compiled graph does, statement by statement."""

    backward: bool
    statements: dict[int, Statement]  # by line
    module_calls: dict[str, int] = field(default_factory=dict)  # of the whole compiled function
    lookups: tuple[GraphOperation, ...] = ()  # of embeddings, which tell the number of tokens
    symbols: dict[str, tuple[int, int | None]] = field(default_factory=dict)  # the input that has each, and its axis
    saved_for: dict[int, ModuleOrigin] = field(default_factory=dict)  # the first to need each input of a backward graph

    def symbol_values(self, inputs: Sequence[Any]) -> dict[str, int]:
        """The sizes that the graph's symbols have in a call with these inputs."""
        return {
            name: inputs[index] if axis is None else inputs[index].shape[axis]
            for name, (index, axis) in self.symbols.items()
        }


def attach(graph: Any, graph_map: GraphMap) -> None:
    """Store a map on its compiled graph. It goes as bytes, so that a cache entry holds no class of ours."""
    setattr(graph, _ATTRIBUTE, msgspec.msgpack.encode(graph_map))


def is_attached(graph: Any) -> bool:
    return hasattr(graph, _ATTRIBUTE)


def read(graph: Any) -> GraphMap:
    return msgspec.msgpack.decode(getattr(graph, _ATTRIBUTE), type=GraphMap)


def _evaluate(size: Size, symbols: Mapping[str, int]) -> int:
    """Work out a size. Its expression was printed by Inductor, as are those in the wrapper that it runs."""
    return size if isinstance(size, int) else int(eval(_compiled(size), {"math": math}, symbols))


@functools.lru_cache(maxsize=1024)
def _compiled(expression: str) -> Any:
    return compile(expression, "<size>", "eval")
