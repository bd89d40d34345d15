"""Running torch's profiler, Kineto, in a way that is safe to stop at any moment and leaves later profilers alone.

`KinetoSession` is the way in. The functions after it choose what a running session sees, and detach CUPTI afterwards.

``torch.profiler.profile`` would keep each session's events until the next full garbage collection.
``ExecutionTraceObserver``, which needs no CUPTI, crashes the process on nested and sparse CSR tensors.
"""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Collection, Iterator
from threading import get_ident
from typing import Any

import torch
from torch.autograd import profiler as autograd_profiler
from torch.autograd.profiler import profile
from torch.profiler import ProfilerActivity

from lightning_gpuprof.nsight.tools import attached_tool
from lightning_gpuprof.schema.compiled import REPLAY
from lightning_gpuprof.schema.memory import Block
from lightning_gpuprof.torch_internals import cuda_graphs, distributed, dynamo, native_log, other_profilers, patches
from lightning_gpuprof.torch_internals.autograd import record_operators
from lightning_gpuprof.torch_internals.features import Feature, find, succeeds

_TEARDOWN_VARIABLE = "TEARDOWN_CUPTI"
# torch, CUDA and the GPU on which `python -m benchmarks teardown` has passed. Add none without that.
_TRIED_ON_HARDWARE = {("2.11", "13.0", "NVIDIA H200")}
_CALLS_FOR_THE_THREAD, _PAUSE_S = 50, 0.002

EVENT_TREE = Feature(
    "torch._C:_profiler._ExtraFields_Allocation",
    "torch._C:_autograd._ProfilerResult.experimental_event_tree",
    without="Saved tensors and gradients at the peak are inferred from their lifetimes",
)

CUSTOM_OPERATORS = Feature(
    "torch._library.custom_ops:OPDEFS",
    reads=["_opoverload", "_op", "_cpp_dispatch_handle"],
    without="The FLOPs of custom operators are unknown, and missing from the totals",
)
_HAS_SHORT_CUT = torch.__version__ >= "2.14"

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

_is_recording = False
_hiding_thread: int | None = None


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
            with other_profilers.as_ours(), _teardown_held(), contextlib.ExitStack() as while_starting:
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
        """Ask Kineto for no more than we need.

        An empty filter means its defaults, so we name a kind that never occurs.
        """
        filters, on_device = profile.activity_filters, self._device_type is not None
        if not self._for_saving:  # torch still hands us the operators, and is spared writing their shapes as text
            filters[ProfilerActivity.CPU] = {"PYTHON_FUNCTION"}
        elif not on_device:  # the defaults hold CUDA's calls, for which CUPTI would attach
            filters[ProfilerActivity.CPU] = {"CPU_OP", "USER_ANNOTATION"}
        if not on_device and _later_sessions_may_want_kernels():
            profile.kineto_activities.add(ProfilerActivity.CUDA)
            filters[ProfilerActivity.CUDA] = {"GPU_USER_ANNOTATION"}

    def stop(self) -> None:
        """Stop recording, and keep the `result`. Calling it again does nothing."""
        with native_log.caught(native_log.KINETO, self.log):
            self._held.close()

    def _stop(self, profile: Any) -> None:
        global _is_recording
        _is_recording = False
        show_operators()
        with _teardown_held():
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
    """Whether even a session for the host must ask for the GPU.

    A process's first session sets Kineto up for good. If it does not ask for the GPU, no later one sees a kernel.
    """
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


def hide_operators() -> None:
    """Until `show_operators`, the session gets no operators of this thread, nor of a backward that it runs."""
    global _hiding_thread
    _hiding_thread = get_ident()
    record_operators(False)


def show_operators() -> None:
    """Undo `hide_operators`, if this thread has called it."""
    global _hiding_thread
    if _hiding_thread == get_ident():
        _hiding_thread = None
        record_operators(True)


def begin_range(name: str) -> Any:
    """Begin a `record_function`, which is recorded even while operators are hidden."""
    token = record_function(name)
    if _hiding_thread != get_ident():
        token.__enter__()
        return token
    record_operators(True)
    token.__enter__()
    record_operators(False)
    return token


