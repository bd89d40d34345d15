"""What is installed into torch for the length of a recorded step.

The hooks are module-level functions that find the recorder themselves. Dynamo guards on their identity, so fresh ones
for each step would recompile the user's model each time.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.compiler import is_compiling

from lightning_gpuprof.capture.step.ranges import Entry
from lightning_gpuprof.capture.step.recorder import Recorder
from lightning_gpuprof.capture.step.sync_sources import mark_source
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.torch_internals import (
    autograd,
    autograd_threads,
    custom_ops,
    deepspeed,
    dynamo,
    graph_capture,
    graph_pools,
    module_calls,
    optimizer_calls,
    patches,
)
from lightning_gpuprof.torch_internals.inductor import compilation


@dataclass
class _Update:
    """An optimizer step that is running."""

    entry: Entry | None = None  # its range, while that is open


_recorder: Recorder | None = None
_updates: dict[int, list[_Update]] = {}  # by thread; one optimizer may call another


def active() -> Recorder | None:
    """The recorder of the step that the calling thread works for."""
    recorder = _active_on_any_thread()
    return recorder if recorder is not None and recorder.is_at_work_here() else None


def _active_on_any_thread() -> Recorder | None:
    """There is none while a compiler traces the user's code."""
    if is_compiling():
        return None
    recorder = _recorder
    return recorder if recorder is not None and recorder.compiling is None else None


def is_installed() -> bool:
    return _recorder is not None


@contextlib.contextmanager
def installed(recorder: Recorder) -> Iterator[None]:
    global _recorder
    with contextlib.ExitStack() as stack:
        _recorder = recorder
        stack.callback(_deactivate)
        stack.enter_context(module_calls.hooked(_before_module, _after_module, recorder.model.modules))
        stack.enter_context(optimizer_calls.around_steps(_before_update, _after_update))
        stack.enter_context(optimizer_calls.zero_grad_wrapped(functools.partial(_as_phase, "zero_grad")))
        stack.enter_context(optimizer_calls.clipping_wrapped(functools.partial(_as_phase, "clip")))
        stack.enter_context(deepspeed.update_wrapped(functools.partial(_as_phase, "optimizer")))
        stack.enter_context(autograd.engine_wrapped(_watched_engine))
        stack.enter_context(custom_ops.dispatched())
        stack.enter_context(graph_pools.replays_noted())
        stack.enter_context(compilation.calls_intercepted(recorder.graphs.run, recorder.graphs.replay))
        stack.enter_context(graph_capture.around(_during_capture))
        stack.enter_context(dynamo.compile_callbacks(_before_compile, _after_compile))
        yield


def _deactivate() -> None:
    global _recorder
    _recorder = None
    _updates.clear()


def _deactivate_in_child() -> None:
    """A loader worker may be forked in mid-step."""
    if _recorder is not None:
        _deactivate()
        module_calls.remove_hooks()


def _before_module(module: torch.nn.Module, args: tuple[Any, ...]) -> None:
    if recorder := _active_on_any_thread():
        recorder.guard_on_any_thread(recorder.enter_module, module, args)


def _after_module(module: torch.nn.Module, _args: Any, _output: Any) -> None:
    if recorder := _active_on_any_thread():
        recorder.guard_on_any_thread(recorder.exit_module, module)


def after_sync() -> None:
    """The host has just waited for the device."""
    if recorder := active():
        recorder.guard(mark_source)


def _before_compile(*_: Any) -> None:
    if (recorder := _recorder) is not None:
        recorder.guard(recorder.enter_compilation)


def _after_compile(*_: Any) -> None:
    if (recorder := _recorder) is not None:
        recorder.guard(recorder.exit_compilation)


@contextlib.contextmanager
def _during_capture() -> Iterator[None]:
    """What a CUDA graph captures does not run."""
    recorder = _recorder
    entry = recorder.guard(recorder.open, Kind.OVERHEAD, "compile") if recorder else None
    try:
        yield
    finally:
        if recorder is not None:
            recorder.guard(recorder.close, entry)


@functools.lru_cache(maxsize=4)
def _watched_engine(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    def call(t_outputs: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = active()
        if recorder is None:
            return run_backward(t_outputs, *args, **kwargs)
        recorder.guard(recorder.stop_if_too_large)
        keeps_graph = bool(args[1]) if len(args) > 1 else False  # after the gradients of the outputs
        with recorder.backward.running(t_outputs, kwargs.get("accumulate_grad", True), keeps_graph):
            return run_backward(t_outputs, *args, **kwargs)

    dynamo.never_compile([call])
    return call


def _before_update(_optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Open the optimizer's range. Given a closure, as by Lightning, it opens only after forward and backward."""
    recorder = active()
    if recorder is None:
        return None
    update = _Update()
    _updates.setdefault(threading.get_ident(), []).append(update)
    if len(args) > 1 and _is_closure(args[1]):  # the first is the optimizer
        return (args[0], _Closure(args[1], recorder, update), *args[2:]), kwargs
    if _is_closure(kwargs.get("closure")):
        return args, {**kwargs, "closure": _Closure(kwargs["closure"], recorder, update)}
    update.entry = recorder.guard(recorder.open, Kind.PHASE, "optimizer")
    return None


def _is_closure(argument: Any) -> bool:
    """Some optimizers take the model in its place."""
    return callable(argument) and not isinstance(argument, torch.nn.Module)


class _Closure(patches.StandIn):
    """The user's closure, run outside the optimizer's range."""

    def __init__(self, closure: Callable[..., Any], recorder: Recorder, update: _Update) -> None:
        super().__init__(closure)
        self._recorder, self._update = recorder, update

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        recorder.guard(recorder.close, self._update.entry)
        result = self.__wrapped__(*args, **kwargs)
        self._update.entry = recorder.guard(recorder.open, Kind.PHASE, "optimizer")
        return result


def _after_update(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    if (recorder := active()) and (running := _updates.get(threading.get_ident())):
        recorder.optimizers[id(optimizer)] = weakref.ref(optimizer)
        recorder.guard(recorder.close, running.pop().entry)
        recorder.guard(recorder.first_calls.note_update)


def call_in_phase(phase: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function. In a recorded step, its work is of this phase."""
    recorder = active()
    if recorder is None:
        return function(*args, **kwargs)
    entry = recorder.guard(recorder.open, Kind.PHASE, phase)
    try:
        return function(*args, **kwargs)
    finally:
        recorder.guard(recorder.close, entry)


@functools.lru_cache(maxsize=16)
def _as_phase(phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return call_in_phase(phase, function, *args, **kwargs)

    dynamo.never_compile([call])
    return call


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_deactivate_in_child)
dynamo.never_compile([active, _active_on_any_thread, Recorder.is_at_work_here, autograd_threads.client])
dynamo.never_compile([call_in_phase, _before_module, _after_module, _before_update, _after_update])
