"""What ``tune`` proposes for a script on the CPU, and what a trial then shows. ``tests/gpu`` has more."""

import gc
import linecache
import time

import lightning
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset

from lightning_gpuprof.integrations.trial.changes import SPEEDUPS
from lightning_gpuprof.schema.trial import CHANGES, Request
from lightning_gpuprof.tuning.verdicts import how_training_differs
from tests.support.forked_trials import ForkedTrials

STEPS = 24


def tried(train, change, steps=STEPS):
    """Its proposal, its trial, and how that differs from the script as it is."""
    with ForkedTrials(train) as trials:
        baseline = trials.run("", Request(steps=steps, records=True, proposes=True))
        assert baseline.failure is None, baseline.output
        [proposal] = [each for each in baseline.ranks[0].proposals if each.id == change]
        if proposal.obstacle:
            return proposal, None, None
        outcome = trials.run("", Request(steps=steps, changes=[proposal]))
    assert outcome.failure is None and change in outcome.flags, outcome.output
    return proposal, outcome, how_training_differs(outcome, [baseline], bool(proposal.workers))


def line_of(proposal):
    file, _, number = proposal.sources[0].rpartition(":")
    return linecache.getline(file, int(number)).strip()


def row(index):
    return torch.randn(8, generator=torch.Generator().manual_seed(index))


def fit(loader, model=None, optimizer=torch.optim.SGD):
    """It sets no seed."""
    model = model or nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 8))
    optimizer = optimizer(model.parameters(), lr=0.05)
    for batch in loader:
        nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
        optimizer.zero_grad()


class Stream(IterableDataset):
    def __init__(self, asks=False, shards=False, noise=0.0):
        self.asks, self.shards, self.noise = asks, shards, noise

    def __iter__(self):
        worker = torch.utils.data.get_worker_info() if self.asks else None
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        first, stride = (first, stride) if self.shards else (0, 1)
        return (row(index) + self.noise * torch.randn(8) for index in range(first, 4000, stride))


class Reseeded(IterableDataset):
    """Each worker gives all of it, in an order of its own."""

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        order = torch.randperm(40_000, generator=torch.Generator().manual_seed(worker.id if worker else 0))
        return map(row, order.tolist())


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 4000

    def __getitem__(self, index):
        return row(index) + 0.3 * torch.randn(8)


class Cursor(Augmented):
    position = 0

    def __getitem__(self, _index):
        self.position += 1
        return row(self.position)


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        (Augmented(), ""),
        (Stream(asks=True, shards=True, noise=0.3), ""),
        (Stream(noise=0.3), "not sharded"),
        (Reseeded(), "not sharded"),
        (Stream(asks=True), "came more than once"),
        (Cursor(), "copy of the dataset"),
    ],
)
def test_whether_workers_change_what_the_model_sees(dataset, expected):
    _, _, difference = tried(lambda: fit(DataLoader(dataset, 16)), "workers")
    assert expected in difference and bool(difference) == bool(expected)


def test_a_script_without_a_seed_trains_alike_and_for_the_steps_asked():
    with ForkedTrials(lambda: fit(DataLoader(Augmented(), 16, shuffle=True))) as trials:
        first = trials.run("", Request(steps=7)).ranks[0]
        torch.rand(1)
        second = trials.run("", Request(steps=7, records=True)).ranks[0]
    assert first.losses == second.losses and len(set(first.losses)) == first.steps == 7
    assert first.samples_per_update == 16


def test_a_script_that_ends_sooner_is_measured_whole():
    with ForkedTrials(lambda: fit(DataLoader(Augmented(), 400))) as trials:
        [measurement] = trials.run("", Request(steps=100)).ranks
    assert measurement.steps == measurement.total_steps == 4000 // 400


def test_the_training_loader_is_told_from_an_evaluations_over_the_same_data():
    def train():
        data, model = Augmented(), nn.Linear(8, 8)
        held_out = DataLoader(data, 2000)
        training = DataLoader(data, 16)
        optimizer = torch.optim.SGD(model.parameters())
        for step, batch in enumerate(training):
            model(batch).square().mean().backward()
            optimizer.step()
            if step == 5:
                with torch.no_grad():
                    print("evaluated", len([model(each) for each in held_out]), held_out.num_workers)

    proposal, outcome, _ = tried(train, "workers")
    assert len(proposal.sources) == 1 and line_of(proposal) == "training = DataLoader(data, 16)"
    assert "evaluated 2 0" in outcome.output


class Cancelling(nn.Linear):
    """bfloat16 has 8 bits, so it loses an input beside 1000."""

    def forward(self, x):
        return super().forward(nn.functional.linear(x + 1000, torch.eye(8)) - 1000)


