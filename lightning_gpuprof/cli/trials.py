"""What ``tune`` and ``compare --methods`` share: the command to try, the length of a trial, and their progress."""

import argparse
import shutil
import sys
from typing import TYPE_CHECKING, Any

from lightning_gpuprof.cli import streams
from lightning_gpuprof.launcher import run_program
from lightning_gpuprof.reports.text.cells import printable, shorten

if TYPE_CHECKING:
    from lightning_gpuprof.tuning.trials import Trials

_FEWEST_STEPS, _MOST_STEPS = 2, 1_000_000
_CLEAR_LINE = "\r\x1b[K"


def add_length_flag(parser: Any) -> None:
    parser.add_argument(
        "--train-steps",
        type=_steps,
        metavar="N",
        help="train on N batches in each trial (default: about 110, or fewer if they take over 30 seconds)",
    )


def _steps(text: str) -> int:
    if not text.strip().isdecimal() or not _FEWEST_STEPS <= int(text) <= _MOST_STEPS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {_FEWEST_STEPS} to {_MOST_STEPS:,}")
    return int(text)


def trials_of(command: list[str], tool: str) -> "Trials":
    """Check that a command can be tried, and return its `Trials`. `tool` names our own command in messages."""
    from lightning_gpuprof.isolation.launch import check_command
    from lightning_gpuprof.tuning.trials import Trials

    run_program.check_program(command, tool)
    check_command(command, tool.split()[0])
    run_program.option_keys()  # refuses a bad LIGHTNING_GPUPROF before any trial starts
    return Trials(command, _ProgressLines())


class _ProgressLines:
    """Prints a line for each trial on standard error. On a terminal, it also counts the running trial's steps."""

    def __init__(self) -> None:
        self._on_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._clear = _CLEAR_LINE if self._on_terminal else ""

    def announce(self, message: str) -> None:
        streams.tell(message, lead=self._clear)

    def running(self, label: str, steps: int) -> None:
        if self._on_terminal:  # a line that wrapped could not be cleared
            line = printable(f"  {label}: {f'step {steps}' if steps else 'starting'}")
            columns = shutil.get_terminal_size().columns - 1
            streams.tell(shorten(line, columns, keep_start=True), lead=_CLEAR_LINE, end="")

    def finished(self, label: str, outcome: str) -> None:
        self.announce(f"  {label}: {outcome}")
