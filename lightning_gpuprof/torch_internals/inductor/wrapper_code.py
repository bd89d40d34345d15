"""The Python wrapper that Inductor writes for a graph: finding its statements that do work, and hearing of each.

A `MappedGraph` runs a copy of the wrapper's code that announces each such statement. The replay of a CUDA graph runs no
Python, so the same is done during its capture, to learn which statement added which of its nodes.
"""

import ast
import contextlib
import ctypes
import functools
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterator
from itertools import pairwise
from types import FrameType
from typing import Any, NamedTuple

import torch

from lightning_gpuprof.torch_internals import patches
from lightning_gpuprof.torch_internals.features import Feature, find
from lightning_gpuprof.torch_internals.inductor import graph_map

LOADED_MODULES = "torch._inductor.codecache:PyCodeCache.modules"
_ENTRY_POINTS = re.compile(r"call|partition_\d+")
_PLUMBING = re.compile(
    r"(.*\.)?(empty_strided\w*|empty_generic|reinterpret_tensor|alloc_from_pool|assert_\w+|copy_\w*misaligned"
    r"|get_raw_stream|set_device|clear|size|stride)"
)
_PLACEHOLDER = "<lightning_gpuprof announcer>"

CURRENT_NODE = "torch._C:_current_autograd_node"
INSTRUMENTING = Feature(without="A compiled region is not split by layer")
_graphs: dict[int, "MappedGraph | None"] = {}  # by the id of each living graph, which cannot be hashed

Capture = tuple[tuple[int, int | None], ...]  # each statement's line, and the number of its nodes if CUDA tells it

_NODE = "torch._inductor.cudagraph_trees:CUDAGraphNode"
CAPTURES = Feature(f"{_NODE}._record(self, model)", without="The work of CUDA graphs is not counted")

_captures: "weakref.WeakKeyDictionary[Any, Capture]" = weakref.WeakKeyDictionary()


class MappedGraph:
    """A compiled graph with its map, and the copy of its wrapper."""

    def __init__(self, graph: Any) -> None:
        self.map = graph_map.read(graph)
        self._wrapper = InstrumentedWrapper(graph, self.map.statements, _announce)

    @contextlib.contextmanager
    def announcing(self, listener: Callable[[int], None]) -> Iterator[None]:
        """Meanwhile the graph's wrapper calls ``listener(line)`` before each statement of the map."""
        outer, _thread.listener = _thread.listener, listener
        try:
            with self._wrapper.swapped_in():
                yield
        finally:
            _thread.listener = outer


def mapped(graph: Any) -> MappedGraph | None:
    """The `MappedGraph` of a compiled graph; None if that was compiled without us."""
    if not graph_map.is_attached(graph):
        return None
    if id(graph) not in _graphs:
        _graphs[id(graph)] = None
        weakref.finalize(graph, _graphs.pop, id(graph), None)
        with INSTRUMENTING.attempted():
            _graphs[id(graph)] = MappedGraph(graph)
    return _graphs[id(graph)]


def is_prepared(graph: Any) -> bool:
    """Whether `mapped` will return at once. Its first call for a graph compiles the copy, which takes a while."""
    return id(graph) in _graphs or not graph_map.is_attached(graph)


def current_node() -> Any:
    """The autograd node that this thread is evaluating, if any."""
    return torch._C._current_autograd_node()


class _ListenerOfThread(threading.local):
    listener: Callable[[int], None] | None = None  # a copy is in place for all threads, but only one listens


_thread = _ListenerOfThread()


def _announce(line: int) -> None:
    if (listener := _thread.listener) is not None:
        listener(line)


class WorkStatement(NamedTuple):
    line: int
    callee: str  # such as ``extern_kernels.mm`` or ``triton_poi_fused_add_0.run``
    names: frozenset[str]  # every variable in it
    runs_subgraph: bool


def work_statements(source: str) -> list[WorkStatement]:
    """Each call in the wrapper that is not known to be free, in the order of the source."""
    tree = ast.parse(source)
    functions = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    found = []
    for _, function in _entry_points(tree):
        for block in _blocks(function):
            for statement in block:
                callee = _callee(statement)
                if callee and not _PLUMBING.fullmatch(callee):
                    names = frozenset(node.id for node in ast.walk(statement) if isinstance(node, ast.Name))
                    runs_subgraph = callee in functions and not _ENTRY_POINTS.fullmatch(callee)
                    found.append(WorkStatement(statement.lineno, callee, names, runs_subgraph))
    return sorted(found, key=lambda statement: statement.line)


class InstrumentedWrapper:
    """A copy of the wrapper's code, with a call of ``announce(line)`` before each of these lines and its allocations.

    Others hold the wrapper's functions inside closures of their own, so it is the functions' code that is swapped.
    """

    def __init__(self, graph: Any, lines: Collection[int], announce: Callable[[int], None]) -> None:
        loaded = sys.modules["torch._inductor.codecache"].PyCodeCache.modules
        modules = [module for module in loaded if getattr(module, "key", None) == graph.cache_key]
        if not modules:
            raise LookupError(f"torch has forgotten the module of graph {graph.cache_key}")
        self._swaps: list[tuple[types.FunctionType, types.CodeType]] = []
        for path, definition in _entry_points(ast.parse(graph.source_code)):
            _insert_announcements(definition, lines)
            code = _compile(definition, modules[0].__file__, announce)
            for module in modules:
                owner = getattr(module, path) if path else module
                self._swaps.append((getattr(owner, definition.name), code))

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        swaps = [(function, function.__code__, code) for function, code in self._swaps if function.__code__ is not code]
        for function, _, code in swaps:
            function.__code__ = code
        try:
            yield
        finally:
            for function, original, _ in swaps:
                function.__code__ = original


