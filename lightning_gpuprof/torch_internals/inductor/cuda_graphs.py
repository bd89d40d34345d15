"""Which statement of a wrapper added which nodes to a CUDA graph. A replay runs no Python, so only capture shows it."""

import contextlib
import ctypes
import functools
import sys
import weakref
from collections.abc import Callable
from itertools import pairwise
from types import FrameType
from typing import Any

import torch

from lightning_gpuprof.torch_internals import patches
from lightning_gpuprof.torch_internals.features import Feature, find
from lightning_gpuprof.torch_internals.inductor import graph_map, running

Capture = tuple[tuple[int, int | None], ...]  # each statement's line, and the number of its nodes if CUDA tells it

_NODE = "torch._inductor.cudagraph_trees:CUDAGraphNode"
CAPTURES = Feature(f"{_NODE}._record(self, model)", without="The work of CUDA graphs is not counted")

_captures: "weakref.WeakKeyDictionary[Any, Capture]" = weakref.WeakKeyDictionary()


def capture_of(cuda_graph: Any) -> Capture | None:
    """None if it was captured without us."""
    return _captures.get(cuda_graph)


def captures_noted() -> contextlib.AbstractContextManager[None]:
    if torch.backends.cuda.is_built() and CAPTURES.available():
        return patches.wrapped(find(_NODE), "_record", _noting)
    return contextlib.nullcontext()


def _noting(original: Callable[..., Any]) -> Callable[..., Any]:
    def record(node: Any, *args: Any, **kwargs: Any) -> Any:
        mapped = None
        with contextlib.suppress(Exception):  # the replays will be listed as uncounted
            mapped = running.mapped(_graph_being_called())
        cuda_graph = getattr(node, "graph", None)
        if mapped is None or cuda_graph is None or not args:
            return original(node, *args, **kwargs)
        return original(node, functools.partial(_capture, mapped, cuda_graph, args[0]), *args[1:], **kwargs)

    return record


def _capture(mapped: running.MappedGraph, cuda_graph: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    lines: list[int] = []
    counts: list[int | None] = []

    def note(line: int) -> None:
        lines.append(line)
        counts.append(_captured_nodes())

    with mapped.announcing(note):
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
    """Of the runtime that torch has loaded. In CUDA 12 and HIP the function that gives the graph has a suffix."""
    try:
        process = ctypes.CDLL(None)
        if torch.version.hip:
            return process["hipStreamGetCaptureInfo_v2"], process["hipGraphGetNodes"]
        suffix = "_v2" if str(torch.version.cuda).startswith(("11.", "12.")) else ""
        return process[f"cudaStreamGetCaptureInfo{suffix}"], process["cudaGraphGetNodes"]
    except (AttributeError, OSError, TypeError):
        return None
