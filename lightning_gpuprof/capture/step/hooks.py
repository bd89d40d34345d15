"""What is installed into torch for the length of a profiled step.

The hooks are module-level functions that find the recorder themselves. Dynamo guards on their identity, so fresh ones
for each step would recompile the user's model each time.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.compiler import is_compiling

from lightning_gpuprof.capture.step.recorder import Recorder
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.torch_internals import custom_ops, private

_recorder: Recorder | None = None
_updates = threading.local()  # `open`: for each optimizer step that is running, a list holding its range


def active() -> Recorder | None:
    """The recorder of the running step. There is none while a compiler traces the user's code."""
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
        stack.enter_context(private.hook_warning_silenced())
        stack.enter_context(private.module_hooks(_before_module, _after_module))
        for module in recorder.model.compiled_in_place:
            stack.enter_context(private.compiled_call_wrapped(module, _with_hooks))
        stack.enter_context(private.optimizer_hooks(_before_update, _after_update))
        stack.enter_context(private.backward_replaced(_backward))
        stack.enter_context(custom_ops.dispatched())
        stack.enter_context(private.compile_callbacks(_before_compile, _after_compile))
        for owner, name, phase in _PHASE_FUNCTIONS:
            stack.enter_context(private.replaced(owner, name, _in_phase(getattr(owner, name, None), phase)))
        yield


def _deactivate() -> None:
    global _recorder
    _recorder = None
    _updates.open = []
    private.remove_module_hooks()


def _before_module(module: torch.nn.Module, args: tuple[Any, ...]) -> None:
    if recorder := active():
        recorder.guard(recorder.enter_module, module, args)


def _after_module(module: torch.nn.Module, _args: Any, _output: Any) -> None:
    if recorder := active():
        recorder.guard(recorder.exit_module, module)


def _with_hooks(module: torch.nn.Module, compiled: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        _before_module(module, args)
        try:
            return compiled(*args, **kwargs)
        finally:
            _after_module(module, args, None)

    private.never_compile([call])
    return call


def _before_compile(*_: Any) -> None:
    if (recorder := _recorder) is not None:
        recorder.compiled = True
        recorder.compiling = recorder.guard(recorder.open, Kind.OVERHEAD, "compile")


def _after_compile(*_: Any) -> None:
    if (recorder := _recorder) is not None:
        entry, recorder.compiling = recorder.compiling, None
        recorder.guard(recorder.close, entry)


def _backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
    recorder = active()
    with recorder.backward(roots, kwargs.get("accumulate_grad", True)) if recorder else contextlib.nullcontext():
        return private.run_backward(roots, *args, **kwargs)


def _before_update(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Open the optimizer's range. Given a closure, as by Lightning, it opens only after forward and backward."""
    recorder = active()
    if recorder is None:
        return None
    held = [None]
    vars(_updates).setdefault("open", []).append(held)
    positional = len(args) > 1 and callable(args[1])
    closure = args[1] if positional else kwargs.get("closure")
    if not callable(closure):
        held[0] = recorder.guard(recorder.open, Kind.PHASE, "optimizer")  # type: ignore[assignment]
        return None
    outside = _Closure(closure, recorder, held)
    return ((args[0], outside, *args[2:]), kwargs) if positional else (args, {**kwargs, "closure": outside})


class _Closure:
    """The user's closure, run outside the optimizer's range."""

    def __init__(self, closure: Callable[..., Any], recorder: Recorder, held: list[Any]) -> None:
        self._closure, self._recorder, self._held = closure, recorder, held

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        recorder.guard(recorder.close, self._held[0])
        result = self._closure(*args, **kwargs)
        self._held[0] = recorder.guard(recorder.open, Kind.PHASE, "optimizer")
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._closure, name)


def _after_update(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    if (recorder := active()) and getattr(_updates, "open", None):
        recorder.optimizers[id(optimizer)] = optimizer
        recorder.guard(recorder.close, _updates.open.pop()[0])


_PHASE_FUNCTIONS = (
    (torch.optim.Optimizer, "zero_grad", "zero_grad"),
    (torch.nn.utils, "clip_grad_norm_", "clip"),
    (torch.nn.utils, "clip_grad_value_", "clip"),
    # The two halves of clip_grad_norm_, for scripts that have imported it by name.
    (torch.nn.utils.clip_grad, "_get_total_norm", "clip"),
    (torch.nn.utils.clip_grad, "_clip_grads_with_norm_", "clip"),
)


@functools.lru_cache(maxsize=16)
def _in_phase(function: Callable[..., Any], phase: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        recorder = active()
        if recorder is None:
            return function(*args, **kwargs)
        entry = recorder.guard(recorder.open, Kind.PHASE, phase)
        try:
            return function(*args, **kwargs)
        finally:
            recorder.guard(recorder.close, entry)

    private.never_compile([call])
    return call


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_deactivate)  # a loader worker may be forked in mid-step
private.never_compile([active, _before_module, _after_module, _backward, _before_update, _after_update])
