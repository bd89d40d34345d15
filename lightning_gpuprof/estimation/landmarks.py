"""Hooks that put into a fake step's log where each block starts and ends, and where each gradient is complete."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from lightning_gpuprof.capture.step.model_map import tensors_in
from lightning_gpuprof.estimation.events import Boundary, Gradient
from lightning_gpuprof.estimation.step_log import StepLog
from lightning_gpuprof.torch_internals.fake.operators import in_backward


@contextlib.contextmanager
def logged(log: StepLog, blocks: Sequence[nn.Module], weights: Sequence[nn.Parameter]) -> Iterator[None]:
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
    """Under reentrant checkpointing, only this call tells that the block's backward starts."""
    log.add(Boundary(block, starts=True))
    if not in_backward():
        _when_reached(log, (args, kwargs), Boundary(block, starts=False), all_of_them=True)


def _after_forward(log: StepLog, block: int, _module: nn.Module, _args: Any, output: Any) -> None:
    if not in_backward():
        log.add(Boundary(block, starts=False))
        _when_reached(log, output, Boundary(block, starts=True))


def _when_reached(log: StepLog, values: Any, boundary: Boundary, all_of_them: bool = False) -> None:
    """Log a boundary when backward has the gradient of any of the tensors among the values, or of the last."""
    tensors = [tensor for tensor in tensors_in(values) if tensor.grad_fn is not None]
    awaited = len(tensors) if all_of_them else 1

    def reached(_gradient: torch.Tensor) -> None:
        nonlocal awaited
        awaited -= 1
        if awaited == 0:
            log.add(boundary)

    for tensor in tensors:
        tensor.register_hook(reached)


def _ready(log: StepLog, index: int, weight: torch.Tensor) -> None:
    allocation = None if weight.grad is None else log.locate(weight.grad)
    log.add(Gradient(index, allocation[0] if allocation else None))
