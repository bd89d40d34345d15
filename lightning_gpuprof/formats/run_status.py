"""What ``lightning-gpuprof run`` and the processes that it starts tell each other, in a temporary folder."""

import contextlib
import os
from pathlib import Path

VARIABLE = "LIGHTNING_GPUPROF_RUN"  # holds the folder
_DEFAULT_DIRPATH, _RUNS = "dirpath", "runs"
_FAULT = "fault"  # written by the start-up file, which cannot import this one when it needs to


def prepare(folder: Path, default_dirpath: Path) -> dict[str, str]:
    """Returns the variable for the program."""
    (folder / _DEFAULT_DIRPATH).write_bytes(os.fsencode(default_dirpath))
    return {VARIABLE: str(folder)}


def default_dirpath() -> Path | None:
    """Where a profiler that we have added to the script saves; None outside ``run``."""
    with contextlib.suppress(KeyError, OSError):
        return Path(os.fsdecode(Path(os.environ[VARIABLE], _DEFAULT_DIRPATH).read_bytes()))
    return None


def note_run(run_folder: Path | None) -> None:
    """Tell the launcher, if there is one, that training has begun."""
    if run_folder is not None:
        with contextlib.suppress(KeyError, OSError), open(Path(os.environ[VARIABLE], _RUNS), "ab") as file:
            file.write(os.fsencode(run_folder) + b"\0")


def runs(folder: Path) -> list[Path]:
    """The folders of the runs that have begun. One that recorded nothing does not exist."""
    path = folder / _RUNS
    names = path.read_bytes().split(b"\0")[:-1] if path.exists() else []
    return [Path(os.fsdecode(name)) for name in dict.fromkeys(names)]


def fault(folder: Path) -> str | None:
    """Why one of the program's Pythons could not load us."""
    path = folder / _FAULT
    return os.fsdecode(path.read_bytes()) if path.exists() else None
