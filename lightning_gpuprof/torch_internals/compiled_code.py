"""Keeping our hooks and patches from Dynamo, so that its graphs and guards are as without us.

Dynamo guards on every function and table that it traces through. One that comes and goes with our steps would make it
compile again, so those are taken out for as long as any thread runs compiled code. A strict export counts as that.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import nn

from lightning_gpuprof.torch_internals import dynamo, imports, patches
from lightning_gpuprof.torch_internals.features import Feature, find

_FRAMES = "torch._dynamo.eval_frame"
SWITCH = Feature(
    f"{_FRAMES}:_maybe_set_eval_frame",
    f"{_FRAMES}:skip_code",
    reads=["fn"],  # a variable of the compiled function
    without="A compiled model may compile again, and the calls of compiled functions cannot be seen",
)
_EXPORTING, _TRACER = "torch.export._trace", "_export_to_torch_ir"
STRICT_EXPORT = Feature(f"{_EXPORTING}:{_TRACER}", without="A strict torch.export may fail while the profiler runs")

_RunningListener = Callable[[bool, bool], None]  # whether compiled code runs on any thread, and on the calling one

_listeners: list[_RunningListener] = []
_call_listeners: list[tuple[Callable[[FrameType], None], Callable[[], None]]] = []
_absent: list[patches.Patch] = []
_outermost: dict[int, FrameType] = {}  # thread -> the frame that switched Dynamo on
_switch_patch: list[contextlib.ExitStack] = []  # empty while the switch is not watched
_export_patch: list[contextlib.ExitStack] = []  # likewise


def _eager_parts_are_as_known() -> bool:
    module_call, counters = map(find, EAGER_PARTS.needs)
    has_variables = {"self", "args"} <= set(module_call.co_varnames)
    return has_variables and isinstance(counters, dict) and hasattr(nn.Module, "_compiled_call_impl")


EAGER_PARTS: Feature = Feature(
    "torch.nn:Module._wrapped_call_impl.__code__",
    "torch._dynamo.utils:counters",
    reads=["_compiled_call_impl"],
    works=_eager_parts_are_as_known,
    without="Layers that run eagerly after a graph break count under the layer around them",
)


@contextlib.contextmanager
def eager_calls_traced(before: Callable[..., None], after: Callable[..., None]) -> Iterator[Callable[[bool], None]]:
    """Call these module hooks for the modules that run eagerly inside a compiled function, after a graph break.

    A real hook there would be seen by Dynamo's guards, while a trace function is not. It yields a function that each
    thread must tell whether compiled code is running. Tracing slows Python down, so it stays off while every function
    has compiled whole. It also gives way to a debugger.
    """
    available = EAGER_PARTS.available()
    module_call, counters = map(find, EAGER_PARTS.needs)

    def on_call(frame: FrameType, _event: str, _argument: Any) -> Any:
        if frame.f_code is not module_call:
            return None
        variables = frame.f_locals
        if variables["self"]._compiled_call_impl is not None:  # it has a wrapper that calls the hooks
            return None
        before(variables["self"], variables["args"])
        frame.f_trace_lines = False
        return on_event

    def on_event(frame: FrameType, event: str, _argument: Any) -> Any:
        if event == "return":  # also after an exception
            variables = frame.f_locals
            after(variables["self"], variables["args"], None)
        return on_event

    def set_running(running: bool) -> None:
        tracer = sys.gettrace()
        if not running and tracer is on_call:
            sys.settrace(None)
        elif running and tracer is None and available:
            has_breaks = counters.get("graph_break") or counters.get("unimplemented")
            if has_breaks or not counters.get("stats"):  # before the first compilation we cannot know
                sys.settrace(on_call)

    dynamo.never_compile([on_call, on_event, set_running])
    try:
        yield set_running
    finally:
        set_running(False)


@contextlib.contextmanager
def absent(patching: contextlib.AbstractContextManager[patches.Patch]) -> Iterator[None]:
    """Install a patch that is lifted while compiled code runs, so that Dynamo neither sees nor runs it."""
    with patching as patch, _noted_in(_absent, patch):
        yield


def watched(listener: _RunningListener) -> contextlib.AbstractContextManager[None]:
    """Call `listener` whenever a thread enters or leaves compiled code. Dynamo sees nothing that it calls."""
    return _noted_in(_listeners, listener)


def calls_seen(
    entering: Callable[[FrameType], None], left: Callable[[], None]
) -> contextlib.AbstractContextManager[None]:
    """Call back around each outermost call of compiled code, with its frame. All our patches are in place then."""
    return _noted_in(_call_listeners, (entering, left))


def is_running() -> bool:
    """Whether any thread is in compiled code."""
    return bool(_outermost)


def callee_in(frame: FrameType) -> Any:
    """The function that a frame from `calls_seen` runs, or the module of a method. None for a ``with`` block."""
    function = frame.f_locals.get("fn")
    owner = getattr(function, "__self__", None)
    return owner if isinstance(owner, nn.Module) else function


@contextlib.contextmanager
def _noted_in(items: list[Any], item: Any) -> Iterator[None]:
    """Keep an item in one of our lists while inside. Our patches of Dynamo are in while any list has one."""
    try:
        with patches.appended(items, item):
            _wait_for_dynamo()
            _settle_switch()
            _settle_export()
            yield
    finally:
        _settle_switch()
        _settle_export()


@functools.cache
def _wait_for_dynamo() -> None:
    imports.when_imported(_FRAMES, _settle_switch)
    imports.when_imported(_EXPORTING, _settle_export)


def _is_wanted() -> bool:
    return bool(_listeners or _call_listeners or _absent)


def _settle_switch() -> None:
    """Patch the function that switches Dynamo on and off, or remove that patch, as is now needed."""
    if not _is_wanted():
        while _switch_patch:
            _switch_patch.pop().close()
        _outermost.clear()
    elif not _switch_patch and _FRAMES in sys.modules and SWITCH.available():
        dynamo.SKIPPING.available()  # for its note: the switch works without it
        stack = contextlib.ExitStack()
        _switch_patch.append(stack)
        with SWITCH.attempted():
            stack.enter_context(patches.wrapped(sys.modules[_FRAMES], "_maybe_set_eval_frame", _watching))


def _settle_export() -> None:
    """Likewise for strict exports. `_settle_switch` may run while their module is only half imported."""
    if not _is_wanted():
        while _export_patch:
            _export_patch.pop().close()
    elif not _export_patch and _EXPORTING in sys.modules and STRICT_EXPORT.available():
        stack = contextlib.ExitStack()
        _export_patch.append(stack)
        with STRICT_EXPORT.attempted():
            stack.enter_context(patches.wrapped(sys.modules[_EXPORTING], _TRACER, _as_compiled_code))


def _as_compiled_code(trace: Callable[..., Any]) -> Callable[..., Any]:
    """A strict export runs Dynamo without its switch, and raises if there is any global hook on modules."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if _switch_patch:
            _note_switch((trace,), sys._getframe())
        try:
            return trace(*args, **kwargs)
        finally:
            if _switch_patch:
                _note_switch((None,), sys._getframe())

    return call


