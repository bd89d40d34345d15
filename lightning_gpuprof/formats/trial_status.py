"""What a trial's processes and their launcher tell each other, in the folder of `run_status`."""

import contextlib
import os
from pathlib import Path

import msgspec

from lightning_gpuprof.formats import run_status
from lightning_gpuprof.schema.trial import Failure, Measurement, Request

_REQUEST = "LIGHTNING_GPUPROF_RUN_TRIAL"  # the start-up file knows this name as well
_PROGRESS, _TRIAL_OUTCOME, _FLAG = "progress", "outcome-", "flag-"
SHARDS_ITS_STREAM = "shards-its-stream"  # a flag, beside one for each change that has taken effect


def trial_variables(folder: Path, request: Request) -> dict[str, str]:
    return {run_status.VARIABLE: str(folder), _REQUEST: msgspec.json.encode(trial_request).decode()}


def trial_request() -> Request:
    return msgspec.json.decode(os.environ[_REQUEST], type=Request)


def _path(name: str) -> Path:
    return Path(os.environ[run_status.VARIABLE], name)


def note_progress(steps: int) -> None:
    """The count is the file's size, which no reader can find half written."""
    with contextlib.suppress(OSError), _path(_PROGRESS).open("ab") as file:
        file.truncate(steps)


def progress(folder: Path) -> int:
    path = folder / _PROGRESS
    return path.stat().st_size if path.exists() else 0


def raise_flag(name: str) -> None:
    """From any of the trial's processes."""
    with contextlib.suppress(OSError):
        _path(_FLAG + name).touch()


def flags(folder: Path) -> set[str]:
    return {path.name.removeprefix(_FLAG) for path in folder.glob(f"{_FLAG}*")}


def note_trial_outcome(name: str, outcome: Measurement | Failure) -> None:
    """As MessagePack, since JSON has no NaN for a loss."""
    with contextlib.suppress(OSError):
        unfinished = _path(f"writing-{os.getpid()}")
        unfinished.write_bytes(msgspec.msgpack.encode(outcome))
        unfinished.replace(_path(f"{_TRIAL_OUTCOME}{name}"))


def trial_outcomes(folder: Path) -> list[Measurement | Failure]:
    """Those that have come so far, in the order of their names."""
    paths = sorted(folder.glob(f"{_TRIAL_OUTCOME}*"))
    return [msgspec.msgpack.decode(path.read_bytes(), type=Measurement | Failure) for path in paths]
