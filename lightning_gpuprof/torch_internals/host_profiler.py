"""torch's profiler for operators alone, kept away from CUPTI. These are private torch APIs, like `private`'s.

``ExecutionTraceObserver`` needs no CUPTI either, but it crashes the process on nested and sparse CSR tensors.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.autograd import profiler as autograd_profiler

from lightning_gpuprof.torch_internals import private

_autograd: Any = torch._C._autograd


def _kineto() -> Any:
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"), os.RTLD_NOLOAD)
    library._ZN9libkineto3apiEv.restype = ctypes.POINTER(ctypes.c_void_p)  # libkineto::api()
    return library


def kineto_is_set_up() -> bool:
    """The second member of Kineto's API object is its profiler, null until the first session."""
    return bool(_kineto()._ZN9libkineto3apiEv()[1])


def leave_cupti_alone() -> None:
    """Set Kineto up for the host alone, for the rest of the process.

    Where there is a GPU, torch's first session subscribes to CUPTI even if it records no device work. A build that
    hides these symbols still does so, and falls back to the host when Nsight's subscription makes it fail.
    """
    with contextlib.suppress(OSError, AttributeError):
        if not kineto_is_set_up():
            _kineto().libkineto_init(ctypes.c_bool(True), ctypes.c_bool(False))  # cpuOnly, logOnError
            _kineto().suppressLibkinetoLogMessages()  # as torch does when it sets Kineto up


def is_busy() -> bool:
    """Whether a profiler, such as ``emit_nvtx``, holds this thread."""
    return bool(_autograd._profiler_enabled())


def start() -> None:
    """May be called in mid-step: it goes around the functions that `private.before_other_profilers` watches."""
    session = autograd_profiler.profile(use_kineto=True, record_shapes=True)
    config = session.config()
    _autograd._prepare_profiler(config, session.kineto_activities)
    _autograd._enable_profiler(config, session.kineto_activities)
    autograd_profiler._set_is_profiler_enabled(True)  # compiled code names its regions only then


def stop() -> Any:
    autograd_profiler._set_is_profiler_enabled(False)
    return _autograd._disable_profiler()


@contextlib.contextmanager
def graph_replays_shown() -> Iterator[None]:
    """A CUDA graph runs no operators. As an operator with no formula, its work is uncounted instead of zero."""
    original = torch.cuda.CUDAGraph.replay

    @functools.wraps(original)
    def replay(graph: Any) -> None:
        with private.record_function("CUDAGraph::replay"):
            original(graph)

    with private.replaced(torch.cuda.CUDAGraph, "replay", replay):
        yield


@contextlib.contextmanager
def operator_ranges() -> Iterator[None]:
    """``emit_nvtx`` with shapes, without its two device synchronisations, which fail where there is no GPU."""
    ranges = autograd_profiler.emit_nvtx(record_shapes=True)
    with private.replaced(torch.cuda, "synchronize", lambda: None):
        ranges.__enter__()
    try:
        yield
    finally:
        with private.replaced(torch.cuda, "synchronize", lambda: None):
            ranges.__exit__(None, None, None)
