"""Profiling a plain PyTorch loop, or Fabric."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from lightning_gpuprof.capture.loader_workers import watch_workers
from lightning_gpuprof.capture.ranks import Peers
from lightning_gpuprof.capture.session import Session, Setting, warn_stopped
from lightning_gpuprof.capture.step.model_map import class_name
from lightning_gpuprof.capture.timers.choice import check_timer
from lightning_gpuprof.config import Options, suggests_options
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.integrations import final_report
from lightning_gpuprof.result import Profile
from lightning_gpuprof.selection import Plan
from lightning_gpuprof.torch_internals import private

_updates_seen = 0


def _count_update(*_: Any) -> None:
    global _updates_seen
    if not torch.compiler.is_compiling():
        _updates_seen += 1


private.never_compile([_count_update])


class Loop:
    """A session for a loop that says only where its steps begin and end."""

    def __init__(self, model: torch.nn.Module, options: Options) -> None:
        self.result: Profile | None = None
        self._model, self._options = model, options
        self._session: Session | None = None
        self._step = 0
        self._watching = contextlib.ExitStack()
        self._installed = contextlib.ExitStack()
        self._updates_before = 0

    def start(self, plan: Plan, folder: Path, precision: str | None = None) -> None:
        options, model = self._options, self._model
        self.result, self._step = None, plan.first_step
        if not options.enabled:
            return
        device = _device_of(model)
        check_timer(options.timer, device.type)
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank, world_size = (torch.distributed.get_rank(), torch.distributed.get_world_size()) if distributed else (0, 1)
        stage = options.stages[0]
        try:
            setting = Setting(
                model=model,
                device=device,
                name=options.name or class_name(model),
                root=options.dirpath or folder.absolute() / "gpuprof",
                peers=Peers(rank, world_size, stage),
                stage=stage,
                precision=precision,
                plan=plan,
                workers=self._installed.enter_context(watch_workers(options.trace_workers)),
            )
            self._session = Session(options, setting)
        except Exception as error:
            warn_stopped(error)

    def begin_step(self) -> None:
        session = self._session
        if session is not None and self._step >= session.wake:
            if session.journal is None:  # the model may have moved since `start`
                session.move_to(_device_of(self._model))
            self._updates_before = _updates_seen
            self._watching.enter_context(private.optimizer_hooks(None, _count_update))
            if self._step >= session.next_selected:
                session.begin_step(self._step)

    def end_step(self, error: BaseException | None = None) -> None:
        """The user may catch `error` and go on with the next batch."""
        session, step = self._session, self._step
        self._step += 1
        self._watching.close()
        if session is not None and step >= session.wake:
            if error is None:
                session.end_step(step, updated=_updates_seen != self._updates_before)
            else:
                session.abandon_step(cut=True, error=error)

    def between_steps(self) -> None:
        """What has run since the last step, such as evaluation, belongs to none."""
        self._watching.close()
        if self._session is not None:
            self._session.abandon_step()
            self._session.restart_clock()

    def finish(self, error: BaseException | None = None) -> None:
        self._watching.close()
        self._installed.close()
        session, self._session = self._session, None
        if session is not None:
            session.finish(error)
            self.result = final_report.conclude(session, None, error is not None) or final_report.open_run(
                session.folder
            )


class LoopProfiler:
    """What `profile` returns."""

    def __init__(self, model: torch.nn.Module, options: Options, first_step: int) -> None:
        self._loop = Loop(model, options)
        self._first_step = first_step
        self._entered = self._in_step = False

    @property
    def result(self) -> Profile | None:
        """The profile, once the ``with`` block has ended; None if nothing was recorded."""
        return self._loop.result

    def __enter__(self) -> "LoopProfiler":
        self._loop.start(Plan(first_step=self._first_step), Path())
        self._entered = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._entered = False
        self._loop.finish(error)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Wrap one batch: its forward, its backward and any optimizer step."""
        if not self._entered or self._in_step:
            raise InputError("use 'with prof.step():' once for each batch, inside 'with profile(model) as prof:'.")
        self._in_step = True
        self._loop.begin_step()
        try:
            yield
        except BaseException as error:
            self._loop.end_step(error)
            raise
        else:
            self._loop.end_step()
        finally:
            self._in_step = False


@suggests_options
def profile(
    model: torch.nn.Module,
    steps: int | str | Sequence[int] | None = None,
    *,
    every: int | None = None,
    enabled: bool = True,
    dirpath: str | os.PathLike[str] | None = None,
    name: str | None = None,
    timer: str = "auto",
    stages: str | Sequence[str] = "fit",
    ranks: int | str | Sequence[int] | None = None,
    depth: int | None = None,
    peak_tflops: float | None = None,
    keep_trace: bool = False,
    trace_workers: bool = False,
    first_step: int = 0,
) -> LoopProfiler:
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
    given = {key: value for key, value in locals().items() if key not in ("model", "first_step")}
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"profile takes the model first, a torch.nn.Module, not {type(model).__name__}.")
    if not isinstance(first_step, int) or first_step < 0:
        raise InputError(f"first_step={first_step!r} is not valid. Give a whole number, 0 or more.")
    return LoopProfiler(model, Options().updated(given).with_environment(), first_step)


def _device_of(model: torch.nn.Module) -> torch.device:
    """The first accelerator that holds any of the model, as parts of it may be offloaded."""
    devices = (tensor.device for tensor in chain(model.parameters(), model.buffers()))
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))
