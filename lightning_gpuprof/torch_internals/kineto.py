"""A session of torch's profiler that is safe to stop at any moment, and leaves later profilers as they were.

``torch.profiler.profile`` would keep each session's events until the next full garbage collection, and
``ExecutionTraceObserver``, which needs no CUPTI, crashes the process on nested and sparse CSR tensors.
"""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import profiler as autograd_profiler

from lightning_gpuprof.torch_internals import dynamo, native_log, other_profilers, patches, profiler_state
from lightning_gpuprof.torch_internals.features import Feature, find
from lightning_gpuprof.torch_internals.profiler_state import KINETO_BACK_END

# A context manager for a named range, several times cheaper than the public one.
record_function: Any = find("torch._C:_profiler._RecordFunctionFast") or autograd_profiler.record_function

RANGE_HANDLES = Feature(
    "torch:ops.profiler._record_function_exit._RecordFunction",
    without="A record_function range that outlasts its step ends the profiling",
)
_is_recording = False


class KinetoSession:
    """Records the calling thread's operators with their shapes, and those of the threads that work for it.

    Args:
        device_type: Also record the kernels and allocations of this kind of device. With None, CUPTI is left alone.
        for_saving: Whether `save` may be called. Otherwise the session stops sooner.

    Attributes:
        result: Kineto's, once stopped.
        log: What Kineto printed.
    """

    def __init__(self, device_type: str | None = None, *, for_saving: bool = False) -> None:
        self.result: Any = None
        self.log: list[str] = []
        self._device_type, self._for_saving = device_type, for_saving
        self._held = contextlib.ExitStack()

    def start(self) -> None:
        global _is_recording
        on_device = self._device_type is not None
        profile = autograd_profiler.profile(
            use_kineto=True,
            use_device=self._device_type,
            record_shapes=True,
            profile_memory=on_device,
            experimental_config=None if on_device else _without_correlation(),
            **({} if self._for_saving else _without_saved_operators()),
        )
        # torch warns once in a thousand times that it frees host memory older than the session. Use up that once.
        older = torch.empty(1, device="cpu") if on_device else None
        can_detach = profiler_state.THREAD_STATE.available()
        with native_log.caught(native_log.KINETO, self.log), contextlib.ExitStack() as stack:
            if not on_device and torch.cuda.device_count() and can_detach and KINETO_BACK_END.available():
                stack.enter_context(profiler_state.host_only_kineto())
            with other_profilers.as_ours(), contextlib.nullcontext() if can_detach else _without_user_ranges():
                profile.__enter__()
            stack.callback(self._stop, profile, can_detach)
            stack.enter_context(_user_ranges_ended_on_exit())
            del older
            self._held, _is_recording = stack.pop_all(), True

    def stop(self) -> None:
        """Safe to repeat."""
        with native_log.caught(native_log.KINETO, self.log):
            self._held.close()

    def _stop(self, profile: Any, can_detach: bool) -> None:
        global _is_recording
        _is_recording = False
        if can_detach:
            profiler_state.detach_other_threads()
        profile.__exit__(None, None, None)
        self.result = profile.kineto_results

    def save(self, path: str) -> None:
        """Write the stopped session as a Chrome trace. Kineto reports no error if it cannot."""
        with native_log.caught(native_log.KINETO, self.log):
            self.result.save(path)


@contextlib.contextmanager
def _user_ranges_ended_on_exit() -> Iterator[None]:
    """End the ``record_function`` ranges that are still open, such as one around a dataset's ``yield``.

    One that ended in a later session would write into this one's freed events. A second end does nothing.
    """
    if not RANGE_HANDLES.available():
        yield
        return
    handles: list[Any] = []

    def keeping_handles(enter: Any) -> Callable[[Any], Any]:
        def call(self: Any) -> Any:
            entered = enter(self)
            if other_profilers.holds_this_thread():
                handles.append(self.record)
            return entered

        dynamo.never_compile([call])
        return call

    try:
        with patches.wrapped(autograd_profiler.record_function, "__enter__", keeping_handles):
            yield
    finally:
        end_range = find(RANGE_HANDLES.needs[0])
        while handles:
            end_range(handles.pop())


def _without_correlation() -> Any:
    """With it, a range that ends late still calls Kineto's back end, which may be gone by then."""
    try:
        return find("torch._C:_profiler._ExperimentalConfig")(disable_external_correlation=True)
    except TypeError:  # an older torch, where it does not
        return None


def _without_saved_operators() -> dict[str, Any]:
    """Options under which torch keeps the host's events to itself, and gives Kineto none of them to save.

    That spares it writing out each operator's shapes as text, which is a quarter of a session's cost.
    """
    if "activity_filters" not in inspect.signature(autograd_profiler.profile).parameters:  # an older torch
        return {}
    never_recorded = {"PYTHON_FUNCTION"}  # an empty set would select Kineto's defaults
    return {"activity_filters": {torch.profiler.ProfilerActivity.CPU: never_recorded}}


def _without_user_ranges() -> contextlib.AbstractContextManager[None]:
    """Start a session that skips the kind of range that may end on another thread."""
    kinds = find("torch._C:_profiler.RecordScope").__members__
    scopes = {scope for name, scope in kinds.items() if name != "USER_SCOPE"}
    return patches.wrapped(
        autograd_profiler, "_enable_profiler", lambda enable: functools.partial(enable, scopes=scopes)
    )


@contextlib.contextmanager
def operator_ranges() -> Iterator[None]:
    """``emit_nvtx`` with shapes, without its two device synchronisations, which fail where there is no GPU."""

    def not_waiting() -> contextlib.AbstractContextManager[None]:
        return patches.wrapped(torch.cuda, "synchronize", lambda _: lambda device=None: None)

    ranges = autograd_profiler.emit_nvtx(record_shapes=True)
    with not_waiting(), other_profilers.as_ours():
        ranges.__enter__()
    try:
        yield
    finally:
        with not_waiting():
            ranges.__exit__(None, None, None)


def _stop_recording_in_child() -> None:
    """A DataLoader worker that is forked in mid-step would go on recording for as long as it lives."""
    if _is_recording and profiler_state.THREAD_STATE.available():
        profiler_state.leave_session()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_recording_in_child)
