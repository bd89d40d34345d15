"""Knowing of the user's own torch profilers. Two sessions at once crash the process."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import profiler as autograd_profiler

from lightning_gpuprof.garbage_collector import instances_of
from lightning_gpuprof.torch_internals import patches
from lightning_gpuprof.torch_internals.features import Feature, find, succeeds

STARTS = Feature(
    "torch.autograd.profiler:_prepare_profiler",
    "torch.autograd.profiler:_run_on_profiler_start",
    without="We cannot give way to a torch profiler that starts inside a selected step",
)
_starting_ours = False

_is_enabled = find("torch._C:_autograd._profiler_enabled")
_CAN_TELL = succeeds(lambda: isinstance(_is_enabled(), bool))
SESSIONS = Feature(
    reads=["_profiler_enabled", "_profiler_type", "_step_dict"],
    works=lambda: _CAN_TELL,
    without="We cannot tell whether another profiler is active, and two at once crash the process",
)

# Whether any profiler, ours too, records the calling thread.
holds_this_thread: Callable[[], bool] = _is_enabled if _CAN_TELL else lambda: False


def any_is_active(allow_nvtx: bool = False) -> bool:
    """Whether a profiler is running, or waiting for its steps. ``emit_nvtx`` uses no Kineto, so it may be allowed."""
    SESSIONS.require()
    if holds_this_thread():
        return not (allow_nvtx and succeeds(lambda: find("torch._C:_autograd._profiler_type")().name == "NVTX"))
    if find("torch.autograd.profiler:KinetoStepTracker._step_dict") == {}:
        return False  # torch.profiler.profile signs in there when it is built, and out on exit
    return any(map(_is_waiting, instances_of(torch.profiler.profile)))


def _is_waiting(session: Any) -> bool:
    is_in_a_step = getattr(session, "step_rec_fn", None) is not None
    return is_in_a_step and getattr(getattr(session, "current_action", None), "name", "") in ("NONE", "WARMUP")


@contextlib.contextmanager
def before_any_starts(callback: Callable[[], None]) -> Iterator[None]:
    """Call back just before anyone else prepares or starts a torch profiler."""

    def announced(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not _starting_ours:
                callback()
            return original(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        if STARTS.available():
            for name in STARTS.needs:
                stack.enter_context(patches.wrapped(autograd_profiler, name.partition(":")[2], announced))
        yield


@contextlib.contextmanager
def as_ours() -> Iterator[None]:
    """Enclose the start of a session of ours, which `before_any_starts` then does not report."""
    global _starting_ours
    _starting_ours = True
    try:
        yield
    finally:
        _starting_ours = False
