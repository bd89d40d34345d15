"""What ``lightning-gpuprof run`` or ``plan`` and the processes that it starts tell each other.

They are told through variables. They answer in a temporary folder, which only those on the launcher's node can see.
"""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from lightning_gpuprof import config
from lightning_gpuprof.schema.plan import Answer, Question
from lightning_gpuprof.schema.trial import Failure, Measurement, Request

VARIABLE = "LIGHTNING_GPUPROF_RUN"  # holds the folder
_DEFAULT_DIRPATH = "LIGHTNING_GPUPROF_RUN_DIRPATH"
_STOPS = "LIGHTNING_GPUPROF_RUN_STOP"
_RUNS, _OUTCOME = "runs", "outcome"
# The start-up file knows these names as well. It cannot import this file when it needs them.
_FAULT, _STOPPED = "fault", "stopped"
_QUESTION = "LIGHTNING_GPUPROF_RUN_QUESTION"
_PACKED = "PYTHON_GPUPROF_VARIABLES"


def variables(folder: Path, default_dirpath: Path, options: str, *, stops: bool) -> dict[str, str]:
    """Those for the program, beside the one that holds its `options`."""
    ours = {VARIABLE: str(folder), _DEFAULT_DIRPATH: str(default_dirpath), _STOPS: "1" if stops else ""}
    return {**ours, _PACKED: _packed({**ours, config.VARIABLE: options})}


def plan_variables(folder: Path, question: Question) -> dict[str, str]:
    """Those for a program that is to answer `question` at its first batch."""
    return {VARIABLE: str(folder), _QUESTION: msgspec.json.encode(question).decode()}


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


def question() -> Question:
    return msgspec.json.decode(os.environ[_QUESTION], type=Question)


def claim_outcome() -> bool:
    """Whether this is the first of the program's processes to ask. That one calls `note_outcome`."""
    try:
        Path(os.environ[VARIABLE], _OUTCOME).touch(exist_ok=False)
    except OSError:
        return False
    return True


def note_outcome(outcome: Answer | str) -> None:
    """The answer, or the message that says why there is none."""
    with contextlib.suppress(OSError):
        Path(os.environ[VARIABLE], _OUTCOME).write_bytes(msgspec.json.encode(outcome))
    note_stop()


def outcome(folder: Path) -> Answer | str | None:
    try:
        found: Answer | str = msgspec.json.decode((folder / _OUTCOME).read_bytes(), type=Answer | str)
    except (OSError, msgspec.DecodeError):  # the program ended before it had written one
        return None
    return found


def is_awaited() -> bool:
    """Whether the launcher is still there, and has no outcome yet."""
    folder = Path(os.environ[VARIABLE])
    return folder.exists() and not was_stopped(folder)


# MERGED
# What a trial's processes and their launcher tell each other, in the folder of `run_status`.


_REQUEST = "LIGHTNING_GPUPROF_RUN_TRIAL"  # the start-up file knows this name as well
_PROGRESS, _TRIAL_OUTCOME, _FLAG = "progress", "outcome-", "flag-"
SHARDS_ITS_STREAM = "shards-its-stream"  # a flag, beside one for each change that has taken effect


def trial_variables(folder: Path, request: Request) -> dict[str, str]:
    return {VARIABLE: str(folder), _REQUEST: msgspec.json.encode(request).decode()}


def trial_request() -> Request:
    return msgspec.json.decode(os.environ[_REQUEST], type=Request)


def _path(name: str) -> Path:
    return Path(os.environ[VARIABLE], name)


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
