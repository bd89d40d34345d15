"""Recording the selected steps of one run, and writing them to the rank's file.

Selected steps that follow each other form a window, which outside tools such as Nsight record as a whole.
"""

import contextlib
import functools
import platform
import secrets
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

from lightning_gpuprof.analysis.attribution.syncs import source_name
from lightning_gpuprof.analysis.totals.job import rank_total
from lightning_gpuprof.analysis.totals.rank_run import RankRun, RankTotal
from lightning_gpuprof.capture import attached_cupti
from lightning_gpuprof.capture.between_steps import BetweenStepsWatch
from lightning_gpuprof.capture.compile_events import CompileEvents
from lightning_gpuprof.capture.device import DeviceInterface, gpu_indices_of
from lightning_gpuprof.capture.faults import CannotProfile
from lightning_gpuprof.capture.loader_workers import WorkerWatch
from lightning_gpuprof.capture.memory_limit import MemoryLimit
from lightning_gpuprof.capture.observer import LoopObserver, active, is_recording
from lightning_gpuprof.capture.ranks import Ranks
from lightning_gpuprof.capture.step import ranges
from lightning_gpuprof.capture.step.compiled_graphs import KnownGraphs
from lightning_gpuprof.capture.step.inputs import FirstCalls
from lightning_gpuprof.capture.step.model_map import KnownOptimizers, ModelMap, UnoptimizedParameters
from lightning_gpuprof.capture.step.recorder import StepFacts, StepRecorder
from lightning_gpuprof.capture.step_stats import StepStats
from lightning_gpuprof.capture.timers import build_timer
from lightning_gpuprof.capture.timers.base import KindOfStep, Timer
from lightning_gpuprof.capture.user_code import caller_in, frames_from
from lightning_gpuprof.config import Options
from lightning_gpuprof.errors import warn
from lightning_gpuprof.formats import nvtx_names
from lightning_gpuprof.formats.saved_profile import Writer, read_records
from lightning_gpuprof.garbage_collector import garbage_collection_paused
from lightning_gpuprof.nsight.tools import attached_tool
from lightning_gpuprof.schema.records import FORMAT_VERSION, Cycle, Header, Model, Note, Progress, Record, Step, total
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.selection import StepPlan
from lightning_gpuprof.torch_internals import kineto, other_profilers, sync_calls

_UPDATE_SKIPPED = Note(
    "update-skipped", "The gradient scaler skipped an update, so the optimizer's cost reads low. Select later steps."
)
_recording_a_step = threading.Lock()


@dataclass(kw_only=True, frozen=True)
class RunInfo:
    """What an adapter tells the session of its run. Whatever can change during the run is given as a function."""

    model: torch.nn.Module
    device: Callable[[], torch.device]
    name: str
    root: Path  # the run's folder goes inside
    on_trend: Callable[[RankRun, Step], None]  # for loggers: gets the recent steps, and the sum of all
    conclude: Callable[[], None]  # finishes the session and reports it
    trainer: str | None = None  # as in `Header`
    precision: str | None = None
    plan: StepPlan = field(default_factory=StepPlan)
    accumulation: Callable[[], int | None] = lambda: None  # where it may differ from the plan's
    optimizers: Callable[[], list[Any]] = list
    marked_phases: tuple[str, ...] = ()  # those of data, transfer and forward that the integration marks itself
    tells_loss: bool = False  # it calls `note_loss`
    steps_adjoin: bool = False  # each step lasts until the next one begins, so no gap shows the wait for a batch


