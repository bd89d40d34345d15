"""Sends figures and findings to a loop's own loggers."""

import contextlib
import copy
import inspect
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lightning_gpuprof.capture.session import Session
from lightning_gpuprof.errors import warn
from lightning_gpuprof.torch_internals import trainers

PREFIX = "gpuprof"
SUMMARY_KEY = "train_runtime"  # in the log that ends the run of a Hugging Face Trainer
_PRINTERS = ("ProgressCallback", "PrinterCallback", "NotebookProgressCallback")  # the report says it better
# These drop what is logged at an earlier step than the last, and the script may count updates where we count batches.
_TRACKERS_WITH_ONE_COUNTER = ("wandb", "swanlab", "trackio")
# Where a logger keeps its library's writer, run or module: in Lightning, in Accelerate, and in the Trainer's callbacks.
_BACKEND_ATTRIBUTES = ("experiment", "tracker", "tb_writer", "_experiment", "_wandb", "_ml_flow")


class Loggers:
    """The loggers of one loop. This base class has none, and each subclass finds those of one kind of loop.

    A logger that fails causes one warning, and gets nothing more.
    """

    def __init__(self, prefix: Sequence[str] = (PREFIX,)) -> None:
        self._prefix = prefix
        self._failed: set[int] = set()

    def log(self, figures: dict[str, float], findings: str | None = None) -> None:
        """Send the figures to every logger, and the `findings`, which are Markdown, to those that take text."""
        for logger in self._all():
            if id(logger) not in self._failed:
                try:
                    self._send(logger, figures, findings)
                except Exception as error:
                    self._failed.add(id(logger))
                    warn(f"nothing more is sent to {type(logger).__name__} in this run: it failed with {error!r}.")

    def _send(self, logger: Any, figures: dict[str, float], findings: str | None) -> None:
        """The text goes first, so that it is committed with the figures. The figures go out even if it fails."""
        try:
            if findings is not None:
                _send_text(logger, self._key("findings", logger), findings, self._step())
        finally:
            self._send_figures(logger, self._named(figures, logger))

    def _named(self, values: dict[str, float], logger: Any = None) -> dict[str, float]:
        return {self._key(name, logger): value for name, value in values.items()}

    def _key(self, name: str, logger: Any) -> str:
        separator: str = getattr(logger, "group_separator", "/")
        return separator.join([*self._prefix, name])

    def _all(self) -> Sequence[Any]:
        return ()

    def _step(self) -> int:
        raise NotImplementedError

    def _send_figures(self, logger: Any, named: dict[str, float]) -> None:
        raise NotImplementedError


class LightningLoggers(Loggers):
    """The loggers of a Lightning Trainer. It closes them only after ``teardown`` and ``on_exception``, where we log."""

    def __init__(self, loggers: Sequence[Any], step: Callable[[], int], prefix: Sequence[str]) -> None:
        super().__init__(prefix)
        self._loggers, self._global_step = loggers, step

    def _all(self) -> Sequence[Any]:
        return self._loggers

    def _step(self) -> int:
        return self._global_step()

    def _send_figures(self, logger: Any, named: dict[str, float]) -> None:
        logger.log_metrics(named, step=self._step())


class TrainerCallbacks(Loggers):
    """The callbacks of a Hugging Face Trainer, which are its loggers.

    Each is called directly, since ``Trainer.log`` would cancel its next log and shift the history that scripts read.
    """

    def __init__(self, trainer: Any, ours: type) -> None:
        super().__init__()
        self._trainer: Callable[[], Any] = weakref.ref(trainer)
        self._ours = ours

    def log(self, figures: dict[str, float], findings: str | None = None) -> None:
        trainer = self._trainer()
        if trainer is not None and (history := trainer.state.log_history) and SUMMARY_KEY in history[-1]:
            history[-1].update(self._named(figures))
        super().log(figures, findings)

    def _all(self) -> Sequence[Any]:
        trainer = self._trainer()
        callbacks = [] if trainer is None else trainer.callback_handler.callbacks
        return [each for each in callbacks if not isinstance(each, self._ours) and type(each).__name__ not in _PRINTERS]

    def _step(self) -> int:
        return int(self._trainer().state.global_step)

    def _send_figures(self, logger: Any, named: dict[str, float]) -> None:
        trainer = self._trainer()
        handler = copy.copy(trainer.callback_handler)
        handler.callbacks = [logger]
        with contextlib.suppress(KeyError):  # the user's own may expect a loss in every log
            handler.on_log(trainer.args, trainer.state, copy.copy(trainer.control), named)


