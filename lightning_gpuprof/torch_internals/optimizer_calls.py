"""Seeing optimizer steps, ``zero_grad`` and gradient clipping."""

import contextlib
import functools
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_gpuprof.torch_internals import compiled_code, patches
from lightning_gpuprof.torch_internals.features import Feature, find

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


class _Hooks(ChainMap[Any, Any]):
    """Stands in for one of torch's tables: what the user registers goes into that, and our hooks follow.

    Ours could not come and go in the table itself, as a step that is going through it would raise.
    """

    def values(self) -> Any:
        theirs, ours = self.maps
        return [*theirs.values(), *ours.values()]


@functools.cache  # for good: the handle of a hook that the user registers meanwhile refers to it weakly
def _stand_in(table: str) -> _Hooks:
    return _Hooks(find(table), {})


@contextlib.contextmanager
def _hooked(table: str, hook: Callable[..., Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if STEP_HOOKS.available():
            home, _, name = table.partition(":")
            hooks = _stand_in(table)
            stack.enter_context(patches.entry(hooks.maps[1], hook, hook))
            stack.enter_context(compiled_code.absent(patches.replaced(sys.modules[home], name, hooks)))
        yield


@contextlib.contextmanager
def around_steps(before: Callable[..., Any], after: Callable[..., None]) -> Iterator[None]:
    """Hooks as for ``register_optimizer_step_pre_hook`` and its twin, which compiled code does not run."""
    with _hooked(STEP_HOOKS.needs[0], before), after_steps(after):
        yield


def after_steps(hook: Callable[..., None]) -> contextlib.AbstractContextManager[None]:
    return _hooked(STEP_HOOKS.needs[1], hook)


def zero_grad_wrapped(wrap: patches.Wrap) -> contextlib.AbstractContextManager[None]:
    return compiled_code.absent(patches.wrapped(torch.optim.Optimizer, "zero_grad", wrap))


@contextlib.contextmanager
def clipping_wrapped(wrap: patches.Wrap) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if CLIPPING.available():
            for closure in map(find, CLIPPING.needs):
                for cell in closure:
                    if callable(cell.cell_contents) and not isinstance(cell.cell_contents, type):
                        stack.enter_context(compiled_code.absent(patches.wrapped(cell, "cell_contents", wrap)))
        yield
