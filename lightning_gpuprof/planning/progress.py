"""How far a plan has come, on standard error."""

import contextlib
import shutil
import sys
from collections.abc import Callable, Iterator

from lightning_gpuprof.reports.text.cells import printable, shorten

# A function that is told how many parts are done, how many there are (0 if unknown), and what comes next.
Progress = Callable[[int, int, str], None]

_CLEAR_LINE = "\r\x1b[K"
_PLAIN_LINES = 4


@contextlib.contextmanager
def shown_progress() -> Iterator[Progress]:
    """A terminal gets one line that rewrites itself and is gone at the end. A log gets a line for each quarter."""
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    quarters_shown = set()

    def progress(done: int, total: int, what: str) -> None:
        line = printable(f"Planning, {done} of {total} done: {what}" if total else f"Planning: {what}")
        quarter = done * _PLAIN_LINES // max(total, 1)
        if on_terminal:  # a line that wrapped could not be cleared
            _write(_CLEAR_LINE + shorten(line, shutil.get_terminal_size().columns - 1, keep_start=True))
        elif done < total and quarter not in quarters_shown:
            quarters_shown.add(quarter)
            _write(line + "\n")

    try:
        yield progress
    finally:
        if on_terminal:
            _write(_CLEAR_LINE)


def _write(text: str) -> None:
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            print(text, end="", file=sys.stderr, flush=True)
