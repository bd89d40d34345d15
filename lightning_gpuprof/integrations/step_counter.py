"""A session for a loop that says only where its steps begin and end."""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from lightning_gpuprof.capture.compile_events import CompileEvents
from lightning_gpuprof.capture.device import device_of
from lightning_gpuprof.capture.faults import warn_stopped
from lightning_gpuprof.capture.ranks import Ranks
from lightning_gpuprof.capture.run_info import RunInfo
from lightning_gpuprof.capture.session import Outcome, Session
from lightning_gpuprof.capture.step.model_map import class_name
from lightning_gpuprof.capture.timers.choice import check_timer
from lightning_gpuprof.config import Options
from lightning_gpuprof.formats import run_status
from lightning_gpuprof.integrations import final_report
from lightning_gpuprof.result import Profile
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.selection import Plan


@dataclass(frozen=True, kw_only=True)
class LoopInfo:
    """What is known of a loop as it starts."""

    plan: Plan
    folder: Path = Path()  # holds ``gpuprof``, unless ``dirpath`` is set
    name: str | None = None  # by default the model's class
    precision: str | None = None
    device: Callable[[], torch.device] | None = None  # by default the model's
    steps_adjoin: bool = False  # each step lasts until the next one begins
    compile_events: CompileEvents | None = None  # from the loop's beginning, if steps have run already
    log: Callable[[dict[str, float], int], None] | None = None  # gets named figures, and the number of the next step


class StepCounter:
    """Numbers the steps of a plain loop or the Hugging Face Trainer, and hands them to a session.

    Attributes:
        has_recorded: Whether a recorded step has ended.
    """

    def __init__(self, options: Options) -> None:
        self.result: Profile | None = None
        self.has_recorded = False
        self._options = options
        self._loop = LoopInfo(plan=Plan())
        self._session: Session | None = None
        self._outcome: Outcome | None = None
        self._step = 0

    def start(self, model: torch.nn.Module, loop: LoopInfo) -> None:
        options = self._options
        self.result, self._loop, self._step = None, loop, loop.plan.first_step
        if not options.enabled:
            return
        check_timer(options.timer, device_of(model))
        stage = options.stages[0]
        try:
            run = RunInfo(
                model=model,
                device=loop.device or (lambda: device_of(model)),  # it may move before the first window
                name=options.name or loop.name or class_name(model),
                root=options.dirpath or loop.folder.absolute() / "gpuprof",
                precision=loop.precision,
                plan=loop.plan,
                steps_adjoin=loop.steps_adjoin,
                on_trend=loop.log and (lambda recent, overall: self._log(final_report.trend(recent, overall))),
            )
            self._session = Session(options, _ranks(stage), stage, loop.compile_events)
            self._session.start(run)
            run_status.note_run(self._session.folder)
        except Exception as error:
            warn_stopped(error)

    def _log(self, values: dict[str, float]) -> None:
        if self._loop.log is not None:
            self._loop.log({f"gpuprof/{name}": value for name, value in values.items()}, self._step)

    @property
    def is_at_first_step(self) -> bool:
        return self._step == self._loop.plan.first_step

    @property
    def records_step(self) -> bool:
        """Whether the step that comes next is to be recorded."""
        return self._session is not None and self._session.records(self._step)

    @property
    def is_recording(self) -> bool:
        return self._session is not None and self._session.is_recording

    @property
    def has_more(self) -> bool:
        """Whether any later step is to be timed or recorded."""
        return self._session is not None and self._session.watches(sys.maxsize)

    def begin_step(self) -> None:
        if self._session is not None and self._session.watches(self._step):
            self._session.begin_step(self._step)

    def end_step(self, error: BaseException | None = None) -> None:
        """The user may catch `error` and go on with the next batch."""
        session, step = self._session, self._step
        self._step += 1
        if session is not None and session.watches(step):
            if error is None:
                self.has_recorded |= session.is_recording
                session.end_step(step)
            else:
                session.abandon_step(cut=True, error=error)

    def add_note(self, note: Note) -> None:
        if self._session is not None:
            self._session.add_note(note)

    def between_steps(self) -> None:
        """What has run since the last step, such as evaluation, belongs to none."""
        if self._session is not None:
            self._session.abandon_step()
            self._session.resume()

    def stop(self, error: BaseException | None = None) -> None:
        """End the session and let go of the model. `finish` reports it."""
        session, self._session = self._session, None
        if session is not None:
            self._outcome = session.finish(error)

    def discard(self) -> None:
        """End the session without a word."""
        self.between_steps()
        self.stop(GeneratorExit())  # after an error, steps that were never reached are no news
        self._outcome = None

    def finish(self, error: BaseException | None = None) -> None:
        self.stop(error)
        outcome, self._outcome = self._outcome, None
        if outcome is not None:
            self.result = final_report.conclude(outcome, self._log, interrupted=error is not None)
            if self.result is None:
                with contextlib.suppress(Exception):  # rank 0 has warned of a run that does not open
                    self.result = final_report.open_run(outcome.folder)


def _ranks(stage: str) -> Ranks:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return Ranks(distributed.get_rank(), distributed.get_world_size(), stage)
    return Ranks(0, 1, stage)
