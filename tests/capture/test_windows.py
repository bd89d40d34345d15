"""Which steps are recorded, and that every window is opened and closed once, however the run ends."""

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset

from lightning_gpuprof import GPUProfiler, load
from lightning_gpuprof.errors import ProfilerWarning
from tests.support.spies import installed
from tests.support.training import (
    BATCH,
    IN,
    MLP_BACKWARD,
    MLP_FORWARD,
    Task,
    batches,
    finding_ids,
    flops,
    mlp,
    trainer,
    where_known,
)


def recorded(profiler):
    return profiler.result.to_dict()


def test_ranges_nest_as_the_contract_names_them(tool):
    trainer(GPUProfiler(steps=3), gradient_clip_val=1.0).fit(Task(), batches())

    for phase in ("data", "forward", "backward", "clip", "optimizer", "zero_grad"):
        assert [entry["inside"] for entry in tool.named(phase)] == [("step",)], phase
    assert {entry["inside"] for entry in tool.named("transfer")} == {("step",)}
    assert tool.named("fwd net.2")[0]["inside"] == ("step", "forward", "fwd net")
    assert tool.named("bwd net.2")[0]["inside"] == ("step", "backward")
    (_, red, green, _), (_, more_red, less_green, _) = (
        tool.named(phase)[0]["color"].to_bytes(4, "big") for phase in ("forward", "backward")
    )
    assert green > red
    assert more_red > less_green


def test_other_steps_get_only_the_observer():
    seen = {}

    class Looking(Task):
        def training_step(self, batch, batch_idx):
            if batch_idx in (2, 3, 4, 5, 299):
                self.net(batch)  # only a step's first call is looked at
                seen[batch_idx] = installed()
            return super().training_step(batch, batch_idx)

    idle = installed()
    trainer(GPUProfiler(steps="3-4")).fit(Looking(), batches(300))
    assert installed() == idle
    assert seen[2] == seen[5] == seen[299]
    assert seen[2][0] < seen[3][0] == seen[4][0]
    assert (seen[2][-1], [name for name in seen[2][0] if "_global_forward" in name]) == (idle[-1], [])


def test_disabled_installs_and_writes_nothing(tool, tmp_path, capsys):
    profiler = GPUProfiler(enabled=False)
    trainer(profiler).fit(Task(), batches())
    assert (profiler.result, tool.ranges, list(tmp_path.iterdir()), capsys.readouterr().out) == (None, [], [], "")


@pytest.mark.parametrize(
    ("count", "options", "expected"),
    [
        (40, {}, [10, 11, 12]),
        (40, {"accumulate_grad_batches": 8}, [13, 14, 15]),
        (8, {}, [5, 6, 7]),
        (40, {"max_steps": 6}, [3, 4, 5]),
        (40, {"max_steps": 2, "accumulate_grad_batches": 4}, [5, 6, 7]),
        (5, {"max_epochs": 4, "accumulate_grad_batches": 4}, [11, 12, 13]),
        (3, {}, [2]),
        (1, {}, [0]),
    ],
)
def test_default_selection_ends_on_an_update_that_the_run_reaches(count, options, expected):
    profiler = GPUProfiler()
    trainer(profiler, **options).fit(Task(), batches(count))
    assert recorded(profiler)["steps"] == expected
    assert recorded(profiler)["phases"]["optimizer"]["time_s"] > 0


def test_every_repeats_across_epochs():
    profiler = GPUProfiler(steps="2-3", every=7)
    trainer(profiler, max_epochs=3).fit(Task(), batches(8))
    assert recorded(profiler)["steps"] == [2, 3, 9, 10, 16, 17, 23]
    assert recorded(profiler)["partial"]


def test_an_unsized_loader_gives_whole_steps_over_an_epoch_end(tool):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(torch.ones(5 * BATCH, IN))

    profiler = GPUProfiler(steps="3-6")
    trainer(profiler, max_epochs=2).fit(Task(), DataLoader(Stream(), BATCH))
    assert tool.steps == recorded(profiler)["steps"] == [3, 4, 5, 6]
    assert flops(recorded(profiler)) == (4 * MLP_FORWARD, 4 * MLP_BACKWARD, 0)


@pytest.mark.parametrize("stop_at", [10, 13])
def test_a_resumed_run_keeps_its_step_numbers(stop_at, tmp_path):
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=stop_at)
    trainer(saver, enable_checkpointing=True, max_epochs=2, max_steps=stop_at).fit(Task(), batches(10))
    seen = []

    class Counting(Task):
        def training_step(self, batch, batch_idx):
            seen.append((self.global_step, torch.autograd._profiler_enabled()))
            return super().training_step(batch, batch_idx)

    profiler = GPUProfiler(steps="15-16")
    trainer(profiler, max_epochs=3).fit(Counting(), batches(10), ckpt_path=saver.best_model_path)
    assert recorded(profiler)["steps"] == [step for step, profiled in seen if profiled] == [15, 16]


def test_a_selection_that_is_never_reached_warns(tmp_path):
    profiler = GPUProfiler(steps="100-102")
    with pytest.warns(ProfilerWarning, match="nothing was recorded.*100-102"):
        trainer(profiler).fit(Task(), batches(5))
    assert (profiler.result, list(tmp_path.iterdir())) == (None, [])


def test_a_later_window_that_is_never_reached_warns_and_is_partial():
    profiler = GPUProfiler(steps="2,100")
    with pytest.warns(ProfilerWarning, match="never reached"):
        trainer(profiler).fit(Task(), batches(5))
    assert recorded(profiler)["partial"]


def test_no_earlier_result_is_overwritten(tmp_path):
    for step in (1, 2, 3):
        trainer(GPUProfiler(steps=step, dirpath="out")).fit(Task(), batches(5))
    assert sorted(load(run).to_dict()["steps"] for run in (tmp_path / "out").iterdir()) == [[1], [2], [3]]
    assert load("out").to_dict()["steps"] == [3]


def test_each_stage_is_a_run_of_its_own(tmp_path):
    profiler = GPUProfiler(steps="1-2", stages=["fit", "validate", "test", "predict"], dirpath="out")
    run = trainer(profiler, num_sanity_val_steps=2, val_check_interval=2)
    run.fit(Task(), batches(5), batches(4))
    assert flops(recorded(profiler)) == (2 * MLP_FORWARD, 2 * MLP_BACKWARD, 0)
    for stage in ("validate", "test", "predict"):
        getattr(run, stage)(Task(), [batches(2), batches(2)] if stage == "predict" else batches(5))
        summary = recorded(profiler)
        assert (summary["stage"], summary["steps"], flops(summary)) == (stage, [1, 2], (2 * MLP_FORWARD, 0, 0))
        assert summary["memory"]["saved_bytes"] == where_known(0)
        assert "no-update" not in finding_ids(summary)
    assert len(list((tmp_path / "out").iterdir())) == 4


@pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning])
def test_both_lightning_packages(package):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        training_step = Task.training_step
        configure_optimizers = Task.configure_optimizers

    profiler = GPUProfiler(steps=2)
    assert isinstance(profiler, package.Callback)
    trainer(profiler, cls=package.Trainer).fit(Module(), batches(4))
    assert flops(recorded(profiler)) == (MLP_FORWARD, MLP_BACKWARD, 0)