def _entry_points(tree: ast.Module) -> Iterator[tuple[str, ast.FunctionDef]]:
    """The functions that run the graph itself, each with the name of its class, if it has one."""
    classes = [(node.name, node.body) for node in tree.body if isinstance(node, ast.ClassDef)]
    for name, body in [("", tree.body), *classes]:
        for node in body:
            if isinstance(node, ast.FunctionDef) and _ENTRY_POINTS.fullmatch(node.name):
                yield name, node


def _blocks(node: Any) -> Iterator[list[ast.stmt]]:
    """The lists of statements in a function, but not in the functions that it defines."""
    for block in filter(None, (getattr(node, "body", None), getattr(node, "orelse", None))):
        yield block
        for statement in block:
            if isinstance(statement, ast.With | ast.If | ast.While | ast.For):
                yield from _blocks(statement)


def _callee(statement: ast.stmt) -> str:
    if isinstance(statement, ast.Expr | ast.Assign) and isinstance(statement.value, ast.Call):
        return ast.unparse(statement.value.func)
    return ""


def _insert_announcements(function: ast.FunctionDef, lines: Collection[int]) -> None:
    """A launch's turn begins with the first allocation since the last launch, as an eager operator's does."""
    for block in list(_blocks(function)):
        statements: list[ast.stmt] = []
        first_allocation = None
        for statement in block:
            if first_allocation is None and _callee(statement).startswith("empty_"):
                first_allocation = len(statements)
            if statement.lineno in lines and _callee(statement):
                position = len(statements) if first_allocation is None else first_allocation
                statements.insert(position, _announcement(statement))
                first_allocation = None
            statements.append(statement)
        block[:] = statements


def _announcement(statement: ast.stmt) -> ast.stmt:
    announce = ast.Attribute(ast.Constant(_PLACEHOLDER), "__call__", ast.Load())
    call = ast.Expr(ast.Call(announce, [ast.Constant(statement.lineno)], []))
    return ast.fix_missing_locations(ast.copy_location(call, statement))


def _compile(function: ast.FunctionDef, filename: str, announce: Callable[[int], None]) -> types.CodeType:
    """`announce` becomes a constant of the code, so that the wrapper's module gains no name of ours."""
    module = compile(ast.Module([function], []), filename, "exec", dont_inherit=True)
    code = next(constant for constant in module.co_consts if isinstance(constant, types.CodeType))
    return code.replace(co_consts=tuple(announce if value == _PLACEHOLDER else value for value in code.co_consts))


def capture_of(cuda_graph: Any) -> Capture | None:
    """Which statement added which nodes to a CUDA graph; None if it was captured without us.

    Analysis splits a replay into layers only if it has exactly as many kernels and copies as there are nodes here, and
    every generated kernel is in its place. Otherwise the graph is one row.
    """
    return _captures.get(cuda_graph)


def captures_noted() -> contextlib.AbstractContextManager[None]:
    """While inside, note that for each CUDA graph that Inductor captures."""
    if torch.backends.cuda.is_built() and CAPTURES.available():
        return patches.wrapped(find(_NODE), "_record", _noting)
    return contextlib.nullcontext()


def _noting(original: Callable[..., Any]) -> Callable[..., Any]:
    def record(node: Any, *args: Any, **kwargs: Any) -> Any:
        graph = None
        with contextlib.suppress(Exception):  # the replays will be listed as uncounted
            graph = mapped(_graph_being_called())
        cuda_graph = getattr(node, "graph", None)
        if graph is None or cuda_graph is None or not args:
            return original(node, *args, **kwargs)
        return original(node, functools.partial(_capture, graph, cuda_graph, args[0]), *args[1:], **kwargs)

    return record


def _capture(graph: MappedGraph, cuda_graph: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    lines: list[int] = []
    counts: list[int | None] = []

    def note(line: int) -> None:
        lines.append(line)
        counts.append(_captured_nodes())

    with graph.announcing(note):
        outputs = model(*args, **kwargs)
    counts.append(_captured_nodes())
    added = [None if before is None or after is None else after - before for before, after in pairwise(counts)]
    _captures[cuda_graph] = tuple(zip(lines, added, strict=True))
    return outputs


def _graph_being_called() -> Any:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "__call__" and graph_map.is_attached(frame.f_locals.get("self")):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def _captured_nodes() -> int | None:
    """The size of the graph that the current stream is capturing. CUDA allows both calls during a capture."""
    functions = _runtime_functions()
    if functions is None:
        return None
    capture_info, graph_nodes = functions
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    status, graph, count = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_size_t()
    if capture_info(stream, ctypes.byref(status), None, ctypes.byref(graph), None, None, None) or not graph:
        return None
    return None if graph_nodes(graph, None, ctypes.byref(count)) else count.value


@functools.cache
def _runtime_functions() -> tuple[Any, Any] | None:
    """Find the two functions in the runtime that torch has loaded. In CUDA 12 and HIP the first has a suffix."""
    try:
        process = ctypes.CDLL(None)
        if torch.version.hip:
            return process["hipStreamGetCaptureInfo_v2"], process["hipGraphGetNodes"]
        suffix = "_v2" if str(torch.version.cuda).startswith(("11.", "12.")) else ""
        return process[f"cudaStreamGetCaptureInfo{suffix}"], process["cudaGraphGetNodes"]
    except (AttributeError, OSError, TypeError):
        return None
