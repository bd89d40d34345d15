"""Keeping the garbage collector out of work that makes many objects, as each full collection scans the whole job."""

import contextlib
import gc
from collections.abc import Iterator

_RARELY = 200  # the oldest generation's threshold: once in about 1.5 million new objects, which bounds the garbage
_usual = gc.get_threshold()[2]


@contextlib.contextmanager
def garbage_collection_paused() -> Iterator[None]:
    """For work that makes no reference cycles, such as reducing a trace."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def put_off_full_collections() -> None:
    """Call this as a trial starts. Importing torch and a Trainer would set off many full collections in vain."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _RARELY)


def catch_up() -> None:
    """Call this as a trial begins to train, so that no full collection falls among the few steps that are timed."""
    young, middle, old = gc.get_threshold()
    if old == _RARELY:  # else the script has set its own
        gc.set_threshold(young, middle, _usual)
        gc.collect()