def allocated_blocks(result: Any, times: Collection[int]) -> dict[tuple[int, int, int], Block]:
    """The address and the allocator's totals of each allocation in a stopped session, by its time, bytes and GPU.

    Only the tree of events has them, and it lacks the few that lie in no range. `times` are those of the allocations,
    as asking each event for its kind would take several times as long.
    """
    blocks: dict[tuple[int, int, int], Block] = {}
    if EVENT_TREE.available():
        allocation = find(EVENT_TREE.needs[0])
        events = result.experimental_event_tree()
        for event in events:
            if (time := event.start_time_ns) not in times or not isinstance(fields := event.extra_fields, allocation):
                events += event.children
            elif (gpu := fields.device.index) is not None:
                blocks[time, fields.alloc_size, gpu] = Block(
                    fields.ptr, fields.total_allocated, fields.total_reserved, gpu
                )
    return blocks


@contextlib.contextmanager
def custom_operators_recorded() -> Iterator[None]:
    """Send ``torch.library.custom_op`` operators through the C++ dispatcher, which is where calls are recorded.

    Recent releases call them by a short cut that leaves no event: their work would pass for 0 FLOPs.
    """
    with contextlib.ExitStack() as stack:
        if CUSTOM_OPERATORS.available():
            with CUSTOM_OPERATORS.attempted():
                for definition in list(find(CUSTOM_OPERATORS.needs[0]).values()):
                    overload = definition._opoverload
                    has_two_ways = _HAS_SHORT_CUT or hasattr(overload, "_cpp_dispatch_handle")
                    if has_two_ways and overload._op is not overload._cpp_dispatch_handle:
                        stack.enter_context(patches.replaced(overload, "_op", overload._cpp_dispatch_handle))
        yield


def graph_replays_shown() -> contextlib.AbstractContextManager[None]:
    """Show each replay of a CUDA graph as an operator with no formula, so that its work is uncounted, not zero."""

    def wrap(replay: Any) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with record_function(REPLAY):
                return replay(*args, **kwargs)

        return call

    return patches.wrapped(torch.cuda.CUDAGraph, "replay", wrap)


@contextlib.contextmanager
def operator_ranges() -> Iterator[None]:
    """Give each operator an NVTX range, as ``emit_nvtx`` does, but without its synchronisations, which need a GPU."""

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


def may_detach_cupti(device: torch.device) -> bool:
    """Whether `detach_cupti` is safe. The user's ``TEARDOWN_CUPTI`` decides, or else whether this case has been tried.

    It never is while a CUDA graph exists, whose next replay could fault.
    """
    if torch.version.hip:
        return False
    wanted = os.environ[_TEARDOWN_VARIABLE] == "1" if _TEARDOWN_VARIABLE in os.environ else _has_been_tried(device)
    return wanted and not cuda_graphs.any_graph_exists()


def _has_been_tried(device: torch.device) -> bool:
    """Whether this release and this GPU are among the tried cases, which all had one GPU and no process group."""
    release = ".".join(torch.__version__.split(".")[:2])
    if (release, torch.version.cuda, torch.cuda.get_device_name(device)) not in _TRIED_ON_HARDWARE:
        return False
    gpus_in_use = [index for index in range(torch.cuda.device_count()) if torch.cuda.max_memory_reserved(index)]
    return len(gpus_in_use) <= 1 and not (torch.distributed.is_available() and torch.distributed.is_initialized())


def detach_cupti(device: torch.device) -> None:
    """Have Kineto detach CUPTI, which otherwise slows every CUDA call for the rest of the process.

    Kineto reads ``TEARDOWN_CUPTI`` as a session starts and stops. If it is 1, a thread of its own then has CUPTI
    finalised inside the next CUDA call. A session that starts meanwhile loses its kernels, and a process that exits
    meanwhile hangs. So we run an empty session, and then give that thread time, as nothing tells when it is done.
    """
    last_session = profile(use_kineto=True, use_device="cuda")
    with torch.cuda.device(device), native_log.caught(native_log.KINETO, []):
        with _variable_set("0"):
            last_session.__enter__()
        with _variable_set("1"):  # the thread reads it again, and would otherwise subscribe to CUPTI anew
            last_session.__exit__(None, None, None)
            for _ in range(_CALLS_FOR_THE_THREAD):
                time.sleep(_PAUSE_S)
                torch.cuda.synchronize()


def _teardown_held() -> contextlib.AbstractContextManager[None]:
    """Keep Kineto from detaching CUPTI at the start or the stop of a session that another may follow."""
    return _variable_set("0") if os.environ.get(_TEARDOWN_VARIABLE) == "1" else contextlib.nullcontext()


@contextlib.contextmanager
def _variable_set(value: str) -> Iterator[None]:
    before = os.environ.get(_TEARDOWN_VARIABLE)
    os.environ[_TEARDOWN_VARIABLE] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[_TEARDOWN_VARIABLE]
        else:
            os.environ[_TEARDOWN_VARIABLE] = before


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
