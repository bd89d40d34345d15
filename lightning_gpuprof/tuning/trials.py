"""Runs trials of a command one after the other, and tells how each one ended."""

import contextlib
import re
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import Popen
from typing import NamedTuple, Protocol

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.isolation.launch import isolated
from lightning_gpuprof.launcher import run_program, run_status
from lightning_gpuprof.reports.text.cells import shorten
from lightning_gpuprof.schema.trial import Failure, Measurement, Request
from lightning_gpuprof.units import duration, plural

_POLL_S = 0.02
# A trial hangs once it has gone without a step for so many times the longest such wait so far, and a little more.
_PATIENCE_RATIO, _LEAST_PATIENCE_S = 3, 20.0
_FIRST_PATIENCE_S = 1800.0  # with nothing to go by; the first start may download a model
_OTHER_RANKS_S = 8.0  # the wait for the other ranks' measurements, which come at the same step
_TAIL_BYTES, _LINES_SHOWN, _LONGEST_REASON = 2**16, 30, 300
_RANK = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)  # torch puts it before each line of a traceback
# The line that ends a traceback, or one that reads like it.
_ERROR_LINE = re.compile(r"^(?:Traceback .*\n(?: .*\n)+|(?=[\w.]*Error: ))(.+)", re.MULTILINE)
_ERRORS_OF_BYSTANDERS = (
    "ChildFailedError",
    "CalledProcessError",
    "SignalException",
    "Connection closed",
    "Connection reset",
)
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|MemoryError|out of memory|can't allocate memory|ALLOC_FAILED")
_ALLOCATORS_DETAILS = " Of the allocated memory"
_DENIED = (
    ". In a trial, only a Python that keeps the PYTHONPATH which it is given may write files. Leave out the shell's "
    "own writes, and add to that path, as in PYTHONPATH=src:$PYTHONPATH."
)
_NO_TRAINING = (
    "it ended without training. Training is a Lightning or Hugging Face Trainer, or a loop that calls a "
    "torch.nn.Module and then backward()."
)
_ENDED_EARLY = "its training ended before it could be measured, as with fast_dev_run."
# These override the options of a script's own profiler.
_OPTIONS = {"steps": None, "every": None, "ranks": None, "stages": "fit", "keep_trace": False, "trace_workers": False}


class TrialProgress(Protocol):
    """Shows the user how the trials are going."""

    def announce(self, message: str) -> None: ...

    def running(self, label: str, steps: int) -> None: ...

    def finished(self, label: str, outcome: str) -> None: ...


@dataclass
class TrialOutcome:
    """How a trial ended: with a measurement from each rank, or else with a failure."""

    ranks: list[Measurement] = field(default_factory=list)
    failure: Failure | None = None
    wall_s: float = 0.0
    flags: set[str] = field(default_factory=set)
    profile: Path | None = None  # it lasts as long as the `Trials`
    output: str = ""  # after a failure, the end of what the script printed


