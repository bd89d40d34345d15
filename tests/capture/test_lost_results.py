"""A result that is lost always gets one warning."""

import resource
import shutil
import signal
import warnings
from pathlib import Path

import pytest
import torch

from lightning_gpuprof import load, profile
from lightning_gpuprof.errors import ProfilerWarning
from tests.support.forks import exit_codes, stderr_of
from tests.support.training import BATCH, IN, mlp


def warnings_of(at=None, act=None, **options):
    model = mlp()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with profile(model, "2-4", dirpath="out", **options) as prof:
            for step in range(8):
                if step == at:
                    act()
                with prof.step():
                    for _ in range(10):
                        model(torch.ones(BATCH, IN)).sum().backward()
    return [str(each.message) for each in caught if each.category is ProfilerWarning]


def delete_the_file():
    (file,) = Path("out").glob("*/rank0.jsonl")
    file.unlink()


@pytest.mark.parametrize("at", [3, 7])
@pytest.mark.parametrize("act", [delete_the_file, lambda: shutil.rmtree("out")])
def test_a_deleted_profile(at, act):
    (message,) = warnings_of(at, act)
    assert "was deleted" in message
    assert not list(Path().glob("out/*/*"))


def test_a_damaged_profile():
    (message,) = warnings_of(7, lambda: next(Path("out").glob("*/rank0.jsonl")).write_text("something else\n"))
    assert "cannot be read back" in message


def test_a_fault_of_ours_in_the_final_report(monkeypatch):
    monkeypatch.setattr("lightning_gpuprof.result.summarize", lambda *_: 1 / 0)
    (message,) = warnings_of()
    assert "ZeroDivisionError" in message


def test_ranks_that_the_job_does_not_have():
    (message,) = warnings_of(ranks=1)
    assert "ranks=1 names no rank" in message


def test_a_trace_that_does_not_fit_on_the_disk():
    def train():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, -1))
        (message,) = warnings_of(keep_trace=True)
        assert "no trace is kept" in message

    assert exit_codes(train) == [0], stderr_of(0)
    assert sorted(file.name for file in Path().glob("out/*/*")) == ["rank0.jsonl", "report.html"]
    assert load("out").to_dict()["steps"] == [2, 3, 4]


def test_a_trace_that_the_timer_does_not_record(monkeypatch):
    monkeypatch.setenv("NSYS_PROFILING_SESSION_ID", "1")
    (message,) = warnings_of(keep_trace=True)
    assert "keep_trace needs the kernels or the cpu timer" in message
