"""Running a graph that has a map, with a call to us before each of its statements."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_gpuprof.torch_internals.features import Feature
from lightning_gpuprof.torch_internals.inductor import graph_map
from lightning_gpuprof.torch_internals.inductor.wrapper_code import InstrumentedWrapper

CURRENT_NODE = "torch._C:_current_autograd_node"
INSTRUMENTING = Feature(without="A compiled region is not split by layer")


class _ListenerOfThread(threading.local):
    listener: Callable[[int], None] | None = None  # a twin is in place for all threads, but only its caller listens


_thread = _ListenerOfThread()
_graphs: dict[int, "MappedGraph | None"] = {}  # by the id of each living graph, which cannot be hashed


class MappedGraph:
    def __init__(self, graph: Any) -> None:
        self.map = graph_map.read(graph)
        self.twin = InstrumentedWrapper(graph, self.map.statements, _announce)

    @contextlib.contextmanager
    def announcing(self, listener: Callable[[int], None]) -> Iterator[None]:
        """Meanwhile the graph's wrapper calls ``listener(line)`` before each statement of the map."""
        outer, _thread.listener = _thread.listener, listener
        try:
            with self.twin.swapped_in():
                yield
        finally:
            _thread.listener = outer


def is_prepared(graph: Any) -> bool:
    """The first call of `mapped` for a graph compiles its twin, which takes a while."""
    return id(graph) in _graphs or not graph_map.is_attached(graph)


def mapped(graph: Any) -> MappedGraph | None:
    """None for a graph that was compiled without us."""
    if not graph_map.is_attached(graph):
        return None
    if id(graph) not in _graphs:
        _graphs[id(graph)] = None
        weakref.finalize(graph, _graphs.pop, id(graph), None)
        with INSTRUMENTING.attempted():
            _graphs[id(graph)] = MappedGraph(graph)
    return _graphs[id(graph)]


def current_node() -> Any:
    """The autograd node that this thread is evaluating, if any."""
    return torch._C._current_autograd_node()


def _announce(line: int) -> None:
    if (listener := _thread.listener) is not None:
        listener(line)
