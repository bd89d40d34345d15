"""Sending figures and findings to a loop's own loggers."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lightning_gpuprof.capture.session import Session
from lightning_gpuprof.errors import warn
from lightning_gpuprof.torch_internals import loop_owners

PREFIX = "gpuprof"
SUMMARY_KEY = "train_runtime"  # in the log that ends the run of a Hugging Face Trainer
_PRINTERS = ("ProgressCallback", "PrinterCallback", "NotebookProgressCallback")  # the report says it better
# These drop what is logged at an earlier step than the last, and the script may count updates where we count batches.
_TRACKERS_WITH_ONE_COUNTER = ("wandb", "swanlab", "trackio")


class Loggers:
    """Those of one loop; this one has none."""

    def log_figures(self, values: dict[str, float]) -> None: ...

    def log_findings(self, markdown: str) -> None:
        """For those that take text."""


class LightningLoggers(Loggers):
    """A Trainer's or a Fabric's."""

    def __init__(self, loggers: Sequence[Any], step: Callable[[], int], prefix: Sequence[str] = (PREFIX,)) -> None:
        self._loggers, self._step, self._prefix = loggers, step, prefix

    def log_figures(self, values: dict[str, float]) -> None:
        for logger in self._loggers:
            named = {logger.group_separator.join([*self._prefix, name]): value for name, value in values.items()}
            logger.log_metrics(named, step=self._step())


class TrainerCallbacks(Loggers):
    """A Hugging Face Trainer's. ``Trainer.log`` would cancel its next log, and shift the history that scripts read."""

    def __init__(self, trainer: Any, ours: type) -> None:
        self._trainer, self._ours = weakref.ref(trainer), ours

    def log_figures(self, values: dict[str, float]) -> None:
        if (trainer := self._trainer()) is None:
            return
        named, history = _prefixed(values), trainer.state.log_history
        if history and SUMMARY_KEY in history[-1]:
            history[-1].update(named)
        for callback in trainer.callback_handler.callbacks:
            if not isinstance(callback, self._ours) and type(callback).__name__ not in _PRINTERS:
                handler = copy.copy(trainer.callback_handler)
                handler.callbacks = [callback]
                with contextlib.suppress(KeyError):  # the user's own may expect a loss in every log
                    handler.on_log(trainer.args, trainer.state, copy.copy(trainer.control), dict(named))


class LoopLoggers(LightningLoggers):
    """Those of the Fabric or the Accelerator that has set a plain loop's model up."""

    def __init__(self, session: Session, model: torch.nn.Module, conclude: Callable[[], None]) -> None:
        """Closing the trackers calls `conclude` first."""
        super().__init__([], lambda: session.step)
        self._tracker_lists: list[list[Any]] = []
        try:
            self._loggers = [logger for fabric in loop_owners.fabrics_of(model) for logger in fabric.loggers]
            for accelerator in loop_owners.accelerators_of(model):
                if accelerator.log_with or accelerator.trackers:
                    # Only the list is kept, as an Accelerator holds its models. ``init_trackers`` may fill it later.
                    self._tracker_lists.append(accelerator.trackers)
                    session.keep(loop_owners.before_end_of_training(accelerator, conclude))
        except Exception as error:
            warn(f"nothing is sent to the loop's loggers: looking for them failed with {error!r}.")

    def log_figures(self, values: dict[str, float]) -> None:
        super().log_figures(values)
        for logger in self._loggers:
            logger.save()  # the script may have finalised it already
        for trackers in self._tracker_lists:
            for tracker in trackers:
                step = None if tracker.name in _TRACKERS_WITH_ONE_COUNTER else self._step()
                tracker.log(_prefixed(values), step=step)


def _prefixed(values: dict[str, float]) -> dict[str, float]:
    return {f"{PREFIX}/{name}": value for name, value in values.items()}