class RunRecording:
    """Holds what the recorded steps of a run share: the rank's file, the timer, and what is known of the model.

    For each selected step the session calls `prepare_step`, `start_step`, `stop_step` and `reduce_step` in turn. Each
    step gets a new `StepRecorder`. The timer is chosen, and the file begins, when the first window opens.

    Attributes:
        recorder: That of the running step, if it is recorded.
        log: The rank's file; None until the first window opens.
        unsaved: The records of the last step. They wait here, as that step may turn out not to have ended.
        workers: Adds up the time of the DataLoader's workers.
        between_steps: Watches the loop from a recorded step's end until the next step begins.
        has_sync_filter: Whether our filter for torch's warnings of synchronisations is still installed.
        has_lost_a_step: Whether a selected step broke, so that the profile is partial.
    """

    _device: DeviceInterface
    _timer: Timer

    def __init__(self, options: Options, stage: str, observer: LoopObserver) -> None:
        self.recorder: StepRecorder | None = None
        self.log: RunLog | None = None
        self.unsaved: list[Record] = []
        self.has_lost_a_step = self.has_sync_filter = False
        self.workers = WorkerWatch()
        self.between_steps: BetweenStepsWatch | None = None
        self._options, self._stage, self._observer = options, stage, observer
        self._watched_after: set[bool] = set()  # whether the steps that it has watched after had an update
        self._keeps_traces = options.keep_trace
        self._for_the_step = contextlib.ExitStack()
        self._window: contextlib.ExitStack | None = None
        self._model: ModelMap | None = None
        self._stepped_optimizers: set[int] = set()  # in recorded steps
        self._optimizers, self._graphs = KnownOptimizers(), KnownGraphs({})
        self._compile_events, self._first_calls, self._unoptimized = (
            CompileEvents(),
            FirstCalls(),
            UnoptimizedParameters(),
        )

    def start(self, run: RunInfo, ranks: Ranks, folder: Path) -> None:
        """Learn of the run as the session starts it."""
        self._run, self._ranks, self._folder = run, ranks, folder
        self._memory_limit = MemoryLimit(ranks.world_size)

    @property
    def in_window(self) -> bool:
        return self._window is not None

    def prepare_step(self, device: DeviceInterface, last_nodes: int) -> None:
        """Check that a step can be recorded, and open a window unless one is open.

        The device first finishes its earlier work, so that outside tools get none of it. `last_nodes` is the number of
        autograd nodes in the step before.
        """
        self._for_the_step.enter_context(_as_the_only_profiler())
        self._memory_limit.begin(last_nodes)
        if self.log is None:
            self._begin_file(device)
        if self._window is None:
            window = self._window = contextlib.ExitStack()
            device.synchronize()
            window.enter_context(device.profiler_window())
            domain = ranges.domain()
            window.callback(domain.end_range, domain.start_range(domain.get_event_attributes(nvtx_names.WINDOW)))
            window.callback(device.synchronize)

    def _begin_file(self, device: DeviceInterface) -> None:
        options, run, ranks = self._options, self._run, self._ranks
        for index in gpu_indices_of(run.model):
            device.add_gpu(index)
        self._device, self._timer = device, build_timer(options.timer, device, keep_trace=options.keep_trace)
        self._timer.saves_to(self._folder, ranks.rank)
        header = Header(
            FORMAT_VERSION,
            name=run.name,
            timer=self._timer.name,
            stage=self._stage,
            rank=ranks.rank,
            world_size=ranks.world_size,
            run=self._folder.name,
            created_ns=time.time_ns(),
            device=device.name,
            gpu=not device.is_cpu,
            gpu_count=len(device.gpus) or 1,
            trainer=run.trainer,
            precision=run.precision,
            peak_tflops=options.peak_tflops,
            depth=options.depth,
            versions=versions(),
        )
        self.log = RunLog(self._folder, header)

    def start_step(
        self, step: int, give_way: Callable[[], None], before: StepStats | None, updates: bool | None
    ) -> StepRecorder:
        """Make the step's recorder, put in the hooks that it needs, and start the timer.

        The model is mapped again for each step, as the script may have changed it.

        Args:
            give_way: Ends the profiling if another torch profiler starts during the step.
            before: The step before this one.
            updates: Whether this step is due to have an update; None until the run's first.
        """
        self._model = ModelMap(self._run.model, self._model, keeps_names=self._run.steps_adjoin)
        if self._graphs.layers != self._model.marks:
            self._graphs = KnownGraphs(self._model.marks)
        self._graphs.layers = self._model.marks  # the new map's own, as it may gain layers during the step
        recorder = self.recorder = StepRecorder(
            step,
            self._model,
            self._timer,
            infer_forward="forward" not in self._run.marked_phases,
            graphs=self._graphs,
            first_calls=self._first_calls,
            memory_limit=self._memory_limit,
        )
        self._optimizers.add_if_of(self._model, self._observer.optimizers.values())
        self._note_start(recorder)
        self._for_the_step.enter_context(self._observer.recording(recorder))
        if self._device.profiler_type is not None and measures_of(self._timer.name).kernels:
            self.has_sync_filter = True
            self._for_the_step.enter_context(sync_calls.reported_to(_after_sync))
        self._for_the_step.callback(recorder.stop)
        recorder.start_timer(self._kind_of_step(recorder, before, updates))
        self._for_the_step.enter_context(other_profilers.before_any_starts(give_way))
        return recorder

    def _kind_of_step(
        self, recorder: StepRecorder, before: StepStats | None, updates: bool | None
    ) -> KindOfStep | None:
        """A function that tells which earlier steps this one should repeat; None if it must be recorded in full."""
        if before is None or (updates is None and before.has_backward):  # it may make the optimizer's state
            return None
        if self._timer.name == "cpu":  # its times are those of the operators, which a light step leaves out
            return None
        if self._timer.name == "kernels" and self._ranks.world_size > 1:  # ranks' host times must stay comparable
            return None
        model, batch, observer = recorder.model, recorder.inputs, self._observer
        setting = before.updated, updates, self._device.tf32_allowed(), model.modes()

        def kind() -> Hashable | None:
            inputs = observer.stats.first_inputs()
            if inputs != before.first_inputs():  # the first step with new shapes may also fill caches
                return None
            return setting, inputs, tuple(map(tuple, batch.shapes))

        return kind

    def add_new_layers(self) -> None:
        """Give ranges to a model that has joined the run in the middle of a recorded step."""
        if (recorder := self.recorder) is not None:
            recorder.guard(recorder.find_new_layers, functools.partial(self._note_start, recorder))

    def _note_start(self, recorder: StepRecorder) -> None:
        """Describe the model now if the step lasts until the next one, as the script may delete it meanwhile."""
        if self._run.steps_adjoin:
            self._optimizers.search_once(recorder.model)
            recorder.note_start(self._optimizers.alive())

    def stop_step(self) -> None:
        """Stop the timer, and take the step's hooks out. Calling it again does nothing."""
        self.recorder = None
        self._for_the_step.close()

    def reduce_step(self, recorder: StepRecorder, stats: StepStats, was_skipped: bool) -> Step | None:
        """Turn a stopped step into `unsaved` records, and return its `Step`; None if it had to be left out.

        `was_skipped` says that a gradient scaler left its update out.
        """
        if recorder.error is not None:
            raise recorder.error
        if self._keeps_traces:
            self._keep_trace(recorder.step)
        run = self._run
        self._optimizers.add([*run.optimizers(), *recorder.stepped_optimizers])
        if recorder.backward.ran:
            self._optimizers.search_once(recorder.model)
        optimizers = self._optimizers.alive()
        facts = StepFacts(
            updated=stats.updated and not was_skipped and self._stage == "fit",
            load=stats.load and structs.replace(stats.load),
            fetched_batches=len(stats.batches) if run.plan.fetches_ahead else None,
            marked_phases=("forward", "backward", "optimizer", *run.marked_phases),
            worker_time=self.workers.take(),
            optimizers=optimizers,
        )
        with garbage_collection_paused():
            step = recorder.reduce(facts)
        if step is None:
            self.unsaved = [_left_out(recorder.step)]
            return None
        step.compile_events = self._compile_events.so_far(recorder.model)
        self.unsaved = [step, *self._timer.notes, *recorder.notes(), *([_UPDATE_SKIPPED] if was_skipped else [])]
        may_have_new_state = not recorder.optimizers.keys() <= self._stepped_optimizers
        self._stepped_optimizers |= recorder.optimizers.keys()
        if may_have_new_state and recorder.backward.is_repeat:
            self._timer.forget_steps()
        if may_have_new_state or not recorder.backward.is_repeat:
            self.unsaved.insert(0, self._describe_model(recorder, optimizers))
        return step

    def _describe_model(self, recorder: StepRecorder, optimizers: list[Any]) -> Model:
        model = recorder.describe_model(optimizers)
        self._first_calls.add_to(model)
        if not recorder.has_lost_state:
            self._unoptimized.add_to(model, recorder.model, optimizers, recorder.backward.grad_bytes)
        return model

    def watch_between_steps(self, stats: StepStats) -> None:
        """Watch the loop from this step's end until the next step begins.

        After a window's last step this slows an ordinary step, so it is done only once for steps with an update, and
        once for those without.
        """
        is_wanted = self.in_window or stats.updated not in self._watched_after
        if is_wanted and self._timer.name == "kernels" and not self._run.steps_adjoin:
            self._watched_after.add(stats.updated)
            self.between_steps = BetweenStepsWatch(stats.step)

    def stop_between_steps(self) -> list[Record]:
        """Stop that watch, and return its record. Calling it again returns none."""
        watch, self.between_steps = self.between_steps, None
        return [] if watch is None else [watch.stop()]

    def remove_sync_filter(self) -> None:
        """Call this once a whole step has passed since the filter was needed, or the run is over."""
        if self.has_sync_filter and not is_recording():
            sync_calls.remove_filter()
        self.has_sync_filter = False

    def _keep_trace(self, step: int) -> None:
        """Save the step's trace. After one failure the profile goes on without traces, which are by far the larger."""
        try:
            self._timer.save_trace(self._folder / f"rank{self._ranks.rank}-step{step}.trace.json")
        except CannotProfile as error:
            self._keeps_traces = False
            warn(f"no trace is kept from step {step} on: {error}")

    def close_window(self, after_step: int | None = None) -> None:
        """Close the window, if one is open. `after_step` says that the other ranks close theirs after the same step."""
        if after_step is not None and attached_tool() == "nsys":  # they share its window, which would cut a late one
            self._device.synchronize()
            self._ranks.meet(f"close/{after_step}", patient=True)
        window, self._window = self._window, None
        self._graphs = KnownGraphs({})
        if window is not None:
            window.close()
            self._timer.forget_steps()

    def settle_cupti(self, *, is_last: bool) -> None:
        """After a window, detach CUPTI or measure what it costs. `is_last` says that no other window follows."""
        with contextlib.suppress(CannotProfile), _as_the_only_profiler():  # another profiler may still need it
            attached_cupti.after_window(self._device, is_last=is_last)


