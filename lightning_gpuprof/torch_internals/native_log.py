"""Catching what torch's C++ code writes to standard error."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import IO

_STDERR = 2
# ``KINETO_LOG_LEVEL`` is read once, and would also hide the errors of the user's own later profilers.
KINETO = re.compile(
    rb"(USDT|STAGE|INFO|WARNING|ERROR):\d{4}-\d\d-\d\d "
    rb"|.*Memory block of unknown size"
    rb"|.*Failed to recover relationship"  # of operators that were left out of Kineto's own trace on purpose
    rb"|ERROR: External init callback"  # on any thread but the one that imported torch; the session works all the same
)


def _scratch_file() -> IO[bytes]:
    return open(os.memfd_create("log"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


@contextlib.contextmanager
def caught(pattern: re.Pattern[bytes], lines: list[str]) -> Iterator[None]:
    """Add the lines that match to `lines`, and pass all others on."""
    with contextlib.ExitStack() as stack:
        try:
            sink = stack.enter_context(_scratch_file())
            original = os.dup(_STDERR)
            stack.callback(os.close, original)
            sys.stderr.flush()
        except (OSError, ValueError, AttributeError):
            yield
            return
        os.dup2(sink.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(original, _STDERR)
            sink.seek(0)
            for line in sink:
                if pattern.match(line):
                    lines.append(line.decode(errors="replace").strip())
                else:
                    with contextlib.suppress(OSError):
                        os.write(_STDERR, line)
