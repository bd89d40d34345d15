"""Ends an isolated program from inside.

The script never runs another line, so none of its exception or exit handlers can save, delete or carry on.
"""

import contextlib
import os
import sys
import time
from typing import NoReturn

from lightning_gpuprof.isolation import layout

_LAUNCHER_S = 10.0  # the launcher kills the whole program well within this time


def wait_to_be_killed() -> NoReturn:
    """Sleep until the launcher kills us. If this process simply exited, its shell or its parent would carry on."""
    try:
        time.sleep(_LAUNCHER_S)
    finally:
        os._exit(1)


def stop(reason: str) -> NoReturn:
    """End the program with code 1, and with `reason` as its last line."""
    import signal

    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    with contextlib.suppress(OSError):
        os.write(2, f"\nPermissionError: {reason}\n".encode(errors="replace"))
    with contextlib.suppress(KeyError, OSError):
        os.kill(int(os.environ[layout.KEEPER]), signal.SIGUSR1)
    wait_to_be_killed()


def stop_before_writing(url: object) -> NoReturn:
    """Stop a script that is about to write to a remote place, which the view cannot cover."""
    stop(f"the script was stopped before it could write to {url}. Give it a local folder for its output.")
