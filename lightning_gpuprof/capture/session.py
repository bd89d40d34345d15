"""One run on one rank, as integrations see it. No fault of ours gets past it into training."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

from lightning_gpuprof.analysis.totals.rank_run import RankTotal
from lightning_gpuprof.capture import attached_cupti
from lightning_gpuprof.capture.compile_events import CompileEvents
from lightning_gpuprof.capture.device import device_for
from lightning_gpuprof.capture.faults import CannotProfile, warn_stopped
from lightning_gpuprof.capture.loader_workers import WorkerWatch
from lightning_gpuprof.capture.memory_limit import MemoryLimit
from lightning_gpuprof.capture.ranks import Ranks
from lightning_gpuprof.capture.recorded_steps import Recording, as_the_only_profiler
from lightning_gpuprof.capture.run_info import RunInfo, new_run_name
from lightning_gpuprof.capture.run_log import RunLog
from lightning_gpuprof.capture.schedule import Schedule
from lightning_gpuprof.capture.step import hooks
from lightning_gpuprof.capture.step.out_of_memory import is_out_of_memory, note_on_recorded, note_on_unrecorded
from lightning_gpuprof.capture.step.ranges import Entry
from lightning_gpuprof.capture.step.recorder import Recorder
from lightning_gpuprof.capture.step_time.clock import StepClock
from lightning_gpuprof.capture.step_time.slowdown import STEPS_COMPARED
from lightning_gpuprof.config import Options
from lightning_gpuprof.errors import warn
from lightning_gpuprof.nsight.attached import attached_tool
from lightning_gpuprof.schema.records import Note, Progress
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.selection import format_ranges
from lightning_gpuprof.torch_internals import features, other_profilers
from lightning_gpuprof.torch_internals.inductor import compilation

_P = ParamSpec("_P")
_STEPS_BETWEEN_TRENDS = 100


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What a finished session leaves."""

    folder: Path
    ranks: Ranks
    total: RankTotal | None  # None if this rank recorded nothing
    gives_rates: bool  # False where the times are the host's, of work on a device
    warned: bool  # the user has been told of a fault already


