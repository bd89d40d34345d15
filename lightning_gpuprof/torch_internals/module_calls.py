"""Seeing each call of a module."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn.modules import module as torch_module

from lightning_gpuprof.torch_internals import compiled_code, dynamo, graph_breaks, patches
from lightning_gpuprof.torch_internals.features import Feature, find

# Dynamo guards on the keys of global hooks, so ours are always the same, and none that torch hands out.
HOOK_KEY = -0x6770
_FRAMES_FOR_OUR_HOOKS = 100
Hook = Callable[..., None]

GLOBAL_HOOKS = Feature(
    "torch.nn.modules.module:_global_forward_pre_hooks",
    "torch.nn.modules.module:_global_forward_hooks",
    "torch.nn.modules.module:_global_forward_hooks_always_called",
    without="Work is not split by layer",
)


@contextlib.contextmanager
def hooked(before: Hook, after: Hook, modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Call ``before(module, args)`` and ``after(module, args, output)`` around each eager call of any module.

    The hooks are global, as a module's own would switch off fast paths and survive a copy. Those of `modules` that
    were compiled in place run their hooks inside the compiled code, so they are wrapped instead.
    """
    with contextlib.ExitStack() as stack:
        if GLOBAL_HOOKS.available():
            hooks = list(zip(map(find, GLOBAL_HOOKS.needs), (before, after, True), strict=True))
            stack.enter_context(hook_warning_silenced())
            stack.enter_context(room_for_hook_frames())
            for table, hook in hooks:
                stack.enter_context(patches.entry(table, HOOK_KEY, hook))
            if dynamo.is_loaded():
                set_running = stack.enter_context(graph_breaks.eager_calls_traced(before, after))
                stack.enter_context(compiled_code.watched(functools.partial(_place_hooks, hooks, set_running)))
            for module in modules:
                if vars(module).get("_compiled_call_impl") is not None:
                    wrap = functools.partial(_between_hooks, module, before, after)
                    stack.enter_context(patches.wrapped(module, "_compiled_call_impl", wrap))
        yield


def remove_hooks() -> None:
    """For a forked child, which never leaves the parent's ``with`` blocks."""
    for table in filter(None, map(find, GLOBAL_HOOKS.needs)):
        table.pop(HOOK_KEY, None)


def _place_hooks(
    hooks: list[tuple[Any, Any]], set_running: Callable[[bool], None], compiled_anywhere: bool, compiled_here: bool
) -> None:
    for table, hook in hooks:
        if compiled_anywhere:
            table.pop(HOOK_KEY, None)
        else:
            table[HOOK_KEY] = hook
    set_running(compiled_here)


def _between_hooks(module: torch.nn.Module, before: Hook, after: Hook, compiled: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        before(module, args)
        try:
            return compiled(*args, **kwargs)
        finally:
            after(module, args, None)

    dynamo.never_compile([call])
    return call


@contextlib.contextmanager
def room_for_hook_frames() -> Iterator[None]:
    """With any hook, a module's call takes four Python frames in place of three, and recursive models run out."""
    limit = sys.getrecursionlimit()
    raised = min(limit + limit // 2 + _FRAMES_FOR_OUR_HOOKS, 2**31 - 1)
    sys.setrecursionlimit(raised)
    try:
        yield
    finally:
        if sys.getrecursionlimit() == raised:
            sys.setrecursionlimit(limit)


def hook_warning_silenced() -> contextlib.AbstractContextManager[None]:
    """Keep a compiled module from warning about our global hooks. A warnings filter would reset the user's own."""
    has_any_hook = find("torch.nn.modules.module:_has_any_global_hook")
    if has_any_hook is None:
        return contextlib.nullcontext()
    users_have_one = bool(has_any_hook())
    return patches.wrapped(torch_module, "_has_any_global_hook", lambda _: _constant(users_have_one))


@functools.cache
def _constant(value: bool) -> Callable[[], bool]:
    return lambda: value


def mode_changes_seen(
    model: torch.nn.Module, changed: Callable[[bool], None]
) -> contextlib.AbstractContextManager[None]:
    """Call ``changed(training)`` when ``train()`` or ``eval()`` switches this model over."""
    watched = id(model)

    def wrap(train: Any) -> Callable[..., Any]:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or id(self) != watched:
                return train(self, *args, **kwargs)
            was_training = self.training
            result = train(self, *args, **kwargs)
            if self.training != was_training:
                changed(self.training)
            return result

        dynamo.never_compile([call])
        return call

    return compiled_code.absent(patches.wrapped(torch.nn.Module, "train", wrap))


def is_replica(module: torch.nn.Module) -> bool:
    """Whether a module is one of the copies that ``nn.DataParallel`` makes for each call."""
    return "_is_replica" in vars(module)


def called_in(frame: Any) -> torch.nn.Module | None:
    """The module whose call a Python frame is, if any."""
    module: torch.nn.Module | None = frame.f_locals.get("self") if frame.f_code.co_name == "_call_impl" else None
    return module
