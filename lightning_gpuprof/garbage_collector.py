"""Keeping the garbage collector out of work that makes many objects, as each full collection scans the whole job."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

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


@contextlib.contextmanager
def full_collections_put_off() -> Iterator[None]:
    """For long work that does make reference cycles, such as a plan."""
    thresholds = gc.get_threshold()
    put_off_full_collections()
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def catch_up() -> None:
    """Call this as a trial begins to train, so that no full collection falls among the few steps that are timed."""
    young, middle, old = gc.get_threshold()
    if old == _RARELY:  # else the script has set its own
        gc.set_threshold(young, middle, _usual)
        gc.collect()


def instances_of(*classes: type) -> list[Any]:
    """The live objects of some classes and their subclasses. Each refers to its class.

    ``gc.get_objects`` would also give us the tuples that other threads are building, and Python fails to resize those.
    """
    kinds = list(classes)
    for known in kinds:
        kinds += known.__subclasses__()
    return [referrer for referrer in gc.get_referrers(*kinds) if type(referrer) in kinds] if kinds else []
