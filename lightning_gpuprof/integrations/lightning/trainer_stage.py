"""One stage of a Lightning Trainer, as a capture session."""

import json
import math
from pathlib import Path
from typing import Any

import lightning.pytorch.utilities
import pytorch_lightning.utilities

from lightning_gpuprof.capture.ranks import Ranks
from lightning_gpuprof.capture.run_info import RunInfo
from lightning_gpuprof.capture.session import Outcome, Session
from lightning_gpuprof.config import Options
from lightning_gpuprof.integrations import final_report
from lightning_gpuprof.integrations.lightning.phases import PhaseWatch
from lightning_gpuprof.selection import Plan

_LOADERS = {
    "fit": "train_dataloader",
    "validate": "val_dataloaders",
    "test": "test_dataloaders",
    "predict": "predict_dataloaders",
}
_BATCHES = {"validate": "num_val_batches", "test": "num_test_batches", "predict": "num_predict_batches"}
_BATCH_ITERATORS = (lightning.pytorch.utilities.CombinedLoader, pytorch_lightning.utilities.CombinedLoader)


class TrainerStage:
    """Turns the hooks of one ``fit``, ``validate``, ``test`` or ``predict`` into a session's steps.

    It is built in ``setup``, between Lightning's two barriers, so that rank 0's label reaches the others in time.
    """

    def __init__(self, options: Options, trainer: Any, stage: str) -> None:
        self.stage = stage
        self._options, self._trainer = options, trainer
        self._ranks = Ranks(trainer.global_rank, trainer.world_size, stage)
        if trainer.global_rank == 0:
            self._label_and_folder()
        self._session = Session(options, self._ranks, stage)
        self._phases = PhaseWatch(self._session, self._fetch_started, self._end_step)
        self._batches_done = 0  # outside fit, where Lightning counts for each loader apart
        self._last_watched, self._updates_by_then = -1, 0
        self._in_batch = False
        self._ending: int | None = None  # a recorded step whose batch is done, while the hooks after ours still run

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
        run = RunInfo(
            model=trainer.lightning_module,
            device=lambda: trainer.strategy.root_device,
            name=name,
            root=root,
            precision=str(trainer.precision),
            plan=self._plan(),
            accumulation=lambda: trainer.accumulate_grad_batches,  # a scheduler changes it from epoch to epoch
            batch_size=self._batch_size,
            optimizers=lambda: trainer.optimizers if is_fit else [],
            marked_phases=("data", "transfer", "forward"),
            tells_updates=True,
            batch_iterators=_BATCH_ITERATORS,
            on_trend=lambda recent, overall: self.log(final_report.trend(recent, overall)),
        )
        self._last_watched, self._updates_by_then = self._next_step() - 1, trainer.global_step
        self._session.start(run)
        self.between_batches()
        return self._session.folder

    def _batch_size(self) -> int | None:
        batch_size = getattr(getattr(self._trainer, _LOADERS[self.stage]), "batch_size", None)
        return batch_size if isinstance(batch_size, int) else None

    def _plan(self) -> Plan:
        trainer = self._trainer
        if self.stage != "fit":
            batches = getattr(trainer, _BATCHES[self.stage])
            count = sum(batches) if isinstance(batches, list) else batches
            return Plan(total_steps=int(count) if math.isfinite(count) else None)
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
            cycles = Plan(accumulation=accumulation, epoch_steps=epoch)
            limits.append(cycles.steps_for(position // accumulation + updates) - position)
        return Plan(
            first_step=self._next_step(),
            total_steps=min(limits, default=None),
            accumulation=accumulation if automatic else None,
            epoch_steps=epoch,
            position_in_epoch=position,
        )

    def _next_step(self) -> int:
        return self._trainer.fit_loop.epoch_loop.total_batch_idx + 1 if self.stage == "fit" else self._batches_done

    def between_batches(self) -> None:
        """Get ready for the next batch after anything else has run: the epoch's edge, or validation."""
        self._end_step()
        self._session.abandon_step(cut=self._in_batch)  # a -1 from on_train_batch_start skips the batch's end
        self._in_batch = False
        self._session.resume()
        self._watch_phases_if_recorded()

    def pause(self) -> None:
        """Something that is no step comes next."""
        self.between_batches()
        self._phases.remove()

    def _fetch_started(self) -> None:
        self._end_step()
        self._begin_step(self._next_step())

    def _begin_step(self, step: int) -> None:
        if self._session.records(step) and not self._session.is_recording:
            self._session.begin_step(step)

    def batch_started(self, batch: Any) -> None:
        self._end_step()
        # Lightning has counted a training batch by now. The step begins here if no fetch came first.
        self._begin_step(self._next_step() - 1 if self.stage == "fit" else self._next_step())
        if self._session.is_recording:
            self._in_batch = True
            self._session.note_batch(batch)

    def batch_ended(self) -> None:
        self._batches_done += 1
        step = self._next_step() - 1
        if self._session.watches(step):
            self._in_batch, self._ending = False, step
            if not (self._session.is_recording and self._phases.is_installed):
                self._end_step()

    def _end_step(self) -> None:
        step, self._ending = self._ending, None
        if step is not None:
            updates = self._trainer.global_step
            updated = self._last_watched == step - 1 and self._updates_by_then != updates
            self._last_watched, self._updates_by_then = step, updates
            self._session.end_step(step, updated)
            self._watch_phases_if_recorded()

    def _watch_phases_if_recorded(self) -> None:
        if self._session.records(self._next_step()):
            self._phases.install(self._trainer.profiler)
        else:
            self._phases.remove()

    def finish(self, error: BaseException | None = None) -> Outcome | None:
        """Safe to repeat."""
        self._end_step()
        self._phases.remove()
        return self._session.finish(error)

    def log(self, values: dict[str, float]) -> None:
        prefix = ["gpuprof"] if self.stage == "fit" else ["gpuprof", self.stage]
        for logger in self._trainer.loggers:
            named = {logger.group_separator.join([*prefix, name]): value for name, value in values.items()}
            logger.log_metrics(named, step=self._trainer.global_step)