class RunLog:
    """Writes one rank's records to its file at once, and keeps the small sums that loggers need during the run.

    Attributes:
        steps: How many steps it has written.
        overall: The phase totals of all timed steps.
    """

    def __init__(self, folder: Path, header: Header) -> None:
        self.steps = 0
        self.overall = Step(0)
        self._writer = Writer(folder, header)
        self._recent = RankRun(header)
        self._model: Model | None = None
        self._notes: set[Note] = set()

    def write(self, *records: Record) -> None:
        """Append the records. A note, a description of the model or a progress that says nothing new is left out."""
        path = self._writer.path
        if not path.is_file() or not path.stat().st_size:  # writing on would make a file with no header
            raise CannotProfile(
                f"{path} was deleted, and the recorded steps with it. Set dirpath to a folder that stays."
            )
        if fresh := [record for record in records if self._take_note_of(record)]:
            self._writer.write(*fresh)

    def _take_note_of(self, record: Record) -> bool:
        """Add a record to the sums, and return whether it says anything new."""
        is_new = True
        if isinstance(record, Cycle):
            self._recent.add(record)
        elif isinstance(record, Progress):
            is_new, self._recent.progress = record != self._recent.progress, record
        elif isinstance(record, Model):
            is_new, self._model = record != self._model, record
        elif isinstance(record, Note):
            is_new = record not in self._notes
            self._notes.add(record)
        elif isinstance(record, Step):
            brief = _phase_totals(record)
            self._recent.add(brief)
            self.steps += 1
            if record.timed:
                self.overall.add(brief)
        return is_new

    @property
    def recent_steps(self) -> int:
        return len(self._recent.timed.steps) + len(self._recent.untimed.steps)

    def take_recent(self) -> RankRun:
        """Return the phase totals and the cycles since the last call, and begin anew."""
        recent, self._recent = self._recent, RankRun(self._recent.header, progress=self._recent.progress)
        return recent

    def total(self) -> RankTotal | None:
        """This rank's figures for the other ranks, read back from its file; None if it has recorded no step."""
        return rank_total(RankRun.from_records(read_records(self._writer.path))) if self.steps else None


