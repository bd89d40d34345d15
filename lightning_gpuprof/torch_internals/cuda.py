"""CUDA work that is no operator."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from lightning_gpuprof.schema.compiled import REPLAY
from lightning_gpuprof.torch_internals import patches
from lightning_gpuprof.torch_internals.features import Feature, find
from lightning_gpuprof.torch_internals.kineto import record_function

EMPTY_KERNELS = Feature(
    "torch.cuda:_sleep", without="CUPTI may lose the first kernels of a step, and what it costs afterwards is unknown"
)


def launch_empty_kernels(count: int) -> None:
    """On the current device. They allocate nothing."""
    if EMPTY_KERNELS.available():
        spin = find(EMPTY_KERNELS.needs[0])
        with EMPTY_KERNELS.attempted():
            for _ in range(count):
                spin(0)


def graph_replays_shown() -> contextlib.AbstractContextManager[None]:
    """A CUDA graph runs no operators. As an operator with no formula, its work is uncounted instead of zero."""

    def wrap(replay: Any) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with record_function(REPLAY):
                return replay(*args, **kwargs)

        return call

    return patches.wrapped(torch.cuda.CUDAGraph, "replay", wrap)
