"""The steps and the models of loops that know nothing of us, as ``lightning-gpuprof run`` finds them."""

import contextlib
import csv
import gc
import itertools
import pickle
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
from lightning import Fabric
from lightning.fabric.loggers import CSVLogger
from torch import nn
from torch.utils.checkpoint import CheckpointFunction, checkpoint
from torch.utils.data import DataLoader

from lightning_gpuprof import profile
from lightning_gpuprof.errors import ProfilerWarning
from tests.support.spies import installed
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
    rows,
)
from tests.support.watching import watched

X = torch.ones(BATCH, IN)
BACKWARD_TO_INPUT = 2 * MLP_FORWARD


def sgd(*models):
    return torch.optim.SGD([parameter for model in models for parameter in model.parameters()], lr=1e-3, momentum=0.9)


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def evaluate(model, data, *, switches_mode=True, keeps_grad=False):
    model.train(not switches_mode)
    with torch.set_grad_enabled(keeps_grad):
        for batch in data:
            model(batch)
    model.train()


# Each loop trains on 12 batches.


def epochs_with_validation(**style):
    model = mlp()
    optimizer = sgd(model)
    evaluate(model, batches(2), **style)
    for _ in range(3):
        for index, batch in enumerate(batches(4)):
            model(batch).sum().backward()
            if index % 2:
                update(optimizer)
        evaluate(model, batches(2), **style)
    return model


def validation_without_eval_mode():
    return epochs_with_validation(switches_mode=False)


def validation_with_gradients():
    return epochs_with_validation(keeps_grad=True)


def one_function_for_both():
    model, loaders = mlp(), {"train": batches(4), "val": batches(3)}
    optimizer = sgd(model)
    for _ in range(3):
        for phase, loader in loaders.items():
            for batch in loader:
                with torch.set_grad_enabled(phase == "train"):
                    loss = model(batch).sum()
                if phase == "train":
                    loss.backward()
                    update(optimizer)
    return model


def evaluation_after_the_fetch():
    model = mlp()
    optimizer = sgd(model)
    for index, batch in enumerate(batches(12)):
        if index % 4 == 0:
            evaluate(model, [X, X])
        if index % 5 == 1:
            evaluate(model, itertools.islice(batches(), 2))
        model(batch).sum().backward()
        update(optimizer)
    return model


def eval_mode_left_on():
    model = mlp()
    optimizer = sgd(model)
    for batch in batches(12):
        model(batch).sum().backward()
        update(optimizer)
        with torch.no_grad():
            model.eval()(X)
    return model


def no_loader():
    model = mlp()
    optimizer = sgd(model)
    model(X)  # a look at the output's shape
    for iteration in range(4):
        if iteration % 2 == 0:
            evaluate(model, [X, X])
        for _ in range(3):
            model(X).sum().backward()
        update(optimizer)
    evaluate(model, [X])
    return model


def one_batch_again_and_again():
    model, batch = mlp(), next(iter(batches()))
    optimizer = sgd(model)
    for index in range(12):
        model(batch).sum().backward()
        if index % 2:
            update(optimizer)
    return model


def batches_fetched_ahead():
    model, iterator = mlp(), iter(batches(12))
    optimizer = sgd(model)
    while group := list(itertools.islice(iterator, 3)):
        for batch in group:
            model(batch).sum().backward()
        update(optimizer)
    return model


def next_batch_fetched_before_backward():
    model, iterator = mlp(), iter(batches(13))
    optimizer, batch = sgd(model), next(iterator)
    for _ in range(12):
        loss = model(batch).sum()
        batch = next(iterator)
        loss.backward()
        update(optimizer)
    return model


def batch_in_chunks():
    model = mlp()
    optimizer = sgd(model)
    for batch in batches(12):
        for chunk in batch.chunk(2):
            model(chunk).sum().backward()
        update(optimizer)
    return model


def layers_called_one_by_one():
    model = mlp()
    optimizer = sgd(model)
    for _ in range(12):
        hidden = X
        for layer in model:
            hidden = layer(hidden)
        hidden.sum().backward()
        update(optimizer)
    return model


def inside_the_users_own_ranges(data=(X,) * 12):
    model = mlp()
    optimizer = sgd(model)
    for batch in data:
        with torch.profiler.record_function("iteration"):
            model(batch).sum().backward()
            update(optimizer)
    return model


def fetching_outside_those_ranges():
    return inside_the_users_own_ranges(batches(12))


def two_loaders_side_by_side():
    model = mlp()
    optimizer = sgd(model)
    for first, second in zip(batches(12), itertools.cycle(batches(5))):
        model(first + second).sum().backward()
        update(optimizer)
    return model


