"""Ends a planned script, by sending the launcher the answer or the reason why there is none.

The script never runs another line, so none of its exception or exit handlers can save, delete or carry on.
"""

import contextlib
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.isolation.ending import wait_to_be_killed
from lightning_gpuprof.launcher import run_status
from lightning_gpuprof.schema.plan import Answer
from lightning_gpuprof.schema.records import encodable

IN_PYTHON = "Call lightning_gpuprof.estimate and largest_batch in Python, with a step that returns the loss."
_POLL_S = 0.1
_is_answering = False


def is_answering() -> bool:
    """Whether the planner is running, so that a backward or an update is an estimate's and not the script's."""
    return _is_answering


def answer(plan: Callable[[], Answer]) -> NoReturn:
    """Call `plan`, and send what it returns. Of several ranks, only the first to get here does so."""
    global _is_answering
    _claim()
    _is_answering = True
    try:
        _end(plan())
    except InputError as error:
        _end(encodable(str(error)))
    except Exception as error:
        traceback.print_exc()
        _end(encodable(f"unexpected {error!r} while planning. Please report it, with the traceback above."))


def refuse(message: str) -> NoReturn:
    """Tell the user why this script cannot be planned."""
    if not _is_answering:
        _claim()
    _end(encodable(message))


@contextlib.contextmanager
def expecting_first_batch() -> Iterator[None]:
    """Wrap a Trainer's run. The program ends at the first batch, so leaving this block means that there was none."""
    try:
        yield
    except InputError as error:
        refuse(str(error))
    except BaseException as error:
        traceback.print_exc()
        refuse(
            f"the script failed before its first training batch: {type(error).__name__}: {error}. "
            "It must get there on the CPU: mend that, or call lightning_gpuprof.estimate and largest_batch in Python."
        )
    refuse("the script's Trainer finished without a training batch. Give it data for one, and at least one step.")


def _claim() -> None:
    """Become the one process that answers. If another has been first, wait to be killed."""
    if not run_status.claim_outcome():
        while run_status.is_awaited():
            time.sleep(_POLL_S)
        wait_to_be_killed()


def _end(outcome: Answer | str) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    run_status.note_outcome(outcome)
    wait_to_be_killed()
