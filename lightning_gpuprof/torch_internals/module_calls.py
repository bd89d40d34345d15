"""Seeing each call of a module."""

import contextlib
import functools
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn.modules import module as torch_module

from lightning_gpuprof.torch_internals import compiled_code, dynamo, graph_breaks, patches
from lightning_gpuprof.torch_internals.features import Feature

# Dynamo guards on the keys of global hooks, so ours are always the same, and none that torch hands out.
HOOK_KEY = -0x6770
_FRAMES_FOR_OUR_HOOKS = 100
Hook = Callable[..., None]


@functools.cache
def hook_tables() -> tuple[Any, Any, Any]:
    """torch's tables of global hooks before a call, after it, and after a failed one too, as their handles show."""
    with (
        torch_module.register_module_forward_pre_hook(lambda *_: None) as before,
        torch_module.register_module_forward_hook(lambda *_: None, always_call=True) as after,
    ):
        (always_called,) = (table for reference in after.extra_dict_ref if after.id in (table := reference() or ()))
        return before.hooks_dict_ref(), after.hooks_dict_ref(), always_called


GLOBAL_HOOKS = Feature(
    reads=["hooks_dict_ref", "extra_dict_ref", "_has_any_global_hook", "_is_replica"],
    works=lambda: all(isinstance(table, OrderedDict) for table in hook_tables()),
    without="The calls of layers cannot be seen",
)


@contextlib.contextmanager
def hooked(before: Hook, after: Hook, modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Call ``before(module, args)`` and ``after(module, args, output)`` around each eager call of any module.

    The hooks are global, as a module's own would switch off fast paths and survive a copy. Those of `modules` that
    were compiled in place run their hooks inside the compiled code, so they are wrapped instead.
    """
    GLOBAL_HOOKS.require()
    hooks = list(zip(hook_tables(), (before, after, True), strict=True))
    with contextlib.ExitStack() as stack:
        stack.enter_context(hook_warning_silenced())
        stack.enter_context(room_for_hook_frames())
        for table, hook in hooks:
            stack.enter_context(patches.entry(table, HOOK_KEY, hook))
        if dynamo.is_loaded():
            set_running = stack.enter_context(graph_breaks.eager_calls_traced(before, after))
            stack.enter_context(compiled_code.watched(functools.partial(_place_hooks, hooks, set_running)))
            _wrap_compiled_calls(modules, before, after, stack)
        del modules  # the script may delete them meanwhile
        yield


def _wrap_compiled_calls(
    modules: Iterable[torch.nn.Module], before: Hook, after: Hook, stack: contextlib.ExitStack
) -> None:
    """Not with `patches`, which would keep a module alive until `stack` closes."""
    for module in modules:
        attributes = vars(module)
        for name in _compiled_calls_of(module):
            compiled = attributes[name]
            attributes[name] = functools.update_wrapper(_between_hooks(module, before, after, compiled), compiled)
            stack.callback(_unwrap, weakref.ref(module), name, weakref.ref(attributes[name]))


def _unwrap(module_reference: Callable[[], Any], name: str, call_reference: Callable[[], Any]) -> None:
    module, call = module_reference(), call_reference()
    if module is not None and call is not None and vars(module).get(name) is call:
        vars(module)[name] = call.__wrapped__


def _compiled_calls_of(module: torch.nn.Module) -> list[str]:
    """The attribute that ``module.compile()`` has set, if any. It is the one that torch leaves out of a pickle."""
    attributes = vars(module)
    unpickled = attributes.keys() - torch.nn.Module.__getstate__(module).keys()
    return [name for name in unpickled if callable(attributes[name])]


def remove_hooks() -> None:
    """For a forked child, which never leaves the parent's ``with`` blocks."""
    for table in hook_tables() if GLOBAL_HOOKS.available() else ():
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
    with contextlib.suppress(AttributeError, TypeError):  # an older torch does not warn
        users_have_one = torch_module._has_any_global_hook()
        return patches.wrapped(torch_module, "_has_any_global_hook", lambda _: lambda *_, **__: users_have_one)
    return contextlib.nullcontext()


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
    module = frame.f_locals.get("self") if frame.f_globals is vars(torch_module) else None
    return module if isinstance(module, torch.nn.Module) else None