def loader_restarted_by_hand():
    model, loader = mlp(), batches(5)
    optimizer, iterator = sgd(model), iter(loader)
    for _ in range(12):
        try:
            batch = next(iterator)
        except StopIteration:
            iterator = iter(loader)
            batch = next(iterator)
        model(batch).sum().backward()
        update(optimizer)
    return model


def with_a_closure():
    model = mlp()
    optimizer = sgd(model)
    for batch in batches(12):
        optimizer.zero_grad()
        optimizer.step(lambda batch=batch: model(batch).sum().backward())
    return model


def with_its_own_list_of_parameters():
    class Listing(nn.Sequential):
        def parameters(self):
            return list(super().parameters())

    model = Listing(*mlp())
    optimizer = sgd(model)
    for batch in batches(12):
        model(batch).sum().backward()
        update(optimizer)
    return model


def loss_pickled_before_the_update():
    model = mlp()
    optimizer = sgd(model)
    for batch in batches(12):
        loss = model(batch).sum()
        loss.backward()
        pickle.dumps(loss.detach())  # as all_gather_object does
        update(optimizer)
    return model


def with_fabric():
    fabric, model = Fabric(accelerator="cpu"), mlp()
    model, optimizer = fabric.setup(model, sgd(model))
    loader = fabric.setup_dataloaders(batches(4))
    for _ in range(3):
        for index, batch in enumerate(loader):
            fabric.backward(model(batch).sum())
            if index % 2:
                update(optimizer)
        evaluate(model, loader)
    return model


def with_accelerate():
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), mlp()
    model, optimizer, loader, held_out = accelerator.prepare(model, sgd(model), batches(4), batches(3))
    for _ in range(3):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).sum())
                update(optimizer)
        evaluate(model, held_out)
    return model


LOOPS = [
    *(epochs_with_validation, validation_without_eval_mode, validation_with_gradients, one_function_for_both),
    *(evaluation_after_the_fetch, eval_mode_left_on, no_loader, one_batch_again_and_again, batches_fetched_ahead),
    *(next_batch_fetched_before_backward, batch_in_chunks, layers_called_one_by_one, inside_the_users_own_ranges),
    *(two_loaders_side_by_side, loader_restarted_by_hand, with_a_closure, with_fabric, with_accelerate),
    *(fetching_outside_those_ranges, with_its_own_list_of_parameters, loss_pickled_before_the_update),
]


@pytest.mark.parametrize("first", [0, 3])
@pytest.mark.parametrize("train", LOOPS)
def test_each_batch_is_a_step_and_evaluation_is_none(train, first):
    with watched(steps=f"{first}-11") as loop:
        model = train()
    summary, count = loop.result.to_dict(), 12 - first
    assert summary["steps"] == list(range(first, 12))
    assert flops(summary) == (count * MLP_FORWARD, count * MLP_BACKWARD, 0)
    assert rows(summary)["0"]["forward"]["flops"] == count * 2 * BATCH * IN * HIDDEN
    assert summary["memory"]["optimizer_bytes"] == summary["memory"]["param_bytes"]  # the momentum
    assert all(map(torch.equal, model.parameters(), train().parameters()))


def test_a_dry_run_before_the_loop_is_no_part_of_the_first_step():
    def train():
        model = mlp()
        model(X)  # a look at the output's shape
        for _ in range(4):
            model(X).sum().backward()

    with watched(steps="0-1") as loop:
        thread = threading.Thread(target=train)  # on the main thread, pytest's own loops lie around every call
        thread.start()
        thread.join()
    assert flops(loop.result.to_dict()) == (2 * MLP_FORWARD, 2 * MLP_BACKWARD, 0)


@pytest.mark.parametrize("steps", ["0-2", "4-6"])
@pytest.mark.parametrize("has_loader", [True, False])
def test_a_teacher_is_found_and_named_after_its_variable(has_loader, steps):
    with watched(steps=steps) as loop:
        teacher, student = mlp().eval(), mlp()
        optimizer, criterion = sgd(student), nn.MSELoss()
        for index, batch in enumerate(batches(8) if has_loader else [X] * 8):
            with torch.no_grad():
                target = teacher(batch)
            criterion(student(batch), target).backward()
            update(optimizer)
            if index % 4 == 1:
                evaluate(student, [X])
    summary = loop.result.to_dict()
    layers = rows(summary)
    assert flops(summary) == (6 * MLP_FORWARD, 3 * MLP_BACKWARD, 0)
    first_layer = 3 * 2 * BATCH * IN * HIDDEN
    assert layers["teacher.0"]["forward"]["flops"] == layers["student.0"]["forward"]["flops"] == first_layer
    assert layers["student.0"]["backward"]["flops"] == first_layer