def _phase_totals(step: Step) -> Step:
    """A copy of the step with only one row for each phase."""
    return structs.replace(
        step,
        layers={phase: {"": total(rows.values())} for phase, rows in step.layers.items()},
        saved_bytes=None if step.saved_bytes is None else {"": sum(step.saved_bytes.values())},
        **{name: {} for name in ("layer_calls", "ranges", "range_calls", "operators", "kernels", "fused")},
        **{name: [] for name in ("stalls", "stalls_by_update", "patterns", "compile_events", "compiled")},
        timeline=None,
        peak=None,
    )


def new_run_name(stage: str) -> str:
    """Make up the name of a run's folder."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{stage}-{secrets.token_hex(3)}"


def versions() -> dict[str, str]:
    """The versions that a saved profile's header names."""
    return {"python": platform.python_version(), "torch": str(torch.__version__)}


def _left_out(step: int) -> Note:
    return Note(
        "count-missed",
        f"Step {step} is left out. It was recorded without operators, as it should have repeated an earlier step, but "
        "its layers, kernels or allocations were different. Later steps were recorded in full.",
    )


def _after_sync() -> None:
    if recorder := active():
        recorder.guard(_mark_source)


def _mark_source() -> None:
    """Put an empty range with the user's line right after a call that waited for the GPU, for Kineto and Nsight."""
    mark, domain = ranges.mark_of(Kind.SOURCE, source_name(caller_in(frames_from(sys._getframe())))), ranges.domain()
    token = kineto.begin_range(mark.trace_name)
    domain.push_range(mark.attributes)
    domain.pop_range()
    token.__exit__(None, None, None)


@contextlib.contextmanager
def _as_the_only_profiler() -> Iterator[None]:
    """Raise `CannotProfile` if another profiler is active, and keep those of our other threads from starting inside."""
    if not _recording_a_step.acquire(blocking=False):
        raise CannotProfile.beside()
    try:
        if is_recording() or other_profilers.any_is_active(allow_nvtx=attached_tool() is not None):
            raise CannotProfile.beside()
        yield
    finally:
        _recording_a_step.release()
