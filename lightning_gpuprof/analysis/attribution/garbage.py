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
