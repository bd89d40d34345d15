"""The session: one run of training on one rank, as an adapter in ``integrations`` drives it.

It is also the boundary for our own faults. None gets past it into training: it warns once, and removes everything.
"""

import contextlib
import functools
import math
import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from threading import get_ident
from types import FrameType
from typing import Any, Concatenate, ParamSpec, TypeVar

from lightning_gpuprof.capture import stopping
from lightning_gpuprof.capture.device import device_for, gpu_indices_of, is_capturing_graph
from lightning_gpuprof.capture.faults import CannotProfile, warn_stopped
from lightning_gpuprof.capture.history import RunHistory
from lightning_gpuprof.capture.observer import LoopListener, LoopObserver
from lightning_gpuprof.capture.out_of_memory import is_out_of_memory, note_on_recorded, note_on_unrecorded
from lightning_gpuprof.capture.ranks import Ranks
from lightning_gpuprof.capture.recording import RunInfo, RunRecording, new_run_name
from lightning_gpuprof.capture.schedule import Schedule
from lightning_gpuprof.capture.step.recorder import StepRecorder
from lightning_gpuprof.capture.step_stats import StepStats
from lightning_gpuprof.config import Options
from lightning_gpuprof.errors import warn
from lightning_gpuprof.launcher import run_status
from lightning_gpuprof.nsight.tools import attached_tool
from lightning_gpuprof.schema.records import Note, Progress
from lightning_gpuprof.selection import format_ranges
from lightning_gpuprof.torch_internals import autograd, features
from lightning_gpuprof.torch_internals.inductor import compilation
from lightning_gpuprof.torch_internals.loaders import Feed

_P = ParamSpec("_P")
_S = TypeVar("_S", bound="Session")
_STEPS_BETWEEN_TRENDS = 100
_started: "weakref.WeakSet[Session]" = weakref.WeakSet()


