"""Seeing each call of a module, also where it is compiled or checkpointed."""

import contextlib
import functools
import inspect
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.nn.modules import module as torch_module

from lightning_gpuprof.torch_internals import compiled_code, dynamo, patches
from lightning_gpuprof.torch_internals.features import Feature

_FRAMES_FOR_OUR_HOOKS = 100
_MODULE_CALL = torch.nn.Module.__call__.__code__
_CHECKPOINT = "torch.utils.checkpoint"
_NO_KEYWORDS: dict[str, Any] = {}
Hook = Callable[..., None]


@functools.cache
def hook_tables() -> tuple[Any, Any, Any]:
    """torch's tables of the global hooks that run before a call, after it, and even after a failed one."""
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
CHECKPOINTS = Feature(
    f"{_CHECKPOINT}:CheckpointFunction.apply", without="A step that begins with a reentrant checkpoint cannot be seen"
)


class GlobalHooks:
    """A pair of hooks, ``before(module, args)`` and ``after(module, args, output)``, for each eager call of any module.

    They are global, as a module's own would switch off fast paths and survive a copy. Any hook slows every call, so
    these go straight into torch's tables and out again, at next to no cost. They are always out while compiled code
    runs.

    Attributes:
        wanted: How many are to be in: none, `before` alone, or both.
    """

    def __init__(self, before: Hook, after: Hook) -> None:
        self.wanted = 0
        self._before, self._after = before, after
        self._key = -id(self)  # none that torch hands out
        self._tables: tuple[Any, ...] = ({}, {}, {})
        self._may_be_in = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """While inside, the hooks can be put in."""
        GLOBAL_HOOKS.require()
        self._tables = hook_tables()
        with self._warning_silenced(), compiled_code.watched(lambda anywhere, _here: self._allow(not anywhere)):
            self._allow(True)
            try:
                yield
            finally:
                self._allow(False)

    def put_in_before(self) -> None:
        self.wanted = self.wanted or 1
        if self._may_be_in:
            self._tables[0][self._key] = self._before

    def put_in_both(self) -> None:
        self.wanted = 2
        if self._may_be_in:
            before, after, always_called = self._tables
            before[self._key], after[self._key], always_called[self._key] = self._before, self._after, True

    def take_out(self) -> None:
        self._tables[0].pop(self._key, None)
        if self.wanted == 2:
            self._tables[1].pop(self._key, None)
            self._tables[2].pop(self._key, None)
        self.wanted = 0

    def _allow(self, may_be_in: bool) -> None:
        self._may_be_in = may_be_in
        if self.wanted and may_be_in:
            self.put_in_both() if self.wanted == 2 else self.put_in_before()
        elif self.wanted:
            for table in self._tables:
                table.pop(self._key, None)

    def _warning_silenced(self) -> contextlib.AbstractContextManager[None]:
        """Keep a compiled module from warning about these hooks. A warnings filter would reset the user's own."""

        def wrap(has_any_hook: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                if torch.compiler.is_compiling() or not self._may_be_in:
                    return has_any_hook(*args, **kwargs)
                self._allow(False)
                try:
                    return has_any_hook(*args, **kwargs)
                finally:
                    self._allow(not compiled_code.is_running())

            dynamo.never_compile([call])
            return call

        if not hasattr(torch_module, "_has_any_global_hook"):  # an older torch does not warn
            return contextlib.nullcontext()
        return compiled_code.absent(patches.wrapped(torch_module, "_has_any_global_hook", wrap))


@contextlib.contextmanager
def hooked_in_compiled_code(before: Hook, after: Hook, modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Call these hooks where global ones do not run: after a graph break, and for `modules` compiled in place."""
    with contextlib.ExitStack() as stack:
        if dynamo.is_loaded():
            set_running = stack.enter_context(compiled_code.eager_calls_traced(before, after))
            stack.enter_context(compiled_code.watched(lambda _anywhere, here: set_running(here)))
            _wrap_compiled_calls(modules, before, after, stack)
        del modules  # the script may delete them meanwhile
        yield


def _wrap_compiled_calls(
    modules: Iterable[torch.nn.Module], before: Hook, after: Hook, stack: contextlib.ExitStack
) -> None:
    """Wrap what ``module.compile()`` has set. `patches` is not used, as it would keep the module alive."""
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
    attributes, pickled = vars(module), torch.nn.Module.__getstate__(module)
    if len(pickled) == len(attributes):
        return []
    return [name for name in attributes.keys() - pickled.keys() if callable(attributes[name])]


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
    """Raise the recursion limit while inside. With a hook, a module's call takes four frames in place of three."""
    limit = sys.getrecursionlimit()
    raised = min(limit + limit // 2 + _FRAMES_FOR_OUR_HOOKS, 2**31 - 1)
    sys.setrecursionlimit(raised)
    try:
        yield
    finally:
        if sys.getrecursionlimit() == raised:
            sys.setrecursionlimit(limit)


@contextlib.contextmanager
def outermost_calls_seen(calling: Callable[[torch.nn.Module], None]) -> Iterator[None]:
    """Call back before a module that no other calls. Unlike a hook, `calling` may replace its forward or compile it."""
    here = threading.local()

    def wrap(call_module: Callable[..., Any]) -> Callable[..., Any]:
        def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or getattr(here, "is_in_a_call", False):
                return call_module(module, *args, **kwargs)
            here.is_in_a_call = True
            try:
                calling(module)
                return call_module(module, *args, **kwargs)
            finally:
                here.is_in_a_call = False

        return call

    with compiled_code.absent(patches.wrapped(torch.nn.Module, "__call__", wrap)):
        yield


def checkpoints_seen(calling: Callable[[Any, FrameType], None]) -> contextlib.AbstractContextManager[None]:
    """Call back before a reentrant checkpoint. It calls its module inside a range, where no recording may end."""

    def patch(module: Any) -> contextlib.AbstractContextManager[Any]:
        if not CHECKPOINTS.available():
            return contextlib.nullcontext()
        unbound = inspect.getattr_static(module.CheckpointFunction, "apply")  # a subclass must run its own forward

        def apply(kind: type, /, *args: Any, **kwargs: Any) -> Any:
            if args and not torch.compiler.is_compiling():
                calling(getattr(args[0], "__code__", type(args[0])), sys._getframe())
            return unbound.__get__(None, kind)(*args, **kwargs)

        dynamo.never_compile([apply])
        return patches.replaced(module.CheckpointFunction, "apply", classmethod(apply))

    return patches.once_imported(_CHECKPOINT, patch)


def inputs_in(frame: FrameType) -> tuple[tuple[Any, ...], Any]:
    """The arguments of the call that a frame is about to make, and its attention mask. No global hook gets keywords."""
    variables = frame.f_locals
    keywords = variables.get("kwargs", _NO_KEYWORDS)
    return (*variables.get("args", ()), *keywords.values()), keywords.get("attention_mask")


def lies_in_calls(frame: FrameType | None, count: int) -> bool:
    """Whether a frame lies in at least so many calls of modules."""
    while frame is not None and count:
        count -= frame.f_code is _MODULE_CALL
        frame = frame.f_back
    return not count


def is_replica(module: torch.nn.Module) -> bool:
    """Whether a module is one of the copies that ``nn.DataParallel`` makes for each call."""
    return "_is_replica" in vars(module)


def called_in(frame: Any) -> torch.nn.Module | None:
    """The module whose call a Python frame is, if any."""
    module = frame.f_locals.get("self") if frame.f_globals is vars(torch_module) else None
    return module if isinstance(module, torch.nn.Module) else None
