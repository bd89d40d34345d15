"""One run on one rank. Integrations say where its steps begin and end; no fault of ours gets past it into training."""

import contextlib
import functools
import math
import os
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from threading import get_ident
from types import FrameType
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from msgspec import structs

from lightning_gpuprof.capture import stopping
from lightning_gpuprof.capture.batches import Batches, first_tensors
from lightning_gpuprof.capture.compile_events import CompileEvents
from lightning_gpuprof.capture.device import Device, device_for, gpu_indices_of
from lightning_gpuprof.capture.faults import CannotProfile, warn_stopped
from lightning_gpuprof.capture.history import History, Lap
from lightning_gpuprof.capture.loader_workers import WorkerWatch
from lightning_gpuprof.capture.memory_limit import MemoryLimit
from lightning_gpuprof.capture.observer import NO_BATCH, Listener, Observer
from lightning_gpuprof.capture.ranks import Ranks
from lightning_gpuprof.capture.recording import Recording, RunInfo, as_the_only_profiler, new_run_name
from lightning_gpuprof.capture.schedule import Schedule
from lightning_gpuprof.capture.step.out_of_memory import is_out_of_memory, note_on_recorded, note_on_unrecorded
from lightning_gpuprof.capture.step.recorder import Recorder, StepFacts
from lightning_gpuprof.config import Options
from lightning_gpuprof.errors import warn
from lightning_gpuprof.formats import run_status
from lightning_gpuprof.nsight.attached import attached_tool
from lightning_gpuprof.schema.records import Note, Progress, Record, Step
from lightning_gpuprof.selection import format_ranges
from lightning_gpuprof.torch_internals import autograd, autograd_threads, features, module_calls, other_profilers
from lightning_gpuprof.torch_internals.inductor import compilation
from lightning_gpuprof.torch_internals.loaders import Feed

_P = ParamSpec("_P")
_S = TypeVar("_S", bound="Session")
_STEPS_BETWEEN_TRENDS = 100
_UPDATE_SKIPPED = Note(
    "update-skipped", "The gradient scaler skipped an update, so the optimizer's cost reads low. Select later steps."
)
_started: "weakref.WeakSet[Session]" = weakref.WeakSet()