@pytest.mark.parametrize("has_loader", [True, False])
def test_a_batch_is_a_step_in_either_branch_of_an_accumulation(has_loader):
    def distil(batch):
        with torch.no_grad():
            target = teacher(batch)
        (student(batch) - target).sum().backward()

    with watched(steps="2-7") as loop:
        teacher, student = mlp(), mlp()
        optimizer = sgd(student)
        for index, batch in enumerate(batches(8) if has_loader else [X] * 8):
            if index % 2 == 0:
                with contextlib.nullcontext():  # as DDP's no_sync
                    distil(batch)
            else:
                distil(batch)
                update(optimizer)
    assert flops(loop.result.to_dict()) == (6 * 2 * MLP_FORWARD, 6 * MLP_BACKWARD, 0)


@pytest.mark.parametrize("has_loader", [True, False])
@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_begins_no_step(reentrant, has_loader):
    with watched(steps="2-4") as loop:
        model = mlp()
        for batch in batches(6) if has_loader else [X] * 6:
            checkpoint(model, batch.clone().requires_grad_(), use_reentrant=reentrant).sum().backward()
    assert flops(loop.result.to_dict())[:2] == (3 * MLP_FORWARD, 3 * BACKWARD_TO_INPUT)


def test_a_subclass_of_the_reentrant_checkpoint_runs_its_own_code():
    class Doubling(CheckpointFunction):
        @staticmethod
        def forward(ctx, function, preserve_rng_state, *args):
            return 2 * function(*args)

    with watched():
        assert torch.equal(Doubling.apply(torch.neg, False, X), -2 * X)
    assert "apply" not in vars(CheckpointFunction)


@pytest.mark.parametrize("has_loader", [True, False])
def test_both_updates_of_a_gan_are_one_step(has_loader):
    with watched(steps="3-5") as loop:
        generator, critic = nn.Linear(IN, IN), mlp()
        of_generator, of_critic = sgd(generator), sgd(critic)
        for batch in batches(8) if has_loader else [X] * 8:
            critic(generator(batch)).sum().backward()
            update(of_generator)
            with torch.no_grad():
                fake = generator(batch)
            (critic(fake) - critic(batch)).sum().backward()
            update(of_critic)
    generated = 2 * BATCH * IN * IN
    forward, backward = 2 * generated + 3 * MLP_FORWARD, generated + BACKWARD_TO_INPUT + 2 * MLP_BACKWARD
    assert flops(loop.result.to_dict()) == (3 * forward, 3 * backward, 0)


class Slow(list):
    def __getitem__(self, index):
        time.sleep(0.01)
        return super().__getitem__(index)


@pytest.mark.parametrize("has_loader", [True, False])
def test_the_data_wait_is_measured(has_loader):
    data, model = Slow([X] * 40), mlp()
    with watched() as loop:
        optimizer = sgd(model)
        for batch in DataLoader(data, batch_size=None) if has_loader else (data[index] for index in range(40)):
            model(batch).sum().backward()
            update(optimizer)
    summary = loop.result.to_dict()
    assert summary["steps"] == [10, 11, 12]
    assert 0.01 <= summary["data_wait_s"] < summary["step_time_s"]
    assert not has_loader or summary["phases"]["data"]["wall_s"] >= 3 * 0.01


@pytest.mark.parametrize("has_loader", [True, False])
@pytest.mark.parametrize("compiled", ["model", "in place", "function", "whole step"])
def test_compiled_code_compiles_as_without_us(compiled, has_loader):
    def train():
        torch.compiler.reset()
        graphs, model = [], mlp()
        optimizer = sgd(model)

        def backend(graph, _inputs):
            graphs.append(graph.code)
            return graph

        def loss_of(batch):
            return model(batch).sum()

        def step(batch):
            loss_of(batch).backward()

        if compiled == "model":
            model = torch.compile(model, backend=backend, fullgraph=True)
        elif compiled == "in place":
            model.compile(backend=backend)
        elif compiled == "function":
            loss_of = torch.compile(loss_of, backend=backend, fullgraph=True)
        else:
            step = torch.compile(step, backend=backend)
        for batch in batches(8) if has_loader else [X] * 8:
            step(batch)
            update(optimizer)
        return graphs

    with watched(steps="3-5") as loop:
        graphs = train()
    assert graphs == train()
    summary = loop.result.to_dict()
    assert flops(summary) == (3 * MLP_FORWARD, 3 * MLP_BACKWARD, 0)
    assert summary["memory"]["param_bytes"] == 4 * (IN * HIDDEN + HIDDEN + HIDDEN * OUT + OUT)


