"""Telling the user's code from that of libraries, and finding the user's line in a stack.

`Sampler` does that again and again from another thread, to learn which line keeps the GPU waiting.
"""

import contextlib
import functools
import re
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain, repeat, starmap, takewhile
from operator import attrgetter, methodcaller
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any, NamedTuple

from lightning_gpuprof.garbage_collector import garbage_collection_paused
from lightning_gpuprof.schema.diagnosis import OUR_WORK, Caller
from lightning_gpuprof.schema.records import encodable

OURS = __name__.partition(".")[0]
PYTHON = "python"
_PLUMBING = (OURS, PYTHON, "torch")
_RUNS_TRAINING = re.compile(r"torch\.(nn\.(modules|parallel)|optim|amp|autograd|distributed)|.*\.trainer\b")
_INSTALLED = ("site-packages", "dist-packages")
_PACKAGE_FOLDER = PurePath(__file__).parents[1]

Line = tuple[str, int]

_INTERVAL_S = 2e-3
_SWITCH_INTERVAL_S = 1e-3
_LONGEST_NS = 60 * 10**9  # a sampler gives up after this, as no further step may ever come to stop it


class FrameCopy(NamedTuple):
    """Where a frame was, without its local variables."""

    f_code: CodeType
    f_lineno: int
    f_globals: dict[str, Any]


@functools.lru_cache(maxsize=4096)
def library_of(filename: str) -> str | None:
    """The installed package that a file belongs to; None for a file of the user's own."""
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
    """The stack from this frame outwards."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def calling_lines() -> Iterator[Line]:
    """The stack of this thread, the innermost line first."""
    return ((frame.f_code.co_filename, frame.f_lineno) for frame in frames_from(sys._getframe(1)))


def caller_in(frames: Iterable[FrameType | FrameCopy]) -> Caller:
    """The user's line in a stack, innermost frame first, with the library function that it was running.

    Most of torch only carries out the line that calls it, and so is not named.
    """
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


class Sampler:
    """Samples the calling thread's stack from a thread of its own, from now until `stop`. Times are on Kineto's clock.

    torch's own stack recording would slow every Python call, and a signal would reach only the main thread. A call that
    holds the interpreter's lock, as ``gc.collect()`` does, delays the next sample until it returns. The stack then
    still shows its line, so each sample stands for all the time since the one before.
    """

    def __init__(self, read: Callable[[list[FrameCopy]], Caller]) -> None:
        self._read, self._followed = read, threading.get_ident()
        self._stretches: list[tuple[int, int, Caller]] = []
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"{OURS} sampler", daemon=True)
        self._thread.start()

    def stop(self) -> list[tuple[int, int, Caller]]:
        """Return each sample's start, end and caller. Calling it again returns the same."""
        self._stopping.set()
        self._thread.join()
        return self._stretches

    def _run(self) -> None:
        stretches = self._stretches
        start = since = time.time_ns()
        with contextlib.suppress(Exception), _switching_often():  # after a fault, gaps go without their lines
            while not self._stopping.wait(_INTERVAL_S) and since - start < _LONGEST_NS:
                # A collection would free the loop's tensors on this thread, and can deadlock Python before 3.11.9.
                with garbage_collection_paused():
                    now, caller = time.time_ns(), self._look()
                stretches.append((since, now, caller))
                since = now

    def _look(self) -> Caller:
        """Take one sample.

        While the loop waits in backward, the user's hooks and functions run on autograd's thread.
        """
        loop = _stack_of(self._followed)
        if loop[0].f_globals.get("__name__", "").startswith("torch.autograd"):
            others = set(chain.from_iterable(_frames_by_thread()))
            others -= {self._followed, threading.get_ident(), threading.main_thread().ident}
            for stack in map(_stack_of, others):
                is_autograds = stack and stack[-1].f_globals.get("__name__") != "threading"
                if is_autograds and (caller := self._read(stack)).source is not None:
                    return caller
        return self._read(loop)


def _stack_of(thread: int) -> list[FrameCopy]:
    """Copy another thread's stack, innermost frame first. It is empty if that thread runs no Python.

    If a function returned while we held its frame, its tensors would be freed on this thread, where Kineto does not see
    it, and the peak would be too high. So only built-in iterators touch the frames: Python switches no thread in those.
    """
    innermost = map(methodcaller("get", thread), _frames_by_thread())
    # This is the loop ``while frame: frame = frame.f_back``.
    frames = takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))
    copies = list(map(attrgetter(*FrameCopy._fields), frames))
    return [FrameCopy(*fields) for fields in copies]


def _frames_by_thread() -> Iterator[dict[int, FrameType]]:
    """Yield ``sys._current_frames()`` once, and call it only then."""
    return starmap(sys._current_frames, [()])


@contextlib.contextmanager
def _switching_often() -> Iterator[None]:
    """Have Python switch threads more often. At its usual 5 ms, a short loop's sample would land on the next line."""
    usual_s = sys.getswitchinterval()
    sys.setswitchinterval(min(usual_s, _SWITCH_INTERVAL_S))
    try:
        yield
    finally:
        if sys.getswitchinterval() == _SWITCH_INTERVAL_S:  # or the user has set their own meanwhile
            sys.setswitchinterval(usual_s)


def caller_unless_ours(stack: list[FrameCopy]) -> Caller:
    """As `caller_in`, but `OUR_WORK` if the innermost frame is ours. Those further out are only our wrappers."""
    owners = (library_of(outer.f_code.co_filename) for outer in stack)
    is_ours = next((owner for owner in owners if owner != PYTHON), None) == OURS
    return OUR_WORK if is_ours else caller_in(stack)