def guarded(method: Callable[Concatenate[_S, _P], None]) -> Callable[Concatenate[_S, _P], None]:
    """The method does nothing once the session is over, and a fault in it ends the session."""

    @functools.wraps(method)
    def call(session: _S, /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        if not session.is_over:
            try:
                method(session, *args, **kwargs)
            except Exception as error:
                session.give_up(error)

    return call


class _StepSoFar:
    """What the observer has seen since the last step ended."""

    __slots__ = ("divisor", "gap_ns", "has_failed", "has_stepped", "loss_factor", "losses", "trained", "work_end")

    def __init__(self) -> None:
        self.trained = self.has_stepped = self.has_failed = False
        self.losses: list[Any] = []  # readings; in a recorded step tensors, so that its trace holds no work of ours
        self.loss_factor = self.divisor = 1.0
        self.gap_ns = 0
        self.work_end: Any = None


class Session(Listener):
    """Adds every step to the run's history, and records the selected ones in depth.

    Build it before loaders start their workers or anything is compiled, and `start` it before the first step. Then
    call `begin_step` and `end_step` for each batch, `switch_to` for what runs between them, and at last `finish`.

    Attributes:
        step: The number of the running step, or else of the next.
        activity: What the time since the history's last mark has gone into; one of `records.ACTIVITIES`.
        folder: Where the run is saved; None until it has started.
        recorder: That of the running step, if it is recorded.
        has_recorded: Whether any step has been saved.
        has_warned: Whether the user has been told of a fault.
    """

    ranks: Ranks
    _run: RunInfo
    _schedule: Schedule
    _history: History

    def __init__(self, options: Options, stage: str) -> None:
        self.options, self.stage = options, stage
        self.step, self.activity = 0, "steps"
        self.in_step = self.is_over = self.has_warned = self.has_recorded = False
        self.folder: Path | None = None
        self.recorder: Recorder | None = None
        self.observer = Observer(self)
        self._thread: int | None = None  # the one that runs the steps, once it has started
        self._device = Device(torch.device("cpu"))
        self._for_the_run, self._for_the_step = contextlib.ExitStack(), contextlib.ExitStack()
        self._batches, self._so_far, self._workers = Batches(), _StepSoFar(), WorkerWatch()
        self._recording: Recording | None = None
        self._unconfirmed: list[Record] = []  # of a step that may turn out not to have ended
        self._has_resumed = self._has_lost_a_step = False
        self._explained_error = ""
        self._install()

    @guarded
    def _install(self) -> None:
        features.take_notes()  # those of an earlier run
        self._compile_events = CompileEvents()
        self.keep(self.observer.installed())
        self.keep(compilation.graphs_mapped())
        if self.options.trace_workers:
            self.keep(self._workers.installed())

    @guarded
    def keep(self, patch: contextlib.AbstractContextManager[Any]) -> None:
        """Install something until the session is over."""
        self._for_the_run.enter_context(patch)

    @guarded
    def start(self, run: RunInfo, ranks: Ranks | None = None, under_way: tuple[int, int] | None = None) -> None:
        """`under_way` is as for `History`."""
        options, ranks = self.options, ranks or Ranks.of_this_process(self.stage)
        self.ranks, self.folder = ranks, run.root / ranks.agree("run", new_run_name(self.stage))
        run_status.note_run(self.folder)
        if ranks.rank == 0 and options.ranks and options.ranks[0][0] >= ranks.world_size:
            raise CannotProfile(
                f"ranks={format_ranges(options.ranks)} names no rank of this job, whose last is {ranks.world_size - 1}."
            )
        self._records_rank = options.records_rank(ranks.rank)
        self._stop = stopping.Stop(ranks) if run_status.stops_early() else None
        if not self._records_rank and self._stop is None:
            self._release()
            return
        self._run, self._schedule, self.step = run, Schedule(options, run.plan), run.plan.first_step
        self._use_device(run.device())
        self._history = History(self._device, self.step, under_way)
        self._memory_limit = MemoryLimit(ranks.world_size)
        if self._records_rank:
            ranks.join()
        self._thread = get_ident()
        autograd_threads.sign()  # an optimizer may step inside backward
        _started.add(self)

    def _use_device(self, device: torch.device) -> None:
        self._device = device_for(device)
        for index in gpu_indices_of(self._run.model):
            self._device.add_gpu(index)
        self.keep(self._device.before_peak_resets(self._before_peak_reset))

    @guarded
    def _before_peak_reset(self) -> None:
        self._history.memory.before_peak_reset()

    def _follow_the_model(self) -> None:
        """It may move to a GPU at any time before the first window."""
        if self._recording is None and (device := self._run.device()) != self._device.torch_device:
            self._use_device(device)
            self._history.move_to(self._device)

    # What integrations say

    @property
    def is_running(self) -> bool:
        return self._thread is not None

    @property
    def records_step(self) -> bool:
        """Whether the running step, or else the next, is a selected one."""
        return self._thread is not None and self.step >= self._schedule.next_recorded and self._records_rank

    @guarded
    def move_to(self, step: int) -> None:
        """Between steps, for a loop that counts them itself."""
        if self.is_running and step != self.step:
            self.step = step
            self._schedule.move_to(step)

    @guarded
    def begin_step(self) -> None:
        if self._thread is None or self.in_step:
            return
        if self._unconfirmed:
            self._save()
        if self.activity != "steps":
            if not self._has_resumed:
                self.switch_to("steps")
            self.activity = "steps"
        self._thread, self.in_step, self.observer.is_past_backward = get_ident(), True, False
        self._batches.wants_inputs = True
        if not self._batches.has_loader and not self._run.steps_adjoin:
            self._so_far.gap_ns = time.perf_counter_ns() - self._history.marked_ns
        self.observer.watch_calls(True)
        if self.records_step:
            self._begin_recording()

    @guarded
    def end_step(self, updated: bool = False, *, error: BaseException | None = None, is_broken: bool = False) -> None:
        """`updated` is for an integration that knows of updates. The user may catch `error`, and go on."""
        if self.in_step:
            self._end_step(updated, error, is_broken)

    def _end_step(self, updated: bool, error: BaseException | None, is_broken: bool, is_certain: bool = True) -> None:
        step, so_far, recorder, batches = self.step, self._so_far, self.recorder, self._batches
        if recorder is not None:
            recorder.end()
        self.step, self.in_step, self._so_far = step + 1, False, _StepSoFar()
        self._rest()
        fetched = batches.fetched
        load, masks, wait_ns = batches.take()
        load.nodes = self._memory_limit.step_ended()
        lap = Lap(step, load, wait_ns, updated or so_far.has_stepped)
        if not batches.has_loader:
            lap.wait_ns, lap.work_end = so_far.gap_ns if is_certain else None, so_far.work_end
        is_broken = is_broken or so_far.has_failed or error is not None
        skipped = updated and not so_far.has_stepped and self._run.precision == "16-mixed"
        self._schedule.step_ended(step, trained=so_far.trained, updated=lap.updated, skipped=skipped)
        if recorder is not None:
            facts = StepFacts(
                updated=lap.updated and not skipped and self.stage == "fit",
                load=structs.replace(load),
                fetched_batches=fetched if self._run.plan.fetches_ahead else None,
                marked_phases=("forward", "backward", "optimizer", *self._run.marked_phases),
                worker_time=self._workers.take(),
            )
            self._end_recording(recorder, None if is_broken else facts, error, [_UPDATE_SKIPPED] if skipped else [])
            lap.activity, so_far.losses = "profiler", [self._read(loss) for loss in so_far.losses]
        elif is_broken:
            lap.activity = "other"
        if error is None:  # or the device may have failed
            self._add_readings(lap, so_far, masks)
        if step == self._run.plan.first_step:
            self._follow_the_model()
        if (self._history.add_step(lap, batches.feed) or recorder is not None) and is_certain:
            self._save()
        if self._stop is not None and error is None and self._stop.is_reached(step, self._steps_to_go(step)):
            self._run.conclude()
            stopping.end_program(self.ranks.rank)

    def _add_readings(self, lap: Lap, so_far: _StepSoFar, masks: list[torch.Tensor]) -> None:
        if so_far.losses and not any(loss is None for loss in so_far.losses):
            lap.losses, lap.loss_factor = tuple(so_far.losses), so_far.loss_factor
            if so_far.divisor != 1 and math.isclose(so_far.divisor, len(lap.losses)):  # the batch came in chunks
                lap.loss_factor *= so_far.divisor
            elif len(lap.losses) == 1 and math.isclose(so_far.divisor, round(so_far.divisor)):
                lap.loss_divisor = round(so_far.divisor)
        for mask in masks:
            if (unmasked := self._read(torch.count_nonzero(mask))) is not None:
                lap.unmasked += (unmasked,)
                lap.load.masked += mask.numel()

    def _read(self, value: torch.Tensor) -> Any:
        return None if self._device.is_capturing_graph() else self._device.read_later(value)

    def _steps_to_go(self, step: int) -> int | None:
        """How many more give steady figures; None until all else is in."""
        if not self._records_rank or not self._schedule.is_through(step):
            return None
        step_ns = self._history.slowdown.usual_step_ns
        return stopping.steps_to_go(step_ns, self._batches.feed.prefetched, self._schedule.cycle)

    @guarded
    def drop_step(self, activity: str) -> None:
        """The step that has begun, if any, was none: the time since the last one went into this activity."""
        if self._thread is None:
            return
        self.in_step, self.activity = False, activity
        self._rest()
        if self.recorder is not None:
            self.recorder = None
            self._for_the_step.close()
            self._history.mark("profiler")
        self.switch_to(activity)

    def withdraw_step(self) -> None:
        """The last step had not ended after all, so it is left out."""
        lap, self.activity = self._history.last_lap, "other"
        if lap is not None and lap.activity == "steps":
            lap.activity = "other"
        self._has_lost_a_step |= bool(self._unconfirmed)
        self._unconfirmed = []

    @guarded
    def switch_to(self, activity: str) -> None:
        """Between steps: something else comes next. What has been fetched and called since the last is for none."""
        if self._thread is None:
            return
        self._history.mark(self.activity)
        if self.activity != "steps":
            self._batches.forget()
            self._so_far = _StepSoFar()
            self._memory_limit.forget()
            self._workers.take()
        self.activity, self._has_resumed = activity, False

    @guarded
    def note_loss(self, loss: Any, factor: float = 1, divisor: float = 1) -> None:
        """A batch's loss is `factor` times this one. The loop has just divided it by `divisor`."""
        if self.in_step and type(loss) is torch.Tensor and loss.numel() == 1:
            so_far = self._so_far
            so_far.losses.append(self._read(loss) if self.recorder is None else loss.data)
            so_far.loss_factor, so_far.divisor = factor, divisor

    @guarded
    def add_note(self, note: Note) -> None:
        """For the report, once a window has opened."""
        if self._recording is not None:
            self._recording.log.write(note)

    def add_new_layers(self) -> None:
        """The run's model has gained some in a recorded step."""
        if self._recording is not None and self.recorder is not None:
            self.recorder.guard(self._recording.add_new_layers, self.recorder)

    # What the observer says

    @property
    def wants_inputs(self) -> bool:  # type: ignore[override]
        return self._batches.wants_inputs

    def _rest(self) -> None:
        """No call is of interest until the next step, fetch or backward."""
        self.observer.watch_calls(False)

    @guarded
    def fetching(self, feed: Feed, frame: FrameType) -> None:
        """Between steps, a second batch from a loader that they do not use is an evaluation's."""
        if self.in_step or get_ident() != self._thread:
            return
        is_for_steps = self._batches.feeds_steps(feed.source)
        if not is_for_steps and self._history.last_lap is not None and self._batches.has_fetched_from(feed.source):
            self.activity = "evaluation"
        if self.activity == "evaluation":  # it may use the steps' own loader, so only a step ends it for certain
            self.switch_to("evaluation")
            self._has_resumed = is_for_steps
        elif self.activity != "steps":
            self.switch_to("steps")

    @guarded
    def fetched(self, feed: Feed, batch: Any, wait_ns: int) -> None:
        if get_ident() != self._thread:
            if not self._batches.has_loader:  # that thread may be the loop's prefetcher
                self._batches.note_feed(feed)
            return
        self._batches.note_batch(feed, batch, wait_ns)
        if batch is NO_BATCH:
            self._has_resumed = False
        elif self.in_step:
            self.observer.watch_calls(True)

    def prefetching(self, feed: Feed) -> None:
        if get_ident() == self._thread:
            self._batches.note_feed(feed)

    def calling(self, callee: Any, frame: FrameType) -> bool:
        self.note_inputs(frame)
        return True

    @guarded
    def note_inputs(self, frame: FrameType) -> None:
        if self.in_step and self._batches.wants_inputs and get_ident() == self._thread:
            args, keywords = module_calls.inputs_in(frame)
            self._note_tensors(first_tensors([*args, *keywords.values()]), keywords)

    def _note_tensors(self, tensors: list[torch.Tensor], keywords: dict[str, Any]) -> None:
        if tensors:
            self._batches.note_inputs(tensors, keywords)
            self._rest()

    @guarded
    def backward_starting(self, roots: Any, unscaled_loss: tuple[torch.Tensor, float] | None) -> None:
        if not self.in_step or get_ident() != self._thread or self._run.tells_loss or len(roots) != 1:
            return
        if unscaled_loss is not None:
            self.note_loss(unscaled_loss[0], divisor=unscaled_loss[1])
        elif type(loss := roots[0]) is torch.Tensor:
            self.note_loss(loss, divisor=autograd.constant_divisor(loss))

    @guarded
    def backward_ended(self, has_failed: bool) -> None:
        if self.in_step and get_ident() == self._thread:
            self._so_far.trained = True
            self._so_far.has_failed |= has_failed
            self._batches.note_backward()
            self.observer.watch_calls(True)
            if not has_failed:
                self._note_work()

    @guarded
    def updated(self) -> None:
        if self._thread is not None and autograd_threads.works_for(self._thread):
            self._so_far.has_stepped = True
            self._note_work()

    def _note_work(self) -> None:
        """Where steps adjoin and have no loader, what follows the last backward or update is the wait for a batch."""
        if self._run.steps_adjoin and not self._batches.has_loader and not self._device.is_capturing_graph():
            self._so_far.work_end = self._device.timestamp(reuse=self._so_far.work_end)

    @guarded
    def saving(self) -> None:
        if get_ident() == self._thread:
            self._history.mark(self.activity)

    @guarded
    def saved(self) -> None:
        if get_ident() == self._thread:
            self._history.mark("checkpoints")

    # Recorded steps

    def _begin_recording(self) -> None:
        assert self.folder is not None
        self._for_the_step.enter_context(as_the_only_profiler())
        self._memory_limit.begin()
        with self.ranks.pausing():
            self._follow_the_model()
            if self._recording is None:
                self._recording = Recording(self.options, self._run, self._device, self.ranks, self.folder, self.stage)
            if not self._recording.in_window:
                self._recording.open_window()
                self._history.catch_up()
                self._save()
            if self._history.last_lap is None or self._history.last_lap.activity != "profiler":
                self._workers.take()
            recorder = self.recorder = self._recording.new_recorder(self.step, self._memory_limit)
            self._for_the_step.enter_context(self.observer.recording(recorder))
            self._for_the_step.enter_context(self._recording.syncs_marked())
            self._for_the_step.callback(recorder.stop)
            recorder.start_timer()
            give_way = functools.partial(self.give_up, CannotProfile.beside())
            self._for_the_step.enter_context(other_profilers.before_any_starts(give_way))
        self.ranks.meet(f"step/{self.step}", patient=attached_tool() == "nsys")
        recorder.begin()

    def _end_recording(
        self, recorder: Recorder, facts: StepFacts | None, error: BaseException | None, notes: list[Note]
    ) -> None:
        """With no `facts`, the step broke and is left out."""
        recording, self.recorder = self._recording, None
        assert recording is not None
        with self.ranks.pausing():
            self._for_the_step.close()
            if facts is not None:
                self._unconfirmed = [*recording.records_of(recorder, facts, self._compile_events), *notes]
                peaks = (record.peak_bytes.values() for record in self._unconfirmed if isinstance(record, Step))
                self._history.memory.note_peak(max(next(peaks), default=0))
            elif error is not None and is_out_of_memory(error):
                self._explain(error, note_on_recorded(error, recorder, self._device))
            self._has_lost_a_step |= facts is None
            has_more = self._schedule.next_recorded < math.inf
            if not self.records_step:
                recording.close_window(recorder.step if error is None else None)
                if error is None:
                    recording.settle_cupti(is_last=not has_more and not self._schedule.seeks_update)
            if has_more and (not recording.in_window or recording.log.recent_steps >= _STEPS_BETWEEN_TRENDS):
                self._history.catch_up()
                self._save()
                if (recent := recording.log.take_recent()).tally.steps:
                    self._run.on_trend(recent, recording.log.overall)

    def _explain(self, error: BaseException, note: Note) -> None:
        self._explained_error = str(error)
        self.add_note(note)
        warn(note.message)

    def _save(self, is_running: bool = True, was_in_window: bool = False) -> None:
        """Write all that is new. Before the first window there is no file, and the history waits in memory."""
        if self._recording is None:
            return
        plan, feed = self._run.plan, self._batches.feed
        if plan.accumulation is not None:
            plan = replace(plan, accumulation=self._run.accumulation() or plan.accumulation)
        in_window = was_in_window or self._recording.in_window
        progress = Progress(
            partial=in_window or self._has_lost_a_step or self._schedule.is_unfinished(self.step),
            steps_per_update=plan.steps_per_update,
            is_running=is_running,
            has_loader=self._batches.has_loader,
            workers=feed.workers,
            prefetched=feed.prefetched,
            slowdown=self._history.slowdown.found(feed.workers),
        )
        records = [*self._unconfirmed, *self._history.records, *features.take_notes(), progress]
        self._unconfirmed = []
        self._history.records.clear()
        self._recording.log.write(*records)
        self.has_recorded = self._recording.log.steps > 0

    # The end

    def finish(self, error: BaseException | None = None) -> None:
        """End the run, normally or with the user's error. Safe to repeat."""
        self._wind_up(error)
        self._release()

    @guarded
    def _wind_up(self, error: BaseException | None) -> None:
        if self._thread is None or not self._records_rank:
            return
        self._stop = None
        if error is None:
            self.drop_step("other" if self.in_step else self.activity)
        else:
            with contextlib.suppress(RuntimeError):  # the device may have failed
                self._end_step(False, error, True) if self.in_step else self._history.mark(self.activity)
            if is_out_of_memory(error) and str(error) != self._explained_error:
                self._explain(error, note_on_unrecorded(error, self._run.model, device_for(self._run.device())))
        recording = self._recording
        was_in_window = recording is not None and recording.in_window
        if recording is not None:
            recording.close_window()
            with contextlib.suppress(*(() if error is None else (RuntimeError,))):
                self._history.finish(may_wait=error is None)
            self._unconfirmed += self._history.slowdown.notes(self._batches.feed.workers)
            self._save(is_running=False, was_in_window=was_in_window and self.step in self._schedule.selection)
            if error is None and (self._schedule.next_recorded < math.inf or self._schedule.seeks_update):
                recording.settle_cupti(is_last=True)
        if error is None and (not self.has_recorded or (self._schedule.is_unfinished(self.step) and not was_in_window)):
            self.has_warned = True
            warn(self._schedule.unreached_message(self.has_recorded))

    def _release(self) -> None:
        """Undo all that is installed, as far as that can be done."""
        self.is_over, self.in_step, self.recorder, self._thread = True, False, None, None
        recording, self._recording = self._recording, None  # with the events of a step that was never reduced
        vars(self).pop("_run", None)  # and the model
        total = None
        for release in (self._for_the_step.close, self._for_the_run.close):
            with contextlib.suppress(Exception):
                release()
        if recording is not None:
            with contextlib.suppress(Exception):
                recording.close_window()
            with contextlib.suppress(Exception):
                total = recording.log.total() if self.ranks.world_size > 1 else None
        if self.folder is not None:
            with contextlib.suppress(Exception):
                self.ranks.publish(total)

    def give_up(self, error: Exception) -> None:
        """Warn once, release everything, and let training go on."""
        has_warned, self.has_warned = self.has_warned, True
        if self._recording is not None:
            with contextlib.suppress(Exception):  # what the history has so far is sound
                self._history.catch_up()
                self._save(is_running=False)
        self._release()
        if not has_warned:
            warn_stopped(error, self.folder)


def _silence_in_child() -> None:
    """A loader's workers are forked in mid-run."""
    for session in _started:
        session.is_over, session._thread = True, None
        session.observer.silence()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_silence_in_child)
