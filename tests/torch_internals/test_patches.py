"""Whatever we replace looks and pickles like the original, and is put back."""

import contextlib
import functools
import inspect
import pickle
import sys
import types

import lightning
import pytest
import torch
from lightning.pytorch.profilers import SimpleProfiler
from torch import nn
from torch.nn.utils import clip_grad_value_
from torch.utils.data import DataLoader

from lightning_gpuprof import GPUProfiler, profile
from lightning_gpuprof.torch_internals import patches
from tests.support.spies import installed, ours_in_libraries
from tests.support.training import BATCH, IN, Task, batches, mlp, rows, trainer

X = torch.ones(BATCH, IN)


def signature_of(function):
    with contextlib.suppress(ValueError):  # a builtin may have none
        return inspect.signature(function)


def test_every_replaced_function_keeps_its_signature_and_pickles():
    seen = {}

    class Looking(Task):
        def training_step(self, batch, batch_idx):
            for owner, name, _ in ours_in_libraries():
                if callable(getattr(owner, name, None)):  # not a table of hooks, nor an entry in one
                    function = getattr(owner, name)
                    seen[owner, name] = signature_of(function)
                    assert pickle.loads(pickle.dumps(function)) is function, name
            return super().training_step(batch, batch_idx)

    before = installed()
    trainer(GPUProfiler(0, trace_workers=True), limit_val_batches=0).fit(Looking(), batches(1))
    assert installed() == before
    assert {"zero_grad", "_engine_run_backward", "_worker_loop", "start", "__next__"} <= {name for _, name in seen}
    for (owner, name), signature in seen.items():
        original = signature_of(getattr(owner, name))
        assert signature == original or original is None, name


def test_the_leak_check_sees_a_patch_that_nobody_listed(monkeypatch):
    before = installed()
    monkeypatch.setattr(torch.nn.functional, "relu", profile)
    assert installed()[0] - before[0] == {"torch.nn.functional.relu"}


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_patches_end_in_any_order(order):
    class Base:
        def value(self):
            return 1

    class Child(Base):
        pass

    both = [patches.wrapped(Child, "value", lambda method: lambda self: method(self) + 1) for _ in range(2)]
    for patch in both:
        patch.__enter__()
    assert Child().value() == 3
    for index in order:
        both[index].__exit__(None, None, None)
    assert "value" not in vars(Child)


def test_someone_elses_later_patch_stays():
    owner = types.SimpleNamespace(value="original")
    with patches.replaced(owner, "value", "ours"):
        owner.value = "theirs"
    assert owner.value == "theirs"


def test_accelerate_sees_that_zero_grad_takes_set_to_none():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    model = mlp()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    with profile(model, 0) as prof, prof.step():
        accelerator.backward(model(X).sum())
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
    assert all(parameter.grad is None for parameter in model.parameters())


class Data(lightning.LightningDataModule):
    def collate(self, rows):
        return torch.stack(rows)

    def train_dataloader(self):
        return DataLoader([torch.ones(IN)] * 8, batch_size=BATCH, collate_fn=self.collate)


class PicklesAsForWorkers(Task):
    def on_train_batch_start(self, batch, batch_idx):
        assert type(self.trainer.profiler) in (lightning.pytorch.profilers.PassThroughProfiler, SimpleProfiler)
        self.trainer.fit_loop._data_fetcher, fetcher = None, self.trainer.fit_loop._data_fetcher  # it holds lambdas
        self.trainer.fit_loop._combined_loader._iterator, iterator = (
            None,
            self.trainer.fit_loop._combined_loader._iterator,
        )
        copy = pickle.loads(pickle.dumps(self.trainer.datamodule.collate))
        assert type(copy.__self__.trainer.profiler) is type(self.trainer.profiler)
        self.trainer.fit_loop._data_fetcher, self.trainer.fit_loop._combined_loader._iterator = fetcher, iterator


@pytest.mark.parametrize("theirs", [None, "simple"])
def test_a_trainer_pickles_in_a_recorded_step(theirs):
    profiler = GPUProfiler("0-1")
    trainer(profiler, profiler=theirs, limit_val_batches=0).fit(PicklesAsForWorkers(), Data())
    assert profiler.result.to_dict()["steps"] == [0, 1]


def test_a_plain_loops_profiler_pickles_in_a_recorded_step():
    with profile(mlp(), 0) as prof, prof.step():
        assert pickle.loads(pickle.dumps(prof)).result is None


def test_a_closure_reaches_the_optimizer_as_what_it_is():
    class Inspecting(torch.optim.SGD):
        def step(self, closure):
            assert isinstance(closure, functools.partial) and closure.args == (2,)
            assert pickle.loads(pickle.dumps(closure))() == closure() == 2
            assert inspect.signature(closure) == inspect.signature(functools.partial(abs, 2))

    model = mlp()
    with profile(model, 0) as prof, prof.step():
        Inspecting(model.parameters()).step(functools.partial(abs, 2))


def test_a_model_reaches_the_optimizer_as_itself():
    class TakesTheModel(torch.optim.SGD):
        def step(self, model):
            return model

    model = mlp()
    optimizer = TakesTheModel(model.parameters())
    with profile(model, 0) as prof, prof.step():
        assert optimizer.step(model) is model


def test_clipping_that_was_imported_by_name_is_seen_and_stays_itself():
    model = mlp()
    with profile(model, 0) as prof, prof.step():
        model(X).sum().backward()
        clip_grad_value_(model.parameters(), 1.0)
        assert pickle.loads(pickle.dumps(clip_grad_value_)) is nn.utils.clip_grad_value_
    assert rows(prof.result.to_dict())["(gradient clipping)"]["other"]["time_s"] > 0


def test_a_module_that_recurses_to_the_limit_still_trains():
    class Tree(nn.Linear):
        def forward(self, x, depth):
            return super().forward(self(x, depth - 1)) if depth else x

    model, limit = Tree(IN, IN), sys.getrecursionlimit()
    depth = 0
    with contextlib.suppress(RecursionError):
        while depth < 400:
            model(X, depth + 20)
            depth += 20
    with profile(model, 0) as prof, prof.step():
        model(X, depth).sum().backward()
    assert depth >= 160
    assert prof.result.to_dict()["phases"]["forward"]["flops"] == depth * 2 * BATCH * IN * IN
    assert sys.getrecursionlimit() == limit