class Trials:
    """Runs the trials of one command. Use it in a ``with`` block, at whose end their profiles are deleted."""

    def __init__(self, command: Sequence[str], progress: TrialProgress) -> None:
        self.progress = progress
        self._command = command
        self._longest_wait_s: float | None = None
        self._profiles = tempfile.TemporaryDirectory(prefix="lightning-gpuprof-", ignore_cleanup_errors=True)

    def __enter__(self) -> "Trials":
        return self

    def __exit__(self, *_: object) -> None:
        self._profiles.cleanup()

    def run(self, label: str, request: Request, extra_patience_s: float = 0) -> TrialOutcome:
        """Run one trial to its end. `extra_patience_s` lets it wait longer for a step, as when it compiles."""
        patience_s = _FIRST_PATIENCE_S
        if self._longest_wait_s is not None:
            patience_s = _LEAST_PATIENCE_S + _PATIENCE_RATIO * self._longest_wait_s + extra_patience_s
        profiles = Path(tempfile.mkdtemp(dir=self._profiles.name))
        with self._started(request, profiles) as (process, folder):
            monitor = _TrialMonitor(process, folder, lambda steps: self.progress.running(label, steps))
            outcome = monitor.until_the_end(patience_s)
        outcome.profile = profiles
        if outcome.failure is None and not extra_patience_s:
            self._longest_wait_s = max(self._longest_wait_s or 0, monitor.longest_wait_s)
        if outcome.failure is None:
            self.progress.finished(label, f"{plural(outcome.ranks[0].steps, 'step')} in {duration(outcome.wall_s)}")
        else:
            self.progress.finished(label, "stopped" if outcome.failure.is_refusal else "failed")
        return outcome

    def require(self, outcome: TrialOutcome) -> None:
        """Raise if a trial that all others depend on has failed, after showing the end of the script's output."""
        if outcome.failure is None:
            return
        for line in [line for line in outcome.output.splitlines() if line.strip()][-_LINES_SHOWN:]:
            self.progress.announce(f"| {line}")
        lead = "" if outcome.failure.is_refusal else "cannot try the script, as "
        raise InputError(lead + outcome.failure.message)

    @contextlib.contextmanager
    def _started(self, request: Request, profiles: Path) -> Iterator[tuple["Popen[bytes]", Path]]:
        with tempfile.TemporaryDirectory(prefix="lightning-gpuprof-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            options = run_program.option_keys(dirpath=str(profiles)) | _OPTIONS
            variables = run_program.switched_on(options) | run_status.trial_variables(folder, request)
            with (
                (folder / "output").open("ab") as output,
                isolated(self._command, variables, folder, output=output, writable=[profiles]) as process,
            ):
                yield process, folder


class TriedMethods(NamedTuple):
    """The profile of each method that trained, the reason for each that did not, and the length of a trial."""

    profiles: dict[str, Path]  # by method; they last as long as the `Trials`
    failures: dict[str, str]
    steps: int


def try_methods(trials: Trials, names: list[str], steps: int | None) -> TriedMethods:
    """Run a trial of each fine-tuning method. Without `steps`, the first that trains decides how long all do."""
    trials.progress.announce(f"There will be {len(names)} trials, one for each method: {', '.join(names)}.")
    profiles: dict[str, Path] = {}
    failed = {}
    for number, name in enumerate(names, start=1):
        request = Request(steps=steps, records=True, method=name, later_methods=names[number:])
        outcome = trials.run(f"trial {number} of {len(names)}, {name}", request)
        if outcome.failure is not None and outcome.failure.is_refusal:
            raise InputError(outcome.failure.message)
        if outcome.failure is not None:
            failed[name] = outcome
            continue
        if not profiles:
            steps = outcome.ranks[0].steps
        assert outcome.profile is not None
        if not any(outcome.profile.glob("*/*")):
            raise InputError(
                f"the script trained for {plural(outcome.ranks[0].steps, 'step')}, too few to profile. Train longer."
            )
        profiles[name] = outcome.profile
    if not profiles:
        trials.require(failed[names[0]])
    failures = {name: sentence(outcome.failure.message) for name, outcome in failed.items() if outcome.failure}
    return TriedMethods(profiles, failures, steps or 0)


def sentence(message: str) -> str:
    """Capitalize a failure's message, so that it can stand by itself."""
    return message[:1].upper() + message[1:]


class _TrialMonitor:
    """Polls one running trial, until it has sent its result, has ended or hangs.

    Attributes:
        longest_wait_s: The longest time that it took to its first step, or from one step to the next.
    """

    def __init__(self, process: "Popen[bytes]", folder: Path, show: Callable[[int], None]) -> None:
        self.longest_wait_s = 0.0
        self._process, self._folder, self._show = process, folder, show
        self._steps = 0
        self._began = self._last_step = time.monotonic()

    def until_the_end(self, patience_s: float) -> TrialOutcome:
        self._show(0)
        first_answer = None
        while True:
            has_ended, now = self._process.poll() is not None or run_status.was_stopped(self._folder), time.monotonic()
            answers = run_status.trial_outcomes(self._folder)
            ranks = [answer for answer in answers if isinstance(answer, Measurement)]
            if failure := next((answer for answer in answers if isinstance(answer, Failure)), None):
                return TrialOutcome(failure=failure)
            self._note_progress(now)
            if ranks:
                first_answer = first_answer or now
                if len(ranks) >= ranks[0].world_size or has_ended or now > first_answer + _OTHER_RANKS_S:
                    return TrialOutcome(ranks, wall_s=first_answer - self._began, flags=run_status.flags(self._folder))
            elif has_ended or now - self._last_step > patience_s:
                output = self._end_of_output()
                return TrialOutcome(failure=self._failure(output, has_ended, now), output=output)
            time.sleep(_POLL_S)

    def _note_progress(self, now: float) -> None:
        if (steps := run_status.progress(self._folder)) != self._steps:
            self.longest_wait_s = max(self.longest_wait_s, now - self._last_step)
            self._steps, self._last_step = steps, now
            self._show(steps)

    def _end_of_output(self) -> str:
        path = self._folder / "output"
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            return file.read().decode(errors="replace").replace("\r", "\n")

    def _failure(self, output: str, has_ended: bool, now: float) -> Failure:
        """Work out from the exit code and the output why the trial sent no result."""
        if fault := run_status.fault(self._folder):
            return Failure(f"{fault}. Install this release of lightning-gpuprof for that Python.", is_refusal=True)
        when = "in training" if self._steps else "before a step had ended"
        if not has_ended:
            return Failure(f"it hung {when}, and was stopped after {duration(now - self._last_step)}.")
        code, error = run_program.exit_code(self._process), _last_error(output)
        if code == 0 and not error:
            return Failure(_ENDED_EARLY if self._steps else _NO_TRAINING)
        if error and _OUT_OF_MEMORY.search(error):
            return Failure(f"it ran out of memory: {error.partition(_ALLOCATORS_DETAILS)[0]}")
        denied = _DENIED if "Permission denied" in (error or output[-_LONGEST_REASON:]) else ""
        if error:
            return Failure(f"it failed with {error}{denied}")
        if code == 128 + signal.SIGKILL:
            return Failure(f"it was killed {when}, as happens when the host runs out of memory.")
        last_line = output.strip().rpartition("\n")[2]
        printed = f", and last printed: {_short(last_line)}" if last_line else "."
        return Failure(f"it ended with code {code} {when}{printed}{denied}")


def _last_error(output: str) -> str:
    """The last error in the output. The script's own goes before that of a launcher or a rank that only noticed it."""
    errors = [line.strip() for line in _ERROR_LINE.findall(_RANK.sub("", output))]
    own = [line for line in errors if not any(words in line for words in _ERRORS_OF_BYSTANDERS)] or errors
    return _short(own[-1].removeprefix("__main__.")) if own else ""  # Python 3.10 names the script's module


def _short(line: str) -> str:
    return shorten(line, _LONGEST_REASON, keep_start=True)
