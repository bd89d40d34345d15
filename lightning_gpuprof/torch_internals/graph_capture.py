"""Knowing when a CUDA graph is being captured."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_gpuprof.torch_internals import patches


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
