"""Telling the user's code from that of libraries, and finding the user's line in a stack."""

import functools
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import PurePath

from lightning_gpuprof.schema.records import encodable

OURS = __name__.partition(".")[0]
_PYTHON = "python"
_PLUMBING = (OURS, _PYTHON, "torch")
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
        return _PYTHON
    is_generated = filename.startswith("<eval_with_key>") or "torchinductor_" in filename
    return "torch" if is_generated else None


def calling_lines() -> Iterator[Line]:
    """The stack of this thread, the innermost line first."""
    frame = sys._getframe(1)
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back  # type: ignore[assignment]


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
