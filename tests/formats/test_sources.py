"""What a path leads to: the newest run among damaged ones, pipes, and names that are not UTF-8."""

import json
import os
from pathlib import Path

import pytest

from lightning_gpuprof import GPUProfiler, compare, load
from tests.support.profiles import command, saved
from tests.support.training import Task, batches, finding_ids, trainer

DAMAGE = {
    "cut header": lambda file: file.write_text('{"record":"header","format_ver'),
    "no header": lambda file: file.write_text('{"record":"progress","partial":false}\n'),
    "empty": lambda file: file.touch(),
    "dangling link": lambda file: file.symlink_to("gone"),
    "folder": lambda file: file.mkdir(),
    "pipe": os.mkfifo,
}
NOT_UTF8 = os.fsdecode(b"caf\xe9")


def damaged(path, kind, *, older):
    file = Path(path)
    file.parent.mkdir(parents=True, exist_ok=True)
    DAMAGE[kind](file)
    if older:
        os.utime(file, (1, 1), follow_symlinks=False)


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_file_hides_no_run_and_is_named_unless_it_is_of_an_older_one(kind):
    saved("runs/good")
    damaged("runs/old/rank0.jsonl", kind, older=True)
    assert load("runs").to_dict() == load("runs/good").to_dict()
    damaged("runs/later/rank0.jsonl", kind, older=False)
    damaged("runs/good/rank1.jsonl", kind, older=True)
    notes = [finding["message"] for finding in load("runs").to_dict()["findings"] if finding["id"] == "file-unread"]
    assert len(notes) == 2
    assert all(name in " ".join(notes) for name in ("later/rank0.jsonl", "good/rank1.jsonl"))
    assert "file-unread" in finding_ids(load("runs/good").to_dict())
    with pytest.raises(ValueError, match="old/rank0"):
        load("runs/old")


def test_a_run_of_a_later_release_is_not_passed_over_for_an_older_one():
    saved("runs/old")
    Path("runs/new").mkdir()
    Path("runs/new/rank0.jsonl").write_text('{"record":"header","format_version":99}\n')
    with pytest.raises(ValueError, match="Upgrade"):
        load("runs")


def test_a_pipe_is_called_a_pipe(capsys):
    reading, writing = os.pipe()
    os.write(writing, b'{"traceEvents": []}')
    code, _, message = command(capsys, "report", f"/dev/fd/{reading}")
    os.close(reading)
    os.close(writing)
    assert code == 2
    assert "is a pipe" in message


@pytest.mark.parametrize("form", ["table", "json", "csv", "markdown", "html"])
def test_a_file_name_that_is_not_utf8(capsys, form):
    operator = {"ph": "X", "cat": "cpu_op", "name": "aten::add", "pid": 1, "tid": 1, "ts": 1, "dur": 5}
    trace = Path(f"{NOT_UTF8}.json")
    trace.write_text(json.dumps({"traceEvents": [operator]}))
    saved("runs/good")
    damaged(f"runs/{NOT_UTF8}/rank0.jsonl", "cut header", older=False)
    for arguments in (["report", trace], ["report", "runs"], ["compare", trace, f"{NOT_UTF8}=runs"]):
        code, report, _ = command(capsys, *arguments, "--format", form)
        assert code == 0
        assert "udce9" in report or (form, arguments[0]) == ("csv", "report")  # that has only layers


def test_a_lone_surrogate_in_a_runs_name_or_folder_is_text():
    profiler = GPUProfiler(steps=1, dirpath=NOT_UTF8, name="run\ud800")
    trainer(profiler, limit_val_batches=0).fit(Task(), batches(3))
    assert profiler.result.to_dict()["name"] == load(NOT_UTF8).to_dict()["name"] == "run\\ud800"
    assert compare({"\ud800": profiler.result, "b": NOT_UTF8}).to_dict()["baseline"] == "\\ud800"
