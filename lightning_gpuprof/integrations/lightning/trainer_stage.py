"""One stage of a Lightning Trainer, as a capture session."""

import contextlib
import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from lightning_gpuprof.capture.ranks import Ranks
from lightning_gpuprof.capture.recording import RunInfo
from lightning_gpuprof.capture.session import Session
from lightning_gpuprof.capture.step.ranges import OpenRange
from lightning_gpuprof.config import Options
from lightning_gpuprof.formats.kineto.event_names import lightning_phase
from lightning_gpuprof.integrations import final_report
from lightning_gpuprof.integrations.loggers import PREFIX, LightningLoggers
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.selection import StepPlan
from lightning_gpuprof.torch_internals import trainers

_BATCHES = {"validate": "num_val_batches", "test": "num_test_batches", "predict": "num_predict_batches"}


class TrainerStage:
    """Turns the hooks of one ``fit``, ``validate``, ``test`` or ``predict`` into a session's steps.

    No callback hook brackets the wait for data or the transfer, so around recorded steps it also follows the actions
    that Lightning reports to ``trainer.profiler``. That costs a fifth of a small step.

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
        """Loggers know their folder on rank 0 alone, and ``trainer.log_dir`` is a collective."""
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
        """Returns the run's folder."""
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
        """Something that is no step comes next, and perhaps a batch after it."""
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
        """It lasts until the next fetch. One from inside a batch is timed as ``torch.save`` is."""
        if not self._in_batch:
            self._end_step()
            self.session.switch_to("checkpoints")

    def batch_started(self, batch: Any) -> None:
        """The step begins here, unless it is recorded and a fetch came first."""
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
        if follows and self._following_actions is None:
            self._following_actions = contextlib.ExitStack()
            try:
                actions = trainers.lightning_actions_seen(self._trainer.profiler, self._started, self._stopping)
                self._following_actions.enter_context(actions)
            except Exception as error:
                self.session.give_up(error)
        elif not follows and self._following_actions is not None:
            following, self._following_actions = self._following_actions, None
            self._open_phases.clear()
            following.close()

    def _started(self, action: str) -> None:
        phase = lightning_phase(action)
        if phase is None or action in self._open_phases or self._following_actions is None:
            return
        if phase == "data":
            self._end_step()
            if self.session.records_step:
                self.session.begin_step()
        if (recorder := self.session.recorder) is not None:
            self._open_phases[action] = recorder.guard(recorder.open, Kind.PHASE, phase)

    def _stopping(self, action: str) -> None:
        """A step ends after the module's own batch-end hook, where averaged weights are updated."""
        entry, recorder = self._open_phases.pop(action, None), self.session.recorder
        if entry is not None and recorder is not None:
            recorder.guard(recorder.close, entry)
        elif action.endswith("_batch_end") and action.startswith("[LightningModule]"):
            self._end_step()

    def finish(self, error: BaseException | None = None) -> None:
        """Safe to repeat."""
        self._end_step()
        self._follow_actions(False)
        self.session.finish(error)
