"""Ending the program once its figures are in, for ``run --stop`` and for the trials that build on it."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from pathlib import Path
from typing import NoReturn, Protocol

from lightning_gpuprof.analysis.totals.steady_steps import ENOUGH_STEPS
from lightning_gpuprof.capture.history import RunHistory
from lightning_gpuprof.capture.ranks import Ranks
from lightning_gpuprof.capture.recording import RunInfo
from lightning_gpuprof.capture.step_stats import StepStats
from lightning_gpuprof.launcher import run_status

_WANTED_STEPS, _LONGEST_WAIT_NS = 100, 30e9
_GRACE_S = 10.0  # for the program's own clean-up


class Trial(Protocol):
    """What takes a session's steps in place of its report, under ``tune`` and ``compare --methods``."""

    steps: int | None  # how many to train for; None stops as ``run --stop`` does
    records: bool  # whether the selected steps are recorded

    def begin(self, run: RunInfo) -> RunInfo:
        """Return the run as the trial cuts it short."""

    def add(self, stats: StepStats) -> None:
        """Take a step that has ended."""

    def end(self, history: RunHistory, ranks: Ranks, saved_in: Path | None, is_cut_short: bool) -> None:
        """Hand in the measurement and end the program, unless there was no step."""

    def fail(self, error: Exception) -> NoReturn:
        """End the program after a fault has ended the session, as nothing else would stop the training."""


trial: Trial | None = None  # set as a trial's process starts


def steps_to_go(step_ns: float | None, prefetched: int, cycle: int) -> int:
    """How many steps after the window give steady figures, past the queued batches and the cycle that it spoilt."""
    fewest = max(ENOUGH_STEPS, 2 * prefetched, 2 * cycle)
    affordable = round(_LONGEST_WAIT_NS / step_ns) if step_ns else _WANTED_STEPS
    return prefetched + 2 * cycle + max(fewest, min(_WANTED_STEPS, affordable))


class Stop:
    """Decides after which step the program ends. That is the same on all ranks, or some would wait for the others."""

    def __init__(self, ranks: Ranks, last_step: int | None = None) -> None:
        self._ranks = ranks
        self._last_step = None if last_step is None else str(last_step)

    def is_reached(self, step: int, steps_to_go: int | None) -> bool:
        """Whether the program ends after this step. `steps_to_go` is None until this rank knows it."""
        if self._last_step is None and steps_to_go is None:
            self._last_step = self._ranks.agreed("stop")
        elif self._last_step is None:
            self._last_step = self._ranks.agree("stop", str(step + (steps_to_go or 0)))
        return self._last_step is not None and step >= int(self._last_step)


def end_program(rank: int) -> NoReturn:
    """End as by ``sys.exit(0)``. Nothing after the loop may run, as it would save a model that is half trained."""
    run_status.note_stop()
    parent = multiprocessing.parent_process()
    if parent is not None and parent.pid is not None and rank == 0:
        os.kill(parent.pid, signal.SIGTERM)  # it would go on with the script, or wait for our results
    if threading.current_thread() is not threading.main_thread():
        _exit_now()
    deadline = threading.Timer(_GRACE_S, _exit_now)  # the script may catch the exit, or leave threads running
    deadline.daemon = True
    deadline.start()
    raise SystemExit(0)


def _exit_now() -> NoReturn:
    for child in multiprocessing.active_children():
        child.terminate()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(0)