def _watching(original: Callable[..., Any]) -> Callable[..., Any]:
    def switch(*args: Any, **kwargs: Any) -> Any:
        if _switch_patch:
            _note_switch(args, sys._getframe(1))
        return original(*args, **kwargs)

    sys.modules[_FRAMES].skip_code(switch.__code__)  # not `never_compile`, after which Dynamo undoes the switch
    return switch


@dynamo.unseen_by_dynamo
def _note_switch(args: tuple[Any, ...], caller: FrameType) -> None:
    """Lift the absent patches and tell the listeners as a thread enters compiled code, and undo that as it leaves."""
    if len(args) != 1:  # Dynamo's callback, or None
        SWITCH.fail()
        return
    thread, switches_on = threading.get_ident(), args[0] is not None
    if switches_on == (thread in _outermost):
        return
    if switches_on:
        for entering, _ in _call_listeners[:]:
            entering(caller)
        if not _switch_patch:  # that has ended the run
            return
        _outermost[thread] = caller
        for patch in _absent[::-1]:
            patch.lift()
    elif _is_below(caller, _outermost.get(thread)):  # only a pause inside the compiled code
        return
    else:
        _outermost.pop(thread, None)
        if not _outermost:
            for patch in _absent[:]:
                patch.put_back()
    for listener in _listeners[:]:
        listener(bool(_outermost), switches_on)
    if not switches_on:
        for _, left in _call_listeners[:]:
            left()


def _is_below(frame: FrameType, outer: FrameType | None) -> bool:
    caller = frame.f_back
    while caller is not None and caller is not outer:
        caller = caller.f_back
    return caller is not None