def test_a_graph_break_of_the_first_step_is_reported_also_outside_the_model():
    @torch.compile(backend="eager")
    def loss_of(batch):
        output = model(batch)
        print(end="")
        return output.sum()

    with watched(steps=3) as loop:
        model = mlp()
        for batch in batches(6):
            loss_of(batch).backward()
    (finding,) = (finding for finding in loop.result.to_dict()["findings"] if finding["id"] == "graph-breaks")
    assert finding["source"] == f"{__file__}:{loss_of.__wrapped__.__code__.co_firstlineno + 3}"


def test_nothing_is_kept_alive_and_nothing_stays_behind(tool):
    before = installed()
    with watched(steps=3) as loop:
        model, first = mlp(), torch.ones(BATCH, IN)
        model(first).sum().backward()
        batch, first = weakref.ref(first), None
        assert batch() is None
        for _ in range(300):
            model(X).sum().backward()
        trained, model = weakref.ref(model), None
        gc.collect()
        assert trained() is None
    assert installed() == before
    assert tool.balanced
    assert loop.result.to_dict()["steps"] == [3]


def test_a_checkpoint_is_no_part_of_a_step():
    class Heavy:
        def __reduce__(self):
            X.T @ X
            return int, ()

    model = mlp()
    with watched(steps="1-2") as loop:
        for _ in range(3):
            model(X).sum().backward()
            torch.save(Heavy(), "checkpoint")
    counted = sum(cost["flops"] or 0 for cost in loop.result.to_dict()["phases"].values())
    assert counted == 2 * (MLP_FORWARD + MLP_BACKWARD)


def test_the_scripts_own_profiler_takes_over(tmp_path):
    model = mlp()
    with watched(steps=5) as loop:
        for _ in range(2):
            model(X).sum().backward()
        with profile(model, steps=5) as own:
            for batch in batches(8):
                with own.step():
                    model(batch).sum().backward()
    assert loop.result is None
    assert flops(own.result.to_dict()) == (MLP_FORWARD, MLP_BACKWARD, 0)
    assert list((tmp_path / "gpuprof").iterdir()) == [own.result.path]


def test_a_fault_of_ours_warns_once_and_training_goes_on(monkeypatch):
    before = installed()
    monkeypatch.setattr("lightning_gpuprof.integrations.unedited.models.ScriptModels.whole_model_of", None)
    with pytest.warns(ProfilerWarning, match="training goes on") as warnings, watched(steps=3):
        model = epochs_with_validation()
    assert len(warnings) == 1
    assert installed() == before
    assert all(map(torch.equal, model.parameters(), epochs_with_validation().parameters()))


@contextlib.contextmanager
def either_way(edited, model):
    """Gives what wraps a step."""
    with profile(model, steps="2-3") if edited else watched(steps="2-3") as profiler:
        yield profiler.step if edited else contextlib.nullcontext


@pytest.mark.parametrize("edited", [True, False])
def test_fabrics_loggers_get_the_headline(edited):
    bystander = Fabric(accelerator="cpu", loggers=CSVLogger("other"))
    _its_model = bystander.setup(mlp())
    fabric = Fabric(accelerator="cpu", loggers=CSVLogger("logs"))
    model = fabric.setup(mlp())
    with either_way(edited, model) as step:
        for batch in batches(6):
            with step():
                fabric.backward(model(batch).sum())
    with open("logs/lightning_logs/version_0/metrics.csv") as file:
        (row,) = csv.DictReader(file)
    assert (int(row["step"]), float(row["gpuprof/forward_flops"])) == (6, MLP_FORWARD)
    assert not Path("other").exists()


@pytest.mark.parametrize("edited", [True, False])
def test_accelerates_trackers_get_the_headline_before_they_close(edited):
    accelerate = pytest.importorskip("accelerate")
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(cpu=True, log_with="tensorboard", project_dir="logs")
    accelerator.init_trackers("board")
    model = accelerator.prepare(mlp())
    with either_way(edited, model) as step:
        for batch in batches(6):
            with step():
                accelerator.backward(model(batch).sum())
        accelerator.end_training()
        (point,) = events.EventAccumulator("logs/board").Reload().Scalars("gpuprof/backward_flops")
    assert (point.step, point.value) == (6, MLP_BACKWARD)


def test_a_loader_that_runs_out_ends_the_last_step():
    model = mlp()
    with watched(steps="2-3") as loop:
        for batch in batches(4):
            model(batch).sum().backward()
    summary = loop.result.to_dict()
    assert summary["steps"] == [2, 3]
    assert "open-ended-step" not in finding_ids(summary)
