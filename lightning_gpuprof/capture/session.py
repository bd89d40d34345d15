"""One run on one rank: windows, steps and the boundary that keeps our faults away from training."""

import contextlib
import functools
import math
import platform
import secrets
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

import torch

from lightning_gpuprof.analysis.totals.rank_run import Run
from lightning_gpuprof.capture.loader_workers import WorkerWatch
from lightning_gpuprof.capture.ranks import Peers
from lightning_gpuprof.capture.run_log import Journal
from lightning_gpuprof.capture.step import hooks, ranges
from lightning_gpuprof.capture.step.model_map import ModelMap
from lightning_gpuprof.capture.step.recorder import Recorder
from lightning_gpuprof.capture.step_clock import StepClock
from lightning_gpuprof.capture.timers.base import Timer
from lightning_gpuprof.capture.timers.choice import build_timer
from lightning_gpuprof.config import Options
from lightning_gpuprof.errors import InputError, warn
from lightning_gpuprof.formats import nvtx_names
from lightning_gpuprof.nsight.attached import attached_tool
from lightning_gpuprof.schema.records import FORMAT_VERSION, Header, Note, Progress, Step
from lightning_gpuprof.selection import Plan, Selection, default_selection
from lightning_gpuprof.torch_internals import private

_P = ParamSpec("_P")
_ENOUGH_CYCLES = 5
_MAX_STEPS_WATCHED_AFTER = 256
_MAX_STEPS_TO_AN_UPDATE = 32
_STEPS_BETWEEN_TRENDS = 100


class StandBack(Exception):
    """Profiling cannot go on, for a reason that is no bug."""

    @classmethod
    def for_other_profiler(cls, name: str = "another torch profiler") -> "StandBack":
        return cls(f"{name} is active, and two profilers at once crash the process. Switch one of them off.")


@dataclass(kw_only=True)
class Setting:
    """What an integration knows of its run."""

    model: torch.nn.Module
    device: torch.device
    name: str
    root: Path  # the run's folder goes inside
    peers: Peers
    stage: str = "fit"
    precision: str | None = None
    plan: Plan = field(default_factory=Plan)
    marked_phases: tuple[str, ...] = ()  # those of data, transfer and forward that the integration marks itself
    batch_size: int | None = None
    workers: WorkerWatch = field(default_factory=WorkerWatch)
    optimizers: Callable[[], list[Any]] = list
    on_trend: Callable[[Run, Step], None] | None = None  # gets the recent steps and the sum of all


