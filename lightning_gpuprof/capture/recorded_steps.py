"""The recorded steps of one run: their windows, their timer, and what is saved of each."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from lightning_gpuprof.analysis.attribution.garbage import garbage_collection_paused
from lightning_gpuprof.capture.compile_events import CompileEvents
from lightning_gpuprof.capture.compiled.known_graphs import KnownGraphs
from lightning_gpuprof.capture.device import Device, gpu_indices_of
from lightning_gpuprof.capture.faults import CannotProfile
from lightning_gpuprof.capture.loader_workers import WorkerWatch
from lightning_gpuprof.capture.memory_limit import MemoryLimit
from lightning_gpuprof.capture.run_info import RunInfo, versions
from lightning_gpuprof.capture.step import hooks, ranges
from lightning_gpuprof.capture.step.first_calls import FirstCalls
from lightning_gpuprof.capture.step.holdings import KnownOptimizers
from lightning_gpuprof.capture.step.model_map import ModelMap
from lightning_gpuprof.capture.step.recorder import Recorder, StepFacts
from lightning_gpuprof.capture.timers.choice import build_timer
from lightning_gpuprof.capture.unoptimized import Unoptimized
from lightning_gpuprof.config import Options
from lightning_gpuprof.errors import warn
from lightning_gpuprof.formats import nvtx_names
from lightning_gpuprof.nsight.attached import attached_tool
from lightning_gpuprof.schema.records import FORMAT_VERSION, Header, Note, Record
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.torch_internals import other_profilers, sync_calls

_UPDATE_SKIPPED = Note(
    "update-skipped", "The gradient scaler skipped an update, so the optimizer's cost reads low. Select later steps."
)
_recording_a_step = threading.Lock()


class Recording:
    """Made when the first window opens, as only then the timer can be chosen.

    Attributes:
        trains: Whether any recorded step ran backward.
        has_update: Whether any recorded step held an optimizer update.
    """

    def __init__(
        self,
        options: Options,
        run: RunInfo,
        device: Device,
        *,
        folder: Path,
        stage: str,
        rank: int,
        compile_events: CompileEvents,
    ) -> None:
        self.trains = self.has_update = False
        self._options, self._run, self._device = options, run, device
        self._folder, self._stage, self._rank = folder, stage, rank
        for index in gpu_indices_of(run.model):
            device.add_gpu(index)
        self._timer = build_timer(options.timer, device, keep_trace=options.keep_trace)
        self._timer.saves_to(folder, rank)
        self._keeps_traces = options.keep_trace
        self._window: contextlib.ExitStack | None = None
        self._model: ModelMap | None = None
        self._optimizers = KnownOptimizers()
        self._graphs = KnownGraphs({})
        self._compile_events, self._first_calls, self._unoptimized = compile_events, FirstCalls(), Unoptimized()

    def header(self, world_size: int) -> Header:
        return Header(
            FORMAT_VERSION,
            name=self._run.name.encode(errors="backslashreplace").decode(),
            timer=self._timer.name,
            stage=self._stage,
            rank=self._rank,
            world_size=world_size,
            run=self._folder.name,
            created_ns=time.time_ns(),
            device=self._device.name,
            gpu=not self._device.is_cpu,
            gpu_count=len(self._device.gpus) or 1,
            precision=self._run.precision,
            peak_tflops=self._options.peak_tflops,
            depth=self._options.depth,
            versions=versions(),
        )

    @property
    def in_window(self) -> bool:
        return self._window is not None

    def open_window(self) -> None:
        """Outside tools record from here on, and get no work of the steps before or after."""
        window = self._window = contextlib.ExitStack()
        self._device.synchronize()
        window.enter_context(self._device.profiler_window())
        domain = ranges.domain()
        window.callback(domain.end_range, domain.start_range(domain.get_event_attributes(nvtx_names.WINDOW)))
        window.callback(self._device.synchronize)

    def close_window(self) -> None:
        """Safe to repeat."""
        window, self._window, self._model = self._window, None, None
        self._graphs = KnownGraphs({})
        if window is not None:
            window.close()

    def new_recorder(self, step: int, memory_limit: MemoryLimit) -> Recorder:
        """The model is looked at again for each step, as it may have changed."""
        self._model = ModelMap(self._run.model, earlier=self._model)
        if self._graphs.layers != self._model.marks:
            self._graphs = KnownGraphs(self._model.marks)
        infer_forward = "forward" not in self._run.marked_phases
        recorder = Recorder(
            step,
            self._model,
            self._timer,
            infer_forward=infer_forward,
            graphs=self._graphs,
            first_calls=self._first_calls,
            memory_limit=memory_limit,
        )
        if self._run.steps_adjoin:
            self._optimizers.search_once(self._model)
            recorder.note_start(self._optimizers.alive())
        return recorder

    def syncs_marked(self) -> contextlib.AbstractContextManager[None]:
        """For the length of a recorded step, where the timer will show what each synchronisation cost."""
        if self._device.profiler_type is None or not measures_of(self._timer.name).kernels:
            return contextlib.nullcontext()
        return sync_calls.reported_to(hooks.after_sync)

    def records_of(self, recorder: Recorder, updated: bool, workers: WorkerWatch) -> list[Record]:
        """What is saved of a stopped step."""
        if recorder.error is not None:
            raise recorder.error
        if self._keeps_traces:
            self._keep_trace(recorder.step)
        run = self._run
        was_skipped = updated and run.precision == "16-mixed" and not recorder.optimizers
        facts = StepFacts(
            updated=updated and self._stage == "fit" and not was_skipped,
            batch_size=run.batch_size(),
            marked_phases=("forward", "backward", "optimizer", *run.marked_phases),
            worker_time=workers.take(),
        )
        self._optimizers.add([*run.optimizers(), *recorder.stepped_optimizers])
        if self._timer.sees_allocations and recorder.backward.ran:
            self._optimizers.search_once(recorder.model)
        optimizers = self._optimizers.alive()
        recorder.note_state(optimizers)
        with garbage_collection_paused():
            step = recorder.reduce(facts)
        self.trains |= recorder.backward.ran
        self.has_update |= updated or bool(recorder.optimizers)
        model = recorder.describe_model(optimizers)
        self._first_calls.add_to(model)
        if not recorder.has_lost_state:
            self._unoptimized.add_to(model, recorder.model, optimizers, recorder.backward.grad_bytes)
        step.compile_events = self._compile_events.so_far(recorder.model)
        notes = [*self._timer.notes, *recorder.notes(), *([_UPDATE_SKIPPED] if was_skipped else [])]
        return [model, step, *notes]

    def _keep_trace(self, step: int) -> None:
        """After one failure the profile goes on without traces, which are by far the larger."""
        try:
            self._timer.save_trace(self._folder / f"rank{self._rank}-step{step}.trace.json")
        except CannotProfile as error:
            self._keeps_traces = False
            warn(f"no trace is kept from step {step} on: {error}")


@contextlib.contextmanager
def as_the_only_profiler() -> Iterator[None]:
    """Around a recorded step. Two threads that each have a profiler of ours may come to theirs at the same moment."""
    if not _recording_a_step.acquire(blocking=False):
        raise CannotProfile.beside()
    try:
        if hooks.is_installed() or other_profilers.any_is_active(allow_nvtx=attached_tool() is not None):
            raise CannotProfile.beside()
        yield
    finally:
        _recording_a_step.release()
