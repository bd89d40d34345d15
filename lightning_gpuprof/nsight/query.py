"""Asking a program a short question, where a sick driver may make it crash or hang."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

_MAX_BYTES = 2**20


class QueryResult(NamedTuple):
    failure: str | None  # such as "exited with code 1"
    output: str  # both streams


def ask(command: Sequence[object], timeout_s: float) -> QueryResult:
    """Run a command, and return its output within the time limit. It never raises.

    The output goes to a file, as a child left behind would hold a pipe open.
    """
    try:
        with tempfile.TemporaryFile() as sink:
            process = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=sink, stderr=sink, start_new_session=True
            )
            try:
                failure = _failure(process.wait(timeout_s))
            except subprocess.TimeoutExpired:
                failure = f"gave no answer in {timeout_s:g} s"
            finally:
                if process.poll() is None:
                    _end(process)
            sink.seek(0)
            return QueryResult(failure, sink.read(_MAX_BYTES).decode(errors="replace"))
    except OSError as error:
        return QueryResult(f"could not start ({error.strerror})", "")


def _failure(code: int) -> str | None:
    if code == 0:
        return None
    return f"exited with code {code}" if code > 0 else f"died of signal {-code}"


def _end(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):  # one stuck in the driver outlives even SIGKILL
        if hasattr(os, "killpg"):
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()
        process.wait(1)
