"""Telling the user's code from that of libraries, and finding the user's line in a stack."""

import functools
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import FrameType

from lightning_gpuprof.schema.diagnosis import Caller
from lightning_gpuprof.schema.records import encodable

OURS = __name__.partition(".")[0]
PYTHON = "python"
_PLUMBING = (OURS, PYTHON, "torch")
_RUNS_TRAINING = re.compile(r"torch\.(nn\.(modules|parallel)|optim|amp|autograd|distributed)|.*\.trainer\b")
_INSTALLED = ("site-packages", "dist-packages")
_PACKAGE_FOLDER = PurePath(__file__).parents[1]

Line = tuple[str, int]


@functools.lru_cache(maxsize=4096)
def library_of(filename: str) -> str | None:
    """The installed package that a file belongs to; None for the user's own."""
    path = PurePath(filename)
    for folder, package in zip(path.parts, path.parts[1:], strict=False):
        if folder in _INSTALLED:
            return package.removesuffix(".py")
    if path.is_relative_to(_PACKAGE_FOLDER):
        return OURS
    if path.is_relative_to(sysconfig.get_path("stdlib")) or filename.startswith("<frozen "):
        return PYTHON
    is_generated = filename.startswith("<eval_with_key>") or "torchinductor_" in filename
    return "torch" if is_generated else None


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """A stack, the innermost frame first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def calling_lines() -> Iterator[Line]:
    """The stack of this thread, the innermost line first."""
    return ((frame.f_code.co_filename, frame.f_lineno) for frame in frames_from(sys._getframe(1)))


def caller_in(frames: Iterable[FrameType]) -> Caller:
    """`frames` are a stack, the innermost first. Most of torch only carries out the line that calls it."""
    function, called, runs_training = "", "", False
    for frame in frames:
        code = frame.f_code
        library = library_of(code.co_filename)
        if library is None:
            return Caller(encodable(f"{code.co_filename}:{frame.f_lineno}"), called if runs_training else "", function)
        module = str(frame.f_globals.get("__name__"))
        is_of_training = _RUNS_TRAINING.match(module) is not None
        runs_training |= is_of_training
        if is_of_training or library not in _PLUMBING:
            if not function and code.co_name.isidentifier():  # a comprehension says less than the function around it
                function = f"{module}.{code.co_name}"
            called = library if library != "torch" or not called else called
    return Caller(None, called, function)


def users_line(lines: Iterable[Line]) -> tuple[str | None, str]:
    """The first of these lines that is the user's, as ``file:line``, and the first library before it, if any."""
    called = ""
    for filename, number in lines:
        library = library_of(filename)
        if library is None:
            return encodable(f"{filename}:{number}"), called
        if not called and library not in _PLUMBING:
            called = library
    return None, called
