"""Stand-ins that record what we ask of NVTX and CUDA, and a snapshot of all that we install."""

import collections
import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nvtx
import pytest
import torch
from torch.nn.modules import module as torch_module

from lightning_gpuprof.capture import session
from lightning_gpuprof.capture.step import ranges
from lightning_gpuprof.torch_internals import private


class Domain:
    """Like a listening tool: keeps each range with the names of those around it."""

    def __init__(self):
        self.open = collections.defaultdict(list)
        self.ranges = []
        self.windows = []

    def get_event_attributes(self, message=None, color=None, category=None, payload=None):
        return {"name": message, "color": color, "payload": payload}

    def push_range(self, attributes):
        stack = self.open[threading.get_ident()]
        self.ranges.append({**attributes, "inside": tuple(stack)})
        stack.append(attributes["name"])

    def pop_range(self):
        self.open[threading.get_ident()].pop()

    def start_range(self, attributes):
        self.windows.append("open")

    def end_range(self, handle):
        self.windows.append("close")

    def named(self, name):
        return [entry for entry in self.ranges if entry["name"] == name]

    @property
    def steps(self):
        return [entry["payload"] for entry in self.named("step")]

    @property
    def balanced(self):
        return not any(self.open.values()) and self.windows == ["open", "close"] * (len(self.windows) // 2)


@pytest.fixture
def tool(monkeypatch):
    def forget():
        ranges.mark_of.cache_clear()
        ranges.backward_thread_mark.cache_clear()

    domain = Domain()
    monkeypatch.setattr(nvtx, "get_domain", lambda name=None: domain)
    forget()
    yield domain
    forget()


class _Event:
    def __init__(self, enable_timing):
        self.at = None

    def record(self, stream):
        self.at = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return (end.at - self.at) * 1e3


@pytest.fixture
def cuda_calls(monkeypatch, tool):
    """Makes sessions believe in a GPU. Lists each cudaProfilerStart and Stop with the number of steps begun by then."""
    calls = []
    build = session.Session.__init__

    def on_gpu(self, options, setting):
        setting.device = torch.device("cuda", 0)
        build(self, options, setting)

    monkeypatch.setattr(session.Session, "__init__", on_gpu)
    monkeypatch.setattr(session.Session, "move_to", lambda self, device: None)
    monkeypatch.setattr(torch.cuda.profiler, "start", lambda: calls.append(("start", len(tool.steps))))
    monkeypatch.setattr(torch.cuda.profiler, "stop", lambda: calls.append(("stop", len(tool.steps))))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device=None: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA L4")
    monkeypatch.setattr(torch.cuda, "Event", _Event)
    return calls


@pytest.fixture
def device_thread(monkeypatch):
    """Runs backward as on a GPU: on one lasting thread with the caller's thread-local state, profiler included."""
    try:
        library = ctypes.PyDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        read = library._ZN2at16ThreadLocalStateC1Ev
        write = library._ZN2at16ThreadLocalState19setThreadLocalStateERKS0_
    except (OSError, AttributeError):
        pytest.skip("this build of torch hides at::ThreadLocalState")

    def state():
        read(room := (ctypes.c_uint64 * 4096)())
        return room

    def as_caller(theirs, args, kwargs):
        own = state()
        write(theirs)
        try:
            return run(*args, **kwargs)
        finally:
            write(own)

    def backward(*args, **kwargs):
        nested = threading.get_ident() != caller
        return run(*args, **kwargs) if nested else pool.submit(as_caller, state(), args, kwargs).result()

    run, caller = private.run_backward, threading.get_ident()
    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(private, "run_backward", backward)
        yield


def installed():
    """Equal before and after a run, if nothing was left behind."""
    return (
        dict(torch_module._global_forward_hooks),
        dict(torch_module._global_forward_pre_hooks),
        dict(torch_module._global_forward_hooks_always_called),
        dict(private.torch_optimizer._global_optimizer_pre_hooks),
        dict(private.torch_optimizer._global_optimizer_post_hooks),
        torch.autograd._engine_run_backward,
        torch._dynamo.eval_frame._maybe_set_eval_frame,
        torch.autograd.profiler._prepare_profiler,
        torch.optim.Optimizer.zero_grad,
        torch.nn.utils.clip_grad_norm_,
        torch.nn.utils.clip_grad._get_total_norm,
        torch.utils.data._utils.worker._worker_loop,
        torch.autograd._profiler_enabled(),
    )
