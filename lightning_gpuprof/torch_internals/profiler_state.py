"""Two pieces of the profiler's C++ state that Python cannot reach, but through ctypes."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from lightning_gpuprof.torch_internals.features import Feature, find
from lightning_gpuprof.torch_internals.grace_period import wait_out_running_threads

_DEBUG_INFO = "libc10.so:_ZN3c1020ThreadLocalDebugInfo"
_CURRENT = f"{_DEBUG_INFO}7currentEv"
_SET_CURRENT = f"{_DEBUG_INFO}22_forceCurrentDebugInfoESt10shared_ptrIS0_E"
_GET = f"{_DEBUG_INFO}3getENS_13DebugInfoKindE"
_POP = f"{_DEBUG_INFO}4_popENS_13DebugInfoKindE"
_PUSH = f"{_DEBUG_INFO}5_pushENS_13DebugInfoKindESt10shared_ptrINS_13DebugInfoBaseEE"
_KINETO_API = "libtorch_cpu.so:_ZN9libkineto3apiEv"
_KINETO_INIT = "libtorch_cpu.so:libkineto_init"
_START_BACK_END = "libtorch_cpu.so:_ZN9libkineto21ActivityProfilerProxy4initEv"

_USE_COUNT_OFFSET = ctypes.sizeof(ctypes.c_void_p)  # in a shared pointer's counts, after their table of methods

THREAD_STATE = Feature(
    *(_CURRENT, _SET_CURRENT, _GET, _POP, _PUSH),
    without="The time of gloo's collectives is missing, as are record_function ranges in a kept trace",
)
KINETO_BACK_END = Feature(
    _KINETO_API,
    _KINETO_INIT,
    _START_BACK_END,
    without="Counting operators may start CUPTI, or hide kernels from later profilers in this process",
)


class _SharedPointer(ctypes.Structure):
    """A ``std::shared_ptr``. C++ returns one through memory, as C does only with a structure this large."""

    _fields_ = (("target", ctypes.c_void_p), ("counts", ctypes.c_void_p), ("padding", ctypes.c_void_p))


class _DebugInfo(ctypes.Structure):
    """The first members of a ``c10::ThreadLocalDebugInfo``."""

    _fields_ = (("info", ctypes.c_void_p), ("counts", ctypes.c_void_p), ("kind", ctypes.c_void_p))


def _call(symbol: str, result: Any, *arguments: Any) -> Any:
    function = find(symbol)
    function.restype = result
    return function(*arguments)


def detach_other_threads() -> None:
    """Make the calling thread the only one that still sees its profiler session. Call it just before stopping that.

    Stopping frees the session's events, and a range that ends later writes into its freed event, if its thread sees
    any session. Work that runs elsewhere, such as gloo's collectives and ``torch.jit.fork``, sees the session through
    a shared node of thread-local state. So this thread gets a node of its own, and the shared one is emptied.
    Threads that were writing an event just then get the time to finish it.
    """
    shared = _call(_CURRENT, _SharedPointer)
    if not shared.target:
        return
    node = _DebugInfo.from_address(shared.target)
    kind = ctypes.c_void_p(node.kind)
    if node.info and _call(_GET, ctypes.c_void_p, kind) == node.info:  # its members lie where we expect them
        _call(_PUSH, None, kind, ctypes.byref(_call(_POP, _SharedPointer, kind)))
        node.info = None
        if ctypes.c_int.from_address(shared.counts + _USE_COUNT_OFFSET).value > 1:  # ours is one
            wait_out_running_threads()
    own = _call(_CURRENT, _SharedPointer)
    for reference in (shared, own):  # each call takes over our reference, and releases the one that it replaces
        _call(_SET_CURRENT, None, ctypes.byref(reference))


def leave_session() -> None:
    """In a forked child: record no more. The session is neither stopped nor freed, as its locks may be held."""
    _call(_CURRENT, _SharedPointer)  # a reference that is never released
    _call(_SET_CURRENT, None, ctypes.byref(_SharedPointer()))


def _back_end() -> ctypes.c_void_p:
    """The second member of Kineto's API object: its profiler, null until the process's first session."""
    return ctypes.c_void_p.from_address(_call(_KINETO_API, ctypes.c_void_p) + ctypes.sizeof(ctypes.c_void_p))


def kineto_is_set_up() -> bool:
    return KINETO_BACK_END.available() and bool(_back_end().value)


@contextlib.contextmanager
def host_only_kineto() -> Iterator[None]:
    """Lend Kineto a back end that knows no GPU, and put its own back afterwards.

    The first session of a process decides for all later ones. In torch 2.14, none sees a kernel after a first one for
    the host alone; older releases start CUPTI for any session, which takes it away from Nsight.
    """
    back_end = _back_end()
    theirs = back_end.value
    try:
        back_end.value = _host_back_end()
        yield
    finally:
        back_end.value = theirs


@functools.cache
def _host_back_end() -> int | None:
    back_end = _back_end()
    back_end.value = None  # or Kineto destroys the one that it has
    cpu_only, log_errors = ctypes.c_bool(True), ctypes.c_bool(False)
    _call(_KINETO_INIT, None, cpu_only, log_errors)
    if (quieten := find("libtorch_cpu.so:suppressLibkinetoLogMessages")) is not None:
        quieten()  # as torch does when it sets Kineto up
    # Kineto starts one back end in the life of a process. That must be its own, so we start ours.
    _call(_START_BACK_END, None, back_end)
    return back_end.value
