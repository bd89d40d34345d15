"""What real scripts do besides forward, backward and update, and the steps that ``run`` finds in them."""

import contextlib
import copy
import itertools
from collections import Counter

import pytest
import torch
from torch import nn

from tests.support.fake_clock import PAUSE_S, clock  # noqa: F401
from tests.support.training import (
    BATCH,
    HIDDEN,
    IN,
    MLP_BACKWARD,
    MLP_FORWARD,
    OUT,
    batches,
    finding_ids,
    flops,
    mlp,
)
from tests.support.watching import watched

# ruff: noqa: F811

STEPS, STEP_S = 36, 0.01
with_and_without_a_loader = pytest.mark.parametrize("source", ["loader", "list"])


def data(source, count=STEPS):
    """A list is made with no loader, which could be seen."""
    return batches(count) if source == "loader" else list(torch.randn(count, BATCH, IN))


def adam(*models):
    return torch.optim.Adam([parameter for model in models for parameter in model.parameters()])


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def assert_has_the_update(summary):
    assert summary["phases"]["optimizer"]["time_s"] > 0
    assert summary["memory"]["optimizer_bytes"] > 0


def assert_all_is_training(summary, step_s, may_lack_samples=False):
    assert summary["history"]["steps"] == STEPS
    assert summary["history"]["spent_s"]["evaluation"] < step_s  # the first step has none before it to go by
    assert summary["step_time_s"] == pytest.approx(step_s, rel=0.02)
    if not (may_lack_samples and summary["samples_per_s"] is None):
        assert summary["samples_per_s"] == pytest.approx(BATCH / step_s, rel=0.02)


# Calls without gradients


@with_and_without_a_loader
@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("who", ["the same model", "another model"])
@pytest.mark.parametrize("when", ["before forward", "before backward", "before the update", "after the update"])
def test_a_call_without_gradients_on_the_training_batch_is_the_steps(clock, when, who, mode, source):
    def look(moment):
        if moment == when:
            other.train(mode == "train")
            with torch.no_grad(), other[0].register_forward_hook(lambda *_: clock.spend(STEP_S)):
                other(x)
            model.train()

    with watched(steps="5-7") as loop:
        model = mlp()
        other, optimizer = model if who == "the same model" else copy.deepcopy(model), adam(model)
        for x in data(source):
            look("before forward")
            loss = model(x).sum()
            clock.step(STEP_S)
            look("before backward")
            loss.backward()
            look("before the update")
            update(optimizer)
            look("after the update")
    summary = loop.result.to_dict()
    assert (summary["steps"], flops(summary)) == ([5, 6, 7], (6 * MLP_FORWARD, 3 * MLP_BACKWARD, 0))
    assert_has_the_update(summary)
    assert_all_is_training(summary, 2 * STEP_S)
    assert summary["data_wait_s"] == 0


@with_and_without_a_loader
@pytest.mark.parametrize("without_gradients", [torch.no_grad, torch.inference_mode])
def test_self_conditioning_in_every_other_step(clock, without_gradients, source):
    with watched(steps="5-7") as loop:
        model = mlp()
        optimizer = adam(model)
        for index, x in enumerate(data(source)):
            noisy = x + torch.randn_like(x)
            if index % 2:
                with without_gradients():
                    guess = model(noisy).mean()
                noisy = noisy + guess
            loss = model(noisy).sum()
            clock.step(STEP_S)
            loss.backward()
            update(optimizer)
    summary = loop.result.to_dict()
    assert flops(summary) == (5 * MLP_FORWARD, 3 * MLP_BACKWARD, 0)
    assert_all_is_training(summary, STEP_S)


@with_and_without_a_loader
@pytest.mark.parametrize("begins", ["generator", "critic"])
def test_a_gan_whose_generator_makes_fakes_in_eval_mode(clock, begins, source):
    def train_generator(real):
        critic(generator.train()(torch.randn(len(real), 3))).mean().backward()
        update(of_generator)

    def train_critic(real):
        with torch.no_grad():
            fake = generator.eval()(torch.randn(len(real), 3))
        loss = critic(fake).mean() - critic(real).mean()
        clock.step(STEP_S)
        loss.backward()
        update(of_critic)

    first, second = (train_generator, train_critic) if begins == "generator" else (train_critic, train_generator)
    with watched(steps="5-7") as loop:
        generator, critic = nn.Linear(3, IN), mlp()
        of_generator, of_critic = adam(generator), adam(critic)
        for real in data(source):
            first(real)
            second(real)
    summary, generated = loop.result.to_dict(), 2 * BATCH * 3 * IN
    forward, backward = 2 * generated + 3 * MLP_FORWARD, generated + 2 * MLP_FORWARD + 2 * MLP_BACKWARD
    assert flops(summary) == (3 * forward, 3 * backward, 0)
    assert_all_is_training(summary, STEP_S, may_lack_samples=source == "list")