def _guarded(method: Callable[Concatenate["Session", _P], None]) -> Callable[Concatenate["Session", _P], None]:
    @functools.wraps(method)
    def call(session: "Session", /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        if not session._is_over:
            try:
                method(session, *args, **kwargs)
            except Exception as error:
                session.give_up(error)

    return call


class Session:
    """Profiles one run on one rank.

    Build it before loaders start their workers or anything is compiled, and `start` it before the first step. For each
    step that it `watches`, call `end_step`; for each that it `records`, `begin_step` too. `finish` ends it.
    A session that begins in mid-run is given the `compile_events` of the run's beginning.
    """

    _run: RunInfo
    _schedule: Schedule
    _clock: StepClock

    def __init__(self, options: Options, ranks: Ranks, stage: str, compile_events: CompileEvents | None = None) -> None:
        self._options, self._ranks, self._stage = options, ranks, stage
        self._compile_events = compile_events
        self._folder: Path | None = None
        self._is_running = self._is_over = self._warned = self._lost_a_step = False
        self._for_the_run, self._for_the_step = contextlib.ExitStack(), contextlib.ExitStack()
        self._workers = WorkerWatch()
        self._memory_limit = MemoryLimit(ranks.world_size)
        self._recording: Recording | None = None
        self._recorder: Recorder | None = None
        self._log: RunLog | None = None
        self._explained_error: str | None = None
        self._install()

    @_guarded
    def _install(self) -> None:
        """What must be in place for the whole run."""
        features.take_notes()  # those of an earlier run
        if not self._options.records_rank(self._ranks.rank):
            return
        self._compile_events = self._compile_events or CompileEvents()
        self._for_the_run.enter_context(compilation.graphs_mapped())
        if self._options.trace_workers:
            self._for_the_run.enter_context(self._workers.installed())

    @_guarded
    def start(self, run: RunInfo) -> None:
        options, ranks = self._options, self._ranks
        self._folder = run.root / ranks.agree("run", new_run_name(self._stage))
        if ranks.rank == 0 and options.ranks and options.ranks[0][0] >= ranks.world_size:
            raise CannotProfile(
                f"ranks={format_ranges(options.ranks)} names no rank of this job, whose last is {ranks.world_size - 1}."
            )
        if not options.records_rank(ranks.rank):
            self._is_over = True
            return
        self._run, self._device = run, device_for(run.device())
        self._schedule, self._clock = Schedule(options, run.plan), StepClock(run, self._device)
        self._for_the_run.callback(self._clock.stop)
        ranks.join()
        self._is_running = True
        self._move_to(run.plan.first_step)

    @property
    def folder(self) -> Path | None:
        """Where the run is saved; None until it has started."""
        return self._folder

    @property
    def is_recording(self) -> bool:
        """Whether a recorded step has begun and not ended."""
        return self._recorder is not None

    def records(self, step: int) -> bool:
        return self._is_running and step >= self._schedule.next_recorded

    def watches(self, step: int) -> bool:
        return self._is_running and step >= self._schedule.next_watched

    def _move_to(self, step: int) -> None:
        self._schedule.move_to(step, lead=2 * self._clock.wanted_steps)
        if self.watches(step):
            self._clock.start()
        else:
            self._clock.stop()

    @_guarded
    def begin_step(self, step: int) -> None:
        self.abandon_step()
        if self._recording is None and (device := self._run.device()) != self._device.torch_device:
            self._device = device_for(device)
            self._clock.move_to(self._device)
        self._clock.start()
        self._clock.step_began()
        if not self.records(step):
            return
        if step not in self._schedule.selection and not (self._recording and self._recording.in_window):
            self._move_to(step)  # the run has jumped past the selected step
            return
        self._for_the_step.enter_context(as_the_only_profiler())
        self._memory_limit.begin()
        with self._ranks.pausing():
            recorder = self._start_recorder(step)
        self._ranks.meet(f"step/{step}", patient=attached_tool() == "nsys")
        recorder.begin()

    def _start_recorder(self, step: int) -> Recorder:
        if self._recording is None:
            assert self._folder is not None and self._compile_events is not None
            self._recording = Recording(
                self._options,
                self._run,
                self._device,
                folder=self._folder,
                stage=self._stage,
                rank=self._ranks.rank,
                compile_events=self._compile_events,
            )
            self._log = RunLog(self._folder, self._recording.header(self._ranks.world_size))
        if not self._recording.in_window:
            self._write_progress(partial=True)
            self._recording.open_window()
        recorder = self._recorder = self._recording.new_recorder(step, self._memory_limit)
        self._for_the_step.enter_context(hooks.installed(recorder))
        self._for_the_step.enter_context(self._recording.syncs_marked())
        self._for_the_step.callback(recorder.stop)
        recorder.start_timer()
        give_way = functools.partial(self.give_up, CannotProfile.beside())
        self._for_the_step.enter_context(other_profilers.before_any_starts(give_way))
        return recorder

    def note_batch(self, batch: Any) -> None:
        if (recorder := self._recorder) is not None:
            recorder.guard(recorder.inputs.note_batch, batch)

    @_guarded
    def add_note(self, note: Note) -> None:
        """For the report, once a step has been recorded or while one is."""
        if self._log is not None:
            self._log.write(note)

    def open_phase(self, name: str) -> Entry | None:
        """In a recorded step. Give the result to `close_phase`."""
        recorder = self._recorder
        return None if recorder is None else recorder.guard(recorder.open, Kind.PHASE, name)

    def close_phase(self, entry: Entry | None) -> None:
        if (recorder := self._recorder) is not None:
            recorder.guard(recorder.close, entry)

    @_guarded
    def end_step(self, step: int, updated: bool = False) -> None:
        """`updated` is for an integration that knows when the optimizer has stepped."""
        updated = updated or (not self._run.tells_updates and self._clock.saw_update())
        recorder, self._recorder = self._recorder, None
        if recorder is None:
            self._end_timed_step(step, updated)
            return
        recorder.end()
        with self._ranks.pausing():
            self._for_the_step.close()
            self._end_recorded_step(recorder, updated)
        self._clock.recorded_step_ended(step, updated or bool(recorder.optimizers))

    def _end_timed_step(self, step: int, updated: bool) -> None:
        self._clock.step_ended(step, updated)
        self._memory_limit.step_ended(step)
        self._workers.take()
        if self._schedule.times_after_window(step) and self._clock.has_enough:
            self._write_cycles()
            self._schedule.watch_until(step)
        self._move_to(step + 1)

    def _end_recorded_step(self, recorder: Recorder, updated: bool) -> None:
        recording, log, following = self._recording, self._log, recorder.step + 1
        assert recording is not None and log is not None
        recorder.inputs.fetched_batch_size = self._clock.fetched_batch_size
        log.write(*recording.records_of(recorder, updated, self._workers), *features.take_notes())
        self._move_to(following)
        if self.records(following):
            if log.recent_steps >= _STEPS_BETWEEN_TRENDS:
                self._write_cycles()
                self._report_trend()
        elif recording.has_update or not recording.trains or not self._schedule.extend_window(following):
            self._close_window(recorder.step)

    @_guarded
    def abandon_step(self, cut: bool = False, error: BaseException | None = None) -> None:
        """Drop the running step, if any. `cut` says that it was a real one, whose figures will be missed."""
        recorder, self._recorder = self._recorder, None
        if recorder is None:
            return
        self._for_the_step.close()
        if cut:
            self._lost_a_step = True
            if error is not None and is_out_of_memory(error):
                self._explain(error, note_on_recorded(error, recorder, self._device))
            self._move_to(recorder.step + 1)
            if not self.records(recorder.step + 1):
                self._close_window(recorder.step, orderly=error is None)
        self._clock.resume(paused=True)

    def _explain(self, error: BaseException, note: Note) -> None:
        self._explained_error = str(error)
        if self._log is not None:
            self._log.write(note)
        warn(note.message)

    @_guarded
    def resume(self) -> None:
        """What has run since the last step, such as validation, belongs to no step."""
        if self._is_running:
            self._workers.take()
            self._clock.resume()

    def _close_window(self, step: int, orderly: bool = True) -> None:
        assert self._recording is not None
        if orderly and attached_tool() == "nsys":  # all ranks share its window, which would cut a late rank's step
            self._device.synchronize()
            self._ranks.meet(f"close/{step}", patient=True)
        self._recording.close_window()
        schedule, clock = self._schedule, self._clock
        self._write_progress(partial=self._lost_a_step or schedule.is_unfinished)
        if orderly:
            self._settle_cupti(is_last=not schedule.has_more)
        steps_to_compare = STEPS_COMPARED if attached_cupti.cost() else 0
        schedule.watch_until(step + (steps_to_compare if clock.has_enough else 4 * clock.wanted_steps))
        if clock.has_enough or schedule.has_more:
            self._write_cycles(may_wait=orderly)
        if schedule.has_more:
            self._report_trend()
        self._move_to(step + 1)

    def _settle_cupti(self, *, is_last: bool) -> None:
        with contextlib.suppress(CannotProfile), as_the_only_profiler():  # another profiler may still need it
            attached_cupti.after_window(self._device, is_last=is_last)

    def _write_progress(self, partial: bool) -> None:
        assert self._log is not None
        plan = self._run.plan
        if plan.accumulation is not None:
            plan = replace(plan, accumulation=self._run.accumulation() or plan.accumulation)
        self._log.write(Progress(partial, plan.steps_per_update))

    def _write_cycles(self, may_wait: bool = True) -> None:
        if self._recording is not None and self._log is not None:
            cycles = self._clock.take_cycles(self._recording.trains, may_wait)
            self._log.write(*cycles)

    def _report_trend(self) -> None:
        assert self._log is not None
        recent = self._log.take_recent()
        if self._run.on_trend is not None and recent.tally.steps:
            self._run.on_trend(recent, self._log.overall)

    def finish(self, error: BaseException | None = None) -> Outcome | None:
        """End the run, normally or with the user's error. Safe to repeat. None if it never started."""
        self._wind_up(error)
        self._release()
        if self._folder is None:
            return None
        on_host = measures_of(self._options.timer).on_host and self._log is not None and not self._device.is_cpu
        total = self._log.total() if self._log else None
        return Outcome(
            folder=self._folder, ranks=self._ranks, total=total, gives_rates=not on_host, warned=self._warned
        )

    @_guarded
    def _wind_up(self, error: BaseException | None) -> None:
        if not self._is_running:
            return
        self.abandon_step(cut=error is not None, error=error)
        if error is not None and is_out_of_memory(error) and str(error) != self._explained_error:
            self._explain(error, note_on_unrecorded(error, self._run.model, device_for(self._run.device())))
        recording, log = self._recording, self._log
        ended_in_window = recording is not None and recording.in_window
        if recording is not None and log is not None:
            recording.close_window()
            with contextlib.suppress(*(() if error is None else (RuntimeError,))):  # the device may have failed
                self._write_cycles(may_wait=error is None)
            log.write(*self._clock.notes(), *features.take_notes())
            if error is None and (ended_in_window or self._schedule.has_more):  # no window was known to be the last
                self._settle_cupti(is_last=True)
        recorded_any = log is not None and log.steps > 0
        if error is None and (not recorded_any or (self._schedule.is_unfinished and not ended_in_window)):
            self._warned = True
            warn(self._schedule.unreached_message(recorded_any))

    def _release(self) -> None:
        """Undo all that is installed, as far as that can be done."""
        self._is_running, self._is_over, self._recorder = False, True, None
        releases: list[Callable[[], None]] = [self._for_the_step.close, self._for_the_run.close]
        if self._recording is not None:
            releases.append(self._recording.close_window)
        releases.append(lambda: self._ranks.publish(self._log.total() if self._log else None))
        for release in releases:
            with contextlib.suppress(Exception):
                release()
        self._recording = None  # with the events of a step that was never reduced

    def give_up(self, error: Exception) -> None:
        """Warn once, release everything, and let training go on."""
        already_warned, self._warned = self._warned, True
        self._release()
        if not already_warned:
            warn_stopped(error, self._folder)
