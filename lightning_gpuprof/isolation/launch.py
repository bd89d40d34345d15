"""The launcher's side: starts a command so that it can harm no file, and so that none of its processes stays.

The libraries' download and compile caches stay writable, or each trial would fill them anew. Where Linux has Landlock,
the kernel makes everything else read-only, also for the programs that do not see the view.
"""

import contextlib
import ctypes
import getpass
import os
import re
import stat
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.isolation import layout, shells
from lightning_gpuprof.launcher import signals

_KEEPER = str(Path(__file__).with_name("keeper.py"))
_OF_THE_SYSTEM = ("/dev", "/proc", "/sys")  # CUDA names its threads through /proc
_LONGEST_TMPDIR = 70  # multiprocessing adds 32 bytes for a socket, whose path may have 103 on any system
_DROPS_OUR_PATH = re.compile(
    r"\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)\S*|\b(?:unset|env -u) PYTHONPATH|\benv -i\b"
    r"|\bpython[\d.]*(?: -[bBdOPqsuv]+| -[WX] ?\S+)* -[bBdOPqsuv]*[EIS]\w*"
)

# The variables that locate the libraries' caches, each with its default. A default may use the earlier ones.
_CACHE_ROOTS = {
    "XDG_CACHE_HOME": "~/.cache",
    "HF_HOME": "{XDG_CACHE_HOME}/huggingface",
    "HUGGINGFACE_HUB_CACHE": "{HF_HOME}/hub",
    "TORCH_HOME": "{XDG_CACHE_HOME}/torch",
    "TRITON_HOME": "~",
}
_DOWNLOAD_CACHES = {
    "HF_HUB_CACHE": "{HUGGINGFACE_HUB_CACHE}",
    "HF_DATASETS_CACHE": "{HF_HOME}/datasets",
    "HF_MODULES_CACHE": "{HF_HOME}/modules",
    "HF_ASSETS_CACHE": "{HF_HOME}/assets",
    "HF_XET_CACHE": "{HF_HOME}/xet",
    "torch.hub": "{TORCH_HOME}/hub",  # which has no variable of its own
}
_COMPILE_CACHES = {
    "inductor_default": "{temporary}/torchinductor_{user}",  # its headers go there in any case
    "TORCHINDUCTOR_CACHE_DIR": "{inductor_default}",
    "TORCH_EXTENSIONS_DIR": "{XDG_CACHE_HOME}/torch_extensions",
    "PYTORCH_KERNEL_CACHE_PATH": "{XDG_CACHE_HOME}/torch/kernels",
    "TRITON_CACHE_DIR": "{TRITON_HOME}/.triton/cache",
    "CUDA_CACHE_PATH": "~/.nv/ComputeCache",
}

# From Linux's landlock.h and prctl.h.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # system calls, alike on every architecture
_ASK_FOR_VERSION = _PATH_BENEATH = 1
_SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVILEGES = 36, 38
_WRITE, _TRUNCATE = 1 << 1, 1 << 14
_CHANGE_NAMES = sum(1 << bit for bit in range(4, 14))  # to remove, make, link or rename a file of any kind
_FIRST_USABLE = 2  # the first version forbids every rename from one folder to another
_FIRST_WITH_TRUNCATE = 3

_libc = ctypes.CDLL(None, use_errno=True)


def check_command(command: Sequence[str], tool: str) -> None:
    """Refuse a command that would drop our ``sitecustomize`` from ``PYTHONPATH``, as it would then really train."""
    for line in [" ".join(command), *shells.lines_of_scripts(command)]:
        if found := _DROPS_OUR_PATH.search(line.partition("#")[0]):
            raise InputError(
                f"the script would train in earnest, as {found[0]!r} drops the PYTHONPATH by which {tool} stops it. "
                "Remove that, or add to the path, as in PYTHONPATH=src:$PYTHONPATH."
            )


@contextlib.contextmanager
def isolated(
    command: Sequence[str],
    variables: Mapping[str, str],
    folder: Path,
    *,
    output: int | IO[bytes],
    writable: Sequence[Path] = (),
) -> Iterator["subprocess.Popen[bytes]"]:
    """Run `command` inside the block. When that is left, each of its processes is gone, and has run no handler.

    Args:
        variables: Added to our own. They must put our start-up file on ``PYTHONPATH``.
        folder: A fresh one, which the caller deletes. The program may really write there, as in `writable`.
        output: Takes both of the program's streams.

    Yields:
        A process that ends when the command does, and with its code. Any signal sent through it kills the program.
    """
    folder = folder.resolve()
    environment = {**os.environ, **variables, layout.VARIABLE: str(folder), "PYTHONDONTWRITEBYTECODE": "1"}
    with signals.as_exits(), contextlib.ExitStack() as stack:
        with signals.held():  # the keeper inherits that, so that a signal to the whole job does not end it too early
            places = [folder, *(path.resolve() for path in writable), *_writable_caches(command, environment)]
            environment["TMPDIR"] = str(temporary := _temporary_folder(folder, stack))
            names = [str(stack.enter_context(_existing(place))) for place in (*places, temporary)]
            _lay_out(folder, names)
            descriptor = output if isinstance(output, int) else output.fileno()
            mps = environment.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
            with _landlock_rules([*names, *_OF_THE_SYSTEM, mps, f"/proc/self/fd/{descriptor}"]) as rules:
                if rules is None and (reason := shells.refusal(command)):
                    raise InputError(reason)
                keeper = _KeeperProcess(
                    [sys.executable, "-IS", _KEEPER, str(folder / layout.SHARED_MEMORY), *command],
                    env=environment | {layout.UNGUARDED: "1" if rules is None else ""},
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                    preexec_fn=lambda: _confine(rules),
                )
            stack.callback(keeper.kill)
        yield keeper


