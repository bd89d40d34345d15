"""Whatever part of a step is compiled, Dynamo compiles no more beside us than without us."""

import contextlib
import io

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters, guard_failures
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_gpuprof import GPUProfiler, profile
from tests.support.scripts import hugging_face
from tests.support.spies import installed
from tests.support.training import BATCH, IN, MLP_FORWARD, Task, batches, flops, mlp, trainer
from tests.support.watching import watched

STEPS, WINDOW = 8, "3-4"
FIRST_COMPILED = {"before the window": 0, "in the window": 3, "after the window": 6}


class Compiled:
    """A function that runs eagerly for its first calls."""

    def __init__(self, function, eager_calls):
        self.function, self.eager_calls = function, eager_calls
        self.compiled = torch.compile(function, backend="eager")

    def __call__(self, *args):
        self.eager_calls -= 1
        return (self.function if self.eager_calls >= 0 else self.compiled)(*args)


def with_a_compiled_method(model, optimizer, eager_calls):
    update = Compiled(optimizer.step, eager_calls)
    return lambda x: (model(x).sum().backward(), update(), optimizer.zero_grad())


def with_a_compiled_function(model, optimizer, eager_calls):
    update = Compiled(lambda: optimizer.step(), eager_calls)
    return lambda x: (model(x).sum().backward(), update(), optimizer.zero_grad())


def compiled_whole(model, optimizer, eager_calls):
    def step(x):
        model.train()
        loss = model(x).sum()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.save(loss, io.BytesIO())
        return loss.item()

    return Compiled(step, eager_calls)


def compilations_and_weights(train, *args):
    torch.compiler.reset()
    counters.clear()
    weights = [parameter.tolist() for parameter in train(*args).parameters()]
    return counters["stats"]["unique_graphs"], sum(map(len, guard_failures.values())), weights


def loop(make_step, eager_calls, profiler):
    model = mlp()
    step = make_step(model, torch.optim.SGD(model.parameters(), momentum=0.9), eager_calls)
    with watched(steps=WINDOW) if profiler == "run" else profile(model, WINDOW, enabled=bool(profiler)) as prof:
        for batch in batches(STEPS):
            with contextlib.nullcontext() if profiler == "run" else prof.step():
                step(batch)
    step(torch.ones(BATCH, IN))
    if profiler:
        assert flops(prof.result.to_dict())[0] == 2 * MLP_FORWARD
    return model


@pytest.mark.parametrize(
    ("make_step", "when"),
    [
        *((with_a_compiled_method, when) for when in FIRST_COMPILED),
        (with_a_compiled_function, "before the window"),
        (compiled_whole, "before the window"),
        (compiled_whole, "in the window"),
    ],
)
def test_a_plain_loop(make_step, when):
    plain = compilations_and_weights(loop, make_step, FIRST_COMPILED[when], None)
    assert plain[0] > 0
    for profiler in ("profile", "run"):
        assert compilations_and_weights(loop, make_step, FIRST_COMPILED[when], profiler) == plain


class CompiledUpdate(Task):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.update = torch.compile(optimizer.step, backend="eager")
        return optimizer

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        closure()
        self.update()


class Manual(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        self.manual_backward(self.net(batch).sum())
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    "make_task", [CompiledUpdate, lambda: torch.compile(Manual(), backend="eager")], ids=["update", "whole"]
)
def test_lightning(make_task):
    def fit(*callbacks):
        task = make_task()
        trainer(*callbacks, limit_val_batches=0).fit(task, batches(STEPS))
        return task

    profiler = GPUProfiler(WINDOW)
    assert compilations_and_weights(fit) == compilations_and_weights(fit, profiler)
    assert flops(profiler.result.to_dict())[0] == 2 * MLP_FORWARD


def test_the_hugging_face_trainer():
    transformers = pytest.importorskip("transformers")
    from lightning_gpuprof import TransformersProfiler

    class CompilesTheUpdate(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, optimizer, **_):
            optimizer.optimizer.step = torch.compile(optimizer.optimizer.step, backend="eager")

    def train(*callbacks):
        return hugging_face(CompilesTheUpdate(), *callbacks, optim="sgd", eval_strategy="no", max_steps=4).model

    profiler = TransformersProfiler(WINDOW)
    plain = compilations_and_weights(train)
    assert plain[0] > 0
    assert compilations_and_weights(train, profiler) == plain
    assert profiler.result.to_dict()["steps"] == [3, 4]


def test_a_global_hook_of_the_user_may_run_compiled_code_and_outlive_us():
    model, calls, before = mlp(), [], installed()
    optimizer = torch.optim.SGD(model.parameters())
    double = torch.compile(lambda x: 2 * x, backend="eager")
    with profile(model, 0) as prof, prof.step():
        handle = register_optimizer_step_post_hook(lambda *_: calls.append(double(torch.ones(1))))
        optimizer.step()
    optimizer.step()
    handle.remove()
    optimizer.step()
    assert len(calls) == 2
    assert installed() == before