@pytest.mark.parametrize(("model", "differs"), [(nn.Linear, False), (Cancelling, True)])
def test_a_precision_in_which_the_loss_diverges(model, differs):
    _, _, difference = tried(lambda: fit(DataLoader(Augmented(), 64), model(8, 8)), "bf16")
    assert ("the loss is" in difference) == differs


def test_an_edit_has_the_line_that_trains_and_that_lines_names():
    class Job:
        def __init__(self):
            self.net = nn.Linear(8, 8)

        def train(self):
            optimizer = torch.optim.SGD(self.net.parameters())
            evaluate(self.net)
            for batch in DataLoader(Augmented(), 4):
                self.net(batch).sum().backward()
                optimizer.step()

    @torch.no_grad()
    def evaluate(model):
        return model(row(0))

    proposal, _, _ = tried(lambda: Job().train(), "bf16", steps=6)
    assert proposal.edit.startswith("Call `self.net` under") and len(proposal.sources) == 1
    assert line_of(proposal) == "self.net(batch).sum().backward()"


@pytest.mark.parametrize(("epoch_steps", "starts_in_the_trial"), [(250, False), (5, True)])
def test_the_start_of_an_epochs_workers_is_noted_with_the_epochs_length(epoch_steps, starts_in_the_trial):
    def train():
        loader = DataLoader(Subset(Augmented(), range(16 * epoch_steps)), 16, worker_init_fn=lambda _: time.sleep(0.05))
        fit(batch for _ in range(9) for batch in loader)

    restart = tried(train, "workers", steps=12)[1].ranks[0].restart
    assert restart.epoch_steps == epoch_steps and restart.time_s >= 0.04
    assert (restart.in_cycles_s > 0) == starts_in_the_trial


@pytest.mark.parametrize("own", [(), (900,), (900, 20, 30)])
def test_the_steps_run_with_the_scripts_own_garbage_collector(own):
    expected = own + gc.get_threshold()[len(own) :]

    def batches():
        for step in range(100):
            assert step < 5 or gc.get_threshold() == expected
            yield row(step)

    def train():
        if own:
            gc.set_threshold(*own)
        fit(batches())

    with ForkedTrials(train) as trials:
        outcome = trials.run("", Request(steps=10))
    assert outcome.failure is None and outcome.ranks[0].steps == 10


def test_each_part_that_the_loop_calls_is_named():
    def train():
        model = nn.ModuleDict({"stages": nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])})
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(100):
            model.stages[1](model.stages[0](row(0))).sum().backward()
            optimizer.step()

    with ForkedTrials(train) as trials:
        proposals = trials.run("", Request(steps=6, records=True, proposes=True)).ranks[0].proposals
    by_id = {proposal.id: proposal for proposal in proposals}
    assert by_id["compile"].edit.startswith("Add `model.stages[0].compile()` and `model.stages[1].compile()` before")
    assert "no DataLoader" in by_id["workers"].obstacle and by_id["tf32"].obstacle == "It needs a GPU."
    assert "no 2-D convolutions" in by_id["channels-last"].obstacle


@pytest.mark.parametrize(
    ("optimizer", "obstacle"),
    [(torch.optim.RMSprop, "no fused form"), (lambda *args, **kwargs: torch.optim.Adam(*args, fused=True), "already")],
)
def test_an_optimizer_that_cannot_be_fused(optimizer, obstacle):
    proposal, _, _ = tried(lambda: fit(DataLoader(Augmented(), 4), optimizer=optimizer), "fused-optimizer", steps=4)
    assert obstacle in proposal.obstacle


def test_lightning_does_not_clip_for_a_fused_optimizer_under_mixed_precision():
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(8, 8)

        def training_step(self, batch):
            return self.linear(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def train():
        trainer = lightning.Trainer(accelerator="cpu", precision="bf16-mixed", gradient_clip_val=1)
        trainer.fit(Task(), DataLoader(Augmented(), 4))

    assert "does not clip" in tried(train, "fused-optimizer", steps=4)[0].obstacle


@pytest.mark.parametrize("by_argument", [True, False])
def test_the_checkpointing_of_a_hugging_face_model(by_argument):
    def train():
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))
        model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: print("ran the block"))
        if not by_argument:
            model.gradient_checkpointing_enable()
        arguments = transformers.TrainingArguments("out", use_cpu=True, gradient_checkpointing=by_argument)
        data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 100
        transformers.Trainer(model, arguments, train_dataset=data).train()

    proposal, outcome, difference = tried(train, "no-checkpointing", steps=4)
    assert proposal.edit.startswith("Set `gradient_checkpointing=False`" if by_argument else "Leave out each call")
    assert ("TrainingArguments(" in line_of(proposal)) == by_argument
    assert outcome.output.count("ran the block") == 4 and not difference


def test_the_command_line_offers_each_speed_up():
    assert tuple(SPEEDUPS) == CHANGES
