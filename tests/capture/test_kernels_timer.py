"""The ``kernels`` timer against a stand-in for Kineto on a GPU, which loses each session's first kernels."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import DeviceType

from lightning_gpuprof.capture.timers import empty_kernels, kernels
from lightning_gpuprof.formats.kineto.event_names import mark_name
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.torch_internals import private

DEVICE = SimpleNamespace(type="cuda", index=0)


class Kineto:
    def __init__(self):
        self.loses, self.recorded, self.launches, self.kineto_results = 0, [], 0, self

    def add(self, name, start, duration, device=DeviceType.CPU):
        values = {"name": name, "start_ns": start, "duration_ns": duration, "device_type": device}
        values |= {"device_resource_id": 1, "is_user_annotation": False, "correlation_id": self.launches}
        self.recorded.append(SimpleNamespace(**{key: lambda value=value: value for key, value in values.items()}))

    def launch(self, *_):
        self.launches += 1
        self.add("cudaLaunchKernel", 100 * self.launches, 10)
        if self.launches > self.loses:
            self.add("kernel", 100 * self.launches + 20, 7, DeviceType.CUDA)

    def events(self):
        return self.recorded

    def __enter__(self):
        self.recorded, self.launches = [], 0

    def __exit__(self, *_):
        pass


@pytest.fixture
def kineto(monkeypatch):
    kineto = Kineto()
    monkeypatch.setattr(empty_kernels, "_count", empty_kernels._count)
    monkeypatch.setattr(private, "launch_empty_kernel", kineto.launch)
    monkeypatch.setattr(torch, "ones", lambda *_, **__: SimpleNamespace(add_=kineto.launch))
    monkeypatch.setattr(torch.autograd.profiler, "profile", lambda **_: kineto)
    monkeypatch.setattr(torch.profiler, "supported_activities", lambda: {torch.profiler.ProfilerActivity.CUDA})
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    return kineto


def test_a_step_keeps_its_kernels_and_no_other_while_the_loss_grows(kineto):
    timer = kernels.KinetoTimer(DEVICE, kernels=True)
    for number in range(200):
        kineto.loses = number
        timer.start(number)
        start = 100 * kineto.launches + 50
        kineto.add(mark_name(Kind.STEP, str(number)), start, 1000)
        kineto.add(mark_name(Kind.PHASE, "forward"), start + 1, 900)
        for _ in range(3):
            kineto.launch()
        timer.stop()
        step = timer.reduce({})
        found = {phase: (rows["kernel"].kernels, rows["kernel"].time_ns) for phase, rows in step.kernels.items()}
        assert (found, step.lost_kernels) == ({"forward": (3, 3 * 7)}, 0)


@pytest.mark.parametrize(("loses", "works"), [(0, True), (1, True), (150, True), (10**9, False)])
def test_the_probe_tells_lost_kernels_from_a_missing_cupti(kineto, loses, works):
    kineto.loses = loses
    assert kernels.sees_kernels(DEVICE)[0] is works
