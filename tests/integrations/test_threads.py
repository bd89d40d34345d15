"""Threads that each train a model: one loop is followed, and the others' tensors are left alone."""

import contextlib
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from lightning_gpuprof import GPUProfiler, profile
from lightning_gpuprof.capture import recording
from lightning_gpuprof.errors import ProfilerWarning
from tests.support.threads import interleaved_step, neighbour
from tests.support.training import BATCH, HIDDEN, IN, MLP_BACKWARD, MLP_FORWARD, OUT, Task, batches, flops, mlp, trainer
from tests.support.watching import watched

X = torch.ones(BATCH, IN)
MLP_BYTES = 4 * (IN * HIDDEN + HIDDEN + HIDDEN * OUT + OUT)


def assert_only_ours(profiler, steps=3, optimizer_bytes=0):
    summary = profiler.result.to_dict()
    assert flops(summary) == (steps * MLP_FORWARD, steps * MLP_BACKWARD, 0)
    sizes = [summary["memory"][f"{kind}_bytes"] for kind in ("param", "grad", "optimizer")]
    assert sizes == [MLP_BYTES, MLP_BYTES, optimizer_bytes]
    assert summary["input_shapes"] == [[BATCH, IN]]


def on_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function).result()


@pytest.mark.parametrize("run", [lambda function: function(), on_a_thread], ids=["main thread", "worker"])
@pytest.mark.parametrize("has_loader", [True, False])
@pytest.mark.parametrize("in_one_container", [True, False])
def test_the_first_thread_to_finish_a_backward_is_followed(run, has_loader, in_one_container):
    def train():
        model = mlp()
        _trials = nn.ModuleList([model, other.model]) if in_one_container else None
        for batch in batches(6) if has_loader else [X] * 6:
            interleaved_step(model, batch, other)

    with neighbour() as other, watched(steps="2-4") as loop:
        run(train)
    assert_only_ours(loop)


def test_a_backward_is_seen_while_another_thread_is_inside_its_own():
    inside, may_leave = threading.Event(), threading.Event()

    def stay_in_backward():
        x = torch.ones(1, requires_grad=True)
        x.register_hook(lambda _: (inside.set(), may_leave.wait(), None)[-1])
        x.sum().backward()

    with watched(steps="2-4") as loop, ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        stack.callback(may_leave.set)
        model = mlp()
        for index in range(6):
            model(X).sum().backward()
            if index == 2:
                pool.submit(stay_in_backward)
                inside.wait()
    assert_only_ours(loop)


@pytest.mark.parametrize("steps", ["0-2", "3-5"])
def test_a_thread_that_ends_in_a_recorded_step_ends_that_step(steps):
    def train():
        model = mlp()
        for _ in range(int(steps[-1]) + 1):
            model(X).sum().backward()

    with watched(steps=steps) as loop:
        for _ in range(2):  # the second may get the first one's identity
            on_a_thread(train)
    assert_only_ours(loop)


def test_profile_beside_another_thread():
    model = mlp()
    with neighbour() as other, profile(model, "2-4") as profiler:
        for batch in batches(6):
            with profiler.step():
                interleaved_step(model, batch, other)
    assert_only_ours(profiler)
    assert not profiler.result.to_dict()["phases"]["optimizer"]["time_s"]


def test_another_threads_updates_end_no_cycle_of_ours():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    with neighbour() as other, profile(model, "2-3", dirpath="out") as profiler:
        for index in range(24):
            with profiler.step():
                interleaved_step(model, X, other)
                if index % 4 == 3:
                    optimizer.step()
    assert profiler.result.to_dict()["steps_per_update"] == 4


def test_the_callback_beside_another_thread():
    class Interleaved(Task):
        def on_before_backward(self, _loss):
            other.step()

    profiler = GPUProfiler(steps="2-4")
    with neighbour() as other:
        trainer(profiler, limit_val_batches=0).fit(Interleaved(), batches(6))
    assert_only_ours(profiler, optimizer_bytes=MLP_BYTES)


def test_of_two_profilers_that_begin_at_once_one_gives_way():
    def train():
        model = mlp()
        with profile(model, 0) as profiler, profiler.step():
            model(X).sum().backward()
        return profiler

    def after_a_rival_has_begun(*args, **kwargs):
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(train).result().result is None
        return recording.build_timer(*args, **kwargs)

    with pytest.MonkeyPatch.context() as monkeypatch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ProfilerWarning)
        monkeypatch.setattr(recording, "build_timer", after_a_rival_has_begun)
        assert_only_ours(train(), steps=1)
    assert [warning.category for warning in caught].count(ProfilerWarning) == 1
