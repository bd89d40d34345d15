"""Running a command in isolation, and seeing whether a folder has changed."""

import contextlib
import json
import os
import stat
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from lightning_gpuprof.isolation import launch
from lightning_gpuprof.launcher import run_program
from tests.support.reference import python_path

LIMIT_S = 300  # only there to turn a hang into a failure
needs_landlock = pytest.mark.skipif(launch.landlock_version() < 3, reason="needs Landlock, as in Linux 6.2")


class Ended(NamedTuple):
    code: int
    output: str


def snapshot(folder):
    """The names, bytes, times and modes of all that is in it."""
    found = {}
    for path in [Path(folder), *Path(folder).rglob("*")]:
        state = path.lstat()
        content = os.readlink(path) if path.is_symlink() else stat.S_ISREG(state.st_mode) and path.read_bytes()
        found[str(path.relative_to(folder))] = (content, state.st_mtime_ns, state.st_mode, state.st_nlink)
    return found


@contextlib.contextmanager
def started(command, *, landlock=True, writable=(), **variables):
    """Gives the process and the file of its output. Our start-up file does nothing but isolate."""
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("PYTHONPATH", python_path())
        if not landlock:
            patch.setattr(launch, "landlock_version", lambda: 0)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        output = stack.enter_context(open(folder / "output", "ab"))
        variables |= run_program.switched_on({"enabled": False})
        isolated = launch.isolated(list(map(str, command)), variables, folder, output=output, writable=writable)
        yield stack.enter_context(isolated), folder / "output"


def run(command, **options):
    with started(command, **options) as (process, output):
        return Ended(process.wait(LIMIT_S), output.read_text())


def furnished(root, cases, furnish, patch):
    """Makes a folder for each case, and goes to their `root`. Gives their snapshots."""
    for name in cases:
        (root / name).mkdir()
        patch.chdir(root / name)
        furnish()
    patch.chdir(root)
    return {name: snapshot(name) for name in cases}


def results_in(output):
    assert "\nresults: " in output, output
    return json.loads(output.partition("\nresults: ")[2].partition("\n")[0])