def _guarded(method: Callable[Concatenate["Session", _P], None]) -> Callable[Concatenate["Session", _P], None]:
    @functools.wraps(method)
    def call(session: "Session", /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        if not session.closed:
            try:
                method(session, *args, **kwargs)
            except Exception as error:
                session.give_up(error)

    return call


class Session:
    """An integration calls `begin_step` before step `next_selected`, and `end_step` after each one from `wake` on."""

    def __init__(self, options: Options, setting: Setting) -> None:
        self.closed = self.failed = False
        self.recorder: Recorder | None = None
        self.journal: Journal | None = None
        self.next_selected: float = math.inf
        self.wake: float = math.inf
        self.folder = setting.root
        self.options, self.setting = options, setting
        self._window: contextlib.ExitStack | None = None
        self._step = contextlib.ExitStack()
        self._timer: Timer | None = None
        self._clock = StepClock(setting.device)
        self._trains = self._recorded_update = self._cut = False
        self._cycles_wanted = self._watch_until = 0
        self._start()

    @_guarded
    def _start(self) -> None:
        options, setting = self.options, self.setting
        proposal = f"{time.strftime('%Y%m%d-%H%M%S')}-{setting.stage}-{secrets.token_hex(3)}"
        self.folder = setting.root / setting.peers.agree("run", proposal)
        steps = options.steps
        self._selection = Selection(steps, options.every) if steps else default_selection(setting.plan, options.every)
        if options.records_rank(setting.peers.rank):
            setting.peers.join()
            self._look_ahead(setting.plan.first_step)
        else:
            self.closed = True

    def _look_ahead(self, step: int) -> None:
        following = self._selection.next_from(step)
        self.next_selected = math.inf if following is None else following
        lead = (_ENOUGH_CYCLES + 1) * (self.setting.plan.accumulation or 2) + 2
        self.wake = step if self._cycles_wanted > 0 and step <= self._watch_until else self.next_selected - lead

    @_guarded
    def begin_step(self, step: int) -> None:
        self.abandon_step()
        if step not in self._selection and self._window is None:
            self._look_ahead(step)
            return
        if hooks.is_installed() or private.other_profiler_is_active(allow_nvtx=attached_tool() is not None):
            raise StandBack.for_other_profiler()
        if self._window is None:
            self._open_window()
        assert self._timer is not None
        recorder = self.recorder = Recorder(step, self._model, self._timer, "forward" not in self.setting.marked_phases)
        self._step.enter_context(hooks.installed(recorder))
        self._step.callback(recorder.stop)
        recorder.start()
        self._step.enter_context(private.before_other_profilers(lambda: self.give_up(StandBack.for_other_profiler())))

    @_guarded
    def end_step(self, step: int, updated: bool) -> None:
        recorder, self.recorder = self.recorder, None
        if recorder is None:
            self._clock.lap(step, updated)
            self.setting.workers.hand_over(None)
            if self._cycles_wanted > 0 and (updated or not self._trains):
                self._cycles_wanted -= 1
                if not self._cycles_wanted:
                    self._write_cycles()
        else:
            self._step.close()
            self._save(recorder, updated)
            updated = updated or bool(recorder.optimizers)
            self._clock.lap(step, updated, timed=False)
            self._recorded_update |= updated
        self._look_ahead(step + 1)
        if self._window is not None and self.next_selected != step + 1:
            if self._awaits_update(step):
                self.next_selected = self.wake = step + 1
            else:
                self._close_window(step)
        elif self.journal is not None and self.journal.recent_steps >= _STEPS_BETWEEN_TRENDS:
            self._write_cycles()
            self._report_trend()
        if recorder is not None:
            self._clock.restart()

    @_guarded
    def abandon_step(self, cut: bool = False, error: BaseException | None = None) -> None:
        """Drop the running step, if any. `cut` says that it was a real one, whose figures will be missed."""
        recorder, self.recorder = self.recorder, None
        self._step.close()
        if recorder is not None and cut:
            self._cut = True
            if error is not None and "out of memory" in str(error).lower():
                self._note_out_of_memory(recorder, error)
            self._look_ahead(recorder.step + 1)
            if self.next_selected != recorder.step + 1:
                self._close_window(recorder.step, orderly=error is None)

    def _note_out_of_memory(self, recorder: Recorder, error: BaseException) -> None:
        layer, phase = recorder.running_layer(error)
        where = "outside every layer" if layer is None else f"in the {phase} of layer {layer or '(root)'}"
        note = Note("out-of-memory", f"Step {recorder.step} ran out of memory {where}.")
        self._write(note)
        warn(note.message)

    def move_to(self, device: torch.device) -> None:
        if device != self.setting.device:
            self.setting.device, self._clock = device, StepClock(device)

    @_guarded
    def restart_clock(self) -> None:
        self.setting.workers.hand_over(None)
        self._clock.restart()

    def _awaits_update(self, step: int) -> bool:
        """The default selection holds an update even where they come at other steps than planned."""
        in_reach = step < self._selection.ranges[0][1] + _MAX_STEPS_TO_AN_UPDATE
        return self.options.steps is None and in_reach and self._trains and not self._recorded_update

    def _open_window(self) -> None:
        setting = self.setting
        device = setting.device
        if self._timer is None:
            self._timer = build_timer(self.options.timer, device)
            self._timer.saves_to(self.folder, setting.peers.rank)
            self.journal = Journal(self.folder, self._header(self._timer.name))
        self._model = ModelMap(setting.model)
        self._write(Progress(True, setting.plan.steps_per_update), *self._limits())
        self._window = contextlib.ExitStack()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            torch.cuda.profiler.start()
            self._window.callback(torch.cuda.profiler.stop)
        domain = ranges.domain()
        self._window.callback(domain.end_range, domain.start_range(domain.get_event_attributes(nvtx_names.WINDOW)))
        if device.type == "cuda":
            self._window.callback(torch.cuda.synchronize, device)
        self._meet_under_nsys(f"open/{self.next_selected}")

    def _meet_under_nsys(self, key: str) -> None:
        """One nsys over several ranks has one shared window, which would cut the steps of a rank that is behind."""
        if attached_tool() == "nsys":
            if self.setting.device.type == "cuda":
                torch.cuda.synchronize(self.setting.device)
            self.setting.peers.meet(key)

    def _close_window(self, step: int, orderly: bool = True) -> None:
        if orderly:
            self._meet_under_nsys(f"close/{step}")
        window, self._window = self._window, None
        if window is not None:
            window.close()
        more_to_come = self.options.every is None and self.next_selected < math.inf
        self._write(Progress(self._cut or more_to_come, self.setting.plan.steps_per_update))
        self._cycles_wanted = _ENOUGH_CYCLES - self._write_cycles()
        self._watch_until = step + _MAX_STEPS_WATCHED_AFTER
        self._look_ahead(step + 1)
        if self.next_selected < math.inf:
            self._report_trend()

    def _report_trend(self) -> None:
        assert self.journal is not None
        recent = self.journal.take_recent()
        if self.setting.on_trend is not None and recent.tally.steps:
            self.setting.on_trend(recent, self.journal.overall)

    def _save(self, recorder: Recorder, updated: bool) -> None:
        if recorder.error is not None:
            raise recorder.error
        assert self._timer is not None
        setting = self.setting
        if self.options.keep_trace:
            self._timer.save_trace(self.folder / f"rank{setting.peers.rank}-step{recorder.step}.trace.json")
        step = recorder.reduce()
        setting.workers.hand_over(step)
        self._trains |= recorder.ran_backward
        if updated and setting.precision == "16-mixed" and not step.updates:
            message = "The gradient scaler skipped an update, so the optimizer's cost reads low. Select later steps."
            self._write(Note("update-skipped", message))
        elif updated and setting.stage == "fit":
            step.updates = max(step.updates, 1)
        step.samples = _samples_in(step.input_shapes, setting.batch_size)
        for phase in ("forward", "backward", "optimizer", *setting.marked_phases):
            step.phase_wall_ns.setdefault(phase, 0)
        optimizers = {id(optimizer): optimizer for optimizer in setting.optimizers()} | recorder.optimizers
        self._write(self._model.describe(optimizers.values(), recorder.grad_bytes), step, *self._timer.notes)
        if recorder.compiled:
            self._write(Note("compiling", "A selected step compiled. That work is in (compilation and profiling)."))
        if recorder.used_other_threads:
            self._write(Note("threads", "Layers ran on other Python threads, where their FLOPs cannot be counted."))

    def _limits(self) -> list[Note]:
        notes = []
        if self._model.replicated:
            message = "nn.DataParallel runs copies of the layers on other threads: their forward is missing. Use DDP."
            notes.append(Note("data-parallel", message))
        if not private.CAN_READ_SAVED:
            message = f"Saved bytes are unknown: torch {torch.__version__} does not show what the graph holds."
            notes.append(Note("no-saved-bytes", message))
        return notes

    def _header(self, timer: str) -> Header:
        setting, device = self.setting, self.setting.device
        return Header(
            FORMAT_VERSION,
            name=setting.name,
            timer=timer,
            stage=setting.stage,
            rank=setting.peers.rank,
            world_size=setting.peers.world_size,
            run=self.folder.name,
            created_ns=time.time_ns(),
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper(),
            gpu=device.type != "cpu",
            precision=setting.precision,
            peak_tflops=self.options.peak_tflops,
            depth=self.options.depth,
            versions={"python": platform.python_version(), "torch": str(torch.__version__)},
        )

    def _write(self, *records: Any) -> None:
        assert self.journal is not None
        self.journal.write(*records)

    def _write_cycles(self) -> int:
        # Other accelerators have no events to time with, and the host's clock would miss their work.
        cycles = self._clock.take_cycles(self._trains) if self.setting.device.type in ("cpu", "cuda") else []
        self._write(*cycles)
        return len(cycles)

    @_guarded
    def finish(self, error: BaseException | None = None) -> None:
        """End the run, normally or with the user's error. Safe to repeat."""
        self.abandon_step(cut=error is not None, error=error)
        unreached = self.options.every is None and self._window is None and self.next_selected < math.inf
        self._release()
        if error is None:
            if self.journal is not None:
                self._write_cycles()
            recorded = self.journal is not None and self.journal.steps > 0
            if not recorded or unreached:
                self._warn_unreached(recorded)
        self.closed = True
        self.setting.peers.publish(self.journal.total() if self.journal else None)

    def _warn_unreached(self, recorded: bool) -> None:
        first = self.setting.plan.first_step
        started = f" It resumed at step {first}." if first else ""
        what = "the rest of the selection was never reached" if recorded else "nothing was recorded"
        warn(
            f"{what}: the run never completed {'all' if recorded else 'any'} of steps {self._selection}.{started} "
            "Steps are batches, counted from 0 across epochs; select some that the run reaches."
        )

    def _release(self) -> None:
        self.next_selected = self.wake = math.inf
        self.recorder = None
        window, self._window = self._window, None
        try:
            self._step.close()
        finally:
            if window is not None:
                window.close()
            if self._timer is not None:
                self._timer.close()

    def give_up(self, error: Exception) -> None:
        """Warn once, release everything, and let training go on."""
        already, self.closed, self.failed = self.failed, True, True
        with contextlib.suppress(Exception):
            self._release()
        with contextlib.suppress(Exception):
            self.setting.peers.publish(self.journal.total() if self.journal else None)
        if not already:
            warn_stopped(error, self.folder)


def _samples_in(shapes: list[list[int]], batch_size: int | None) -> int | None:
    """The loader's batch size unless this batch is short: the first axis may also be time, or a graph's nodes."""
    leading = {shape[0] for shape in shapes if shape}
    found = leading.pop() if len(leading) == 1 else None
    if found is None or batch_size is None:
        return found or batch_size
    return batch_size if any(shape[1:2] == [batch_size] for shape in shapes) else min(found, batch_size)


def warn_stopped(error: Exception, folder: Path | None = None) -> None:
    if isinstance(error, StandBack | InputError):
        reason = str(error)
    elif isinstance(error, OSError) and folder is not None:
        reason = f"cannot write to {folder} ({error.strerror or error}). Free some space, or set dirpath."
    else:
        reason = f"it failed with {error!r}.\n" + "".join(traceback.format_exception(error)).rstrip()
    warn(f"profiling is off for the rest of this run, and training goes on: {reason}")
