"""A session of torch's profiler that is safe to stop at any moment, and leaves later profilers as they were.

``torch.profiler.profile`` would keep each session's events until the next full garbage collection, and
``ExecutionTraceObserver``, which needs no CUPTI, crashes the process on nested and sparse CSR tensors.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any

import torch
from torch.autograd import profiler as autograd_profiler
from torch.profiler import ProfilerActivity

from lightning_gpuprof.nsight.tools import attached_tool
from lightning_gpuprof.schema.compiled import REPLAY
from lightning_gpuprof.torch_internals import cupti, distributed, dynamo, native_log, other_profilers, patches
from lightning_gpuprof.torch_internals.features import Feature, find, succeeds

_FAST_RANGE = find("torch._C:_profiler._RecordFunctionFast")

# A context manager for a named range. The private one is several times cheaper.
record_function: Any = (
    _FAST_RANGE if succeeds(lambda: hasattr(_FAST_RANGE("trial"), "__enter__")) else autograd_profiler.record_function
)

CHOICE_OF_EVENTS = Feature(
    "torch.autograd.profiler:_prepare_profiler",
    reads=["_RecordFunctionFast"],
    without="Counting operators may attach CUPTI, which slows later steps",
)
CHOICE_OF_RANGES = Feature(
    "torch.autograd.profiler:_enable_profiler",
    "torch._C:_profiler.RecordScope.USER_SCOPE",
    without="A collective that outlasts its step would crash the process",
)
RANGE_HANDLES = Feature(
    "torch:ops.profiler._record_function_exit._RecordFunction",
    reads=["record"],
    without="A record_function range that outlasts its step ends the profiling",
)
LEAVING = Feature(
    "torch._C:_autograd._disable_profiler_legacy",
    "torch._C:_autograd._ProfilerDisableOptions",
    without="A loader worker that starts in a recorded step goes on recording, and grows",
)
OPERATOR_SWITCH = Feature(
    "torch.autograd:_enable_record_function",
    works=lambda: find("torch.autograd:_enable_record_function")(True) is None,
    without="Steps that repeat an earlier one are recorded in full, which takes longer",
)
_switch_operators = find(OPERATOR_SWITCH.needs[0])
_is_recording = False
_hiding_thread: int | None = None


def hide_operators() -> None:
    """Until `show_operators`, the session gets no operators of this thread, nor of a backward that it runs."""
    global _hiding_thread
    _hiding_thread = get_ident()
    _switch_operators(False)


def show_operators() -> None:
    """Safe to repeat."""
    global _hiding_thread
    if _hiding_thread == get_ident():
        _hiding_thread = None
        _switch_operators(True)


def begin_range(name: str) -> Any:
    """Begin a `record_function`, which is recorded even while operators are hidden."""
    token = record_function(name)
    if _hiding_thread != get_ident():
        token.__enter__()
        return token
    _switch_operators(True)
    token.__enter__()
    _switch_operators(False)
    return token


class KinetoSession:
    """Records the calling thread's operators with their shapes, and those of the threads that work for it.

    Args:
        device_type: Also record the kernels and allocations of this kind of device. With None, only the host's.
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
            use_kineto=True, use_device=self._device_type, record_shapes=True, profile_memory=on_device
        )
        # torch warns once in a thousand times that it frees host memory older than the session. Use up that once.
        older = torch.empty(1, device="cpu") if on_device else None
        with native_log.caught(native_log.KINETO, self.log), contextlib.ExitStack() as stack:
            with other_profilers.as_ours(), cupti._teardown_held(), contextlib.ExitStack() as while_starting:
                if hasattr(profile, "activity_filters"):
                    self._select_events(profile)
                elif not on_device and not self._for_saving and CHOICE_OF_EVENTS.available():
                    while_starting.enter_context(_kineto_asked_for_nothing())
                if distributed.has_host_collectives():
                    stack.enter_context(distributed.host_collectives_kept_out(record_function))
                    while_starting.enter_context(_without_user_ranges())
                profile.__enter__()
            stack.callback(self._stop, profile)
            stack.enter_context(_user_ranges_ended_on_exit())
            del older
            self._held, _is_recording = stack.pop_all(), True

    def _select_events(self, profile: Any) -> None:
        """An empty filter would select Kineto's defaults. To select nothing, one names a kind that never occurs."""
        filters, on_device = profile.activity_filters, self._device_type is not None
        if not self._for_saving:  # torch still hands us the operators, and is spared writing their shapes as text
            filters[ProfilerActivity.CPU] = {"PYTHON_FUNCTION"}
        elif not on_device:  # the defaults hold CUDA's calls, for which CUPTI would attach
            filters[ProfilerActivity.CPU] = {"CPU_OP", "USER_ANNOTATION"}
        if not on_device and _later_sessions_may_want_kernels():
            profile.kineto_activities.add(ProfilerActivity.CUDA)
            filters[ProfilerActivity.CUDA] = {"GPU_USER_ANNOTATION"}

    def stop(self) -> None:
        """Safe to repeat."""
        with native_log.caught(native_log.KINETO, self.log):
            self._held.close()

    def _stop(self, profile: Any) -> None:
        global _is_recording
        _is_recording = False
        show_operators()
        with cupti._teardown_held():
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
                with RANGE_HANDLES.attempted():
                    handles.append(self.record)
            return entered

        dynamo.never_compile([call])
        return call

    try:
        with patches.wrapped(autograd_profiler.record_function, "__enter__", keeping_handles):
            yield
    finally:
        end_range = find(RANGE_HANDLES.needs[0])
        with RANGE_HANDLES.attempted():
            while handles:
                end_range(handles.pop())


