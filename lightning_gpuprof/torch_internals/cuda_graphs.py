"""Knowing of CUDA graphs: when one is captured or replayed, and which private memory pools they hold."""

import contextlib
import gc
import inspect
import weakref
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from lightning_gpuprof.garbage_collector import instances_of
from lightning_gpuprof.torch_internals import dynamo, patches
from lightning_gpuprof.torch_internals.features import Feature

SNAPSHOT = Feature("torch.cuda:memory_snapshot", without="Peak memory leaves out the pools of CUDA graphs")
_DEFAULT_POOL = (0, 0)
_FIELDS = itemgetter("device", "address", "total_size", "allocated_size", "segment_pool_id")
_known_graphs: weakref.WeakSet[Any] = weakref.WeakSet()


@contextlib.contextmanager
def graph_captures_inside(context: Callable[[], contextlib.AbstractContextManager[None]]) -> Iterator[None]:
    """Run each capture, the user's or Inductor's, inside ``context()``."""
    captures: dict[int, contextlib.ExitStack] = {}  # by the id of the graph

    def entering(original: Callable[..., Any]) -> Callable[..., Any]:
        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
            with contextlib.ExitStack() as stack:
                stack.enter_context(context())
                result = original(graph, *args, **kwargs)
                captures[id(graph)] = stack.pop_all()
                return result

        return capture_begin

    def leaving(original: Callable[..., Any]) -> Callable[..., Any]:
        def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
            with captures.pop(id(graph), contextlib.nullcontext()):
                return original(graph, *args, **kwargs)

        return capture_end

    with (
        patches.wrapped(torch.cuda.CUDAGraph, "capture_begin", entering),
        patches.wrapped(torch.cuda.CUDAGraph, "capture_end", leaving),
    ):
        yield


class PoolSegment(NamedTuple):
    """Memory that the allocator has taken from the driver."""

    gpu: int
    address: int
    size: int
    allocated: int  # the part that it counts as in use
    pool: tuple[int, int]


def replays_noted() -> contextlib.AbstractContextManager[None]:
    """While inside, remember each graph that is replayed. A search misses those that ``gc.freeze`` has hidden."""

    def wrap(replay: Callable[..., Any]) -> Callable[..., Any]:
        def call(graph: Any, *args: Any, **kwargs: Any) -> Any:
            _known_graphs.add(graph)
            return replay(graph, *args, **kwargs)

        dynamo.never_compile([call])
        return call

    return patches.wrapped(torch.cuda.CUDAGraph, "replay", wrap)


def any_graph_exists() -> bool:
    """Whether the process has a CUDA graph. Where ``gc.freeze`` may have hidden one, any private pool counts."""
    if _known_graphs or instances_of(torch.cuda.CUDAGraph):
        return True
    return bool(gc.get_freeze_count() and PrivatePools().segments(ever_reserved=0))


def of_live_graphs(segments: list[PoolSegment]) -> list[PoolSegment]:
    """The segments of graphs that are alive, without a ``torch.cuda.MemPool``'s and those left in the cache."""
    pools = set()
    for graph in _known_graphs:
        with contextlib.suppress(RuntimeError):  # it has captured nothing, or was reset
            pools.add(graph.pool())
    return [segment for segment in segments if segment.pool in pools]


class PrivatePools:
    """Finds the allocator's private pools. A snapshot is slow on a large heap, so one is taken only when needed."""

    def __init__(self) -> None:
        self._ever_reserved = -1
        self._segments: list[PoolSegment] = []

    def segments(self, ever_reserved: int) -> list[PoolSegment]:
        """The pools' segments. `ever_reserved` is all that the allocator has taken; until it grows, no pool is new."""
        has_grown, self._ever_reserved = ever_reserved != self._ever_reserved, ever_reserved
        if (has_grown or self._segments) and SNAPSHOT.available():
            with SNAPSHOT.attempted():
                every = (PoolSegment(*_FIELDS(segment)) for segment in _snapshot())
                self._segments = [segment for segment in every if segment.pool != _DEFAULT_POOL]
        if has_grown and self._segments:
            _known_graphs.update(instances_of(torch.cuda.CUDAGraph))
        return self._segments


def _snapshot() -> list[dict[str, Any]]:
    """The allocator's segments, without the user's memory history, which can take seconds to read."""
    snapshot: Any = torch.cuda.memory_snapshot
    options = {"include_traces": False} if "include_traces" in inspect.signature(snapshot).parameters else {}
    return list(snapshot(**options))
