"""The Lightning callback."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import lightning.pytorch
import pytorch_lightning

from lightning_gpuprof.capture.faults import CannotProfile, warn_stopped
from lightning_gpuprof.capture.timers import check_timer
from lightning_gpuprof.config import Options, read_environment, suggests_options
from lightning_gpuprof.integrations import final_report, handover
from lightning_gpuprof.integrations.lightning.spawned_result import SpawnedResult
from lightning_gpuprof.integrations.lightning.trainer_stage import TrainerStage
from lightning_gpuprof.launcher import run_status
from lightning_gpuprof.result import Profile


# The two packages have unrelated Callback classes, and each one's Trainer and CLI check for their own.
class GPUProfiler(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Profiles a few steps: FLOPs, time, throughput and memory for each layer, forward and backward apart.

    Example::

        Trainer(callbacks=[GPUProfiler(steps="10-12")]).fit(model, loader)

    The environment variable ``LIGHTNING_GPUPROF`` overrides these options.

    Args:
        steps: The batches to profile, counted from 0 across epochs and resumes: ``12``, ``"10-12"``,
            ``"10-12,500-502"`` or a list. By default, three after warm-up that include an optimizer update.
        every: Repeat the selection every so many steps.
        enabled: If false, nothing is installed and nothing is written.
        dirpath: Where each run gets a folder. By default, ``gpuprof`` in the Trainer's log folder.
        name: The run's label in reports and comparisons. By default, from the model and the logger.
        timer: ``auto``, ``kernels`` (CUPTI), ``nsight`` (under nsys or ncu), ``events`` (CUDA events) or ``cpu``.
        stages: Any of ``fit``, ``validate``, ``test`` and ``predict``. Each is a run of its own.
        ranks: The global ranks that record, written like ``steps``. By default, all.
        depth: How deep the printed layer table goes. The saved profile holds every layer.
        peak_tflops: The device's peak in TFLOP/s, in place of the built-in table's.
        keep_trace: Also save each step's trace, for Perfetto.
        trace_workers: Time DataLoader workers, and give their fetches NVTX ranges.
    """

    @suggests_options
    def __init__(
        self,
        steps: int | str | Sequence[int] | None = None,
        *,
        every: int | None = None,
        enabled: bool = True,
        dirpath: str | os.PathLike | None = None,  # type: ignore[type-arg]
        name: str | None = None,
        timer: str = "auto",
        stages: str | Sequence[str] = "fit",
        ranks: int | str | Sequence[int] | None = None,
        depth: int | None = None,
        peak_tflops: float | None = None,
        keep_trace: bool = False,
        trace_workers: bool = False,
    ) -> None:
        self._options = Options.from_arguments(locals())
        self._from_environment = False
        self._spawned = SpawnedResult()
        self._run: TrainerStage | None = None
        self._training: TrainerStage | None = None  # `_run`, while it is a fit
        self._folder: Path | None = None
        self._result: Profile | None = None

    @property
    def result(self) -> Profile | None:
        """The latest run's profile, also after ``ddp_spawn``; None if nothing was recorded."""
        if folder := self._spawned.take():
            self._folder, self._result = folder, None
        if self._result is not None or self._folder is None:
            return self._result
        result = final_report.open_folder(self._folder)
        self._result = result if self._run is None else None  # a running one is still growing
        return result

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None, "_training": None, "_result": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._run = self._training = None
        ours = [callback for callback in trainer.callbacks if isinstance(callback, GPUProfiler)]
        explicit = [callback for callback in ours if not callback._from_environment]
        if self._from_environment and self is not (explicit or ours)[-1]:
            trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]
            return
        options = self._options.with_environment()
        stage = str(getattr(stage, "value", stage))
        if not options.enabled or stage not in options.stages:
            return
        if self._from_environment and read_environment() is None:
            return
        check_timer(options.timer, trainer.strategy.root_device)
        handover.take_over()  # a spawned rank has not made the Trainer itself
        self._folder = self._result = None
        with self._protected():
            if any(kind.__name__ == "PyTorchProfiler" for kind in type(trainer.profiler).__mro__):
                raise CannotProfile.beside("Lightning's PyTorchProfiler")
            self._run = TrainerStage(options, trainer, stage, self._conclude)
            self._training = self._run if stage == "fit" else None

    @contextlib.contextmanager
    def _protected(self) -> Iterator[None]:
        """For the little that runs before there is a session to do this."""
        try:
            yield
        except Exception as error:
            if self._run is not None:
                self._run.finish(error)
            self._run = self._training = None
            warn_stopped(error)

    def _start(self, stage: str) -> None:
        if self._run is not None and self._run.stage == stage:
            with self._protected():
                self._folder = self._run.start()
                if self._folder is not None:
                    self._spawned.leave(self._folder)

    def _evaluation(self) -> TrainerStage | None:
        return None if self._training else self._run

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._start("fit")

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._training:
            self._training.switch_to("other", before_batches=True)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._training:
            self._training.batch_started(batch)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._training:
            self._training.batch_ended(outputs)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._training:
            self._training.switch_to("other")

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._training:
            self._training.checkpoint_started()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._training:
            self._training.switch_to("evaluation")
        self._start("validate")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._training:
            self._training.switch_to("other", before_batches=True)
        else:
            self._finish(trainer, pl_module)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._start("test")

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._start("predict")

    def _evaluation_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *args: Any, **kwargs: Any) -> None:
        if run := self._evaluation():
            run.batch_started(batch)

    def _evaluation_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        if run := self._evaluation():
            run.batch_ended(None)

    def _finish(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.finish()

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _evaluation_batch_start  # type: ignore[assignment]
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _evaluation_batch_end  # type: ignore[assignment]
    on_train_end = on_test_end = on_predict_end = _finish

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._conclude()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._conclude(exception)  # teardown does not follow

    def _conclude(self, error: BaseException | None = None) -> None:
        run, self._run, self._training = self._run, None, None
        for name in ("log", "log_dict"):  # Lightning lends a callback these methods, and the model with them
            vars(self).pop(name, None)
        if run is not None:
            run.finish(error)
            self._result = final_report.conclude(run.session, run.loggers, error)


def from_environment() -> list[GPUProfiler]:
    """The callback that the variable asks for. It gives way to the script's own, which the variable overrides too."""
    if not Options().with_environment().enabled:
        return []
    handover.take_over()
    callback = GPUProfiler(dirpath=run_status.default_dirpath())
    callback._from_environment = True
    return [callback]
