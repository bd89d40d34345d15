"""Hooks that put into a fake step's log where each block starts and ends, and where each gradient is complete."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from lightning_gpuprof.estimation.events import BlockBoundary, GradientReady
from lightning_gpuprof.estimation.step_log import StepLog
from lightning_gpuprof.torch_internals.fake.operators import in_backward
from lightning_gpuprof.torch_internals.tensors import tensors_in


@contextlib.contextmanager
def block_hooks(log: StepLog, blocks: Sequence[nn.Module], weights: Sequence[nn.Parameter]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for index, block in enumerate(blocks):
            before = functools.partial(_before_forward, log, index)
            stack.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(block.register_forward_hook(functools.partial(_after_forward, log, index)))
        for index, weight in enumerate(weights):
            if weight.requires_grad:
                stack.enter_context(weight.register_post_accumulate_grad_hook(functools.partial(_ready, log, index)))
        yield


def _before_forward(log: StepLog, block: int, _module: nn.Module, args: Any, kwargs: Any) -> None:
    """A block's backward ends when all its inputs have their gradients.

    Under reentrant checkpointing, only this call tells that the block's backward starts.
    """
    log.add(BlockBoundary(block, starts=True))
    if not in_backward():
        inputs = _computed((args, kwargs))
        ends = _on_call(len(inputs), log, BlockBoundary(block, starts=False))
        for tensor in inputs:
            tensor.register_hook(ends)


def _after_forward(log: StepLog, block: int, _module: nn.Module, _args: Any, output: Any) -> None:
    """A block's backward starts with the node of any output.

    A node's hooks run after those of its tensor, so the block that took this output has ended by then. That may be the
    same block, if it runs twice in a row.
    """
    if not in_backward():
        log.add(BlockBoundary(block, starts=False))
        starts = _on_call(1, log, BlockBoundary(block, starts=True))
        for tensor in _computed(output):
            tensor.grad_fn.register_prehook(starts)


def _computed(values: Any) -> list[Any]:
    return [tensor for tensor in tensors_in(values) if tensor.grad_fn is not None]


def _on_call(number: int, log: StepLog, boundary: BlockBoundary) -> Callable[[Any], None]:
    """A hook that logs the boundary on its call of this number."""
    calls = itertools.count(1)

    def hook(_gradients: Any) -> None:
        if next(calls) == number:
            log.add(boundary)

    return hook


def _ready(log: StepLog, index: int, weight: torch.Tensor) -> None:
    allocation = None if weight.grad is None else log.locate(weight.grad)
    log.add(GradientReady(index, allocation[0] if allocation else None))