class LoopLoggers(Loggers):
    """The loggers of the Fabric, or the trackers of the Accelerator, that has set up a plain loop's model."""

    def __init__(self, session: Session, model: torch.nn.Module, conclude: Callable[[], None]) -> None:
        """`conclude` is called just before the Accelerator closes its trackers, so that they still get the report."""
        super().__init__()
        self._session = session
        self._of_fabric: list[Any] = []
        self._tracker_lists: list[list[Any]] = []
        try:
            fabrics, accelerators = trainers.owners_of(model)
            self._of_fabric = [logger for fabric in fabrics for logger in fabric.loggers]
            for accelerator in accelerators:
                if accelerator.log_with or accelerator.trackers:
                    # Only the list is kept, as an Accelerator holds its models. ``init_trackers`` may fill it later.
                    self._tracker_lists.append(accelerator.trackers)
                    session.keep(trainers.before_end_of_training(accelerator, conclude))
        except Exception as error:
            warn(f"nothing is sent to the loop's loggers: looking for them failed with {error!r}.")

    def _all(self) -> Sequence[Any]:
        return [*self._of_fabric, *(tracker for trackers in self._tracker_lists for tracker in trackers)]

    def _step(self) -> int:
        return self._session.step

    def _send_figures(self, logger: Any, named: dict[str, float]) -> None:
        if logger in self._of_fabric:
            logger.log_metrics(named, step=self._step())
            logger.save()  # the script may have finalised it already
        elif type(logger).__name__ != "MLflowTracker" or _mlflow_is_running():
            logger.log(named, step=None if logger.name in _TRACKERS_WITH_ONE_COUNTER else self._step())


def _send_text(logger: Any, key: str, text: str, step: int) -> None:
    """Log text through the library behind a logger, a callback or a tracker. Nothing is sent if it has no way."""
    backends = (getattr(logger, name, None) for name in _BACKEND_ATTRIBUTES)
    backend: Any = next((each for each in backends if each is not None), None)
    library = (backend.__name__ if inspect.ismodule(backend) else type(backend).__module__).partition(".")[0]
    if library == "wandb":
        if run := getattr(backend, "run", backend):  # the module's is None between runs
            table = sys.modules["wandb"].Table(columns=["findings"], data=[[text]])
            run.log({key: table}, commit=False)  # a commit would advance the run's step
    elif library == "mlflow" and not hasattr(logger, "experiment"):  # it has no client, and logs to the active run
        if _mlflow_is_running():
            sys.modules["mlflow"].log_text(text, f"{key}.md")
    elif log_text := getattr(logger, "log_text", None) or getattr(backend, "log_text", None):
        _call_log_text(log_text, key, text, step, getattr(logger, "run_id", None))
    elif hasattr(backend, "add_text"):
        backend.add_text(key, text, step)


def _mlflow_is_running() -> bool:
    """Without an active run, logging to MLflow would start a new one."""
    return sys.modules["mlflow"].active_run() is not None


def _call_log_text(log_text: Callable[..., Any], key: str, text: str, step: int, run_id: str | None) -> None:
    """Call a library's ``log_text``. No two agree on its parameters, so the arguments are chosen by their names."""
    offered: dict[str, Any] = {"key": key, "name": key, "tag": key, "text": text, "step": step, "global_step": step}
    offered |= {"metadata": {"name": key}}  # Comet's text has no key
    offered |= {"run_id": run_id, "artifact_file": f"{key}.md"}  # MLflow's is a file
    offered |= {"columns": ["findings"], "data": [[text]]}  # as in Lightning's WandbLogger
    signature = inspect.signature(log_text)
    wanted = {name: value for name, value in offered.items() if name in signature.parameters}
    steps = {name: step for name in ("step", "global_step") if name in wanted}
    try:
        call = signature.bind(**wanted) if wanted.keys() & {"text", "columns"} else signature.bind(key, text, **steps)
    except TypeError:  # it is no method for a piece of text
        return
    log_text(*call.args, **call.kwargs)
