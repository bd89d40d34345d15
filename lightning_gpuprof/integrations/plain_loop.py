"""Profiling a plain PyTorch loop, or Fabric."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lightning_gpuprof.config import Options
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.integrations import handover
from lightning_gpuprof.integrations.loop_loggers import with_loggers
from lightning_gpuprof.integrations.step_counter import LoopInfo, StepCounter
from lightning_gpuprof.result import Profile
from lightning_gpuprof.selection import Plan


class LoopProfiler:
    """What `profile` returns."""

    def __init__(self, model: torch.nn.Module, options: Options, first_step: int) -> None:
        self._model, self._options = weakref.ref(model), options
        self._kept_until_entered: torch.nn.Module | None = model
        self._loop = StepCounter(options)
        self._watching = contextlib.ExitStack()
        self._first_step = first_step
        self._entered = self._in_step = False

    def __reduce__(self) -> tuple[Any, ...]:
        """An object that holds us may be pickled, as for a loader's workers. Its copy records nothing."""
        return LoopProfiler, (torch.nn.Module(), Options(enabled=False), self._first_step)

    @property
    def result(self) -> Profile | None:
        """The profile, once the ``with`` block has ended; None if nothing was recorded."""
        return self._loop.result

    def __enter__(self) -> "LoopProfiler":
        model, self._kept_until_entered = self._model(), None
        if model is None:
            raise InputError("this profiler's model has been deleted. Call profile(model) for the new one.")
        loop = LoopInfo(plan=Plan(first_step=self._first_step))
        if self._options.enabled:
            handover.take_over()
            loop = with_loggers(loop, model, self._watching, self._loop.finish)
        try:
            self._loop.start(model, loop)
        except InputError:
            self._watching.close()
            raise
        self._entered = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._entered = False
        self._watching.close()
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


def profile(
    model: torch.nn.Module, steps: int | str | Sequence[int] | None = None, *, first_step: int = 0, **options: Any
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
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"profile takes the model first, a torch.nn.Module, not {type(model).__name__}.")
    if not isinstance(first_step, int) or first_step < 0:
        raise InputError(f"first_step={first_step!r} is not valid. Give a whole number, 0 or more.")
    return LoopProfiler(model, Options().updated({"steps": steps, **options}).with_environment(), first_step)
