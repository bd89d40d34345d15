"""The Lightning callback. Its hooks pass on to a `_TrainerStage`, which turns them into the steps of a session."""

import contextlib
import functools
import json
import math
import os
import secrets
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import lightning.pytorch
import pytorch_lightning
from torch.utils.data import DataLoader

from lightning_gpuprof.capture.faults import CannotProfile, warn_stopped
from lightning_gpuprof.capture.ranks import Ranks
from lightning_gpuprof.capture.recording import RunInfo
from lightning_gpuprof.capture.session import Session
from lightning_gpuprof.capture.step.ranges import OpenRange
from lightning_gpuprof.capture.timers import check_timer
from lightning_gpuprof.config import Options, read_environment, suggests_options
from lightning_gpuprof.formats.kineto.event_names import lightning_phase
from lightning_gpuprof.integrations import final_report, handover
from lightning_gpuprof.integrations.loggers import PREFIX, LightningLoggers
from lightning_gpuprof.launcher import run_status
from lightning_gpuprof.result import Profile
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.selection import StepPlan
from lightning_gpuprof.torch_internals import trainers

_BATCHES = {"validate": "num_val_batches", "test": "num_test_batches", "predict": "num_predict_batches"}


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
        self._spawned = _SpawnedResult()
        self._run: _TrainerStage | None = None  # the stage that is being profiled
        self._training: _TrainerStage | None = None  # the same as `_run` during a fit, and else None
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
        """Prepare to profile this stage. A callback that the variable has added leaves if the Trainer has another."""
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
        with self._guarded():
            if any(kind.__name__ == "PyTorchProfiler" for kind in type(trainer.profiler).__mro__):
                raise CannotProfile.beside("Lightning's PyTorchProfiler")
            self._run = _TrainerStage(options, trainer, stage, self._conclude)
            self._training = self._run if stage == "fit" else None

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """Turn a fault of ours into a warning, in the little code that runs before a session can do so."""
        try:
            yield
        except Exception as error:
            if self._run is not None:
                self._run.finish(error)
            self._run = self._training = None
            warn_stopped(error)

    def _start(self, stage: str) -> None:
        if self._run is not None and self._run.stage == stage:
            with self._guarded():
                self._folder = self._run.start()
                if self._folder is not None:
                    self._spawned.leave(self._folder)

    def _evaluation(self) -> "_TrainerStage | None":
        """The running stage if it is a validate, test or predict. The validation inside a fit is not."""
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
        """End the running stage, if there is one, and report it."""
        run, self._run, self._training = self._run, None, None
        for name in ("log", "log_dict"):  # Lightning lends a callback these methods, and the model with them
            vars(self).pop(name, None)
        if run is not None:
            run.finish(error)
            self._result = final_report.conclude(run.session, run.loggers, error)


def from_environment() -> list[GPUProfiler]:
    """The callback that ``LIGHTNING_GPUPROF`` asks for. If the script has its own, the variable applies to that."""
    if not Options().with_environment().enabled:
        return []
    handover.take_over()
    callback = GPUProfiler(dirpath=run_status.default_dirpath())
    callback._from_environment = True
    return [callback]


