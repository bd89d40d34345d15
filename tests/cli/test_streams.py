"""No command ends in a traceback, and no failed gate in exit code 0, whatever becomes of its output."""

import json
import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.profiles import command, saved

CLI = [sys.executable, "-m", "lightning_gpuprof"]
FAILED_GATE = ["compare", "a", "b", "--fail-above", "forward_flops=1.5"]


@pytest.fixture(autouse=True)
def _runs(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    saved("a")
    saved("b", scale=2)


def in_shell(arguments, redirection):
    done = subprocess.run(f"{shlex.join(CLI + arguments)} {redirection}", shell=True, capture_output=True, text=True)
    return done.returncode, done.stderr.splitlines()


@pytest.mark.parametrize(("arguments", "code"), [(FAILED_GATE, 1), (["report", "a"], 0)])
@pytest.mark.parametrize("errors_too", [False, True])
def test_a_reader_that_has_gone_changes_no_exit_code(arguments, code, errors_too):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(CLI + arguments, stdout=writing, stderr=writing if errors_too else subprocess.PIPE)
    os.close(writing)
    assert done.returncode == code
    if not errors_too:
        assert [line[:11] for line in done.stderr.splitlines()] == [b"Gate failed"] * code


@pytest.mark.parametrize(
    ("arguments", "redirection", "cause"),
    [
        (["report", "a"], ">/dev/full", "No space left"),
        (["report", "a"], ">&-", "closed"),
        (["report", "a", "--format", "html"], ">/dev/full", "No space left"),
        (["report", "a", "-o", "/dev/full", "--force"], "", "No space left"),
        (["doctor"], ">/dev/full", "No space left"),
        (["nsys", "--help"], ">/dev/full", "No space left"),
    ],
)
def test_output_that_is_lost_gets_one_message(arguments, redirection, cause):
    code, (message,) = in_shell(arguments, redirection)
    assert code == 2
    assert message.startswith("lightning-gpuprof: cannot write") and cause in message


@pytest.mark.parametrize("redirection", [">/dev/full", ">&- 2>&-", "2>/dev/full"])
def test_a_failed_gate_outlasts_any_stream(redirection):
    assert in_shell(FAILED_GATE, redirection)[0] == 1


def test_a_report_to_a_file_needs_no_standard_output():
    assert in_shell(["report", "a", "-o", "a.json"], ">&-") == (0, [])
    assert json.loads(Path("a.json").read_text())["name"] == "a"


def test_a_fault_of_ours_is_one_line_and_no_failed_gate(capsys, monkeypatch):
    monkeypatch.setattr("lightning_gpuprof.cli.report.render_run", lambda *_: {}["key"])
    code, _, message = command(capsys, "report", "a")
    assert (code, message.count("\n")) == (2, 1)
    assert f"KeyError('key') at {__file__}:" in message


@pytest.mark.parametrize("form", ["csv", "html", "json"])
def test_a_terminal_gets_no_control_characters_in_any_format(form):
    saved("odd", ["\x1b[2Jone\x9b2J\x07"])
    ours, theirs = pty.openpty()
    shown = b""
    with (
        subprocess.Popen([*CLI, "report", "odd", "--format", form], stdout=theirs) as process,
        open(ours, "rb") as screen,
    ):
        os.close(theirs)
        with pytest.raises(OSError):  # how a terminal tells that its other end is closed
            while block := screen.read1():
                shown += block
    assert process.returncode == 0
    assert "[2Jone" in shown.decode()
    assert not set(shown.decode()) & set("\x1b\x9b\x07")
