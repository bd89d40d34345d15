"""Reference data that is not part of the repository, and outside tools. CI requires them; elsewhere tests skip."""

import json
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = Path(os.environ.get("GPUPROF_TEST_DATA", ROOT.parent / "shared"))


def require(present, what):
    if not present:
        (pytest.fail if os.environ.get("GPUPROF_TEST_REQUIRE") else pytest.skip)(f"needs {what}")


def python_path():
    """PYTHONPATH for a child process: the project, and then whatever this process was given."""
    return os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def shared(name):
    require((SHARED / name).exists(), f"the reference data {name} (set GPUPROF_TEST_DATA)")
    return SHARED / name


def shared_json(name):
    return json.loads(shared(name).read_text())


def keys_of(name):
    """For parametrising: a file's keys, or one stand-in that skips."""
    return list(json.loads((SHARED / name).read_text())) if (SHARED / name).exists() else ["absent"]
