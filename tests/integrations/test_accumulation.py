"""Whole runs that accumulate gradients, in epochs that are no multiple of the accumulation."""
# ruff: noqa: F811

import contextlib
import math
from statistics import fmean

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


@pytest.mark.parametrize("hooked", ["forward", "division", "backward"])
def test_finding_the_divisor_unpacks_no_saved_tensor(hooked):
    """The hooks last up to and including that part of the step. Like an offloader, they give each tensor back once."""
    model, offloaded = nn.Linear(WIDTH, 1), {}
    optimizer = torch.optim.SGD(model.parameters())

    def offload(tensor):
        offloaded[key := object()] = tensor
        return key

    with profile(model) as profiler:
        for index in range(40):
            with profiler.step(), contextlib.ExitStack() as hooks:
                hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(offload, offloaded.pop))
                loss = 0 * model(torch.ones(1, WIDTH)).sum() + LOSS
                if hooked == "forward":
                    hooks.close()
                loss = loss / (4 if hooked == "forward" else torch.tensor(4.0))
                if hooked == "division":
                    hooks.close()
                loss.backward()
                if index % 4 == 3:
                    optimizer.step()
    assert not offloaded
    summary = profiler.result.to_dict()
    if hooked == "forward" or summary["loss"] is not None:
        assert_loss_is(summary, LOSS)


@pytest.mark.parametrize(
    ("steps", "accumulation", "window"),
    [(40, 16, [29, 30, 31]), (48, 16, [29, 30, 31]), (24, 8, [13, 14, 15]), (64, 16, [29, 30, 31, 32])],
)
def test_the_default_window_leaves_a_short_run_a_cycle_to_time(clock, steps, accumulation, window):
    summary = in_transformers(job_of(clock, steps, 1, accumulation))
    assert summary["steps"] == window
    assert (summary["step_time_s"], summary["samples_per_s"]) == pytest.approx((STEP_S, 1 / STEP_S))


def fit_language_model(steps, accumulation, bad_step=None):
    """Its texts have 2 to 30 tokens. Returns the summary, and the loss that the Trainer logs for each update."""
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(True)
    from lightning_gpuprof import TransformersProfiler

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.calls = nn.Embedding(8, 8), 0

        def forward(self, input_ids, labels, num_items_in_batch=None, **_):
            summed = nn.functional.cross_entropy(self.embedding(input_ids[0]), labels[0], reduction="sum")
            is_bad, self.calls = self.calls == bad_step, self.calls + 1
            return {"loss": summed / num_items_in_batch + (math.nan if is_bad else 0)}

    texts = [torch.arange(2 + 7 * index % 29) % 8 for index in range(steps)]
    arguments = transformers.TrainingArguments(
        "trained",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=accumulation,
        num_train_epochs=1,
        learning_rate=0.05,
        logging_steps=1,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    profiler, data = TransformersProfiler(), [{"input_ids": text, "labels": text} for text in texts]
    fit = transformers.Trainer(Model(), arguments, train_dataset=data, callbacks=[profiler])
    fit.train()
    return profiler.result.to_dict(), [entry["loss"] for entry in fit.state.log_history if "loss" in entry]


@pytest.mark.parametrize(("steps", "accumulation"), [(40, 16), (78, 4), (30, 1)])
def test_batches_that_are_weighted_by_their_tokens_have_the_loss_that_the_trainer_logs(steps, accumulation):
    summary, logged = fit_language_model(steps, accumulation)
    tenth = max(1, len(logged) // 10)
    expected = {"first": fmean(logged[:tenth]), "last": fmean(logged[-tenth:]), "finite": True}
    assert summary["loss"] == pytest.approx(expected, rel=1e-3)
    losses = [point["loss"] for point in summary["history"]["points"]]
    assert losses == pytest.approx([logged[step // accumulation] for step in range(steps)], rel=1e-3)


def test_a_weighted_batch_whose_loss_is_not_finite_is_named_itself():
    with pytest.warns(UserWarning, match="the loss is nan at step 21"):
        summary, logged = fit_language_model(80, 4, bad_step=21)
    assert summary["loss"] == pytest.approx(
        {"first": fmean(logged[:2]), "last": fmean(logged[-2:]), "finite": False}, rel=1e-3
    )
    assert [point["step"] for point in summary["history"]["points"] if point["loss"] is None] == [20, 21, 22, 23]
