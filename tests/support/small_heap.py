"""Each profiled run searches the heap a few times, which takes most of a short test's time."""

import gc

import pytest


@pytest.fixture(autouse=True)
def small_heap():
    """Hides all that exists from the garbage collector, during each test of a module that imports this."""
    gc.freeze()
    yield
    gc.unfreeze()