class _KeeperProcess(subprocess.Popen[bytes]):
    """The process that runs `keeper`. To the caller it stands for the whole isolated program."""

    def send_signal(self, _number: int) -> None:
        """Have it kill the program, and wait. Closing its input is not enough, as a fork of ours may hold that open."""
        with signals.held():
            if self.stdin is not None and not self.stdin.closed:
                with contextlib.suppress(BrokenPipeError), self.stdin:
                    self.stdin.write(b"\n")
            self.wait()


def _temporary_folder(folder: Path, stack: contextlib.ExitStack) -> Path:
    """The program's ``TMPDIR``. It moves to /tmp if its path would be too long for a socket."""
    temporary = folder / layout.TEMPORARY
    if len(os.fsencode(temporary)) > _LONGEST_TMPDIR:
        temporary.symlink_to(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)))
    return temporary.resolve()


@contextlib.contextmanager
def _existing(place: Path) -> Iterator[Path]:
    """Make a folder, as Landlock's rules can only name what exists. It is removed again if it stays empty."""
    missing = [each for each in (place, *place.parents) if not os.path.lexists(each)]
    with contextlib.suppress(OSError):
        place.mkdir(parents=True)
    try:
        yield place
    finally:
        with contextlib.suppress(OSError):
            for each in missing:
                each.rmdir()


def _lay_out(folder: Path, writable: Sequence[str]) -> None:
    """Create the files in the private folder that `view.FileView` reads."""
    (folder / layout.USERS_TEMPORARY).symlink_to(tempfile.gettempdir())
    (folder / layout.CHANGES).write_bytes(bytes(layout.CHANGES_BYTES))
    (folder / layout.WRITABLE).write_bytes(os.fsencode("\0".join(writable)))


# Caches


def _writable_caches(command: Sequence[str], environment: dict[str, str]) -> list[Path]:
    """The caches that stay writable. Inductor's is set in `environment`, as its default would move with TMPDIR."""
    found, protected = _cache_folders(environment), _users_folders(command)
    environment["TORCHINDUCTOR_CACHE_DIR"] = str(found["TORCHINDUCTOR_CACHE_DIR"])
    return [cache for cache in found.values() if not any(place.is_relative_to(cache) for place in protected)]


def _cache_folders(environment: Mapping[str, str]) -> dict[str, Path]:
    """Each cache's folder, by its variable."""
    known = {"temporary": environment.get("TMPDIR") or tempfile.gettempdir(), "user": _user_name()}
    for name, default in (_CACHE_ROOTS | _DOWNLOAD_CACHES | _COMPILE_CACHES).items():
        known[name] = os.path.expanduser(environment.get(name) or default.format_map(known))
    return {name: Path(os.path.realpath(known[name])) for name in _DOWNLOAD_CACHES | _COMPILE_CACHES}


def _user_name() -> str:
    """The user's name as Inductor writes it into the name of its cache."""
    try:
        return re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        return f"uid_{os.getuid()}"


def _users_folders(command: Sequence[str]) -> list[Path]:
    """The working folder, the home, the temporary folder and the script's. A cache that holds one is not writable."""
    scripts = [word for word in command if word.endswith((".py", ".sh"))]
    places = [".", os.path.expanduser("~"), "/tmp", tempfile.gettempdir(), *map(os.path.dirname, scripts)]
    return [Path(os.path.realpath(place)) for place in places]


# Landlock


def landlock_version() -> int:
    """The kernel's version of Landlock, or 0 if it has none or a container forbids it."""
    try:
        return _call_libc("syscall", _CREATE_RULESET, None, 0, _ASK_FOR_VERSION) if sys.platform == "linux" else 0
    except OSError:
        return 0


@contextlib.contextmanager
def _landlock_rules(writable: Iterable[str]) -> Iterator[int | None]:
    """Yield the descriptor of rules that make all other places read-only, or None without Landlock."""
    version = landlock_version()
    if version < _FIRST_USABLE:
        yield None
        return
    on_files = _WRITE | (_TRUNCATE if version >= _FIRST_WITH_TRUNCATE else 0)
    handled = struct.pack("=Q", on_files | _CHANGE_NAMES)
    rules = _call_libc("syscall", _CREATE_RULESET, handled, len(handled), 0)
    try:
        for path in writable:
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # it is not there, or it is a pipe
                stack.callback(os.close, place := os.open(path, os.O_PATH))
                rights = on_files | (_CHANGE_NAMES if stat.S_ISDIR(os.fstat(place).st_mode) else 0)
                _call_libc("syscall", _ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, place), 0)
        yield rules
    finally:
        os.close(rules)


def _confine(rules: int | None) -> None:
    """Run in the keeper before it starts: it adopts orphans, and the rules hold for all of its descendants."""
    if sys.platform == "linux":
        _call_libc("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if rules is not None:
        _call_libc("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
        _call_libc("syscall", _RESTRICT_SELF, rules, 0)


def _call_libc(function: str, *arguments: int | bytes | None) -> int:
    result: int = getattr(_libc, function)(
        *(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    )
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
