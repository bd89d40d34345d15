"""What keeps the GPU waiting in a live run is named by its line, or by the setting that avoids it."""

import gc
import sys
import threading
import time

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import DataLoader

from lightning_gpuprof import GPUProfiler, TransformersProfiler, profile
from tests.support.gpu import gpu_trainer, spin
from tests.support.training import Task, batches

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("simulation")]

PAUSE_S = 0.06


def sleeps(*_):
    time.sleep(PAUSE_S)


def computes(*_):
    until = time.perf_counter() + PAUSE_S
    while time.perf_counter() < until: pass  # noqa: E701  # fmt: skip


def collects(*_):
    gc.collect()  # it holds the interpreter's lock


def line_of(function, offset=1):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def findings(profiler):
    return {finding["id"]: finding for finding in profiler.result.to_dict()["findings"]}


def trained(inside=lambda _: None, between=lambda _: None, optimizer=torch.optim.SGD, layers=1):
    model, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers))).cuda(), torch.ones(4, 8, device="cuda")
    optimizer = optimizer(model.parameters())
    with profile(model, "2-4") as profiler:
        for _ in DataLoader(range(9)):
            with profiler.step():
                loss = model(x).sum()
                inside(loss)
                loss.backward()
                optimizer.step()
            between(loss)
    return profiler


@pytest.mark.parametrize(("work", "offset"), [(sleeps, 1), (computes, 2), (collects, 1)])
def test_slow_python_has_its_line(work, offset):
    threads, switch_interval = threading.active_count(), sys.getswitchinterval()
    heap = [[] for _ in range(10**6)]
    profiler = trained(inside=work)
    heap.clear()
    found = findings(profiler)
    assert found["host-work"]["source"] == line_of(work, offset) and "launch-bound" not in found
    assert profiler.result.to_dict()["stalls"][0]["source"] == line_of(work, offset)
    assert (threading.active_count(), sys.getswitchinterval()) == (threads, switch_interval)


@pytest.mark.parametrize(
    "where",
    [{"between": sleeps}, {"inside": lambda loss: loss.register_hook(sleeps)}],
    ids=["between steps", "on autograd's thread"],
)
def test_it_is_found_wherever_it_runs(where):
    profiler = trained(**where)
    finding = findings(profiler)["host-work"]
    assert finding["source"] == line_of(sleeps)
    assert 0.9 * PAUSE_S <= finding["saves_s"] <= profiler.result.to_dict()["step_time_s"]


def test_with_no_loader_the_wait_for_data_has_the_line_between_steps():
    model, x = nn.Linear(8, 8).cuda(), torch.ones(4, 8, device="cuda")
    with profile(model, "2-4") as profiler:
        for _ in range(9):
            sleeps()
            with profiler.step():
                model(x).sum().backward()
    found = findings(profiler)
    assert found["input-bound"]["source"] == line_of(sleeps) and "host-work" not in found


def test_a_hook_of_the_training_script_itself_is_found():
    script = {"__name__": "__main__", "time": time}
    exec(compile(f"def hook(_):\n    time.sleep({PAUSE_S})", "train.py", "exec"), script)
    assert findings(trained(lambda loss: loss.register_hook(script["hook"])))["host-work"]["source"] == "train.py:2"


def test_a_callbacks_line_is_found_under_lightning():
    class Slow(Callback):
        on_train_batch_end = sleeps

    profiler = GPUProfiler(steps="2-4")
    gpu_trainer(profiler, Slow()).fit(Task(), batches(9))
    assert findings(profiler)["host-work"]["source"] == line_of(sleeps)


def test_python_that_queued_kernels_cover_gets_no_advice():
    def covered(_):
        spin(2 * PAUSE_S)
        sleeps()

    assert "host-work" not in findings(trained(inside=covered))


def test_after_a_synchronisation_either_fix_is_given():
    def waits_then_works(loss):
        spin(2 * PAUSE_S)
        loss.item()
        sleeps()

    found = findings(trained(inside=waits_then_works))
    assert found["host-work"]["saves_s"] >= 0.9 * PAUSE_S and found["host-sync"]["saves_s"] >= 0.9 * PAUSE_S


def test_a_read_between_steps_is_found():
    def reads(loss):
        loss.item()

    def works_then_queues(_):
        sleeps()
        spin(PAUSE_S)

    finding = findings(trained(inside=works_then_queues, between=reads))["host-sync"]
    assert finding["source"] == line_of(reads) and PAUSE_S / 3 < finding["saves_s"] < 1.1 * PAUSE_S
    assert torch.cuda.get_sync_debug_mode() == 0


@pytest.mark.parametrize("on_the_bar", [True, False])
def test_lightnings_read_for_its_progress_bar_is_advice_until_it_is_off(on_the_bar):
    class Logging(Task):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            sleeps()
            spin(PAUSE_S)
            self.log("shown", loss, prog_bar=on_the_bar)
            return loss

    profiler = GPUProfiler(steps="2-4")
    gpu_trainer(profiler).fit(Logging(), DataLoader(batches(9).dataset, 4, pin_memory=True))
    finding = findings(profiler).get("host-sync", {"message": ""})
    assert ("prog_bar=False" in finding["message"]) == on_the_bar


def test_reads_inside_an_optimizer_are_no_advice_to_its_user():
    def keeps_both_busy(_):
        time.sleep(PAUSE_S / 2)
        spin(PAUSE_S / 2)

    found = findings(trained(inside=keeps_both_busy, optimizer=torch.optim.Adafactor))
    assert "host-sync" not in found and "unfused-optimizer" not in found
    assert "adafactor" in found["library-stall"]["message"]


class Scoring(nn.Linear):
    def forward(self, x, labels):
        spin(PAUSE_S / 2)
        return {"loss": super().forward(x).sum()}


class SlowRows(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, _index):
        time.sleep(PAUSE_S)
        return {"x": torch.zeros(8), "labels": torch.zeros(1)}


def test_the_trainers_check_for_nan_is_advice_until_it_is_switched_off():
    transformers = pytest.importorskip("transformers")

    def trained_with(**settings):
        profiler = TransformersProfiler(steps="2-4")
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(
            "out", per_device_train_batch_size=1, max_steps=9, **quiet, **settings
        )
        transformers.Trainer(Scoring(8, 8), arguments, train_dataset=SlowRows(), callbacks=[profiler]).train()
        return findings(profiler)

    finding = trained_with()["host-sync"]
    assert "logging_nan_inf_filter=False" in finding["message"] and "torch.where" not in finding["message"]
    assert finding["saves_s"] < 1.1 * PAUSE_S / 2  # the kernel's time, though the GPU idles for twice as long
    assert "host-sync" not in trained_with(logging_nan_inf_filter=False, accelerator_config={"non_blocking": True})