def guarded(method: Callable[Concatenate[_S, _P], None]) -> Callable[Concatenate[_S, _P], None]:
    """Make a session's method do nothing once the session is over, and make a fault in it end the session."""

    @functools.wraps(method)
    def call(session: _S, /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        if not session.is_over:
            try:
                method(session, *args, **kwargs)
            except Exception as error:
                session.give_up(error)

    return call


class Session(LoopListener):
    """Knows which step is running, and sees that every step is counted and the selected ones are recorded.

    It only directs. Its `observer` watches torch, a `RunHistory` adds up every step, a `Schedule` says which are
    selected, and its `recording` (a `RunRecording`) records and saves those, each through a `StepRecorder` of its own.

    Build it before loaders start their workers or anything is compiled, and `start` it before the first step. Then call
    `begin_step` and `end_step` for each batch, `switch_to` for what runs between them, and at last `finish`.

    Attributes:
        step: The number of the running step, or else of the next.
        activity: What the time since the history's last mark has gone into; one of `records.ACTIVITIES`.
        is_running: Whether it has started, and is not over. A rank that records nothing is over as it starts.
        in_step: Whether it is between `begin_step` and `end_step`.
        folder: Where the run is saved; None until it has started.
        has_recorded: Whether any step has been saved.
        has_warned: Whether the user has been told of a fault.
    """

    ranks: Ranks
    _run: RunInfo
    _schedule: Schedule
    _history: RunHistory
    _finds_steps = False  # a subclass that no adapter drives finds the steps itself, from the observer's events

    def __init__(self, options: Options, stage: str) -> None:
        self.options, self.stage = options, stage
        self.step, self.activity = 0, "steps"
        self.is_running = self.in_step = self.is_over = self.has_recorded = self.has_warned = False
        self.folder: Path | None = None
        self.observer = LoopObserver(self, tells_passes=self._finds_steps)
        self._for_the_run = contextlib.ExitStack()
        self._stop: stopping.Stop | None = None
        self._trial, self._has_stopped = stopping.trial if stage == "fit" else None, False
        self._has_resumed = False  # after an evaluation, the steps' own loader has been asked for a batch again
        self._explained_error = ""  # the out-of-memory error that already has a note
        self._install()

    @guarded
    def _install(self) -> None:
        features.take_notes()  # this drops those of an earlier run
        self.recording = RunRecording(self.options, self.stage, self.observer)
        self.keep(self.observer.installed())
        self.keep(compilation.graphs_mapped())
        if self.options.trace_workers:
            self.keep(self.recording.workers.installed())

    @guarded
    def keep(self, patch: contextlib.AbstractContextManager[Any]) -> None:
        """Install a patch, and keep it until the session is over."""
        self._for_the_run.enter_context(patch)

    @guarded
    def start(self, run: RunInfo, ranks: Ranks | None = None, under_way: tuple[int, int] | None = None) -> None:
        """Agree on the run's folder with the other ranks, and start the clock.

        Args:
            under_way: For a first step that has already begun; see `RunHistory`.
        """
        options, ranks = self.options, ranks or Ranks.of_this_process(self.stage)
        self.ranks, self.folder = ranks, run.root / ranks.agree("run", new_run_name(self.stage))
        run_status.note_run(self.folder)
        if ranks.rank == 0 and options.ranks and options.ranks[0][0] >= ranks.world_size:
            raise CannotProfile(
                f"ranks={format_ranges(options.ranks)} names no rank of this job, whose last is {ranks.world_size - 1}."
            )
        if (trial := self._trial) is not None:
            run = trial.begin(run)
            self._stop = stopping.Stop(ranks, trial.steps and run.plan.first_step + trial.steps - 1)
        elif run_status.stops_early():
            self._stop = stopping.Stop(ranks)
        if options.records_rank(ranks.rank):
            ranks.join()
        elif self._stop is None:  # with a stop, even a rank that records nothing counts its steps
            self._release()
            return
        self._run, self.step = run, run.plan.first_step
        records = options.records_rank(ranks.rank) and (trial is None or trial.records)
        self._schedule = Schedule(options, run.plan, records)
        self._use_device()
        if under_way is None:
            self.observer.stats = StepStats()
        self._history = RunHistory(self.observer.device, self.step, under_way)
        self._history.loads.look_at(run.model)
        self.recording.start(run, ranks, self.folder)
        self.is_running = True
        self.observer.thread, self.observer.reads_loss = get_ident(), not run.tells_loss
        autograd.tag_thread()  # an optimizer may step inside backward, on autograd's thread
        _started.add(self)

    def _use_device(self) -> None:
        device = self.observer.device = device_for(self._run.device())
        for index in gpu_indices_of(self._run.model):
            device.add_gpu(index)
        self.keep(device.before_peak_resets(self._before_peak_reset))

    @guarded
    def _before_peak_reset(self) -> None:
        self._history.memory.before_peak_reset()

    def _follow_the_model(self) -> None:
        """Switch to the model's device if it has moved, which it may until the first step is recorded."""
        if self.recording.log is None and self._run.device() != self.observer.device.torch_device:
            self._use_device()
            self.observer.stats.work_end = None
            self._history.move_to(self.observer.device)

    # Steps

    @property
    def records_step(self) -> bool:
        """Whether the running step, or else the next, is a selected one."""
        return self.is_running and self.step >= self._schedule.next_recorded

    @property
    def recorder(self) -> StepRecorder | None:
        """The recorder of the running step, if that step is recorded."""
        return self.recording.recorder if self.is_running else None

    @guarded
    def move_to(self, step: int) -> None:
        """Set the number of the next step, for a loop that counts its steps itself."""
        if self.is_running and step != self.step:
            self.step = step
            self._schedule.move_to(step)

    def begin_step(self) -> None:
        """Begin the next step, unless one is running.

        This and `end_step` run in every step, so they catch faults themselves and spare the call of `guarded`.
        """
        if self.in_step or not self.is_running:
            return
        try:
            if self.recording.between_steps is not None:
                self.recording.unsaved += self.recording.stop_between_steps()
            if self.activity != "steps":
                self._resume()
            self.in_step = True
            self.observer.begin_step()
            if self.step >= self._schedule.next_recorded and not is_capturing_graph():
                self._begin_recording()
        except Exception as error:
            self.give_up(error)

    def _resume(self) -> None:
        """Go back to the steps after another activity, such as an evaluation."""
        if self.recording.unsaved:
            self._save()
        if not self._has_resumed:
            self.switch_to("steps")
        self.activity = "steps"

    def end_step(self, updated: bool = False, error: BaseException | None = None, is_certain: bool = True) -> None:
        """End the running step, if there is one: finish its recording, and add it to the history.

        Args:
            updated: The adapter knows that the step had an update, whether or not the observer saw one.
            error: The user's error that broke the step. They may catch it, and go on.
            is_certain: False if `withdraw_step` may still follow. Nothing is then saved until the next step begins.
        """
        if not self.in_step:
            return
        try:
            observer, stats, step = self.observer, self.observer.stats, self.step
            observer.stats, self.step, self.in_step = StepStats(), step + 1, False
            stats.step, stats.updated = step, updated or stats.weights > 0
            if stats.batches and not self._finds_steps:
                observer.usual_feed = stats.batches[0][0]
            if error is not None or stats.has_failed:
                stats.counts_as, stats.masks = "other", []  # the device may have failed, so no mask is read
            if step + 1 >= self._schedule.next_of_interest:
                self._end_step_of_interest(stats, error)
            elif stats.updated:
                self._schedule.last_update = step
            has_new_records, was_recorded = self._history.add_step(stats), stats.counts_as == "profiler"
            if (has_new_records or was_recorded) and is_certain:
                self._save()
            if was_recorded and error is None:
                self.recording.watch_between_steps(stats)
            elif self.recording.has_sync_filter:
                self.recording.remove_sync_filter()
            if self._trial is not None:
                self._trial.add(stats)
            if self._stop is not None and error is None and self._stop.is_reached(step, self._steps_to_go(step)):
                self._has_stopped = True
                self._run.conclude()
                stopping.end_program(self.ranks.rank)
        except Exception as fault:
            self.give_up(fault)

    def _steps_to_go(self, step: int) -> int | None:
        """How many more steps ``run --stop`` needs for a steady step time; None while any are still to be recorded."""
        history, schedule = self._history, self._schedule
        if not schedule.is_through(step):
            return None
        return stopping.steps_to_go(history.slowdown.usual_step_ns, history.loads.feed.prefetched, schedule.cycle)

    def withdraw_step(self) -> None:
        """Leave the last step out of all figures, as it had not ended after all."""
        stats, recording, self.activity = self._history.last_step, self.recording, "other"
        if stats is not None and stats.counts_as == "steps":
            stats.counts_as = "other"
        recording.has_lost_a_step |= bool(recording.unsaved)
        recording.unsaved = []

    @guarded
    def note_loss(self, loss: Any, factor: float = 1, is_share: bool = False) -> None:
        """Report the running step's loss, for an integration that `tells_loss`. See `LoopObserver.note_loss`."""
        self.observer.note_loss(loss, factor, is_share)

    # What runs between them

    @guarded
    def switch_to(self, activity: str) -> None:
        """Say what comes next between two steps. What another activity has fetched and called is no part of a step."""
        if self.is_running:
            self.recording.stop_between_steps()
            self._history.mark(self.activity)
            if self.activity != "steps":
                self.observer.stats = StepStats()
                self.recording.workers.take()
            self.activity, self._has_resumed, self.observer.usual_feed = activity, False, None

    @guarded
    def drop_step(self, activity: str) -> None:
        """Say that the running step, if any, was no step: the time since the last one went into this activity."""
        if self.is_running:
            self.in_step, self.activity = False, activity
            if self.recording.recorder is not None:
                self.recording.stop_step()
                self._history.mark("profiler")
            self.switch_to(activity)

    # What the observer reports

    def fetching(self, feed: Feed, frame: FrameType) -> None:
        """Recognise an evaluation: between two steps, it takes a second batch from a loader that they do not use."""
        if not self.is_running or self.in_step or get_ident() != self.observer.thread:
            return
        is_for_steps = self._history.last_step is None or feed.source in self._history.sources_of_steps()
        if not is_for_steps and any(other is feed for other, _ in self.observer.stats.batches):
            self.activity = "evaluation"
        if self.activity == "evaluation":  # it may use the steps' own loader, so only a step ends it for certain
            self.switch_to("evaluation")
            self._has_resumed = is_for_steps
        elif self.activity != "steps":
            self.switch_to("steps")

    def exhausted(self) -> None:
        """An epoch has ended. What follows it is no part of the next epoch's first step."""
        if self.is_running and get_ident() == self.observer.thread:
            self._has_resumed = False
            if not self.in_step and self.activity == "steps":
                self.switch_to("other")

    def started_loader(self, source: int, time_ns: int) -> None:
        if source in self._history.sources_of_steps():
            self._history.loader_start_ns += time_ns

    def saving(self) -> None:
        if get_ident() == self.observer.thread:
            self._history.mark(self.activity)

    def saved(self) -> None:
        if get_ident() == self.observer.thread:
            self._history.mark("checkpoints")

    # Recorded steps

    def _begin_recording(self) -> None:
        """Set the step's recorder up, and wait for the other ranks to do the same before its clock starts."""
        with self.ranks.pausing():
            self._follow_the_model()
            self._history.catch_up()
            self.recording.prepare_step(self.observer.device, self._history.loads.nodes)
            self._save()
            recorder = self.recording.start_step(
                self.step,
                give_way=functools.partial(self.give_up, CannotProfile.beside()),
                before=self._history.last_step,
                updates=self._schedule.is_due_to_update(self.step),
            )
        self.ranks.meet(f"step/{self.step}", patient=attached_tool() == "nsys")
        recorder.begin()

    def _end_step_of_interest(self, stats: StepStats, error: BaseException | None) -> None:
        """End a step that is recorded, comes just before one that is, or may show the schedule an update."""
        was_skipped = stats.updated and not stats.weights and self._run.precision == "16-mixed"  # by a gradient scaler
        if (recorder := self.recording.recorder) is not None:
            recorder.end()
        self._schedule.step_ended(stats.step, trained=stats.has_backward, updated=stats.updated, skipped=was_skipped)
        if stats.step == self._run.plan.first_step:
            self._follow_the_model()
        if recorder is None:
            self.recording.workers.take()  # now, as the next step's batch may arrive before that step begins
            return
        with self.ranks.pausing():
            self._end_recording(recorder, stats, error, was_skipped)

    def _end_recording(
        self, recorder: StepRecorder, stats: StepStats, error: BaseException | None, was_skipped: bool
    ) -> None:
        """Stop the timer, reduce the step to its records, and close the window unless the next step is recorded."""
        recording, schedule, history = self.recording, self._schedule, self._history
        recording.stop_step()
        if stats.counts_as == "steps":
            history.work_out_load(stats)
            if step := recording.reduce_step(recorder, stats, was_skipped):
                history.memory.note_peak(max(step.peak_bytes.values(), default=0))
            stats.losses = [self.observer.device.read_later(loss) for loss in stats.losses]
        else:
            recording.has_lost_a_step, stats.losses = True, []
            if error is not None and is_out_of_memory(error):
                self._explain(error, note_on_recorded(error, recorder, self.observer.device))
        stats.counts_as = "profiler"
        has_more = schedule.next_recorded < math.inf
        if not self.records_step:
            recording.close_window(stats.step if error is None else None)
            if error is None:
                recording.settle_cupti(is_last=not has_more and not schedule.seeks_update)
        if has_more:
            self._report_trend()

    def _report_trend(self) -> None:
        """Give the loggers the recent steps, after each window and now and then within a long one."""
        log = self.recording.log
        if log is not None and (not self.recording.in_window or log.recent_steps >= _STEPS_BETWEEN_TRENDS):
            self._save()
            if (recent := log.take_recent()).steps:
                self._run.on_trend(recent, log.overall)

    def _explain(self, error: BaseException, note: Note) -> None:
        self._explained_error = str(error)
        self.recording.unsaved.append(note)
        warn(note.message)

    def _save(self, is_running: bool = True) -> None:
        """Write all new records. Until the first recorded step there is no file, and the history waits in memory."""
        recording, history, plan = self.recording, self._history, self._run.plan
        if recording.log is None:
            return
        if plan.accumulation is not None:
            plan = replace(plan, accumulation=self._run.accumulation() or plan.accumulation)
        is_cut = recording.in_window and self.step in self._schedule.selection
        progress = Progress(
            partial=is_cut or recording.has_lost_a_step or self._schedule.is_unfinished(self.step),
            steps_per_update=plan.steps_per_update,
            cycle=self._schedule.cycle,
            is_running=is_running,
            has_loader=history.loads.has_loader,
            workers=history.loads.feed.workers,
            prefetched=history.loads.feed.prefetched,
            streams=history.loads.feed.is_stream,
            slowdown=history.slowdown.found(history.loads.feed.workers),
        )
        records, recording.unsaved = [*recording.unsaved, *history.records, *features.take_notes(), progress], []
        history.records.clear()
        recording.log.write(*records)
        self.has_recorded = recording.log.steps > 0

    # The end

    def finish(self, error: BaseException | None = None) -> None:
        """End the run, normally or with the user's error. Calling it again does nothing."""
        self._stop = None
        if error is None:
            self.drop_step("other" if self.in_step else self.activity)
        else:
            self.end_step(error=error)
        trial = self._trial if self.is_running and error is None else None
        self._wind_up(error)
        self._release()
        if trial is not None:
            trial.end(self._history, self.ranks, self.folder if self.has_recorded else None, self._has_stopped)

    @guarded
    def _wind_up(self, error: BaseException | None) -> None:
        """Save the rest of the history, and warn if the run never reached its selected steps."""
        if not self.is_running or not self.options.records_rank(self.ranks.rank):
            return
        recording, schedule, history = self.recording, self._schedule, self._history
        if error is not None and is_out_of_memory(error) and str(error) != self._explained_error:
            self._explain(error, note_on_unrecorded(error, self._run.model, device_for(self._run.device())))
        was_in_window = recording.in_window
        with contextlib.suppress(*(() if error is None else (RuntimeError,))):  # the device may have failed
            history.finish(may_wait=error is None and (recording.log is not None or self._trial is not None))
        recording.unsaved += [*history.slowdown.notes(history.loads.feed.workers), *history.loads.notes()]
        self._save(is_running=False)
        recording.close_window()
        if error is not None:
            return
        if recording.log is not None and (schedule.next_recorded < math.inf or schedule.seeks_update):
            recording.settle_cupti(is_last=True)  # no window was known to be the last
        if not self.has_recorded or (schedule.is_unfinished(self.step) and not was_in_window):
            self.has_warned = True
            warn(schedule.unreached_message(self.has_recorded))

    def _release(self) -> None:
        """Remove what is installed as far as possible, let go of the model, and hand in this rank's totals."""
        self.is_over, self.is_running, self.in_step = True, False, False
        recording: RunRecording | None = vars(self).pop("recording", None)
        vars(self).pop("_run", None)
        total = None
        with contextlib.suppress(Exception), self._for_the_run, contextlib.ExitStack() as stack:
            if recording is not None:
                stack.callback(recording.remove_sync_filter)
                stack.callback(recording.stop_between_steps)
                stack.callback(recording.close_window)
                recording.stop_step()
        with contextlib.suppress(Exception):
            if recording is not None and recording.log is not None and self.ranks.world_size > 1:
                total = recording.log.total()
        if self.folder is not None:
            self.ranks.publish(total)

    def give_up(self, error: Exception) -> None:
        """End the session after a fault: warn once, release everything, and let training go on."""
        if self._trial is not None:
            self._trial.fail(error)
        has_warned, self.has_warned = self.has_warned, True
        if self.is_running:
            with contextlib.suppress(Exception):  # what the history has so far is sound
                self._save(is_running=False)
        self._release()
        if not has_warned:
            warn_stopped(error, self.folder)


def _silence_in_child() -> None:
    """A loader's workers are forked in mid-run, and their copies of a session must do nothing."""
    for session in _started:
        session.is_over, session.is_running, session.in_step = True, False, False
        session.observer.silence()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_silence_in_child)
