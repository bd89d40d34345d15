"""Seeing optimizer steps, ``zero_grad`` and gradient clipping."""

import contextlib
import functools
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_gpuprof.torch_internals import compiled_code, patches
from lightning_gpuprof.torch_internals.features import Feature, find

_OPTIMIZER = sys.modules[torch.optim.Optimizer.__module__]


@functools.cache
def _table_names() -> tuple[str, str]:
    """Of torch's tables of global hooks before a step and after it, as their handles show."""
    with (
        register_optimizer_step_pre_hook(lambda *_: None) as before,
        register_optimizer_step_post_hook(lambda *_: None) as after,
    ):
        names = {id(value): name for name, value in vars(_OPTIMIZER).items()}
        return names[id(before.hooks_dict_ref())], names[id(after.hooks_dict_ref())]


STEP_HOOKS = Feature(works=lambda: all(_table_names()), without="The optimizer's steps cannot be seen")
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
    return _Hooks(getattr(_OPTIMIZER, table), {})


@contextlib.contextmanager
def _hooked(hook: Callable[..., Any], *, after: bool) -> Iterator[None]:
    STEP_HOOKS.require()
    table = _table_names()[after]
    hooks = _stand_in(table)
    with patches.entry(hooks.maps[1], hook, hook), compiled_code.absent(patches.replaced(_OPTIMIZER, table, hooks)):
        yield


@contextlib.contextmanager
def around_steps(before: Callable[..., Any], after: Callable[..., None]) -> Iterator[None]:
    """Hooks as for ``register_optimizer_step_pre_hook`` and its twin, which compiled code does not run."""
    with _hooked(before, after=False), after_steps(after):
        yield


def after_steps(hook: Callable[..., None]) -> contextlib.AbstractContextManager[None]:
    return _hooked(hook, after=True)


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
