"""The script's side: what each Python of an isolated program does as it starts, and how it ends."""

import os
import time
from typing import NoReturn

_LAUNCHER_S = 10.0  # in which the launcher ends the whole program


def enter() -> None:
    """From here on, this process changes no file of the user's and reports to no tracker."""


def wait_to_be_killed() -> NoReturn:
    """The launcher kills this process. If it ended by itself, a shell or a parent process would go on."""
    try:
        time.sleep(_LAUNCHER_S)
    finally:
        os._exit(1)
