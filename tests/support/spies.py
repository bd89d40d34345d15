"""A stand-in that records what we ask of NVTX, and a snapshot of all that we install."""

import collections
import threading

import nvtx
import pytest
import torch
from torch.nn.modules import module as torch_module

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
