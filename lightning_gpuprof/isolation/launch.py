"""The launcher's side: starting a command so that it can harm no file, and so that none of its processes stays."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.isolation import caches, layout, linux, shells
from lightning_gpuprof.nsight import signals

_KEEPER = str(Path(__file__).with_name("keeper.py"))
_OF_THE_SYSTEM = ("/dev", "/proc", "/sys")  # CUDA names its threads through /proc
_LONGEST_TMPDIR = 70  # multiprocessing adds 32 bytes for a socket, whose path may have 103 on any system
_DROPS_OUR_PATH = re.compile(
    r"\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)\S*|\b(?:unset|env -u) PYTHONPATH|\benv -i\b"
    r"|\bpython[\d.]*(?: -[bBdOPqsuv]+| -[WX] ?\S+)* -[bBdOPqsuv]*[EIS]\w*"
)


def check_command(command: Sequence[str], tool: str) -> None:
    """A Python that does not get our start-up file would train in earnest."""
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
            places = [folder, *(path.resolve() for path in writable), *_caches(command, environment)]
            environment["TMPDIR"] = str(temporary := _temporary_folder(folder, stack))
            names = [str(stack.enter_context(_existing(place))) for place in (*places, temporary)]
            _lay_out(folder, names)
            descriptor = output if isinstance(output, int) else output.fileno()
            mps = environment.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
            with linux.read_only_but([*names, *_OF_THE_SYSTEM, mps, f"/proc/self/fd/{descriptor}"]) as rules:
                if rules is None and (reason := shells.refusal(command)):
                    raise InputError(reason)
                keeper = _Keeper(
                    [sys.executable, "-IS", _KEEPER, str(folder / layout.SHARED_MEMORY), *command],
                    env=environment | {layout.UNGUARDED: "1" if rules is None else ""},
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                    preexec_fn=lambda: linux.confine(rules),
                )
            stack.callback(keeper.kill)
        yield keeper


class _Keeper(subprocess.Popen[bytes]):
    def send_signal(self, _number: int) -> None:
        """Have it kill the program, and wait for that. A fork of ours may hold its input open, so it gets a byte."""
        with signals.held():
            if self.stdin is not None and not self.stdin.closed:
                with contextlib.suppress(BrokenPipeError), self.stdin:
                    self.stdin.write(b"\n")
            self.wait()


def _caches(command: Sequence[str], environment: dict[str, str]) -> list[Path]:
    """Those that stay writable. Inductor's is noted in `environment`, as its default would move with TMPDIR."""
    found, protected = caches.folders(environment), caches.users_folders(command)
    environment["TORCHINDUCTOR_CACHE_DIR"] = str(found["TORCHINDUCTOR_CACHE_DIR"])
    return [cache for cache in found.values() if not any(place.is_relative_to(cache) for place in protected)]


def _temporary_folder(folder: Path, stack: contextlib.ExitStack) -> Path:
    temporary = folder / layout.TEMPORARY
    if len(os.fsencode(temporary)) > _LONGEST_TMPDIR:
        temporary.symlink_to(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)))
    return temporary.resolve()


@contextlib.contextmanager
def _existing(place: Path) -> Iterator[Path]:
    """Landlock's rules can only name what exists. A folder that is made for them goes again if it stays empty."""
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
    (folder / layout.USERS_TEMPORARY).symlink_to(tempfile.gettempdir())
    (folder / layout.CHANGES).write_bytes(bytes(layout.CHANGES_BYTES))
    (folder / layout.WRITABLE).write_bytes(os.fsencode("\0".join(writable)))
