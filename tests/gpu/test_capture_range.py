"""cudaProfilerStart and Stop bound exactly the chosen steps, however the run ends."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_gpuprof import GPUProfiler
from tests.support.gpu import gpu_trainer
from tests.support.spies import installed
from tests.support.training import MLP_FORWARD, Task, batches, finding_ids, flops

pytestmark = pytest.mark.gpu

START, STOP = "cudaProfilerStart", "cudaProfilerStop"


@pytest.fixture
def captures(monkeypatch, tool, cuda_log):
    """Lists each cudaProfilerStart and Stop with the number of steps begun by then."""
    push_range = tool.push_range

    def push_and_log(attributes):
        if attributes["name"] == "step":
            cuda_log.add("step")
        push_range(attributes)

    def read():
        calls = cuda_log.calls(START, STOP, "step")
        return [(call, calls[:index].count("step")) for index, call in enumerate(calls) if call != "step"]

    monkeypatch.setattr(tool, "push_range", push_and_log)
    return read


class TwoOptimizers(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.net(batch).sum())
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(layer.parameters(), lr=0.01) for layer in (self.net[0], self.net[2])]


@pytest.mark.parametrize(
    ("task", "count", "options"),
    [
        (Task, 20, {}),
        (Task, 20, {"accumulate_grad_batches": 4}),
        (Task, 3, {"accumulate_grad_batches": 4, "max_epochs": 6}),
        (Task, 20, {"val_check_interval": 3}),
        (TwoOptimizers, 20, {}),
    ],
)
def test_one_start_and_stop_around_exactly_the_chosen_batches(task, count, options, captures, tool):
    profiler = GPUProfiler(steps="5-7,11", timer="cpu")
    gpu_trainer(profiler, **options).fit(task(), batches(count), batches(2))

    assert tool.steps == profiler.result.to_dict()["steps"] == [5, 6, 7, 11]
    assert captures() == [(START, 0), (STOP, 3), (START, 3), (STOP, 4)]
    assert tool.balanced
    assert not profiler.result.to_dict()["partial"]
    assert flops(profiler.result.to_dict())[0] == 4 * MLP_FORWARD * (2 if task is TwoOptimizers else 1)


def test_host_time_on_a_gpu_gives_no_rate():
    profiler = GPUProfiler(timer="cpu")
    gpu_trainer(profiler).fit(Task(), batches())
    forward = profiler.result.to_dict()["phases"]["forward"]
    assert (forward["flops_per_s"], forward["peak_share"], forward["kernels"]) == (None, None, None)
    assert "host-time-only" in finding_ids(profiler.result.to_dict())


class Ending(Task):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if (self.how, batch_idx) == ("minus one", 7) else None

    def training_step(self, batch, batch_idx):
        if (self.how, batch_idx) == ("early stop", 6):
            self.trainer.should_stop = True
        if batch_idx == 7 and self.how in ("exception", "interrupt"):
            self.net[2].register_forward_pre_hook(self.fail)
        loss = super().training_step(batch, batch_idx)
        if (self.how, batch_idx) == ("exception in backward", 7):
            self.net[0].weight.register_hook(self.fail)
        return loss

    def fail(self, *_):
        raise KeyboardInterrupt if self.how == "interrupt" else LookupError("the user's own")


@pytest.mark.parametrize(
    "how", ["max_steps", "early stop", "minus one", "exception", "exception in backward", "interrupt"]
)
def test_a_run_that_ends_inside_the_window_closes_everything(how, captures, tool, tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # Lightning ignores Ctrl-C for good after one
    before = installed()
    profiler = GPUProfiler(steps="5-9", timer="cpu", trace_workers=True)
    saver = ModelCheckpoint(tmp_path / "saved")
    run = gpu_trainer(profiler, saver, enable_checkpointing=True, max_steps=7 if how == "max_steps" else -1)
    original = run.profiler
    if how.startswith("exception"):
        with pytest.raises(LookupError, match="the user's own"):
            run.fit(Ending(how), batches())
    elif how == "interrupt":
        with pytest.raises((SystemExit, NameError)):  # Lightning 2.4 calls the interactive exit()
            run.fit(Ending(how), batches())
    else:
        run.fit(Ending(how), batches())
        assert list((tmp_path / "saved").iterdir())

    assert [call for call, _ in captures()] == [START, STOP]
    assert tool.balanced
    assert installed() == before
    assert run.profiler is original
    assert (profiler.result.to_dict()["steps"], profiler.result.to_dict()["partial"]) == ([5, 6], True)
    assert "(partial)" in str(profiler.result)
