"""One stage of a Lightning Trainer, as a capture session."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_gpuprof.capture.loader_workers import watch_workers
from lightning_gpuprof.capture.ranks import Peers
from lightning_gpuprof.capture.session import Session, Setting
from lightning_gpuprof.capture.step.ranges import Entry
from lightning_gpuprof.capture.step.recorder import Recorder
from lightning_gpuprof.config import Options
from lightning_gpuprof.formats.kineto.event_names import lightning_phase
from lightning_gpuprof.integrations import final_report
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.selection import Plan

_LOADERS = {"fit": "train_dataloader", "validate": "val_dataloaders", "test": "test_dataloaders"}
_BATCHES = {"validate": "num_val_batches", "test": "num_test_batches", "predict": "num_predict_batches"}


class LightningRun:
    """Built in ``setup``, between Lightning's two barriers, so that rank 0's word reaches the others in time."""

    def __init__(self, options: Options, trainer: Any, stage: str) -> None:
        self.stage = stage
        self.session: Session | None = None
        self.wake: float = math.inf
        self._options, self._trainer = options, trainer
        self._peers = Peers(trainer.global_rank, trainer.world_size, stage)
        self._proxy: _PhaseProxy | None = None
        self._batches_done = 0  # outside fit, where Lightning counts for each loader apart
        self._updates = (0, 0)  # the last step watched, and the optimizer steps by its end
        self._in_batch = False
        self._ending: int | None = None  # a recorded step whose batch is done, while the hooks after ours still run
        if trainer.global_rank == 0:
            self._label_and_folder()
        self._installed = contextlib.ExitStack()  # workers start before the first batch
        self._workers = self._installed.enter_context(watch_workers(options.trace_workers))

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
        name, folder = json.loads(self._peers.agree("label", json.dumps([name, str(Path(folder).absolute())])))
        return self._options.name or name, self._options.dirpath or Path(folder) / "gpuprof"

    def start(self) -> None:
        trainer = self._trainer
        name, root = self._label_and_folder()
        batch_size = getattr(getattr(trainer, _LOADERS.get(self.stage, "predict_dataloaders")), "batch_size", None)
        setting = Setting(
            model=trainer.lightning_module,
            device=trainer.strategy.root_device,
            name=name,
            root=root,
            peers=self._peers,
            stage=self.stage,
            precision=str(trainer.precision),
            plan=self._plan(),
            workers=self._workers,
            marked_phases=("data", "transfer", "forward"),
            batch_size=batch_size if isinstance(batch_size, int) else None,
            optimizers=lambda: trainer.optimizers if self.stage == "fit" else [],
            on_trend=lambda recent, overall: self.log(final_report.trend(recent, overall)),
        )
        self._updates = (self._next_step() - 1, trainer.global_step)
        self.session = Session(self._options, setting)
        self.between_batches()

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
        self.end_step()
        if self.session is not None:
            self.session.abandon_step(cut=self._in_batch)  # a -1 from on_train_batch_start skips the batch's end
            self._in_batch = False
            self.session.restart_clock()
            self._arm()

    def _follow_accumulation(self, setting: Setting) -> None:
        """A scheduler changes it from epoch to epoch."""
        if setting.plan.accumulation not in (None, accumulation := self._trainer.accumulate_grad_batches):
            setting.plan = dataclasses.replace(setting.plan, accumulation=accumulation)

    def pause(self) -> None:
        """Something that is no step comes next."""
        self.between_batches()
        self._disarm()

    def batch_started(self, batch: Any) -> None:
        self.end_step()
        session = self.session
        step = self._next_step() - (self.stage == "fit")
        if session is not None and step >= session.next_selected:
            if session.recorder is None:  # no fetch came first
                session.begin_step(step)
            if (recorder := session.recorder) is not None:
                self._in_batch = True
                recorder.guard(recorder.note_inputs, batch)

    def batch_ended(self) -> None:
        self._batches_done += 1
        session, step = self.session, self._next_step() - 1
        if step >= self.wake and session is not None:
            self._in_batch, self._ending = False, step
            if session.recorder is None or self._trainer.profiler is not self._proxy:
                self.end_step()

    def end_step(self) -> None:
        """A recorded step lasts through the module's own batch-end hook, where averaged weights are updated."""
        step, self._ending = self._ending, None
        if step is not None and (session := self.session) is not None:
            self._follow_accumulation(session.setting)
            updates = self._trainer.global_step
            session.end_step(step, updated=self._updates[0] == step - 1 and self._updates[1] != updates)
            self._updates = (step, updates)
            self._arm()

    def fetch_started(self) -> None:
        self.end_step()
        session, step = self.session, self._next_step()
        if session is not None and session.recorder is None and step >= session.next_selected:
            session.begin_step(step)

    def _arm(self) -> None:
        """The proxy costs a fifth of a small step, so it is in place for selected steps alone."""
        assert self.session is not None
        self.wake = self.session.wake
        if self._next_step() < self.session.next_selected:
            self._disarm()
        elif self._proxy is None:
            self._proxy = self._trainer.profiler = _PhaseProxy(self._trainer.profiler, self)

    def _disarm(self) -> None:
        if self._proxy is not None and self._trainer.profiler is self._proxy:
            self._trainer.profiler = self._proxy.wrapped
        self._proxy = None

    def finish(self, error: BaseException | None = None) -> None:
        self.end_step()
        self._disarm()
        self._installed.close()
        self.wake = math.inf
        if self.session is not None:
            self.session.finish(error)

    def log(self, values: dict[str, float]) -> None:
        for logger in self._trainer.loggers:
            prefix = ["gpuprof"] if self.stage == "fit" else ["gpuprof", self.stage]
            named = {logger.group_separator.join([*prefix, name]): value for name, value in values.items()}
            logger.log_metrics(named, step=self._trainer.global_step)


class _PhaseProxy:
    """Stands in for ``trainer.profiler``: no callback hook brackets the data wait or the transfer."""

    def __init__(self, wrapped: Any, run: LightningRun) -> None:
        self.wrapped = wrapped
        self._run = run
        self._open: dict[str, Entry | None] = {}

    def start(self, action_name: str) -> None:
        self.wrapped.start(action_name)
        self._enter(action_name)

    def stop(self, action_name: str) -> None:
        self._exit(action_name)
        self.wrapped.stop(action_name)

    @contextlib.contextmanager
    def profile(self, action_name: str) -> Iterator[str]:
        with self.wrapped.profile(action_name):
            self._enter(action_name)
            try:
                yield action_name
            finally:
                self._exit(action_name)

    def _enter(self, action: str) -> None:
        phase = lightning_phase(action)
        if phase == "data":
            self._run.fetch_started()
        if phase is not None and (recorder := self._recorder()):
            self._open[action] = recorder.guard(recorder.open, Kind.PHASE, phase)

    def _exit(self, action: str) -> None:
        if action in self._open and (recorder := self._recorder()):
            recorder.guard(recorder.close, self._open.pop(action))
        elif action.endswith("_batch_end") and action.startswith("[LightningModule]"):
            self._run.end_step()

    def _recorder(self) -> Recorder | None:
        return self._run.session.recorder if self._run.session else None

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped":  # while being copied or unpickled
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Whoever pickles the Trainer in mid-step gets Lightning's own profiler."""
        return self.wrapped.__reduce_ex__(protocol)
