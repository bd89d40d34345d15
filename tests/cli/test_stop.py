"""``run --stop`` ends a long job once its figures are in."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from lightning_gpuprof import load
from tests.support.reference import python_path
from tests.support.training import finding_ids, flops

# Each script would train for 50,000 steps. It notes the ids of its processes, and any code that runs after its loop.
START = """
import os, pathlib, torch
from torch.utils.data import DataLoader

def note_process(*_):
    pathlib.Path(f"process-{os.getpid()}").touch()

class Regression(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}

note_process()
model, rows = Regression(8, 16), [{"x": torch.ones(8)}] * 200_000
"""
END = """
pathlib.Path("after-the-loop").touch()
"""
MATMUL = 2 * 4 * 8 * 16

PLAIN = """
optimizer = torch.optim.SGD(model.parameters())
for batch in DataLoader(rows, 4, num_workers=1, multiprocessing_context="fork", worker_init_fn=note_process):
    try:
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    except Exception as error:
        print("skipped a batch:", error)
"""
LIGHTNING = """
import lightning

class Task(lightning.LightningModule):
    def training_step(self, batch, batch_idx):
        return self.model(**batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

task = Task()
task.model = model
trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_progress_bar=False)
trainer.fit(task, DataLoader(rows, 4))
"""
TRANSFORMERS = """
import transformers

arguments = transformers.TrainingArguments(
    "trained", per_device_train_batch_size=4, gradient_accumulation_steps=2, num_train_epochs=1, use_cpu=True,
    save_steps=10_000, report_to=[], disable_tqdm=True
)
transformers.Trainer(model, arguments, train_dataset=rows).train()
"""
DATA_PARALLEL = """
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters())
for batch in DataLoader(rows, 4):
    loss = model(**batch)["loss"]
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.distributed.all_reduce(loss.detach())
"""
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def still_running():
    processes = []
    for note in Path().glob("process-*"):
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(note.name.partition("-")[2]))
            if process.status() != psutil.STATUS_ZOMBIE and Path(process.cwd()) == Path.cwd():
                processes.append(process)
    return processes


def stopped(loop, *flags, launcher=()):
    """What the command printed."""
    Path("train.py").write_text(START + loop + END)
    run = [sys.executable, "-m", "lightning_gpuprof", "run", "--stop", "--dirpath", "out", *flags]
    variables = os.environ | {"PYTHONPATH": python_path(), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    try:
        # Files, as a pipe would wait for any process that is left.
        with open("output", "w") as output, open("errors", "w") as errors:
            command = [*run, "--", sys.executable, *launcher, "train.py"]
            code = subprocess.call(command, env=variables, stdout=output, stderr=errors, timeout=300)
    finally:
        left = still_running()
        for process in left:
            process.kill()
    output, errors = Path("output").read_text(), Path("errors").read_text()
    assert (code, left) == (0, []), errors
    assert "Traceback" not in errors and "skipped a batch" not in output, errors
    assert not Path("after-the-loop").exists()
    assert output.count("Saved in") == 1
    return output


def assert_is_whole(summary):
    recorded = len(summary["steps"])
    assert recorded >= 3 and not summary["partial"]
    assert flops(summary) == (recorded * MATMUL, recorded * MATMUL, 0)
    assert summary["samples_per_s"] * summary["step_time_s"] == pytest.approx(4)
    assert "short-run" not in finding_ids(summary)
    assert 30 <= summary["history"]["steps"] < 25_000


def test_a_plain_loop_that_catches_errors_and_has_a_worker():
    stopped(PLAIN, "--steps", "300-302")
    summary = load("out").to_dict()
    assert_is_whole(summary)
    assert summary["steps"] == [300, 301, 302]


def test_lightning_stops_without_saving_a_checkpoint():
    stopped(LIGHTNING)
    assert_is_whole(load("out").to_dict())
    assert not list(Path().rglob("*.ckpt"))


def test_the_hugging_face_trainer_stops_without_saving_a_checkpoint():
    pytest.importorskip("transformers")
    stopped(TRANSFORMERS)
    assert_is_whole(load("out").to_dict())
    assert not list(Path().glob("trained/checkpoint-*"))


def test_both_ranks_stop_under_torchrun():
    stopped(DATA_PARALLEL, launcher=TORCHRUN)
    assert len(list(Path().glob("process-*"))) == 2
    for rank in (0, 1):
        assert_is_whole(load("out", rank=rank).to_dict())