@with_and_without_a_loader
def test_a_batch_is_attacked_before_it_is_trained_on(clock, source):
    with watched(steps="5-7") as loop:
        model = mlp()
        optimizer = adam(model)
        for x in data(source):
            probe = x.clone().requires_grad_()
            (slope,) = torch.autograd.grad(model.eval()(probe).sum(), probe)
            loss = model.train()(x + 0.1 * slope.sign()).sum()
            clock.step(STEP_S)
            loss.backward()
            update(optimizer)
    summary = loop.result.to_dict()
    assert sum(flops(summary)) == 3 * (3 * MLP_FORWARD + MLP_BACKWARD)
    assert_all_is_training(summary, STEP_S, may_lack_samples=source == "list")


# Updates


@with_and_without_a_loader
@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
def test_all_calls_of_a_closure_are_one_step(clock, line_search, source):
    def closure():
        calls[index] += 1
        optimizer.zero_grad()
        loss = model(x).square().mean()
        clock.spend(STEP_S)
        loss.backward()
        return loss

    with watched(steps="5-7") as loop:
        model, calls = mlp(), Counter()
        optimizer = torch.optim.LBFGS(model.parameters(), 1e-3, 3, history_size=2, line_search_fn=line_search)
        for index, x in enumerate(data(source)):  # noqa: B007
            optimizer.step(closure)
    summary, passes = loop.result.to_dict(), calls[5] + calls[6] + calls[7]
    assert passes > 3 and flops(summary) == (passes * MLP_FORWARD, passes * MLP_BACKWARD, 0)
    assert_has_the_update(summary)
    assert (summary["history"]["steps"], summary["steps_per_update"], summary["data_wait_s"]) == (STEPS, 1, 0)
    assert "input-bound" not in finding_ids(summary)


