"""A session for a loop that says only where its steps begin and end."""

from pathlib import Path

import torch

from lightning_gpuprof.capture.device import device_of
from lightning_gpuprof.capture.faults import warn_stopped
from lightning_gpuprof.capture.ranks import Ranks
from lightning_gpuprof.capture.run_info import RunInfo
from lightning_gpuprof.capture.session import Session
from lightning_gpuprof.capture.step.model_map import class_name
from lightning_gpuprof.capture.timers.choice import check_timer
from lightning_gpuprof.config import Options
from lightning_gpuprof.integrations import final_report
from lightning_gpuprof.result import Profile
from lightning_gpuprof.selection import Plan


class StepCounter:
    """Numbers the steps of a plain loop or the Hugging Face Trainer, and hands them to a session."""

    def __init__(self, model: torch.nn.Module, options: Options) -> None:
        self.result: Profile | None = None
        self._model, self._options = model, options
        self._session: Session | None = None
        self._step = 0

    def start(self, plan: Plan, folder: Path, precision: str | None = None) -> None:
        options, model = self._options, self._model
        self.result, self._step = None, plan.first_step
        if not options.enabled:
            return
        check_timer(options.timer, device_of(model))
        stage = options.stages[0]
        try:
            run = RunInfo(
                model=model,
                device=lambda: device_of(model),  # it may move before the first window
                name=options.name or class_name(model),
                root=options.dirpath or folder.absolute() / "gpuprof",
                precision=precision,
                plan=plan,
            )
            self._session = Session(options, _ranks(stage), stage)
            self._session.start(run)
        except Exception as error:
            warn_stopped(error)

    def begin_step(self) -> None:
        if self._session is not None and self._session.watches(self._step):
            self._session.begin_step(self._step)

    def end_step(self, error: BaseException | None = None) -> None:
        """The user may catch `error` and go on with the next batch."""
        session, step = self._session, self._step
        self._step += 1
        if session is not None and session.watches(step):
            if error is None:
                session.end_step(step)
            else:
                session.abandon_step(cut=True, error=error)

    def between_steps(self) -> None:
        """What has run since the last step, such as evaluation, belongs to none."""
        if self._session is not None:
            self._session.abandon_step()
            self._session.resume()

    def finish(self, error: BaseException | None = None) -> None:
        session, self._session = self._session, None
        if session is not None and (outcome := session.finish(error)) is not None:
            reported = final_report.conclude(outcome, None, interrupted=error is not None)
            self.result = reported or final_report.open_run(outcome.folder)


def _ranks(stage: str) -> Ranks:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return Ranks(distributed.get_rank(), distributed.get_world_size(), stage)
    return Ranks(0, 1, stage)
