"""What a command such as ``run``, ``plan`` or ``tune`` and the processes of the user's program tell each other.

The launcher asks through environment variables. The program answers with files in a temporary folder, which only the
processes on the launcher's node can see. A function that takes that `folder` is for the launcher, and the others are
for the program.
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
SHARDS_ITS_STREAM = "shards-its-stream"  # a flag, beside one for each change that has taken effect

_DEFAULT_DIRPATH = "LIGHTNING_GPUPROF_RUN_DIRPATH"
_STOPS = "LIGHTNING_GPUPROF_RUN_STOP"
_RUNS, _OUTCOME = "runs", "outcome"
# The start-up file knows these names as well. It cannot import this file when it needs them.
_FAULT, _STOPPED = "fault", "stopped"
_QUESTION = "LIGHTNING_GPUPROF_RUN_QUESTION"
_PACKED = "PYTHON_GPUPROF_VARIABLES"
_REQUEST = "LIGHTNING_GPUPROF_RUN_TRIAL"  # the start-up file knows this name as well
_PROGRESS, _TRIAL_OUTCOME, _FLAG = "progress", "outcome-", "flag-"


def variables(folder: Path, default_dirpath: Path, options: str, *, stops: bool) -> dict[str, str]:
    """The variables for a program under ``run``, apart from the one that holds its `options`."""
    ours = {VARIABLE: str(folder), _DEFAULT_DIRPATH: str(default_dirpath), _STOPS: "1" if stops else ""}
    return {**ours, _PACKED: _packed({**ours, config.VARIABLE: options})}


def _packed(variables: Mapping[str, str]) -> str:
    """All these variables in one value, for DeepSpeed's launcher.

    That gives other nodes only a few variables, those that begin with PYTHON among them. It passes them through a shell
    or a list with commas, so the value is in hex digits.
    """
    return os.fsencode("\0".join(f"{name}={value}" for name, value in variables.items())).hex()


def default_dirpath() -> Path | None:
    """Where a profiler that we have added to the script saves; None outside ``run``."""
    return Path(os.environ[_DEFAULT_DIRPATH]) if _DEFAULT_DIRPATH in os.environ else None


def note_run(run_folder: Path | None) -> None:
    """Tell the launcher, if there is one, that training has begun."""
    if run_folder is not None:
        with contextlib.suppress(KeyError, OSError), open(_path(_RUNS), "ab") as file:
            file.write(os.fsencode(run_folder) + b"\0")


def runs(folder: Path) -> list[Path]:
    """The folders of the runs that have begun. One that recorded nothing does not exist."""
    path = folder / _RUNS
    names = path.read_bytes().split(b"\0")[:-1] if path.exists() else []
    return [Path(os.fsdecode(name)) for name in dict.fromkeys(names)]


def stops_early() -> bool:
    """Whether the program is to end once its figures are in."""
    return bool(os.environ.get(_STOPS))


def note_stop() -> None:
    """Tell the launcher that we ended the program, so that its exit is no failure."""
    with contextlib.suppress(KeyError, OSError):
        _path(_STOPPED).touch()


def was_stopped(folder: Path) -> bool:
    return (folder / _STOPPED).exists()


def is_awaited() -> bool:
    """Whether the launcher is still there, and has no outcome yet."""
    folder = Path(os.environ[VARIABLE])
    return folder.exists() and not was_stopped(folder)


def fault(folder: Path) -> str | None:
    """Why one of the program's Pythons could not load us."""
    path = folder / _FAULT
    return os.fsdecode(path.read_bytes()) if path.exists() else None


def plan_variables(folder: Path, question: Question) -> dict[str, str]:
    """The variables for a program that is to answer `question` at its first batch."""
    return {VARIABLE: str(folder), _QUESTION: msgspec.json.encode(question).decode()}


def question() -> Question:
    return msgspec.json.decode(os.environ[_QUESTION], type=Question)


def claim_outcome() -> bool:
    """Whether this is the first of the program's processes to ask. That one calls `note_outcome`."""
    try:
        _path(_OUTCOME).touch(exist_ok=False)
    except OSError:
        return False
    return True


def note_outcome(outcome: Answer | str) -> None:
    """Give ``plan`` its answer, or the message that says why there is none."""
    with contextlib.suppress(OSError):
        _path(_OUTCOME).write_bytes(msgspec.json.encode(outcome))
    note_stop()


def outcome(folder: Path) -> Answer | str | None:
    """What `note_outcome` wrote, if the program got that far."""
    try:
        found: Answer | str = msgspec.json.decode((folder / _OUTCOME).read_bytes(), type=Answer | str)
    except (OSError, msgspec.DecodeError):  # the program ended before it had written one
        return None
    return found


def trial_variables(folder: Path, request: Request) -> dict[str, str]:
    """The variables for a program that runs as a trial."""
    return {VARIABLE: str(folder), _REQUEST: msgspec.json.encode(request).decode()}


def trial_request() -> Request:
    return msgspec.json.decode(os.environ[_REQUEST], type=Request)


def note_progress(steps: int) -> None:
    """Tell how many steps the trial has done. The count is a file's size, which no reader can find half written."""
    with contextlib.suppress(OSError), _path(_PROGRESS).open("ab") as file:
        file.truncate(steps)


def progress(folder: Path) -> int:
    path = folder / _PROGRESS
    return path.stat().st_size if path.exists() else 0


def raise_flag(name: str) -> None:
    """Tell the launcher that something has happened, from any of the trial's processes."""
    with contextlib.suppress(OSError):
        _path(_FLAG + name).touch()


def flags(folder: Path) -> set[str]:
    return {path.name.removeprefix(_FLAG) for path in folder.glob(f"{_FLAG}*")}


def note_trial_outcome(name: str, outcome: Measurement | Failure) -> None:
    """Write one process's result, as MessagePack, since JSON has no NaN for a loss."""
    with contextlib.suppress(OSError):
        unfinished = _path(f"writing-{os.getpid()}")
        unfinished.write_bytes(msgspec.msgpack.encode(outcome))
        unfinished.replace(_path(f"{_TRIAL_OUTCOME}{name}"))


def trial_outcomes(folder: Path) -> list[Measurement | Failure]:
    """The results that have come so far, in the order of their names."""
    paths = sorted(folder.glob(f"{_TRIAL_OUTCOME}*"))
    return [msgspec.msgpack.decode(path.read_bytes(), type=Measurement | Failure) for path in paths]


def _path(name: str) -> Path:
    """In the program, a file in the launcher's folder. It raises KeyError if there is no launcher."""
    return Path(os.environ[VARIABLE], name)
