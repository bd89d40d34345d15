"""Having Kineto detach CUPTI, which otherwise slows every CUDA call for the rest of the process.

Kineto reads ``TEARDOWN_CUPTI`` as a session starts and stops. If it is 1, a thread of its own then has CUPTI
finalised inside the next CUDA call. A session that starts meanwhile loses its kernels, and a process that exits
meanwhile hangs.
"""

import contextlib
import os
import time
from collections.abc import Iterator

import torch
from torch.autograd.profiler import profile

from lightning_gpuprof.torch_internals import cuda, native_log

_TEARDOWN_VARIABLE = "TEARDOWN_CUPTI"
# torch, CUDA and the GPU on which `python -m benchmarks teardown` has passed. Add none without that.
_TRIED_ON_HARDWARE = {("2.11", "13.0", "NVIDIA H200")}
_CALLS_FOR_THE_THREAD, _PAUSE_S = 50, 0.002


def _teardown_held() -> contextlib.AbstractContextManager[None]:
    """Around the start or the stop of a session that another may follow."""
    return _variable_set("0") if os.environ.get(_TEARDOWN_VARIABLE) == "1" else contextlib.nullcontext()


def detach_cupti(device: torch.device) -> None:
    """Run an empty session whose stop asks for it. Nothing tells when Kineto's thread is done, so it is given time."""
    last_session = profile(use_kineto=True, use_device="cuda")
    with torch.cuda.device(device), native_log.caught(native_log.KINETO, []):
        with _variable_set("0"):
            last_session.__enter__()
        with _variable_set("1"):  # the thread reads it again, and would otherwise subscribe to CUPTI anew
            last_session.__exit__(None, None, None)
            for _ in range(_CALLS_FOR_THE_THREAD):
                time.sleep(_PAUSE_S)
                torch.cuda.synchronize()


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


def may_detach_cupti(device: torch.device) -> bool:
    """The user's variable decides, or else whether this case has been tried. A CUDA graph's next replay could fault."""
    if torch.version.hip:
        return False
    wanted = os.environ[_TEARDOWN_VARIABLE] == "1" if _TEARDOWN_VARIABLE in os.environ else _has_been_tried(device)
    return wanted and not cuda.any_graph_exists()


def _has_been_tried(device: torch.device) -> bool:
    """Only with one GPU, and no process group."""
    release = ".".join(torch.__version__.split(".")[:2])
    if (release, torch.version.cuda, torch.cuda.get_device_name(device)) not in _TRIED_ON_HARDWARE:
        return False
    gpus_in_use = [index for index in range(torch.cuda.device_count()) if torch.cuda.max_memory_reserved(index)]
    return len(gpus_in_use) <= 1 and not (torch.distributed.is_available() and torch.distributed.is_initialized())
