"""Whole runs that accumulate gradients, in epochs that are no multiple of the accumulation."""
# ruff: noqa: F811

import contextlib

import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch import nn
from torch.utils.data import DataLoader

from lightning_gpuprof import GPUProfiler, profile
from tests.support.adapters import Job, as_dicts, in_lightning, in_transformers
from tests.support.fake_clock import clock  # noqa: F401
from tests.support.training import Task, batches, trainer
from tests.support.watching import watched

LOSS, STEP_S, WIDTH = 2.0, 0.1, 4


def job_of(clock, steps, epochs, accumulation):
    def loss(model, batch, index):
        clock.step(STEP_S)
        return 0 * model(batch["x"]).sum() + LOSS

    loader = DataLoader(as_dicts(torch.ones(steps, WIDTH)))
    return Job(nn.Sequential(nn.Linear(WIDTH, 1)), loader, loss, accumulation=accumulation, epochs=epochs)


def in_epochs(job, marks_steps=True, divisor=None, **options):
    """Each epoch ends with an update. `divisor` is given the steps of the batch's own cycle."""
    optimizer, steps = torch.optim.SGD(job.model.parameters()), len(job.batches)
    with profile(job.model, **options) if marks_steps else watched(**options) as profiler:
        for _ in range(job.epochs):
            for index, batch in enumerate(job.batches):
                start = index - index % job.accumulation
                cycle = min(job.accumulation, steps - start)
                with profiler.step() if marks_steps else contextlib.nullcontext():
                    (job.loss(job.model, batch, index) / (divisor(cycle) if divisor else job.accumulation)).backward()
                    if index + 1 == start + cycle:
                        optimizer.step()
                        optimizer.zero_grad()
    return profiler.result.to_dict()


def in_unedited_epochs(job):
    return in_epochs(job, marks_steps=False)


def assert_loss_is(summary, expected):
    losses = [summary["loss"]["first"], summary["loss"]["last"], *(it["loss"] for it in summary["history"]["points"])]
    assert losses == pytest.approx([expected] * len(losses))


@pytest.mark.parametrize(
    ("steps", "epochs", "accumulation"), [(100, 3, 64), (12, 8, 8), (20, 8, 16), (45, 3, 32), (40, 1, 16), (10, 8, 16)]
)
@pytest.mark.parametrize("train", [in_epochs, in_unedited_epochs, in_lightning, in_transformers])
def test_an_update_is_a_full_cycle(clock, train, steps, epochs, accumulation):
    summary = train(job_of(clock, steps, epochs, accumulation))
    cycle = min(accumulation, steps)
    assert summary["steps_per_update"] == cycle
    assert summary["update_time_s"] == (summary["step_time_s"] and pytest.approx(cycle * STEP_S))
    assert summary["step_time_s"] or epochs == 1
    assert_loss_is(summary, LOSS)


@pytest.mark.parametrize("train", [in_lightning, in_transformers])
def test_a_trainers_accumulation_is_known_though_no_full_cycle_counts(clock, train):
    assert train(job_of(clock, 20, 1, 16))["steps_per_update"] == 16


@pytest.mark.parametrize(("first", "last"), [(8, 6), (2, 8)])
def test_the_accumulation_that_a_scheduler_set_last_counts(first, last):
    profiler = GPUProfiler()
    trainer(profiler, GradientAccumulationScheduler({0: first, 2: last}), max_epochs=3).fit(Task(), batches(26))
    assert profiler.result.to_dict()["steps_per_update"] == last


def test_the_default_window_finds_an_update_among_cycles_of_two_lengths(clock):
    assert 100 + 64 - 1 in in_epochs(job_of(clock, 100, 3, 64))["steps"]


@pytest.mark.parametrize("epochs", [4, 100])
def test_a_short_cycle_may_be_divided_by_its_own_length(clock, epochs):
    assert_loss_is(in_epochs(job_of(clock, 11, epochs, 8), divisor=lambda cycle: cycle), LOSS)


@pytest.mark.parametrize(("steps", "accumulation", "divisor"), [(12, 4, 32), (12, 8, 4), (1, 1, 32)])
def test_another_division_is_part_of_the_loss(clock, steps, accumulation, divisor):
    assert_loss_is(in_epochs(job_of(clock, steps, 20, accumulation), divisor=lambda cycle: divisor), LOSS / divisor)


@pytest.mark.parametrize(
    ("steps", "accumulation", "window"),
    [(40, 16, [29, 30, 31]), (48, 16, [29, 30, 31]), (24, 8, [13, 14, 15]), (64, 16, [29, 30, 31, 32])],
)
def test_the_default_window_leaves_a_short_run_a_cycle_to_time(clock, steps, accumulation, window):
    summary = in_transformers(job_of(clock, steps, 1, accumulation))
    assert summary["steps"] == window
    assert (summary["step_time_s"], summary["samples_per_s"]) == pytest.approx((STEP_S, 1 / STEP_S))
