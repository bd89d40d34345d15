"""Ending a planned script. It never runs another line, so no handler of its own can save, delete or go on."""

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
    return _is_answering


def answer(plan: Callable[[], Answer]) -> NoReturn:
    """Of several ranks, the first to get here plans."""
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
    if not _is_answering:
        _claim()
    _end(encodable(message))


@contextlib.contextmanager
def on_the_way() -> Iterator[None]:
    """For a Trainer's way to its first batch. If it leaves this block, it did not get there."""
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
