"""The callback for the Hugging Face Trainer."""

import contextlib
import inspect
from collections.abc import Sized
from pathlib import Path
from typing import Any

import transformers

from lightning_gpuprof.config import Options
from lightning_gpuprof.integrations.plain_loop import Loop
from lightning_gpuprof.result import Profile
from lightning_gpuprof.selection import Plan


class TransformersProfiler(transformers.TrainerCallback):
    """Profiles ``transformers.Trainer.train``, with the options of `GPUProfiler`.

    A step is one batch here too, not one optimizer step. ``dirpath`` defaults to ``gpuprof`` in ``output_dir``.
    """

    def __init__(self, steps: Any = None, **options: Any) -> None:
        self._options = Options().updated({"steps": steps, **options})
        self._loop: Loop | None = None
        self._watching = contextlib.ExitStack()

    @property
    def result(self) -> Profile | None:
        """The latest run's profile; None if nothing was recorded."""
        return self._loop.result if self._loop else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish(None)
        options = self._options.with_environment()
        self._loop = Loop(kwargs["model"], options)
        precision = "bf16-mixed" if args.bf16 else "16-mixed" if args.fp16 else None
        self._loop.start(_plan(args, state, kwargs.get("train_dataloader")), Path(args.output_dir or "."), precision)
        if options.enabled:
            self._watch_for_errors()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._loop:
            self._loop.begin_step()

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._loop:  # the next batch of the cycle follows at once, with no hook of its own
            self._loop.end_step()
            self._loop.begin_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._loop:
            self._loop.end_step()

    def _between_steps(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._loop:
            self._loop.between_steps()

    on_epoch_begin = on_epoch_end = on_evaluate = on_save = _between_steps

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish(None)

    def _finish(self, error: BaseException | None) -> None:
        self._watching.close()
        if self._loop:
            self._loop.finish(error)

    def _watch_for_errors(self) -> None:
        """The Trainer has no exception hook and does not pass itself, so find it and wrap the method with the steps."""
        frame = inspect.currentframe()
        while frame is not None and not isinstance(frame.f_locals.get("self"), transformers.Trainer):
            frame = frame.f_back
        if frame is None:
            return
        trainer = frame.f_locals["self"]
        name = "_run_epoch" if hasattr(trainer, "_run_epoch") else "training_step"
        method = getattr(trainer, name)

        def watched(*args: Any, **kwargs: Any) -> Any:
            try:
                return method(*args, **kwargs)
            except BaseException as error:
                self._finish(error)
                raise

        if name in vars(trainer):
            self._watching.callback(setattr, trainer, name, method)
        else:
            self._watching.callback(delattr, trainer, name)
        setattr(trainer, name, watched)


def _plan(args: Any, state: Any, loader: Any) -> Plan:
    accumulation = args.gradient_accumulation_steps
    try:
        epoch_steps = len(loader) if isinstance(loader, Sized) else None
    except TypeError:  # a loader of an iterable dataset
        epoch_steps = None
    plan = Plan(accumulation=accumulation, epoch_steps=epoch_steps)
    first = plan.steps_for(state.global_step)
    total = plan.steps_for(state.max_steps) - first
    position = first % epoch_steps if epoch_steps else 0
    return Plan(
        first_step=first,
        total_steps=total,
        accumulation=accumulation,
        epoch_steps=epoch_steps,
        position_in_epoch=position,
    )
