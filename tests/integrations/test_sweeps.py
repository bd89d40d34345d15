"""We hold nothing that the user has let go."""

import weakref

import pytest
import torch
from torch import nn

from lightning_gpuprof import GPUProfiler, profile
from tests.support import scripts
from tests.support.sweeps import STEPS, alive, referring_to_itself, trial
from tests.support.training import (
    BATCH,
    HIDDEN,
    IN,
    MLP_BACKWARD,
    MLP_FORWARD,
    OUT,
    Task,
    batches,
    flops,
    mlp,
    rows,
    trainer,
)
from tests.support.watching import watched

MLP_BYTES = 4 * (IN * HIDDEN + HIDDEN + HIDDEN * OUT + OUT)
ADAM_BYTES = 2 * MLP_BYTES + 4 * 4  # two moments, and a count for each of the four tensors


@pytest.fixture(autouse=True, scope="module")
def _imports_are_done():
    """The frames of a first optimizer's imports stay in a cycle, with their callers."""
    trial()


@pytest.mark.parametrize("feed", ["loader", "cut short", "list"])
@pytest.mark.parametrize(("first", "last"), [(0, 9), (STEPS - 1, STEPS - 1), (2 * STEPS, 2 * STEPS + 1)])
def test_a_finished_trial_is_freed_at_once_and_counts_no_more(first, last, feed):
    with watched(steps=f"{first}-{last}") as loop:
        for _ in range(4):
            assert alive(trial(feed=feed)) == []
    summary, count = loop.result.to_dict(), last - first + 1
    assert flops(summary) == (count * MLP_FORWARD, count * MLP_BACKWARD, 0)
    assert rows(summary)["0"]["forward"]["flops"] == count * 2 * BATCH * IN * HIDDEN
    sizes = [summary["memory"][f"{kind}_bytes"] for kind in ("param", "grad", "optimizer")]
    assert sizes == [MLP_BYTES, MLP_BYTES, ADAM_BYTES]


def test_a_deleted_model_that_awaits_collection_does_not_count():
    with watched(steps=2 * STEPS + 1) as loop:
        for _ in range(3):
            trial(referring_to_itself)
    assert loop.result.to_dict()["memory"]["param_bytes"] == MLP_BYTES


def test_a_teacher_stays_while_its_students_come_and_go():
    def distil():
        student = mlp()
        for batch in batches(STEPS):
            with torch.no_grad():
                target = teacher(batch)
            (student(batch) - target).sum().backward()
        return weakref.ref(student)

    with watched(steps="2-9") as loop:
        teacher = mlp().requires_grad_(False)
        for _ in range(3):
            assert distil()() is None
    summary = loop.result.to_dict()
    assert (flops(summary)[0], summary["memory"]["param_bytes"]) == (8 * 2 * MLP_FORWARD, 2 * MLP_BYTES)


def test_an_embedding_is_freed_and_its_tokens_count():
    def train():
        model = nn.Sequential(nn.Embedding(10, IN), nn.Linear(IN, OUT))
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(30):
            model(torch.zeros(BATCH, 5, dtype=torch.long)).sum().backward()
            optimizer.step()
        return [weakref.ref(module) for module in model.modules()]

    with watched(steps=29) as loop:
        assert alive(train()) == []
    summary = loop.result.to_dict()
    assert summary["tokens_per_s"] == pytest.approx(5 * summary["samples_per_s"])


@pytest.mark.parametrize("compiled", ["model", "in place", "function"])
def test_compiled_trials_are_freed(compiled):
    def train():
        model = run = mlp()
        if compiled == "in place":
            model.compile(backend="aot_eager")
        else:
            run = torch.compile(model if compiled == "model" else lambda batch: model(batch), backend="aot_eager")
        for batch in torch.ones(STEPS, BATCH, IN):
            run(batch).sum().backward()
        return list(map(weakref.ref, (run, *model.modules(), *model.parameters())))

    def survivors():
        torch.compiler.reset()
        return [alive(train(), collect=True) for _ in range(2)]

    with watched(steps="2-7"):
        with_us = survivors()
    assert with_us == survivors()


def test_a_model_that_accelerate_has_prepared_is_freed():
    accelerate = pytest.importorskip("accelerate")
    pytest.importorskip("tensorboard")

    def train():
        accelerate.state.AcceleratorState._reset_state(True)
        accelerator = accelerate.Accelerator(cpu=True, log_with="tensorboard", project_dir="logs")
        model = accelerator.prepare(mlp())
        for batch in batches(STEPS):
            accelerator.backward(model(batch).sum())
        return [weakref.ref(model)]

    with watched(steps=2):
        assert alive(train(), collect=True) == []


def with_profile():
    model = mlp()
    with profile(model, 1) as profiler:
        for batch in batches(3):
            with profiler.step():
                model(batch).sum().backward()
    return profiler, model


def with_the_callback():
    profiler, task = GPUProfiler(steps=1), Task()
    trainer(profiler, limit_val_batches=0).fit(task, batches(3))
    return profiler, task


def with_hugging_face():
    pytest.importorskip("transformers")
    from lightning_gpuprof import TransformersProfiler

    profiler = TransformersProfiler(steps=1)
    return profiler, scripts.hugging_face(profiler, max_steps=2, eval_strategy="no").model


@pytest.mark.parametrize("train", [with_profile, with_the_callback, with_hugging_face])
def test_a_finished_profiler_holds_no_model(train):
    profiler, model = train()
    references = list(map(weakref.ref, (*model.modules(), *model.parameters())))
    del model
    assert alive(references, collect=True) == []
    assert profiler.result.to_dict()["steps"] == [1]
