"""Running the user's program: the folder for its results, the variables that switch profiling on, and the process."""

import contextlib
import math
import os
import secrets
import select
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from lightning_gpuprof.config import VARIABLE, Options, read_environment
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.launcher import signals

_KEPT_BYTES = 2**17  # of the start of the output, and as much of its end
_DRAIN_S = 1.0
_STARTUP = str(Path(__file__).parents[1] / "integrations" / "unedited" / "startup")  # holds our sitecustomize


class Finished(NamedTuple):
    code: int  # as a shell gives it: 128 + N after signal N
    output: str  # the start and the end of what was printed, on either stream


def check_program(command: Sequence[str], tool: str) -> None:
    """Refuse a command that cannot start: the tools' own messages for that are obscure."""
    if not command:
        raise InputError(f"give the command to profile after '--': lightning-gpuprof {tool} -- python train.py")
    if shutil.which(command[0]) is None:
        hint = f" Write: -- python {shlex.quote(command[0])}" if command[0].endswith(".py") else ""
        raise InputError(f"cannot run {command[0]!r}: it is no program on PATH and no executable file.{hint}")


def fresh_folder(dirpath: str | None, tool: str) -> Path:
    """The name of a new folder inside `dirpath`, the variable's ``dirpath`` or ``gpuprof``. `create` makes it."""
    options = Options().with_environment()
    if dirpath is not None:
        options = options.updated({"dirpath": dirpath})
    root = options.dirpath or Path("gpuprof").absolute()
    return root / f"{time.strftime('%Y%m%d-%H%M%S')}-{tool}-{secrets.token_hex(3)}"


def create(folder: Path) -> None:
    """Make the folder that `fresh_folder` has named."""
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot create {folder}: {error.strerror}. Choose another --dirpath.") from None


def option_keys(**flags: str | None) -> dict[str, Any]:
    """The options in the user's own variable, overridden by the flags that were given."""
    keys = read_environment() or {}
    if not Options().updated(keys).enabled:
        raise InputError(f"{VARIABLE}={os.environ[VARIABLE]} switches profiling off. Unset it for this command.")
    keys.pop("enabled", None)
    keys |= {key: value for key, value in flags.items() if value is not None}
    if (dirpath := Options().updated(keys).dirpath) is not None:
        keys["dirpath"] = str(dirpath)  # the program may change its working directory
    return keys


def environment(folder: Path, steps: str | None, **defaults: Any) -> dict[str, str]:
    """The variables for a run under Nsight. The user's own options go before `defaults`."""
    keys = defaults | option_keys(steps=steps, dirpath=str(folder))
    timer = Options().updated(keys).timer
    if timer not in ("auto", "nsight"):
        raise InputError(f"{VARIABLE} sets timer: {timer}, but under Nsight the timer is nsight. Remove that key.")
    keys["timer"] = "nsight"  # whatever the script's own callback says
    return switched_on(keys)


def switched_on(keys: Mapping[str, Any]) -> dict[str, str]:
    """The variables that switch profiling on in each Python of the program, with these options."""
    return {
        VARIABLE: "{" + ", ".join(f"{key}: {_yaml(value)}" for key, value in keys.items()) + "}",
        "PYTHONPATH": os.pathsep.join([_STARTUP, *_users_python_path()]),
    }


def stop_attaching() -> None:
    """Call this in the program, so that the Pythons which it starts from here on are not profiled."""
    if "LIGHTNING_GPUPROF_ISOLATED" in os.environ:  # they need our start-up file, or they would write for real
        os.environ["LIGHTNING_GPUPROF_RUN_DETACHED"] = "1"
    elif folders := _users_python_path():
        os.environ["PYTHONPATH"] = os.pathsep.join(folders)
    else:
        os.environ.pop("PYTHONPATH", None)


def _users_python_path() -> list[str]:
    path = os.environ.get("PYTHONPATH")
    return [folder for folder in path.split(os.pathsep) if folder != _STARTUP] if path else []


def _yaml(value: Any) -> str:
    """A value on one line, quoted so that YAML reads it back as the same text."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, list):
        return f"[{', '.join(map(_yaml, value))}]"
    return yaml.safe_dump(str(value), default_style='"', width=math.inf).strip()


def shell_line(command: Sequence[str], variables: Mapping[str, str]) -> str:
    """The command as it can be pasted into a shell."""
    assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    return " ".join([*assignments, shlex.join(command)])


def run(command: Sequence[str], variables: Mapping[str, str]) -> Finished:
    """Run to the end, showing the output as it comes and passing signals on."""
    unbuffered = {"PYTHONUNBUFFERED": "1"}  # its output now goes through a pipe
    pipe = subprocess.PIPE
    with _running(command, {**unbuffered, **os.environ, **variables}, stdout=pipe, stderr=pipe) as process:
        output = _relay(process)
    return Finished(exit_code(process), output)


def run_directly(command: Sequence[str], variables: Mapping[str, str]) -> int:
    """Run to the end on our own terminal and open files, passing signals on. Returns the exit code."""
    with _running(command, {**os.environ, **variables}, close_fds=False) as process:
        process.wait()
    return exit_code(process)


def _start(
    command: Sequence[str], variables: Mapping[str, str], release: Callable[[], object], **options: Any
) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(command, env=variables, preexec_fn=release, **options)
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}.") from None


@contextlib.contextmanager
def _running(
    command: Sequence[str], variables: Mapping[str, str], **streams: Any
) -> Iterator["subprocess.Popen[bytes]"]:
    with contextlib.closing(signals.Witness(command)) as witness, contextlib.ExitStack() as stack:
        with signals.held() as release:  # one that came before our handlers would end us, and leave the program running
            process = _start(command, variables, release, **streams)
            stack.enter_context(signals.passed_on(process, witness))
        with process:
            yield process


def exit_code(process: "subprocess.Popen[bytes]") -> int:
    """The code as a shell gives it, which is 128 + N after signal N."""
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _relay(process: "subprocess.Popen[bytes]") -> str:
    """Pass the program's output on, and return its start and end.

    It stops soon after the process does, as a daemon that was left behind may hold the pipes for ever.
    """
    assert process.stdout is not None and process.stderr is not None
    targets = {process.stdout.fileno(): 1, process.stderr.fileno(): 2}
    kept = bytearray()
    deadline = math.inf
    while targets:
        if deadline == math.inf and process.poll() is not None:
            deadline = time.monotonic() + _DRAIN_S
        last_round = time.monotonic() > deadline
        for source in select.select(list(targets), [], [], 0.1)[0]:
            block = os.read(source, 2**16)
            if not block:
                del targets[source]
                continue
            kept += block
            del kept[_KEPT_BYTES:-_KEPT_BYTES]
            _forward(block, targets[source])
        if last_round:
            break
    return kept.decode(errors="replace")


def _forward(block: bytes, descriptor: int) -> None:
    with contextlib.suppress(OSError):  # our reader has gone, which must not end the training
        while block:
            written = os.write(descriptor, block)
            block = block[written:]
