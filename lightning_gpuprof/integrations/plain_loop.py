"""`profile`, with which a plain PyTorch loop, Fabric or Accelerate marks its own steps."""

import contextlib
import functools
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lightning_gpuprof.capture.device import device_of
from lightning_gpuprof.capture.recording import RunInfo
from lightning_gpuprof.capture.session import Session
from lightning_gpuprof.capture.step.model_map import class_name
from lightning_gpuprof.capture.timers import check_timer
from lightning_gpuprof.config import Options
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.integrations import final_report, handover
from lightning_gpuprof.integrations.loggers import Loggers, LoopLoggers
from lightning_gpuprof.result import Profile
from lightning_gpuprof.selection import StepPlan

_CALLS_BETWEEN_STEPS = 32  # so many are checked for an evaluation; a teacher may run there in every step


def profile(
    model: torch.nn.Module, steps: int | str | Sequence[int] | None = None, *, first_step: int = 0, **options: Any
) -> "LoopProfiler":
    """Profile a plain loop or Fabric. Backward and the optimizer are recognised unprompted.

    Example::

        with profile(model, steps="10-12") as prof:
            for batch in loader:
                with prof.step():
                    ...
        prof.result

    The options are `GPUProfiler`'s. ``dirpath`` defaults to ``gpuprof`` in the working directory, ``stages`` only
    labels the run, and ``first_step`` is the number of the first batch after a resume.
    """
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"profile takes the model first, a torch.nn.Module, not {type(model).__name__}.")
    if not isinstance(first_step, int) or first_step < 0:
        raise InputError(f"first_step={first_step!r} is not valid. Give a whole number, 0 or more.")
    return LoopProfiler(model, Options().updated({"steps": steps, **options}).with_environment(), first_step)


class LoopProfiler:
    """The context manager that `profile` returns.

    Attributes:
        result: The profile, once the ``with`` block has ended; None if nothing was recorded.
    """

    def __init__(self, model: torch.nn.Module, options: Options, first_step: int) -> None:
        self.result: Profile | None = None
        self._model, self._options, self._first_step = weakref.ref(model), options, first_step
        self._kept_until_entered: torch.nn.Module | None = model
        self._loggers = Loggers()
        self._step = _StepContext()

    def __reduce__(self) -> tuple[Any, ...]:
        """An object that holds us may be pickled, as for a loader's workers. Its copy records nothing."""
        return LoopProfiler, (torch.nn.Module(), Options(enabled=False), self._first_step)

    def __enter__(self) -> "LoopProfiler":
        model, self._kept_until_entered = self._model(), None
        if model is None:
            raise InputError("this profiler's model has been deleted. Call profile(model) for the new one.")
        self.result = None
        if self._options.enabled:
            check_timer(self._options.timer, device_of(model))
            handover.take_over()
            self._step.session = self._start(model)
        self._step.may_begin = True
        return self

    def _start(self, model: torch.nn.Module) -> "_LoopSession":
        options = self._options
        session = _LoopSession(options, options.stages[0])
        self._loggers = LoopLoggers(session, model, self._conclude)
        run = RunInfo(
            model=model,
            device=lambda: device_of(model),
            name=options.name or class_name(model),
            root=options.dirpath or Path("gpuprof").absolute(),
            plan=StepPlan(first_step=self._first_step),
            on_trend=functools.partial(final_report.log_trend, self._loggers),
            conclude=self._conclude,
        )
        session.start(run)
        return session

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._step.may_begin = False
        self._conclude(error)

    def _conclude(self, error: BaseException | None = None) -> None:
        session, self._step.session = self._step.session, None
        if session is not None:
            self.result = final_report.conclude(session, self._loggers, error) or final_report.open_run(session)

    def step(self) -> "_StepContext":
        """Wrap one batch: its forward, its backward and any optimizer step."""
        return self._step


class _LoopSession(Session):
    """Also notices evaluation: a call between two steps begins one if the model has been put into ``eval()``."""

    _was_training = False

    def leave_step(self, error: BaseException | None) -> None:
        self.end_step(error=error)
        if self.is_running:
            self._was_training = self._run.model.training
            self.observer.expect_calls(_CALLS_BETWEEN_STEPS)

    def calling_between_steps(self) -> None:
        if self._was_training and not self._run.model.training:
            self.activity, self.observer.usual_feed, self.observer.calls_left = "evaluation", None, 0


class _StepContext(contextlib.ContextDecorator):
    """What ``prof.step()`` returns. One object serves all steps, which keeps them cheap."""

    session: _LoopSession | None = None
    may_begin = False

    def __enter__(self) -> None:
        if not self.may_begin:
            raise InputError("use 'with prof.step():' once for each batch, inside 'with profile(model) as prof:'.")
        self.may_begin = False
        if self.session is not None:
            self.session.begin_step()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.may_begin = True
        if self.session is not None:
            self.session.leave_step(error)