def _later_sessions_may_want_kernels() -> bool:
    """A process's first session sets Kineto up for good. If it does not ask for the GPU, no later one sees a kernel."""
    has_cupti = ProfilerActivity.CUDA in torch.profiler.supported_activities()
    return has_cupti and torch.cuda.device_count() > 0 and attached_tool() is None


def _kineto_asked_for_nothing() -> contextlib.AbstractContextManager[None]:
    """For a torch without filters, whose host events hold CUDA's calls: CUPTI would attach, and slow every launch.

    Kineto is asked for the events of an accelerator that is not there. torch records the operators all the same.
    """

    def wrap(prepare: Callable[..., None]) -> Callable[..., None]:
        return lambda config, _activities, *args, **kwargs: prepare(config, {ProfilerActivity.MTIA}, *args, **kwargs)

    return patches.wrapped(autograd_profiler, "_prepare_profiler", wrap)


def _without_user_ranges() -> contextlib.AbstractContextManager[None]:
    """Start a session that skips the kind of range that gloo ends on its own threads, perhaps after the session."""
    CHOICE_OF_RANGES.require()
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
    """A DataLoader worker that is forked in mid-step would go on recording for as long as it lives.

    The legacy profiler's stop drops any kind of session from the thread. Unlike Kineto's it leaves CUPTI alone, which
    a forked child must not call.
    """
    global _is_recording
    show_operators()
    if _is_recording and other_profilers.holds_this_thread() and LEAVING.available():
        disable, options = map(find, LEAVING.needs)
        drop_the_session, collect_its_events = True, False
        with LEAVING.attempted():
            disable(options(drop_the_session, collect_its_events))
    _is_recording = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_recording_in_child)


def graph_replays_shown() -> contextlib.AbstractContextManager[None]:
    """A CUDA graph runs no operators. As an operator with no formula, its work is uncounted instead of zero."""

    def wrap(replay: Any) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with record_function(REPLAY):
                return replay(*args, **kwargs)

        return call

    return patches.wrapped(torch.cuda.CUDAGraph, "replay", wrap)
