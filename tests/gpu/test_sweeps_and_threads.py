"""A sweep that just fits the card, and threads that share autograd's thread for it."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from lightning_gpuprof import profile
from tests.support.sweeps import STEPS, trial, wide
from tests.support.threads import interleaved_step, neighbour
from tests.support.training import BATCH, HIDDEN, IN, MLP_BACKWARD, MLP_FORWARD, OUT, batches, flops, mlp, rows
from tests.support.watching import watched

pytestmark = pytest.mark.gpu

NOBODY = SimpleNamespace(**dict.fromkeys(("forward", "backward", "step"), lambda: None))
WIDTH = 2**14
WEIGHT_BYTES = 4 * (IN * WIDTH + WIDTH * WIDTH)  # just over 1 GiB


def built_on_the_gpu():
    with torch.device("cuda"):
        return wide(WIDTH)


@pytest.mark.simulated(memory_mib=5 * 1024 + 512)  # weights, gradients, two moments and Adam's temporary
@pytest.mark.parametrize("feed", ["loader", "cut short", "list"])
def test_a_sweep_that_just_fits_runs(feed):
    trial()
    with watched(steps=f"{STEPS - 1}-{2 * STEPS}") as loop:
        left = set()
        for _ in range(3):
            trial(built_on_the_gpu, "cuda", feed)
            left.add(torch.cuda.memory_allocated())
    memory = loop.result.to_dict()["memory"]
    assert max(left) < WEIGHT_BYTES / 10  # cuBLAS's workspaces
    assert memory["param_bytes"] == memory["at_peak"]["bytes"]["parameters"] == WEIGHT_BYTES
    assert memory["at_peak"]["bytes"]["optimizer"] == 2 * WEIGHT_BYTES


def test_a_window_that_opens_between_two_trials_is_on_the_gpu():
    with watched(steps=STEPS) as loop:
        for _ in range(2):
            trial(device="cuda")
    summary = loop.result.to_dict()
    assert (summary["timer"], flops(summary)) == ("kernels", (MLP_FORWARD, MLP_BACKWARD, 0))


@pytest.mark.parametrize("timer", ["kernels", "events"])
@pytest.mark.parametrize("edited", [True, False])
def test_another_threads_backward_on_autograds_thread_is_not_ours(edited, timer):
    def summary_beside(other):
        model, options = mlp().cuda(), {"steps": "2-4", "timer": timer}
        with profile(model, **options) if edited else watched(**options) as profiler:
            for batch in batches(6):
                with profiler.step() if edited else contextlib.nullcontext():
                    interleaved_step(model, batch.cuda(), other)
        return profiler.result.to_dict()

    with neighbour("cuda") as other:
        summary = summary_beside(other)
    assert flops(summary) == (3 * MLP_FORWARD, 3 * MLP_BACKWARD, 0)
    assert rows(summary)["0"]["backward"]["flops"] == 3 * 2 * BATCH * IN * HIDDEN
    assert summary["memory"]["param_bytes"] == 4 * (IN * HIDDEN + HIDDEN + HIDDEN * OUT + OUT)
    alone = summary_beside(NOBODY)
    for phase in ("forward", "backward", "optimizer"):
        assert summary["phases"][phase]["kernels"] == alone["phases"][phase]["kernels"]


@pytest.mark.simulated
def test_a_worker_thread_whose_backward_is_interleaved_with_anothers(capfd):
    def summary_beside(other):
        model, x = mlp().cuda(), torch.ones(BATCH, IN, requires_grad=True)
        with watched(steps="2-4") as loop:
            for index in range(6):
                on_the_host = x.clone()
                if index:  # the hook runs on this thread, so autograd's is free for the other's backward
                    on_the_host.register_hook(lambda _: other.step())
                model(on_the_host.cuda()).sum().backward()
        return loop.result.to_dict()

    with neighbour("cuda") as other, ThreadPoolExecutor(1) as pool:
        summary = pool.submit(summary_beside, other).result()
    alone = summary_beside(NOBODY)
    assert (summary["timer"], flops(summary)) == ("kernels", (3 * MLP_FORWARD, 3 * 2 * MLP_FORWARD, 0))
    assert summary["phases"]["backward"]["kernels"] == alone["phases"]["backward"]["kernels"]
    assert "ERROR" not in capfd.readouterr().err
