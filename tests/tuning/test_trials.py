"""How a trial ends, with real processes. Most import no torch, and only act as a trial would."""

import os
import sys

import pytest

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.schema.trial import Request
from lightning_gpuprof.tuning import trials as trials_module
from lightning_gpuprof.tuning.trials import Trials
from tests.support.forked_trials import Quiet
from tests.support.reference import python_path


@pytest.fixture(autouse=True)
def _finds_our_package(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", python_path())


def failure_of(*command):
    with Trials(command, Quiet()) as trials:
        return trials.run("", Request()).failure.message


LAUNCHERS_ERROR = "print('[rank1]: KeyError: 7'); print('torch.distributed.ChildFailedError: '); exit(1)"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("raise ValueError('no <such> file')", "it failed with ValueError: no <such> file"),
        ("class Diverged(Exception): pass\nraise Diverged('at once')", "it failed with Diverged: at once"),
        ("print('torch.OutOfMemoryError: CUDA out of memory.'); exit(1)", "it ran out of memory: torch.OutOf"),
        ("bytearray(2**60)", "it ran out of memory: MemoryError"),
        (LAUNCHERS_ERROR, "it failed with KeyError: 7"),
        ("import os; os.kill(os.getpid(), 9)", "it was killed before a step had ended"),
        ("exit('give --data')", "it ended with code 1 before a step had ended, and last printed: give --data"),
        ("print('done')", "it ended without training"),
    ],
)
def test_a_failure_has_its_reason(code, message):
    assert failure_of(sys.executable, "-c", code).startswith(message)


def test_a_write_that_the_trial_denies_is_explained():
    assert "In a trial, only a Python" in failure_of("sh", "-c", "echo 'x: Permission denied'; exit 1")


def test_a_trial_that_hangs_is_stopped(monkeypatch):
    monkeypatch.setattr(trials_module, "_FIRST_PATIENCE_S", 0.5)
    assert failure_of("sleep", "1000").startswith("it hung before a step had ended")


def test_the_output_of_a_script_that_cannot_be_tried_is_shown():
    with Trials([sys.executable, "-c", "print('loading'); 1 / 0"], Quiet()) as trials:
        with pytest.raises(InputError, match="cannot try the script, as it failed with ZeroDivisionError"):
            trials.require(trials.run("", Request()))
        assert "| loading" in trials.progress.lines


def test_a_python_without_our_package_never_trains():
    with open("lightning_gpuprof.py", "w") as file:
        file.write("raise ImportError('not installed')")
    python = f"PYTHONPATH=$PWD:$PYTHONPATH {sys.executable}"
    message = failure_of("sh", "-c", f'{python} -c \'import torch; open("trained", "w")\'')
    assert "cannot load lightning-gpuprof" in message and "Install" in message
    assert os.listdir() == ["lightning_gpuprof.py"]
