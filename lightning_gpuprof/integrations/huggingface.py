"""The callback for the Hugging Face Trainer."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Sized
from pathlib import Path
from typing import Any

import torch
import transformers

from lightning_gpuprof.capture.step.model_map import class_name
from lightning_gpuprof.config import Options
from lightning_gpuprof.integrations.step_counter import LoopInfo, StepCounter
from lightning_gpuprof.result import Profile
from lightning_gpuprof.selection import Plan
from lightning_gpuprof.torch_internals import trainers

_SUMMARY_KEY = "train_runtime"  # in the log that ends a run
_PRINTERS = ("ProgressCallback", "PrinterCallback", "NotebookProgressCallback")  # the report says it better


class TransformersProfiler(transformers.TrainerCallback):
    """Profiles ``transformers.Trainer.train``, with the options of `GPUProfiler`.

    A step is one batch here too, not one optimizer step. ``dirpath`` defaults to ``gpuprof`` in ``output_dir``.
    """

    def __init__(self, steps: Any = None, **options: Any) -> None:
        self._options = Options().updated({"steps": steps, **options})
        self._loop: StepCounter | None = None
        self._watching = contextlib.ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        """Whoever pickles the Trainer in mid-run gets a callback that has not begun."""
        return {**vars(self), "_loop": None, "_watching": contextlib.ExitStack()}

    @property
    def result(self) -> Profile | None:
        """The latest run's profile; None if nothing was recorded."""
        return self._loop.result if self._loop else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish(None)
        options = self._options.with_environment()
        trainer = trainers.calling_object(transformers.Trainer) if options.enabled else None  # callbacks do not get it
        loop = LoopInfo(
            plan=_plan(args, state, kwargs.get("train_dataloader")),
            folder=Path(args.output_dir or "."),
            name=class_name(kwargs["model"]),
            precision=_precision(args),
            log=None if trainer is None else functools.partial(_log, weakref.ref(trainer)),
        )
        self._loop = StepCounter(options)
        self._loop.start(self._root_for(kwargs["model"]), loop)
        if trainer is not None:
            self._watching.enter_context(trainers.transformers_errors_seen(trainer, self._finish))

    def _root_for(self, model: torch.nn.Module) -> torch.nn.Module:
        """The root of the layer tree."""
        return model

    def _begin_step(self, loop: StepCounter) -> None:
        loop.begin_step()

    def _end_step(self, loop: StepCounter) -> None:
        loop.end_step()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._loop:
            self._begin_step(self._loop)

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._loop:  # the next batch of the cycle follows at once, with no hook of its own
            self._end_step(self._loop)
            self._begin_step(self._loop)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._loop:
            self._end_step(self._loop)

    def _between_steps(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._loop:
            self._loop.between_steps()

    on_epoch_begin = on_epoch_end = on_evaluate = on_save = _between_steps

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if logs and _SUMMARY_KEY in logs:  # by `on_train_end`, the loggers before us have closed
            self._finish(None)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish(None)

    def _finish(self, error: BaseException | None) -> None:
        self._watching.close()
        if self._loop:
            self._loop.finish(error)


def _log(trainer_ref: "weakref.ref[Any]", values: dict[str, float], _batches: int) -> None:
    """Not ``Trainer.log``: it would cancel the Trainer's next log, and shift the history that scripts read."""
    trainer = trainer_ref()
    if trainer is None:
        return
    history = trainer.state.log_history
    if history and _SUMMARY_KEY in history[-1]:
        history[-1].update(values)
    for callback in trainer.callback_handler.callbacks:
        if not isinstance(callback, TransformersProfiler) and type(callback).__name__ not in _PRINTERS:
            handler = copy.copy(trainer.callback_handler)
            handler.callbacks = [callback]
            with contextlib.suppress(KeyError):  # the user's own may expect a loss in every log
                handler.on_log(trainer.args, trainer.state, copy.copy(trainer.control), dict(values))


def _precision(args: Any) -> str | None:
    if args.bf16:
        return "bf16-mixed"
    return "16-mixed" if args.fp16 else None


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
