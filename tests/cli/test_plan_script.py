"""``plan -- COMMAND`` from the launcher's side: its processes, its output, and programs that cannot be planned."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from lightning_gpuprof.cli.plan.script import answer_for
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.schema.plan import Question
from tests.support.reference import python_path

QUESTION = Question(devices=["L40S"])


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
