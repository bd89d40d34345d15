"""What ``lightning-gpuprof run`` and the processes that it starts tell each other.

They are told through variables. They answer in a temporary folder, which only those on the launcher's node can see.
"""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from lightning_gpuprof import config

VARIABLE = "LIGHTNING_GPUPROF_RUN"  # holds the folder
_DEFAULT_DIRPATH = "LIGHTNING_GPUPROF_RUN_DIRPATH"
_STOPS = "LIGHTNING_GPUPROF_RUN_STOP"
_RUNS, _STOPPED = "runs", "stopped"
# The start-up file knows these two names as well. It cannot import this file when it needs them.
_FAULT = "fault"
_PACKED = "PYTHON_GPUPROF_VARIABLES"


def variables(folder: Path, default_dirpath: Path, options: str, *, stops: bool) -> dict[str, str]:
    """Those for the program, beside the one that holds its `options`."""
    ours = {VARIABLE: str(folder), _DEFAULT_DIRPATH: str(default_dirpath), _STOPS: "1" if stops else ""}
    return {**ours, _PACKED: _packed({**ours, config.VARIABLE: options})}


def _packed(variables: Mapping[str, str]) -> str:
    """DeepSpeed's launcher gives other nodes only a few variables, those that begin with PYTHON among them.

    It passes them through a shell or a list with commas, so the value is in hex digits.
    """
    return os.fsencode("\0".join(f"{name}={value}" for name, value in variables.items())).hex()


def default_dirpath() -> Path | None:
    """Where a profiler that we have added to the script saves; None outside ``run``."""
    return Path(os.environ[_DEFAULT_DIRPATH]) if _DEFAULT_DIRPATH in os.environ else None


def note_run(run_folder: Path | None) -> None:
    """Tell the launcher, if there is one, that training has begun."""
    if run_folder is not None:
        with contextlib.suppress(KeyError, OSError), open(Path(os.environ[VARIABLE], _RUNS), "ab") as file:
            file.write(os.fsencode(run_folder) + b"\0")


def stops_early() -> bool:
    """Whether the program is to end once its figures are in."""
    return bool(os.environ.get(_STOPS))


def note_stop() -> None:
    with contextlib.suppress(KeyError, OSError):
        Path(os.environ[VARIABLE], _STOPPED).touch()


def was_stopped(folder: Path) -> bool:
    return (folder / _STOPPED).exists()


def runs(folder: Path) -> list[Path]:
    """The folders of the runs that have begun. One that recorded nothing does not exist."""
    path = folder / _RUNS
    names = path.read_bytes().split(b"\0")[:-1] if path.exists() else []
    return [Path(os.fsdecode(name)) for name in dict.fromkeys(names)]


def fault(folder: Path) -> str | None:
    """Why one of the program's Pythons could not load us."""
    path = folder / _FAULT
    return os.fsdecode(path.read_bytes()) if path.exists() else None
