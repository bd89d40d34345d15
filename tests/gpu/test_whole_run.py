"""The figures of a whole run that need a GPU, and what watching must not do to one."""

import itertools
import math
import re
import time
from statistics import fmean

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_gpuprof import profile
from tests.support.adapters import (
    ADAPTERS,
    Job,
    accelerate_under_run,
    as_dicts,
    in_lightning,
    in_transformers,
    under_profile,
    under_run,
)
from tests.support.gpu import spin
from tests.support.training import BATCH, IN, finding_ids, mlp

pytestmark = pytest.mark.gpu

each_adapter = pytest.mark.parametrize("train", ADAPTERS)
SYNCHRONISATIONS = ("cudaDeviceSynchronize", "cudaStreamSynchronize", "cudaEventSynchronize")
WIDTH, MB = 1024, 2**20


@pytest.fixture(autouse=True)
def _fresh_peak():
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()


def loader(steps, width=IN):
    return DataLoader(as_dicts(torch.ones(steps * BATCH, width)), BATCH)


def doing(action):
    """A loss that also calls `action` with the step's number, between forward and backward."""

    def loss(model, batch, index):
        output = model(batch["x"])
        action(index)
        return output.mean()

    return loss


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize("train", [*ADAPTERS, accelerate_under_run])
def test_the_default_peak_has_adams_state_under_long_accumulation(train):
    job = Job(
        nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(8))),
        loader(64, WIDTH),
        lambda model, batch, _: model(batch["x"].repeat(512, 1)).mean(),
        lambda parameters: torch.optim.AdamW(parameters, fused=True),
        accumulation=16,
        device="cuda",
    )
    summary = train(job)
    highest = torch.cuda.max_memory_allocated()
    assert summary["memory"]["peak_bytes"] == pytest.approx(highest, rel=0.02)
    assert summary["memory"]["run_peak_bytes"] == highest
    assert len(summary["steps"]) <= 6


@pytest.mark.parametrize("when", [2, 39])
@each_adapter
def test_the_runs_peak_may_lie_in_any_step(train, when):
    summary = train(Job(mlp(), loader(40), doing(lambda index: index == when and allocate(512 * MB)), device="cuda"))
    assert summary["memory"]["run_peak_bytes"] == torch.cuda.max_memory_allocated()
    assert summary["memory"]["run_peak_bytes"] - summary["memory"]["peak_bytes"] > 400 * MB


@each_adapter
def test_the_runs_peak_may_lie_in_evaluation(train):
    def held_out_loss(model, batch):
        allocate(512 * MB)
        return model(batch["x"]).mean()

    job = Job(mlp(), loader(40), device="cuda", held_out=loader(2), held_out_loss=held_out_loss, evaluate_every=40)
    memory = train(job)["memory"]
    assert memory["run_peak_bytes"] == torch.cuda.max_memory_allocated()
    assert memory["run_peak_bytes"] - memory["peak_bytes"] > 400 * MB


