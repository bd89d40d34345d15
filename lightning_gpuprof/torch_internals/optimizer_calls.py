"""Seeing optimizer steps, ``zero_grad`` and gradient clipping."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_gpuprof.torch_internals import patches
from lightning_gpuprof.torch_internals.features import Feature, find
from lightning_gpuprof.torch_internals.module_calls import HOOK_KEY

STEP_HOOKS = Feature(
    "torch.optim.optimizer:_global_optimizer_pre_hooks",
    "torch.optim.optimizer:_global_optimizer_post_hooks",
    without="The optimizer's work counts as between phases",
)
# Scripts import these by name, so we reach into the ``no_grad`` wrapper that each one is, and leave the name alone.
CLIPPING = Feature(
    *(
        f"torch.nn.utils:{name}.__closure__"
        for name in ("clip_grad_norm_", "clip_grad_value_", "get_total_norm", "clip_grads_with_norm_")
    ),
    without="Gradient clipping in a plain loop counts as between phases",
)


@contextlib.contextmanager
def around_steps(before: Callable[..., Any], after: Callable[..., None]) -> Iterator[None]:
    """Hooks as for ``register_optimizer_step_pre_hook`` and its twin, under keys that never change."""
    with contextlib.ExitStack() as stack:
        if STEP_HOOKS.available():
            pre_hooks, post_hooks = map(find, STEP_HOOKS.needs)
            stack.enter_context(patches.entry(pre_hooks, HOOK_KEY, before))
            stack.enter_context(patches.entry(post_hooks, HOOK_KEY, after))
        yield


def after_steps(hook: Callable[..., None]) -> contextlib.AbstractContextManager[None]:
    """A second hook, beside those of `around_steps`."""
    if not STEP_HOOKS.available():
        return contextlib.nullcontext()
    return patches.entry(find(STEP_HOOKS.needs[1]), HOOK_KEY - 1, hook)


def zero_grad_wrapped(wrap: patches.Wrap) -> contextlib.AbstractContextManager[None]:
    return patches.wrapped(torch.optim.Optimizer, "zero_grad", wrap)


@contextlib.contextmanager
def clipping_wrapped(wrap: patches.Wrap) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if CLIPPING.available():
            for closure in map(find, CLIPPING.needs):
                for cell in closure:
                    if callable(cell.cell_contents) and not isinstance(cell.cell_contents, type):
                        stack.enter_context(patches.wrapped(cell, "cell_contents", wrap))
        yield