@with_and_without_a_loader
@pytest.mark.parametrize(("compiled", "accumulation"), [("a function", 1), ("the method", 1), ("a function", 4)])
def test_a_compiled_update_is_seen(clock, compiled, accumulation, source):
    torch.compiler.reset()
    with watched() as loop:
        model = nn.Linear(IN, OUT, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        step = torch.compile(optimizer.step if compiled == "the method" else lambda: optimizer.step(), backend="eager")
        for index, x in enumerate(data(source, 60)):
            loss = model(x).sum()
            clock.step(STEP_S)
            loss.backward()
            if (index + 1) % accumulation == 0:
                step()
                optimizer.zero_grad()
    summary = loop.result.to_dict()
    assert (len(summary["steps"]), summary["steps_per_update"]) == (3, accumulation)
    assert_has_the_update(summary)
    assert summary["update_time_s"] == pytest.approx(accumulation * STEP_S)


@with_and_without_a_loader
def test_an_update_by_hand_records_few_steps(clock, source):
    with watched() as loop:
        model = mlp()
        for x in data(source, 100):
            loss = model(x).sum()
            clock.step(STEP_S)
            loss.backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 1e-3 * parameter.grad
            model.zero_grad()
    summary = loop.result.to_dict()
    assert 3 <= len(summary["steps"]) <= 6
    assert (summary["step_time_s"], summary["partial"]) == (pytest.approx(STEP_S), False)


@with_and_without_a_loader
@pytest.mark.parametrize("how", ["running sum", "list"])
def test_losses_that_are_added_up_before_one_backward_are_all_training(clock, how, source):
    with watched(steps="3-8") as loop:
        model, total, losses = mlp(), 0, []
        optimizer = adam(model)
        for index, x in enumerate(data(source, 120)):
            loss = model(x).sum()
            clock.step(STEP_S)
            if how == "list":
                losses.append(loss)
            else:
                total = total + loss
            if index % 3 == 2:
                (torch.stack(losses).mean() if losses else total).backward()
                update(optimizer)
                total, losses = 0, []
    summary = loop.result.to_dict()
    forward, backward, _ = flops(summary)
    assert forward / MLP_FORWARD == backward / MLP_BACKWARD >= 6
    assert_has_the_update(summary)
    assert summary["update_time_s"] == pytest.approx(3 * STEP_S)
    assert summary["history"]["spent_s"]["evaluation"] == 0
    assert summary["samples_per_s"] == pytest.approx(BATCH / STEP_S) or (source, summary["samples_per_s"]) == (
        "list",
        None,
    )


# Models that come and go

WINDOWS, RECORDED = "4-6,12-14", [4, 5, 6, 12, 13, 14]
each_moment = pytest.mark.parametrize(
    "moment", [2, 4, 5, 9], ids=["before a window", "as one opens", "in one", "between two"]
)
OF_THE_MLP = [2 * BATCH * IN * HIDDEN, 2 * BATCH * HIDDEN * OUT]


def assert_linear_layers_have(summary, forward_flops):
    """Each has one row, and they have all the FLOPs."""
    linear = {row["name"]: row["forward"]["flops"] for row in summary["layers"] if row["type"] == "Linear"}
    assert summary["steps"] == RECORDED
    assert sorted(filter(None, linear.values())) == sorted(filter(None, forward_flops)), linear
    assert flops(summary)[0] == sum(forward_flops)


def recorded_from(step):
    return sum(recorded >= step for recorded in RECORDED)


@with_and_without_a_loader
@each_moment
@pytest.mark.parametrize("change", ["arrives", "goes"])
def test_a_teacher_that_comes_or_goes_has_one_row(change, moment, source):
    with watched(steps=WINDOWS) as loop:
        student, teacher = mlp(), nn.Sequential(nn.Linear(IN, 5)) if change == "goes" else None
        optimizer = adam(student)
        for index, x in enumerate(data(source, 18)):
            if index == moment:
                teacher = nn.Sequential(nn.Linear(IN, 5)) if change == "arrives" else None
            output = student(x)
            with torch.no_grad():
                target = 0 if teacher is None else teacher(x).mean()
            (output - target).sum().backward()
            update(optimizer)
    taught = recorded_from(moment) if change == "arrives" else 6 - recorded_from(moment)
    assert_linear_layers_have(loop.result.to_dict(), [*(6 * each for each in OF_THE_MLP), taught * 2 * BATCH * IN * 5])


@with_and_without_a_loader
@each_moment
@pytest.mark.parametrize("change", ["is wrapped", "is unwrapped", "grows"])
def test_a_model_that_gains_or_loses_a_head_keeps_its_rows(change, moment, source):
    with watched(steps=WINDOWS) as loop:
        model = nn.Sequential(mlp(), nn.Linear(OUT, 5)) if change == "is unwrapped" else mlp()
        optimizer = adam(model)
        for index, x in enumerate(data(source, 18)):
            if index == moment and change == "is wrapped":
                model = nn.Sequential(model, nn.Linear(OUT, 5))
            elif index == moment:
                model = model[0] if change == "is unwrapped" else model.append(nn.Linear(OUT, 5))
            model(x).sum().backward()
            update(optimizer)
    headed = 6 - recorded_from(moment) if change == "is unwrapped" else recorded_from(moment)
    assert_linear_layers_have(loop.result.to_dict(), [*(6 * each for each in OF_THE_MLP), headed * 2 * BATCH * OUT * 5])


@with_and_without_a_loader
@each_moment
def test_a_model_that_another_replaces_leaves_no_work_outside_the_layers(moment, source):
    with watched(steps=WINDOWS) as loop:
        for count in (moment, 18 - moment):
            model = mlp()
            optimizer = adam(model)
            for x in data(source, count):
                model(x).sum().backward()
                update(optimizer)
    summary = loop.result.to_dict()
    linear = [row for row in summary["layers"] if row["type"] == "Linear"]
    in_layers = tuple(sum(row[phase]["flops"] for row in linear) for phase in ("forward", "backward"))
    assert in_layers == flops(summary)[:2] == (6 * MLP_FORWARD, 6 * MLP_BACKWARD)
    assert summary["trainable_params"] == IN * HIDDEN + HIDDEN + HIDDEN * OUT + OUT


# Steps that break


class Fragile(nn.Module):
    """Calls `trip` in the middle of each pass."""

    def __init__(self, trip):
        super().__init__()
        self.first, _, self.last = mlp()
        self.trip = trip

    def forward(self, x):
        hidden = self.first(x)
        self.trip("in forward")
        hidden.register_hook(lambda _: self.trip("in backward"))
        return self.last(hidden)


@with_and_without_a_loader
@pytest.mark.parametrize(
    ("error", "broken"),
    [(RuntimeError, {14}), (KeyboardInterrupt, {15, 16}), (RuntimeError, {12, 25})],
    ids=["in the window", "twice by Ctrl-C", "outside the window"],
)
@pytest.mark.parametrize("where", ["in forward", "between the passes", "in backward"])
def test_a_step_that_breaks_is_left_out(clock, where, error, broken, source):
    def trip(place):
        if place == where and index in broken:
            clock.spend(PAUSE_S)
            raise error

    with watched(steps="13-17") as loop:
        model = Fragile(trip)
        optimizer = adam(model)
        for index, x in enumerate(data(source)):  # noqa: B007
            with contextlib.suppress(error):
                loss = model(x).sum()
                clock.step(STEP_S)
                trip("between the passes")
                loss.backward()
                update(optimizer)
    summary = loop.result.to_dict()
    count = len(summary["steps"])
    assert count >= 3 and flops(summary) == (count * MLP_FORWARD, count * MLP_BACKWARD, 0)
    # With no loader, an unrecorded pass that breaks is not seen to end, and its time is the next step's.
    if source == "loader" or where == "in backward" or broken != {12, 25}:
        assert summary["step_time_s"] == pytest.approx(STEP_S)
    assert summary["samples_per_s"] == pytest.approx(BATCH / summary["step_time_s"])
    assert STEPS - len(broken) <= summary["history"]["steps"] <= STEPS


# Validation


@with_and_without_a_loader
@pytest.mark.parametrize("held_out", ["loader", "list"])
@pytest.mark.parametrize(
    ("forgot", "keeps_graphs"),
    [("nothing", False), ("eval()", False), *itertools.product(["no_grad", "no_grad and eval()"], [False, True])],
)
def test_validation_is_no_training_whatever_it_forgot(clock, keeps_graphs, forgot, held_out, source):
    def validate():
        model.train("eval()" in forgot)
        total = 0
        with torch.set_grad_enabled("no_grad" in forgot):
            for x in validation:
                loss = model(x).sum()
                clock.spend(1, "evaluation")
                total += loss if keeps_graphs else loss.item()
        model.train()
        return total

    with watched(steps="13-17") as loop:
        model, validation, scores = mlp(), data(held_out, 3), []
        optimizer = adam(model)
        for index, x in enumerate(data(source)):
            loss = model(x).sum()
            clock.step(STEP_S)
            loss.backward()
            update(optimizer)
            if index % 8 == 6:
                scores.append(validate())
    summary = loop.result.to_dict()
    assert (summary["steps"], flops(summary)) == ([13, 14, 15, 16, 17], (5 * MLP_FORWARD, 5 * MLP_BACKWARD, 0))
    assert (summary["history"]["steps"], summary["step_time_s"]) == (STEPS, pytest.approx(STEP_S))
    # One that cannot be told from training until it is over may be recorded, and that time is ours.
    assert (8.9 if forgot == "no_grad and eval()" else 11.9) < summary["history"]["spent_s"]["evaluation"] < 12.1


@pytest.mark.parametrize("forgot", ["nothing", "no_grad and eval()"])
def test_a_score_on_the_training_loader_after_each_epoch_is_evaluation(clock, forgot):
    with watched(steps="10-14") as loop:
        model, loader = mlp(), batches(12)
        optimizer = adam(model)
        for _ in range(3):
            for x in loader:
                loss = model.train()(x).sum()
                clock.step(STEP_S)
                loss.backward()
                update(optimizer)
            with torch.set_grad_enabled("no_grad" in forgot):
                for x in itertools.islice(loader, 4):
                    model.train("eval()" in forgot)(x)
                    clock.spend(1, "evaluation")
    summary = loop.result.to_dict()
    assert flops(summary) == (5 * MLP_FORWARD, 5 * MLP_BACKWARD, 0)
    assert (summary["history"]["steps"], summary["step_time_s"]) == (STEPS, pytest.approx(STEP_S))
    # Nothing shows when the very last batch ends. Four that cannot be told from training are recorded, at our cost.
    assert summary["history"]["spent_s"]["evaluation"] == pytest.approx(11 if forgot == "nothing" else 7, abs=0.1)
