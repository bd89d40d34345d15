"""Keeping Python's garbage collector out of work that makes many objects and no cycles, such as a reduction."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def garbage_collection_paused() -> Iterator[None]:
    """Those objects would set off full collections, each of which scans the whole job."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


# MERGED
# Python's garbage collector in a trial. Importing torch and a Trainer sets off many full collections in vain.


_RARELY = 200  # the oldest generation's threshold: once in about 1.5 million new objects, which bounds the garbage
_usual = gc.get_threshold()[2]


def put_off_full_collections() -> None:
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _RARELY)


def catch_up() -> None:
    """As training begins. No full collection is then nearly due, to fall among the few steps that are timed."""
    young, middle, old = gc.get_threshold()
    if old == _RARELY:  # else the script has set its own
        gc.set_threshold(young, middle, _usual)
        gc.collect()
