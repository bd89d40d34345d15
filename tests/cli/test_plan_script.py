"""``plan -- COMMAND`` from the launcher's side: its processes, its output, and programs that cannot be planned."""

import json
import os
import re
import runpy
import sys
from pathlib import Path

import psutil
import pytest
import torch

from lightning_gpuprof import estimate, load
from lightning_gpuprof.cli import main
from lightning_gpuprof.cli.plan import answer_for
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
torch.save({}, "first.pt")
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


def test_a_script_under_torchrun_is_planned_as_a_direct_estimate_has_it(capfd):
    Path("model.py").write_text(MODEL)
    Path("train.py").write_text(SCRIPT)
    commands = f"{sys.executable} -m torch.distributed.run --nnodes 2 --nproc-per-node 2 train.py; echo next command"
    options = ["--device", "L40S", "--methods", "full", "--format", "json", "--save", "1", "--dirpath", "."]
    assert main(["plan", *options, "--", "sh", "-c", commands]) == 0
    out, err = capfd.readouterr()

    (row,) = [each for each in json.loads(out)["plans"] if each["sharding"] == "ddp" and not each["checkpointing"]]
    assert [row[key] for key in ("gpus", "precision", "batch", "accumulate")] == [4, "16-mixed", 16, 2]
    task, batch = runpy.run_path("model.py")["Task"](), torch.ones(16, 128, 256)
    options = {"device": "L40S", "replicas": 4, "accumulate": 2}
    direct = estimate(task, lambda: task.training_step(batch, 0), torch.optim.AdamW, "16-mixed", **options).to_dict()
    assert row["peak_bytes"] == pytest.approx(direct["memory"]["peak_bytes"], rel=0.02)
    assert row["step_time_s"] == pytest.approx(direct["step_time_s"], rel=0.02)

    script, worker = re.findall(r"process (\d+)", err)
    assert not psutil.pid_exists(int(script)) and not psutil.pid_exists(int(worker))
    (saved,) = set(os.listdir()) - {"model.py", "train.py"}
    assert os.path.abspath(saved) in err and load(saved).to_dict()["step_time_s"] > 0
    assert "next command" not in err


@pytest.mark.parametrize(
    ("code", "message"),
    [(0, "code 0 and did not train.*largest_batch"), (3, "ended with code 3 before there was a plan")],
)
def test_a_program_that_does_not_train(capfd, code, message):
    with pytest.raises(InputError, match=message):
        answer_for([sys.executable, "-c", f"print('its output'); exit({code})"], QUESTION)
    assert capfd.readouterr() == ("", "its output\n")


def test_a_python_without_our_package_is_stopped_before_it_can_train(capfd):
    Path("lightning_gpuprof.py").write_text("raise ImportError('not installed')")
    python = f"PYTHONPATH=$PWD:$PYTHONPATH {sys.executable}"
    commands = f"{python} -c 'print(\"prepared\")'; {python} -c 'import torch; print(\"trained\")'; echo next"
    with pytest.raises(InputError, match=r"cannot load lightning-gpuprof.*not installed.*Install"):
        answer_for(["sh", "-c", commands], QUESTION)
    assert capfd.readouterr().err == "prepared\n"


def test_a_command_that_would_escape_us_is_not_started():
    with pytest.raises(InputError, match=r"would train in earnest.*by which plan stops it"):
        answer_for([sys.executable, "-I", "train.py"], QUESTION)
