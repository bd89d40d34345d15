"""``plan -- COMMAND`` from the launcher's side: its processes, its output, and programs that cannot be planned."""

import contextlib
import json
import os
import re
import runpy
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from lightning_gpuprof import estimate
from lightning_gpuprof.cli import main
from lightning_gpuprof.cli.plan.script import answer_for
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.schema.plan import Question
from tests.support.reference import python_path

QUESTION = Question(devices=["L40S"])
MODEL = """
import lightning, torch

class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(256, 4, batch_first=True) for _ in "ab"))

    def training_step(self, batch, batch_idx):
        return self.blocks(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
"""
SCRIPT = """
import os, torch, lightning
from model import Task

def note_process(*_):
    print("process", os.getpid(), flush=True)

note_process()
rows = torch.ones(640, 128, 256)
loader = torch.utils.data.DataLoader(rows, 16, num_workers=1, pin_memory=True, worker_init_fn=note_process)
trainer = lightning.Trainer(
    accelerator="gpu", devices=2, num_nodes=2, strategy="ddp", precision="16-mixed", accumulate_grad_batches=2
)
try:
    trainer.fit(Task().cuda(), loader)
finally:
    torch.save(trainer.model.state_dict(), "last.pt")
"""


@pytest.fixture(autouse=True)
def _finds_our_package(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", python_path())


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        for _ in range(1000):  # a killed process takes a moment to end
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(0.01)
        return False
    return True


def test_a_script_under_torchrun_is_planned_as_a_direct_estimate_has_it(capfd):
    Path("model.py").write_text(MODEL)
    Path("train.py").write_text(SCRIPT)
    commands = f"{sys.executable} -m torch.distributed.run --nnodes 2 --nproc-per-node 2 train.py; touch next"
    assert main(["plan", "--device", "L40S", "--methods", "full", "--format", "json", "--", "sh", "-c", commands]) == 0
    out, err = capfd.readouterr()

    (row,) = [each for each in json.loads(out)["plans"] if each["sharding"] == "ddp" and not each["checkpointing"]]
    assert [row[key] for key in ("gpus", "precision", "batch", "accumulate")] == [4, "16-mixed", 16, 2]
    task, batch = runpy.run_path("model.py")["Task"](), torch.ones(16, 128, 256)
    options = {"device": "L40S", "replicas": 4, "accumulate": 2}
    direct = estimate(task, lambda: task.training_step(batch, 0), torch.optim.AdamW, "16-mixed", **options).to_dict()
    assert row["peak_bytes"] == pytest.approx(direct["memory"]["peak_bytes"], rel=0.02)
    assert row["step_time_s"] == pytest.approx(direct["step_time_s"], rel=0.02)

    script, worker = re.findall(r"process (\d+)", err)
    assert is_gone(int(script)) and is_gone(int(worker))
    assert sorted(os.listdir()) == ["model.py", "train.py"]


@pytest.mark.parametrize(
    ("code", "message"),
    [(0, "code 0 and did not train.*largest_batch"), (3, "ended with code 3 before there was a plan")],
)
def test_a_program_that_does_not_train(capfd, code, message):
    with pytest.raises(InputError, match=message):
        answer_for([sys.executable, "-c", f"print('its output'); exit({code})"], QUESTION)
    assert capfd.readouterr() == ("", "its output\n")


def test_a_python_without_our_package_is_stopped_before_it_can_train():
    Path("lightning_gpuprof.py").write_text("raise ImportError('not installed')")
    python = f"PYTHONPATH=$PWD:$PYTHONPATH {sys.executable}"
    commands = f'{python} -c \'open("prepared", "w")\'; {python} -c \'import torch; open("trained", "w")\'; touch next'
    with pytest.raises(InputError, match=r"cannot load lightning-gpuprof.*not installed.*Install"):
        answer_for(["sh", "-c", commands], QUESTION)
    assert sorted(os.listdir()) == ["lightning_gpuprof.py", "prepared"]


@pytest.mark.parametrize(
    "line",
    ["python -I train.py", "python3 -u -sE train.py", "env PYTHONPATH=src python train.py", "env -i python train.py"],
)
@pytest.mark.parametrize("in_a_file", [False, True])
def test_a_command_that_would_escape_us_is_not_started(line, in_a_file):
    Path("train.sh").write_text(f"touch started\n{line}\n")
    with pytest.raises(InputError, match="would train in earnest"):
        answer_for(["sh", "train.sh"] if in_a_file else line.split(), QUESTION)
    assert os.listdir() == ["train.sh"]


@pytest.fixture
def _as_in_a_terminal():
    """A shell starts a background job, such as a test run, with SIGINT ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.mark.usefixtures("_as_in_a_terminal")
@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_an_interruption_leaves_no_process_and_runs_no_handler(number, raised):
    script = f"""
import os, pathlib, subprocess, time
worker = subprocess.Popen(["sleep", "300"], preexec_fn=os.setpgrp)
pathlib.Path("processes").write_text(f"{{os.getpid()}} {{worker.pid}}")
try:
    os.kill(os.getppid(), {int(number)})
    time.sleep(300)
finally:
    pathlib.Path("saved").touch()
"""
    with pytest.raises(raised):
        answer_for([sys.executable, "-c", script], QUESTION)
    assert all(is_gone(int(pid)) for pid in Path("processes").read_text().split())
    assert os.listdir() == ["processes"]