@each_adapter
def test_the_runs_peak_outlasts_the_users_resets_and_their_own_figures_stand(train):
    logged = []

    def log_and_reset(index):
        allocate(512 * MB if index == 27 else 0)
        logged.append(torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()

    summary = train(Job(mlp(), loader(40), doing(log_and_reset), device="cuda"))
    assert summary["memory"]["run_peak_bytes"] == logged[27] == max(logged)
    assert logged[27] - max(logged[29:]) > 400 * MB


@pytest.mark.filterwarnings("ignore:.*memory")
@pytest.mark.parametrize("leaks", [True, False])
@pytest.mark.parametrize("train", [in_lightning, under_run])
def test_memory_that_grows_shows_in_the_history(train, leaks):
    kept = []
    summary = train(Job(mlp(), loader(200), doing(lambda _: kept.append(allocate(leaks * 8 * MB))), device="cuda"))
    points = [point for point in summary["history"]["points"] if point["device_bytes"] and point["step"] >= 20]
    steps, grown = (points[-1][key] - points[0][key] for key in ("step", "device_bytes"))
    assert steps >= 100 and grown == pytest.approx(leaks * 8 * MB * steps, abs=leaks * 8 * MB * 32 + MB)
    assert ("memory-growth" in finding_ids(summary)) == leaks


KERNEL_S = 0.01


def timed_on_the_gpu(train, action):
    """The summary of 45 steps with one long kernel each, and a stopwatch's step time."""
    events = []

    def each_step(_):
        events.append(torch.cuda.Event(enable_timing=True))
        events[-1].record()
        spin(KERNEL_S)
        action()

    summary = train(Job(mlp(), loader(45), doing(each_step), device="cuda"), steps="40-42")
    torch.cuda.synchronize()
    return summary, events[10].elapsed_time(events[39]) / 1e3 / 29


@each_adapter
def test_the_idle_share_is_that_of_unprofiled_steps(train, simulation):
    """The queued kernel hides the host's sleep, except in a recorded step, which starts on an idle GPU."""
    summary, step_s = timed_on_the_gpu(train, lambda: time.sleep(0.03 if torch.autograd._profiler_enabled() else 0.002))
    assert summary["step_time_s"] == pytest.approx(step_s, rel=0.15)
    assert summary["idle_share"] == pytest.approx(1 - KERNEL_S / step_s, abs=0.1)


@pytest.mark.parametrize("train", [in_lightning, under_run])
def test_the_idle_share_of_a_host_that_holds_the_gpu_up(train, simulation):
    summary, step_s = timed_on_the_gpu(train, lambda: (torch.cuda.synchronize(), time.sleep(0.01)))
    assert summary["idle_share"] == pytest.approx(1 - KERNEL_S / step_s, abs=0.1)


@pytest.mark.parametrize("accumulation", [1, 2, 8])
def test_each_batch_of_the_hugging_face_trainer_has_its_copy(accumulation, simulation, capsys):
    width = 2**16
    summary = in_transformers(Job(nn.Linear(width, 2), loader(32, width), accumulation=accumulation, device="cuda"))
    (copies,) = (copies for copies in summary["copies"] if copies["direction"] == "to_device")
    assert copies["count"] >= len(summary["steps"]) and summary["phases"]["transfer"]["wall_s"] > 0
    copy_us = 1 + 4 * BATCH * width / 25e3
    (shown_us,) = map(float, re.findall(r"to device (\S+) us", capsys.readouterr().out))
    assert copy_us - 0.05 <= shown_us <= copy_us + 1 / accumulation + 0.1  # torch 2.16 adds a small copy to each update


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(16, IN), nn.Linear(IN, IN)

    def forward(self, input_ids, attention_mask):
        return self.linear(self.embedding(input_ids)) * attention_mask[..., None]


def padded_texts(steps):
    """A quarter of each is padding."""
    return DataLoader(
        [{"input_ids": torch.arange(8), "attention_mask": (torch.arange(8) < 6).long()}] * steps * BATCH, BATCH
    )


@pytest.mark.parametrize(
    ("train", "scales"), [*((train, False) for train in ADAPTERS), (in_lightning, True), (under_run, True)]
)
def test_watching_never_waits_for_the_gpu(train, scales, cuda_log):
    def waits_in_each_step(profiled):
        def loss(model, batch, _):
            cuda_log.add("step")
            return model(**batch).mean()

        scaler = torch.amp.GradScaler() if scales else None
        job = Job(Masked(), padded_texts(100), loss, accumulation=2, device="cuda", scaler=scaler)
        cuda_log.clear()
        train(job, profiled, steps="20-21")
        steps = " ".join(cuda_log.calls("step", *SYNCHRONISATIONS)).split("step")[1:-1]
        return {step: calls.split() for step, calls in enumerate(steps) if step not in (19, 20, 21)}

    assert waits_in_each_step(True) == waits_in_each_step(False)


@pytest.mark.real_gpu("the simulated one computes no values")
@pytest.mark.filterwarnings("ignore:.*loss")
@pytest.mark.parametrize(
    ("train", "scales"), [*((train, False) for train in ADAPTERS), (in_lightning, True), (under_profile, True)]
)
def test_the_loss_and_the_padding_are_read_from_a_gpu_that_lags_behind(train, scales):
    def summary_of(values):
        def loss(model, batch, index):
            spin(0.002)
            return 0 * model(**batch).float().sum() + values[index]

        scaler = torch.amp.GradScaler(init_scale=1024, growth_interval=8) if scales else None
        return train(Job(Masked(), padded_texts(80), loss, accumulation=2, device="cuda", scaler=scaler))

    values = [3 + 5 * 0.95**index for index in range(80)]
    first, last = (pytest.approx(fmean(part), rel=1e-4) for part in (values[:8], values[-8:]))
    summary = summary_of(values)
    assert summary["loss"] == {"first": first, "last": last, "finite": True}
    assert summary["padding_share"] == pytest.approx(0.25)

    summary = summary_of([*values[:50], *itertools.repeat(math.nan, 30)])
    assert summary["loss"] == {"first": first, "last": None, "finite": False}
    assert "loss-not-finite" in finding_ids(summary)


@pytest.mark.parametrize("warm_up", [3, 10])
def test_a_step_that_a_cuda_graph_captures_is_left_alone(warm_up):
    """No synchronisation is allowed there, though the step be a selected one."""
    model, batch = mlp().cuda(), torch.ones(BATCH, IN, device="cuda")
    optimizer, graph = torch.optim.SGD(model.parameters()), torch.cuda.CUDAGraph()
    with profile(model, steps="10-12") as prof:

        def step():
            with prof.step():
                model(batch).sum().backward()
                optimizer.step()
                optimizer.zero_grad()

        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(warm_up):
                step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            step()
        for _ in range(12):
            with prof.step():
                graph.replay()
    assert prof.result.to_dict()["steps"] == [step for step in (10, 11, 12) if step != warm_up]
