"""Waiting until no other thread of the process can be in the middle of a short piece of native code."""

import contextlib
import threading
import time
from pathlib import Path

_THREADS = Path("/proc/self/task")
_ENOUGH_CPU_NS = 2_000_000  # a profiler callback takes microseconds
_LIMIT_S, _POLL_S = 5.0, 0.0005
_BLIND_WAIT_S = 0.02


def wait_out_running_threads() -> None:
    """Return once each other thread sleeps, or has run for longer than a profiler callback can.

    Such a callback never sleeps, but on a busy machine its thread may be off the processor for a long time.
    """
    if not _THREADS.is_dir():
        time.sleep(_BLIND_WAIT_S)
        return
    first_seen: dict[str, int] = {}
    deadline = time.monotonic() + _LIMIT_S
    while time.monotonic() < deadline:
        runnable = _cpu_time_of_runnable_threads()
        first_seen = runnable | first_seen
        if all(cpu_ns - first_seen[thread] >= _ENOUGH_CPU_NS for thread, cpu_ns in runnable.items()):
            return
        time.sleep(_POLL_S)


def _cpu_time_of_runnable_threads() -> dict[str, int]:
    found = {}
    own = str(threading.get_native_id())
    for thread in _THREADS.iterdir():
        with contextlib.suppress(OSError, IndexError):  # it has ended
            state = (thread / "stat").read_bytes().rpartition(b")")[2].split()[0]
            if thread.name != own and state in (b"R", b"D"):
                found[thread.name] = time.clock_gettime_ns(_cpu_clock_of(int(thread.name)))
    return found


def _cpu_clock_of(thread_id: int) -> int:
    """Linux's clock id for a thread's CPU time, as ``pthread_getcpuclockid`` builds it."""
    return (~thread_id << 3) | 6
