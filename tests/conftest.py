import gc
import logging
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support.spies import tool  # noqa: F401

pytest_plugins = ["tests.simgpu.plugin"]

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_configure(config):
    # Many tests start a Python that imports torch or Lightning, which takes twice as long without cached bytecode.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    if hasattr(config, "workerinput"):  # parallel workers would fight over the cores
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


@pytest.fixture(scope="module", autouse=True)
def _small_heap():
    """Hides the libraries, and what earlier files left, from the garbage collector.

    Each profiled run searches the heap a few times, which would take most of a short test's time.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test runs in a folder of its own, with no profiler switched on from outside."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LIGHTNING_GPUPROF", raising=False)
    monkeypatch.setenv("COLUMNS", "100")
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.WARNING)