class _TrainerStage:
    """Turns the hooks of one ``fit``, ``validate``, ``test`` or ``predict`` into a session's steps.

    No callback hook brackets the wait for data or the transfer to the device. So around recorded steps it also follows
    the actions that Lightning reports to ``trainer.profiler``. It does so only there, as that costs a fifth of a small
    step.

    It is built in ``setup``, between Lightning's two barriers, so that rank 0's label reaches the others in time.
    """

    def __init__(self, options: Options, trainer: Any, stage: str, conclude: Callable[[], None]) -> None:
        self.stage = stage
        self._options, self._trainer, self._conclude = options, trainer, conclude
        self._ranks = Ranks(trainer.global_rank, trainer.world_size, stage)
        if trainer.global_rank == 0:
            self._label_and_folder()
        prefix = (PREFIX,) if stage == "fit" else (PREFIX, stage)
        self.loggers = LightningLoggers(trainer.loggers, lambda: trainer.global_step, prefix)
        self.session = Session(options, stage)
        self._updates = 0
        self._tells_loss = self._in_batch = False
        self._is_ending = False  # a recorded step's batch is done, while the hooks after ours still run
        self._following_actions: contextlib.ExitStack | None = None
        self._open_phases: dict[str, OpenRange | None] = {}

    def _label_and_folder(self) -> tuple[str, Path]:
        """Rank 0 chooses both for all ranks: only its loggers know their folder, and ``log_dir`` is a collective."""
        trainer = self._trainer
        name, folder = type(trainer.lightning_module).__name__, trainer.default_root_dir
        if trainer.global_rank == 0 and trainer.loggers:
            logger = trainer.loggers[0]
            folder = logger.log_dir or logger.save_dir or folder
            version = f"version_{logger.version}" if isinstance(logger.version, int) else logger.version
            name = "/".join(str(part) for part in (name, logger.name, version) if part and part != "lightning_logs")
        folder = "." if "://" in str(folder) else folder
        name, folder = json.loads(self._ranks.agree("label", json.dumps([name, str(Path(folder).absolute())])))
        return self._options.name or name, self._options.dirpath or Path(folder) / "gpuprof"

    def start(self) -> Path | None:
        """Start the session, and return the run's folder."""
        trainer = self._trainer
        name, root = self._label_and_folder()
        is_fit = self.stage == "fit"
        self._tells_loss = is_fit and trainer.lightning_module.automatic_optimization
        run = RunInfo(
            model=trainer.lightning_module,
            device=lambda: trainer.strategy.root_device,
            name=name,
            root=root,
            trainer="lightning",
            precision=str(trainer.precision),
            plan=self._plan(),
            accumulation=lambda: trainer.accumulate_grad_batches,  # a scheduler changes it from epoch to epoch
            optimizers=lambda: trainer.optimizers if is_fit else [],
            marked_phases=("data", "transfer", "forward"),
            tells_loss=self._tells_loss,
            on_trend=functools.partial(final_report.log_trend, self.loggers),
            conclude=self._conclude,
        )
        combined = trainers.combined_loader(trainer, self.stage)
        if combined is not None and not all(isinstance(loader, DataLoader) for loader in combined.flattened):
            self.session.keep(self.session.observer.watching_iterator(type(combined)))
        self._updates = trainer.global_step
        self.session.start(run, self._ranks)
        self.switch_to("other", before_batches=True)
        return self.session.folder

    def _plan(self) -> StepPlan:
        """What the Trainer knows of the coming steps: the first one's number, how many, and how they form epochs."""
        trainer = self._trainer
        if self.stage != "fit":
            batches = getattr(trainer, _BATCHES[self.stage])
            count = sum(batches) if isinstance(batches, list) else batches
            return StepPlan(total_steps=int(count) if math.isfinite(count) else None)
        automatic = trainer.lightning_module.automatic_optimization
        accumulation = trainer.accumulate_grad_batches
        epoch = int(trainer.num_training_batches) if math.isfinite(trainer.num_training_batches) else None
        position = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        position = position % epoch if epoch else position
        limits = []
        if epoch and trainer.max_epochs is not None and trainer.max_epochs >= 0:
            limits.append((trainer.max_epochs - trainer.current_epoch) * epoch - position)
        if trainer.max_steps >= 0:
            # max_steps counts optimizer steps: several in a batch with several optimizers, else one in each cycle.
            updates = -((trainer.global_step - trainer.max_steps) // max(1, len(trainer.optimizers)))
            cycles = StepPlan(accumulation=accumulation, epoch_steps=epoch)
            limits.append(cycles.steps_for(position // accumulation + updates) - position)
        return StepPlan(
            first_step=trainer.fit_loop.epoch_loop.total_batch_idx + 1,
            total_steps=min(limits, default=None),
            accumulation=accumulation if automatic else None,
            epoch_steps=epoch,
            position_in_epoch=position,
        )

    def switch_to(self, activity: str, before_batches: bool = False) -> None:
        """Say that something other than a step comes next. With `before_batches`, a batch may directly follow it."""
        session = self.session
        self._end_step()
        if self._in_batch:  # a -1 from on_train_batch_start skips the batch's end
            self._in_batch = False
            session.observer.stats.has_failed = True
            session.end_step()
        elif session.in_step:  # the loader had run out
            session.drop_step("other")
        session.switch_to(activity)
        if before_batches and self.stage == "fit":
            session.move_to(self._trainer.fit_loop.epoch_loop.total_batch_idx + 1)
        self._follow_actions(before_batches and session.records_step)

    def checkpoint_started(self) -> None:
        """A checkpoint lasts until the next fetch. One that is saved inside a batch is timed by ``torch.save``."""
        if not self._in_batch:
            self._end_step()
            self.session.switch_to("checkpoints")

    def batch_started(self, batch: Any) -> None:
        """Begin the step, unless it is a recorded one, which has begun with its fetch."""
        if self._is_ending:
            self._end_step()
        self._in_batch = True
        self.session.begin_step()
        if self._following_actions is not None and (recorder := self.session.recorder) is not None:
            recorder.guard(recorder.inputs.note_batch, batch)

    def batch_ended(self, outputs: Any) -> None:
        if self._tells_loss and isinstance(outputs, dict):  # Lightning has divided it for accumulation
            self.session.note_loss(outputs.get("loss"), self._trainer.accumulate_grad_batches)
        self._in_batch, self._is_ending = False, True
        if self._following_actions is None:
            self._end_step()

    def _end_step(self) -> None:
        if self._is_ending:
            updates, self._updates = self._updates, self._trainer.global_step
            self._is_ending = False
            self.session.end_step(updates != self._updates)
            if (follows := self.session.records_step) or self._following_actions is not None:
                self._follow_actions(follows)

    def _follow_actions(self, follows: bool) -> None:
        """Start or stop listening to the actions that Lightning reports to its own profiler."""
        if follows and self._following_actions is None:
            self._following_actions = contextlib.ExitStack()
            try:
                actions = trainers.lightning_actions_seen(
                    self._trainer.profiler, self._action_started, self._action_stopping
                )
                self._following_actions.enter_context(actions)
            except Exception as error:
                self.session.give_up(error)
        elif not follows and self._following_actions is not None:
            following, self._following_actions = self._following_actions, None
            self._open_phases.clear()
            following.close()

    def _action_started(self, action: str) -> None:
        """Open the action's phase, such as forward for ``training_step``. A recorded step begins with its fetch."""
        phase = lightning_phase(action)
        if phase is None or action in self._open_phases or self._following_actions is None:
            return
        if phase == "data":
            self._end_step()
            if self.session.records_step:
                self.session.begin_step()
        if (recorder := self.session.recorder) is not None:
            self._open_phases[action] = recorder.guard(recorder.open, Kind.PHASE, phase)

    def _action_stopping(self, action: str) -> None:
        """Close the action's phase. A step ends after the module's own batch-end hook, which may average weights."""
        entry, recorder = self._open_phases.pop(action, None), self.session.recorder
        if entry is not None and recorder is not None:
            recorder.guard(recorder.close, entry)
        elif action.endswith("_batch_end") and action.startswith("[LightningModule]"):
            self._end_step()

    def finish(self, error: BaseException | None = None) -> None:
        """End the session. Calling this again does nothing."""
        self._end_step()
        self._follow_actions(False)
        self.session.finish(error)


class _SpawnedResult:
    """Gets a result back from a process of ``ddp_spawn``, whose callback is only a copy of the user's.

    The copy writes the path of the run's folder to a temporary file, whose random name only the two of them know.
    """

    def __init__(self) -> None:
        self._name = f"lightning-gpuprof-{secrets.token_hex(16)}"
        self._pid = os.getpid()
        weakref.finalize(self, _remove_note, self._name, self._pid)

    def leave(self, folder: Path) -> None:
        if os.getpid() != self._pid:
            with contextlib.suppress(OSError):
                descriptor, written = tempfile.mkstemp()
                with open(descriptor, "wb") as file:
                    file.write(os.fsencode(folder))
                os.replace(written, _note_path(self._name))

    def take(self) -> Path | None:
        if os.getpid() != self._pid:
            return None
        try:
            folder = Path(os.fsdecode(_note_path(self._name).read_bytes()))
        except OSError:
            return None
        _remove_note(self._name, self._pid)
        return folder


def _note_path(name: str) -> Path:
    return Path(tempfile.gettempdir(), name)


def _remove_note(name: str, pid: int) -> None:
    if os.getpid() == pid:
        with contextlib.suppress(OSError):
            _note_path(name).unlink()
