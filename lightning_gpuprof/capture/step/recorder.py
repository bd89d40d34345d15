"""The recorder of one selected step. It turns the observer's events into ranges, and at last into a `Step` record."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from msgspec import structs

from lightning_gpuprof.analysis.attribution.autograd import Creators
from lightning_gpuprof.capture.faults import CannotProfile
from lightning_gpuprof.capture.loader_workers import WorkerTime
from lightning_gpuprof.capture.memory_limit import MemoryLimit
from lightning_gpuprof.capture.step.backward import BackwardWatch
from lightning_gpuprof.capture.step.compiled_graphs import GraphCalls, KnownGraphs
from lightning_gpuprof.capture.step.inputs import FirstCalls, StepInputs
from lightning_gpuprof.capture.step.model_map import ModelMap, StepBlocks
from lightning_gpuprof.capture.step.ranges import OpenRange, RangeMark, StepRanges, close_abandoned
from lightning_gpuprof.capture.step_stats import shared_rows
from lightning_gpuprof.capture.timers.base import KindOfStep, Timer
from lightning_gpuprof.schema.memory import STEP_START, KnownTensors
from lightning_gpuprof.schema.records import Load, Model, Note, Step, Work, WorkTable, add_table, add_work
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.torch_internals import autograd, dynamo, module_calls, module_parts

_T = TypeVar("_T")
_CALLS_BETWEEN_CHECKS = 16  # of the memory that recording takes
_COMPILING = Note("compiling", "A selected step compiled. That work is in (compilation and profiling).")
_UNSEEN = "(layers on other threads)"
_DATA_PARALLEL = Note(
    "data-parallel",
    "nn.DataParallel runs copies of the layers on other threads, where their work cannot be counted or timed. Use DDP: "
    "start the script with torchrun, or show it one GPU with CUDA_VISIBLE_DEVICES.",
)
_THREADS = Note("threads", "Layers ran on other Python threads, where their FLOPs cannot be counted.")


@dataclass(frozen=True, kw_only=True)
class StepFacts:
    """What the session knows of a step, beyond what its recorder saw."""

    updated: bool = False
    load: Load | None = None  # None for an estimate, which has no loader
    fetched_batches: int | None = None  # where one step fetches the batches of several
    marked_phases: tuple[str, ...] = ()  # if one of these phases has no range, it took no time
    worker_time: WorkerTime | None = None
    optimizers: Sequence[Any] = ()  # all that the run is known to have


class StepRecorder:
    """Opens a range around each layer and phase of one step, for the timer to measure, and makes the step's record.

    Its owner calls `start_timer`, `begin`, `end`, `stop` and `reduce` in turn. In between, hooks call in through
    `guard`: a fault of ours then ends the recording, and never reaches the user's code. The guard also keeps out other
    threads, which may be training models of their own.

    Args:
        infer_forward: No adapter marks the forward phase; see `StepRanges`.
        graphs: What the run already knows of its compiled graphs.
        first_calls: What the run already knows of each layer's first call.

    Attributes:
        error: The fault that ended the recording, if there was one.
        compiling: The range of the compilation that is running, if any.
        optimizers: Those that have stepped, by their ids.
        inputs: The shapes and tokens that the step was given.
        backward: Follows its runs of autograd.
        graphs: Follows its calls of compiled graphs.
    """

    def __init__(
        self,
        step: int,
        model: ModelMap,
        timer: Timer,
        infer_forward: bool,
        graphs: KnownGraphs | None = None,
        first_calls: FirstCalls | None = None,
        memory_limit: MemoryLimit | None = None,
    ) -> None:
        self.step, self.model = step, model
        self.error: Exception | None = None
        self.compiling: OpenRange | None = None
        self.optimizers: dict[int, weakref.ref[Any]] = {}
        self.inputs = StepInputs(model)
        self.first_calls = first_calls or FirstCalls()
        self._timer, self._memory_limit = timer, memory_limit
        self._ranges = StepRanges(timer, infer_forward)
        self._blocks = StepBlocks(model, timer)
        self.backward = BackwardWatch(model, self._ranges, self.guard, self._blocks, timer)
        self.graphs = GraphCalls(graphs or KnownGraphs(model.marks), self._ranges, self.inputs, self.guard)
        self._other_threads = _LayersOnOtherThreads()
        self._has_compiled = self._has_looked_again = self._timer_runs = self._is_running = False
        self._thread = threading.get_ident()
        self._at_start: Model | None = None  # see `note_start`
        self._ddp: str | None = None  # as in `Step`
        self._module_calls = 0

    def is_at_work_here(self) -> bool:
        """Whether the calling thread is the step's own, or autograd's while it runs a backward of that one."""
        return autograd.works_for(self._thread)

    @dynamo.unseen_by_dynamo
    def guard(self, action: Callable[..., _T], *args: Any) -> _T | None:
        """Call `action` if the step is running and the calling thread works for it. A fault is kept, not raised."""
        if self.error is None and self._is_running and self.is_at_work_here():
            try:
                return action(*args)
            except Exception as error:
                self._fail(error)
        return None

    @dynamo.unseen_by_dynamo
    def before_module(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        """`enter_module`, guarded.

        This and `after_module` do without `guard`: they must see the layers on every thread, and they run for each
        layer, where one more call would show.
        """
        if self.error is None and self._is_running and self.compiling is None:
            try:
                self.enter_module(module, args)
            except Exception as error:
                self._fail(error)

    @dynamo.unseen_by_dynamo
    def after_module(self, module: torch.nn.Module) -> None:
        """`exit_module`, guarded."""
        if self.error is None and self._is_running and self.compiling is None:
            try:
                self.exit_module(module)
            except Exception as error:
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        if self._is_running:  # or another thread has ended the step meanwhile
            self.error = error

    def start_timer(self, kind_of_step: KindOfStep | None = None) -> None:
        """Start the timer, which can take a while. The step's own time only starts with `begin`."""
        self._blocks.before_step(self.model)
        self._timer_runs = True  # first, so that `stop` ends a timer that fails halfway
        self._timer.start(self.step, kind_of_step)

    def begin(self) -> None:
        """Open the step's range on the calling thread."""
        autograd.tag_thread()
        self._is_running = True
        self._ranges.open_step(self.step)

    def end(self) -> None:
        """Close every range that is open. Calling it again does nothing."""
        if self._is_running:
            self._is_running = False
            self._ranges.close_all()
            self.backward.close()

    def stop(self) -> None:
        """`end` the step, and stop the timer. Calling it again does nothing."""
        timer_runs, self._timer_runs = self._timer_runs, False
        try:
            self.end()
        finally:
            if timer_runs:
                self._timer.stop()
        if self.backward.failed:
            for device in {parameter.device for parameter in self.model.parameters}:
                close_abandoned(device)

    def stop_if_too_large(self) -> bool:
        """Stop if recording on would take too much of the host's memory, and return whether it has stopped.

        Only the step's own thread can stop the timer, and only outside backward.
        """
        if self._memory_limit is None or self.backward.depth or threading.get_ident() != self._thread:
            return False
        try:
            self._memory_limit.check_so_far(self._module_calls)
        except CannotProfile as error:
            self.error = error
            self.stop()
        return self.error is not None

    def open(self, kind: Kind, name: str) -> OpenRange | None:
        """Open a range on the calling thread. Give the result to `close`."""
        return self._ranges.open(kind, name)

    def close(self, entry: OpenRange | None) -> None:
        self._ranges.close(entry)

    def enter_module(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        """Open the range of a module that is about to run, if it is a layer of the model."""
        self._module_calls += 1
        if self._module_calls % _CALLS_BETWEEN_CHECKS == 0 and self.stop_if_too_large():
            return
        is_elsewhere = threading.get_ident() != self._thread
        if isinstance(module, torch.nn.DataParallel) and not is_elsewhere:
            self._other_threads.has_data_parallel = True
        elif isinstance(module, torch.nn.parallel.DistributedDataParallel):
            self._ddp = "static" if module.static_graph else "dynamic"
        mark = self._mark_of(module)
        if mark is None and not (self._has_looked_again or is_elsewhere) and module_parts.own_parameters(module):
            self._has_looked_again = True  # it may have been added since the step began
            self.find_new_layers()
            mark = self._mark_of(module)
        if mark is None:
            self._other_threads.has_replicas |= is_elsewhere and module_calls.is_replica(module)
            return
        stack = self._ranges.stack()
        entries = stack.entries
        if entries and entries[-1].mark is mark and entries[-1].owner is not module:
            return  # its wrapper has opened the range
        if not self.backward.depth:
            if is_elsewhere:
                self._other_threads.layers.add(mark.name)
            self._ranges.resume_forward()
            self.inputs.note_call(module, args)
            self.first_calls.note_layer(mark.name, module, args)
        self._timer.layer_inputs(mark, args)
        stack.push(mark, module)

    def find_new_layers(self, then: Callable[[], None] = lambda: None) -> None:
        """Map the modules that the model has gained, and then call `then`. The time counts as our own overhead."""
        entry = self.open(Kind.OVERHEAD, "profiler")
        self.model.add_new_modules()
        then()
        self.close(entry)

    def exit_module(self, module: torch.nn.Module) -> None:
        """Close a module's range, with any that were left open inside it."""
        stack = self._ranges.stack()
        entries = stack.entries
        if entries and entries[-1].owner is module:
            stack.pop()
        elif self._mark_of(module) is not None:
            self.close(next((entry for entry in reversed(entries) if entry.owner is module), None))

    def _mark_of(self, module: torch.nn.Module) -> RangeMark | None:
        """A module's range. The wrapper that ``torch.compile`` returns has that of its model, which runs no hooks."""
        marks = self.model.marks
        return marks.get(id(module)) or marks.get(id(dynamo.compiled_module(module)))

    def enter_compilation(self) -> None:
        self._has_compiled = True
        self.compiling = self.open(Kind.OVERHEAD, "compile")

    def exit_compilation(self) -> None:
        entry, self.compiling = self.compiling, None
        self.close(entry)

    def creators(self) -> Creators[str | None]:
        """Which layer made each autograd node."""
        return self._ranges.main.creators

    def note_start(self, optimizers: Sequence[Any]) -> None:
        """Describe the model before a step during which the script may delete it, or one of its optimizers."""
        self._at_start = self.model.describe(optimizers, {})
        self._blocks.note_state(optimizers, STEP_START)

    @property
    def stepped_optimizers(self) -> list[Any]:
        """The optimizers that have stepped and are still alive."""
        return [optimizer for reference in self.optimizers.values() if (optimizer := reference()) is not None]

    @property
    def has_lost_state(self) -> bool:
        """Whether the script has let go of a module or an optimizer since the step began."""
        return not self.model.is_whole or len(self.stepped_optimizers) < len(self.optimizers)

    def known_tensors(self, optimizers: Iterable[Any]) -> list[KnownTensors]:
        """After the step: which blocks of the device's memory hold weights, gradients, state or saved tensors."""
        if self._at_start is None or not self.has_lost_state:
            self._blocks.note_state(optimizers)
        return self._blocks.finish(self.backward.saved_blocks)

    def describe_model(self, optimizers: Iterable[Any]) -> Model:
        """After the step: each layer's sizes. If the script has deleted any part, they are those from the start."""
        if self._at_start is None or not self.has_lost_state:
            return self.model.describe(optimizers, self.backward.grad_bytes)
        self.model.add_gradients(self._at_start, self.backward.grad_bytes)
        for layer in self._at_start.layers.values():
            if self.optimizers and layer.grad_bytes and not layer.optimizer_bytes:
                layer.optimizer_bytes = None  # a first update makes the state
        return self._at_start

    def reduce(self, facts: StepFacts) -> Step | None:
        """Make the stopped step's record, from what the timer measured and what the hooks and the session know.

        Returns None for a light step that turns out not to have repeated the earlier one.
        """
        measured = self._timer.reduce(self.backward.weight_gradients, lambda: self.known_tensors(facts.optimizers))
        if measured is None:
            return None
        workers, saved_bytes = facts.worker_time, self.backward.saved_bytes(self.graphs.saved_for)
        if saved_bytes is None:  # the graph could not be read, but the allocations may tell
            saved_bytes = measured.saved_bytes
        step = structs.replace(
            measured,
            updates=max(measured.updates, len(self.optimizers), 1 if facts.updated else 0),
            samples=shared_rows(self.inputs.shapes) if facts.load is None else facts.load.samples,
            load=facts.load,
            fetched_batches=facts.fetched_batches,
            tokens=self.inputs.tokens(),
            input_shapes=self.inputs.shapes,
            optimizers=sorted({type(optimizer).__name__ for optimizer in self.stepped_optimizers}),
            ddp=self._ddp or measured.ddp,
            update_source=self.first_calls.update_source,
            phase_wall_ns=dict.fromkeys(facts.marked_phases, 0) | measured.phase_wall_ns,
            layer_calls=dict(Counter(measured.layer_calls) + self.graphs.layer_calls),
            saved_bytes=saved_bytes,
            worker_ns=workers.time_ns if workers else None,
            worker_batches=workers.batches if workers else None,
            workers=workers.workers if workers else 0,
        )
        return self._other_threads.marked(step, self.model.names)

    def notes(self) -> list[Note]:
        """What the report must say of this step."""
        notes = [*self._other_threads.notes(), *self.backward.notes()]
        return [_COMPILING, *notes] if self._has_compiled else notes

    def last_backward_layer(self) -> str | None:
        """The layer whose backward ran last in the stopped step."""
        if self.backward.live_ranges is not None:
            return self.backward.live_ranges.layer
        node = self._timer.last_node()
        return None if node is None else self._ranges.main.creators.find(node)


class _LayersOnOtherThreads:
    """Notes the layers that ran where the timer cannot see them, so that their figures do not pass for complete."""

    def __init__(self) -> None:
        self.layers: set[str] = set()  # those that ran on threads of the user's own
        self.has_data_parallel = False
        self.has_replicas = False  # it really spread the batch over several devices

    def notes(self) -> list[Note]:
        notes = [_DATA_PARALLEL] if self.has_data_parallel or self.has_replicas else []
        return [*notes, _THREADS] if self.layers else notes

    def marked(self, step: Step, all_layers: list[str]) -> Step:
        """The step with those layers' work marked as uncounted. So is their backward, whose nodes are not known."""
        unseen = all_layers if self.has_replicas else sorted(self.layers)
        if not unseen:
            return step
        layers: WorkTable = {}
        add_table(layers, step.layers)
        passes = ("forward", "backward") if step.layers.get("backward") else ("forward",)
        for phase in passes:
            for name in unseen:
                add_work(layers, phase, name, Work(uncounted=1))
        return structs.replace(step, layers=layers, uncounted_ns={**step.uncounted_ns, _UNSEEN: 0}, saved_bytes=None)
