"""What watching every step must leave as it is, and what lies between two epochs."""

import _thread
import functools
import threading
from collections import UserDict
from collections.abc import Mapping

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Sampler

from lightning_gpuprof import profile
from tests.support.adapters import ADAPTERS, Job, as_dicts
from tests.support.fake_clock import clock  # noqa: F401
from tests.support.training import BATCH, IN, mlp
from tests.support.watching import watched

# ruff: noqa: F811


class TakesABatch(nn.Linear):
    def __init__(self):
        super().__init__(IN, 1)

    def forward(self, batch, attention_mask=None):
        return super().forward(batch["x"])


def train_on(batches, **keywords):
    model = TakesABatch()
    optimizer = torch.optim.SGD(model.parameters())
    with profile(model, steps="2-3") as prof:
        for batch in batches:
            with prof.step():
                model(batch, **keywords).sum().backward()
                optimizer.step()
    return prof.result.to_dict()


@pytest.mark.parametrize("base", [dict, UserDict, Mapping])
def test_a_lazy_batch_computes_only_what_the_loop_asks_for(base):
    asked = []

    class Lazy(base):
        def __getitem__(self, key):
            asked.append(key)
            return torch.ones(BATCH, IN)

        def __iter__(self):
            return iter(["x", "attention_mask"])

        def __len__(self):
            return 2

    train_on(DataLoader(range(8), None, collate_fn=lambda _: Lazy()))
    assert asked == ["x"] * 8


def test_a_sparse_mask_is_passed_over():
    summary = train_on([{"x": torch.ones(BATCH, IN)}] * 8, attention_mask=torch.eye(BATCH).to_sparse())
    assert (summary["history"]["steps"], summary["padding_share"]) == (8, None)


def test_the_models_class_stays_as_it_is():
    before = dict(vars(TakesABatch))

    def batches():
        for _ in range(8):
            assert dict(vars(TakesABatch)) == before
            yield {"x": torch.ones(BATCH, IN)}

    train_on(batches())


def test_a_checkpoint_is_saved_though_no_python_code_calls_for_it(tmp_path):
    """As by ``atexit.register(torch.save, ...)``."""
    path, saved = tmp_path / "last.pt", threading.Event()

    class Last:
        def __reduce__(self):
            saved.set()
            return int, ()

    def batches():
        _thread.start_new_thread(functools.partial(torch.save, Last(), path), ())
        yield from [{"x": torch.ones(BATCH, IN)}] * 8
        assert saved.wait(10)

    train_on(batches())
    assert path.exists()


def test_a_samplers_indices_are_not_kept():
    freed = []

    class Indices(list):
        def __del__(self):
            freed.append(True)

    with watched():
        loader = DataLoader(torch.ones(50, IN), batch_sampler=(Indices([index]) for index in range(50)))
        iterator = iter(loader)
        thread = threading.Thread(target=lambda: [next(iterator) for _ in range(40)])
        thread.start()
        thread.join()
        assert len(freed) == 40


@pytest.mark.parametrize("train", ADAPTERS)
def test_the_start_of_each_epochs_workers_is_a_wait_for_data(clock, train):
    steps, epochs, start_s = 20, 12, 0.4

    class SlowToStart(Sampler):
        def __iter__(self):
            clock.spend(start_s, "data")
            return iter([list(range(BATCH))] * steps)

        def __len__(self):
            return steps

    def loss(model, batch, index):
        output = model(batch["x"])
        clock.step(0.01)
        return output.mean()

    batches = DataLoader(as_dicts(torch.ones(steps * BATCH, IN)), batch_sampler=SlowToStart())
    summary = train(Job(mlp(), batches, loss, epochs=epochs))
    assert summary["data_wait_s"] == pytest.approx(start_s / steps, rel=0.1)
    assert summary["step_time_s"] == pytest.approx(0.01 + start_s / steps, rel=0.1)


def test_what_follows_an_epoch_is_no_part_of_a_step(clock):
    model = mlp()
    with profile(model) as prof:
        for _ in range(4):
            for batch in DataLoader(torch.ones(20 * BATCH, IN), BATCH):
                with prof.step():
                    model(batch).sum().backward()
                    clock.step(0.01)
            clock.spend(3)
    summary = prof.result.to_dict()
    assert summary["step_time_s"] == pytest.approx(0.01)
    assert summary["history"]["spent_s"]["other"] == pytest.approx(12, abs=0.1)
