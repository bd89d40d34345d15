"""Turning a fake step into the records of a profile, so that an estimate is analysed and reported like a live run.

The fake step runs under the same recorder as a live one. Its trace has the layers, the operators and the autograd
nodes, but no kernels, no allocations and no meaningful times. The step's log supplies the allocations, and the clock
supplies the kernels and the times. The markers that both the log and the trace have say where each event belongs.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from itertools import chain
from typing import Any, NamedTuple

import torch
from msgspec import structs

from lightning_gpuprof.analysis.attribution.steps import reduce_trace
from lightning_gpuprof.capture.device import DeviceInterface
from lightning_gpuprof.capture.observer import LoopListener, LoopObserver, is_recording
from lightning_gpuprof.capture.step.model_map import ModelMap
from lightning_gpuprof.capture.step.recorder import StepFacts, StepRecorder
from lightning_gpuprof.capture.timers.base import FindTensors, WeightGradients
from lightning_gpuprof.capture.timers.kernels import KinetoTimer
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.estimation import allocator
from lightning_gpuprof.estimation.assumptions import assumptions
from lightning_gpuprof.estimation.clock import StepClock, machine_of
from lightning_gpuprof.estimation.events import Allocation, Free, GradientReady, LogEvent, TracedPasses, TraceMarker
from lightning_gpuprof.estimation.fake_step import FIRST_UPDATE, GRADIENTS_READY, UPDATE, FakeStep, trace_worst_case
from lightning_gpuprof.estimation.job import PredictedJob, job_of
from lightning_gpuprof.estimation.request import EstimateRequest
from lightning_gpuprof.estimation.step_log import MARK
from lightning_gpuprof.schema.memory import STEP_START, Block, KnownTensor, KnownTensors
from lightning_gpuprof.schema.records import Cycle, Model, Progress, Record, Step
from lightning_gpuprof.schema.trace import Kind, Span, Trace
from lightning_gpuprof.torch_internals import autograd, other_profilers
from lightning_gpuprof.torch_internals.tensors import size_of, tensors_in


class RecordedEstimate(NamedTuple):
    """An estimate's job, and all the records of its profile except the header."""

    job: PredictedJob
    records: list[Record]


def record(request: EstimateRequest, step: Callable[[], Any]) -> RecordedEstimate:
    """Run the step on fake tensors under the profiler, and predict its profile."""
    if is_recording() or other_profilers.any_is_active():
        raise InputError("estimate uses torch's profiler, and another one is active. Call it outside profiled steps.")
    return trace_worst_case(request, step, lambda fake_step: _recorded(fake_step, step), marks=True)


def _recorded(fake_step: FakeStep, step: Callable[[], Any]) -> RecordedEstimate:
    request = fake_step.request
    with fake_step.prepared():
        layers = ModelMap(request.model)
        predictor = _PredictingTimer(fake_step)
        recorder = StepRecorder(0, layers, predictor, infer_forward=True)
        observer = LoopObserver(LoopListener())
        with observer.installed(), observer.recording(recorder), contextlib.ExitStack() as closing:
            closing.callback(recorder.stop)
            recorder.start_timer()
            recorder.begin()
            passes = fake_step.run_passes(step)
            fake_step.refuse_sparse_shards()
            update = fake_step.run_update(passes)
        if recorder.error is not None:
            raise recorder.error
        known_tensors = recorder.known_tensors(fake_step.optimizers)
        model = layers.describe(fake_step.optimizers, recorder.backward.grad_bytes)
        if fake_step.packed or request.parallelism.shards > 1:
            _set_stored_sizes(model, layers, fake_step, passes)
    job = job_of(passes, update, request.parallelism, request.gpu)
    predictor.predict(job, known_tensors)
    steps, accumulate = _step_records(job, recorder), request.parallelism.accumulate
    time_ns = sum(each.repeats * (each.elapsed_ns or 0) for each in steps)
    cycles = [Cycle(first_step=0, steps=accumulate, time_ns=time_ns)] if time_ns else []
    notes = assumptions(fake_step, job, ran_backward=recorder.backward.ran)
    return RecordedEstimate(job, [model, *steps, *cycles, Progress(partial=False, steps_per_update=accumulate), *notes])


def _step_records(job: PredictedJob, recorder: StepRecorder) -> list[Step]:
    """One record for each kind of step in the update."""
    steps, number = [], 0
    for planned in job.steps:
        step = recorder.reduce(StepFacts())
        assert step is not None  # only a live step is ever light
        step.step, step.repeats = number, planned.repeats
        if planned is not job.steps[-1]:
            step.updates = 0
        if not recorder.backward.ran and autograd.can_read_saved():
            step.saved_bytes = {}
        steps.append(step)
        number += planned.repeats
    return steps


class _PredictingTimer(KinetoTimer):
    """A timer that predicts. After `predict`, each call of `reduce` gives the record of the job's next step."""

    def __init__(self, fake_step: FakeStep) -> None:
        super().__init__(DeviceInterface(torch.device("cpu")), kernels=False)
        self.sees_allocations = True
        self._log, self._request = fake_step.log, fake_step.request
        self._traces: Iterator[Trace] = iter(())

    def locate(self, tensor: torch.Tensor) -> tuple[int, int] | None:
        return self._log.locate(tensor)

    def predict(self, job: PredictedJob, known_tensors: list[KnownTensors]) -> None:
        self._traces = _predicted_traces(
            structs.replace(self.take_trace(), known_tensors=known_tensors), job, self._request
        )

    def reduce(self, weight_gradients: WeightGradients, find_tensors: FindTensors) -> Step:
        trace = next(self._traces)
        trace.weight_gradients = weight_gradients
        (step,), _ = reduce_trace(trace, host_time=self._request.gpu is None)
        return _without_times(step) if self._request.gpu is None else step


def _predicted_traces(fake: Trace, job: PredictedJob, request: EstimateRequest) -> Iterator[Trace]:
    """The trace that each step of the job would leave on the GPU, made from the one trace of the fake step."""
    machine = machine_of(request)
    if request.capacity_bytes is None:
        memory = allocator.exact_sizes(*job.memory_log)
    else:
        memory = allocator.replay(*job.memory_log, request.capacity_bytes)
        fake.reserved_bytes, fake.capacity_bytes = memory.reserved_bytes, request.capacity_bytes
    fake.tf32 = machine.tf32 if machine else frozenset()
    if request.parallelism.splits_gradients:
        fake.known_tensors = _with_shard_sizes(fake.known_tensors, job)
    level, first_event = sum(memory.at_start.values()), 0
    for step in job.steps:
        changes = [memory.changes.get(first_event + index, 0) for index in range(len(step.events))]
        own = _without_range(fake, FIRST_UPDATE if step is job.steps[-1] else UPDATE)
        trace = _filled_in(own, step.events, changes, StepClock(machine, step.events) if machine else None)
        trace.allocated_at_start = level
        if step is job.steps[0]:
            kept = [KnownTensor(each.identity, each.size) for each in job.gradients if each.identity in memory.at_start]
            trace.known_tensors = [*trace.known_tensors, KnownTensors("gradients", kept, STEP_START)]
        yield trace
        level, first_event = level + sum(changes), first_event + len(changes)


def _filled_in(fake: Trace, events: Sequence[LogEvent], changes: Sequence[int], clock: StepClock | None) -> Trace:
    """Copy the fake trace with the log's events in the place of their markers, and with predicted times.

    `changes` has the bytes that each event allocates or frees. Each start or end of a span takes one nanosecond, which
    keeps them in order.
    """
    threads = {thread: list(map(copy, spans)) for thread, spans in fake.threads.items()}
    spans = [span for thread in threads.values() for span in thread]
    places = _events_by_marker(events, {span.name for span in spans})
    allocations: list[Span] = []
    now = 0
    for span, is_start in _edges(spans):
        now += 1
        if not is_start:
            span.end = now
            continue
        span.start = now
        for index in places.get(span.name, ()):
            event = events[index]
            if isinstance(event, Allocation | Free):
                if changes[index]:
                    now += 1
                    allocations.append(Span(Kind.ALLOCATION, "", now, now, changes[index], block=Block(event.identity)))
            elif clock is not None:
                clock.host = now
                clock.run(event)
                now = clock.host
    main = max(threads, key=lambda thread: len(threads[thread]))
    threads[main] = [span for span in threads[main] if not span.name.startswith(MARK)] + allocations
    threads[main] += clock.spans if clock else []
    return structs.replace(fake, threads=threads, activities=clock.activities if clock else [])


def _events_by_marker(events: Sequence[LogEvent], recorded: set[str]) -> dict[str, range]:
    """Group the indices of the events by the last marker before them that the trace has, or else by the first."""
    logged = [(index, f"{MARK}{event.number}") for index, event in enumerate(events) if type(event) is TraceMarker]
    marks = [(index, name) for index, name in logged if name in recorded]
    starts = [0, *(index for index, _ in marks[1:]), len(events)]
    return {name: range(starts[position], starts[position + 1]) for position, (_, name) in enumerate(marks)}


def _edges(spans: list[Span]) -> list[tuple[Span, bool]]:
    """Each span as it starts and as it ends, properly nested even where times are equal."""
    edges: list[tuple[Span, bool]] = []
    open_spans: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        while open_spans and open_spans[-1].end < span.end:
            edges.append((open_spans.pop(), False))
        edges.append((span, True))
        open_spans.append(span)
    return edges + [(span, False) for span in reversed(open_spans)]


def _with_shard_sizes(known_tensors: Sequence[KnownTensors], job: PredictedJob) -> list[KnownTensors]:
    """Correct the sizes of weights and gradients: the model shows full-size stand-ins, but this rank holds shards."""
    sizes = {resident.identity: resident.size for resident in job.residents}
    parameters = [held for found in known_tensors if found.kind == "parameters" for held in found.tensors]
    return [
        KnownTensors("parameters", [structs.replace(held, bytes=sizes[held.address]) for held in parameters]),
        KnownTensors("gradients", [KnownTensor(each.identity, each.size) for each in job.gradients], GRADIENTS_READY),
        *(found for found in known_tensors if found.kind not in ("parameters", "gradients")),
    ]


def _without_range(trace: Trace, name: str) -> Trace:
    """The trace without the ranges of this name, and without all that is inside them."""
    threads = {}
    for thread, spans in trace.threads.items():
        for outer in [span for span in spans if span.name == name]:
            spans = [span for span in spans if not (outer.start <= span.start and span.end <= outer.end)]
        threads[thread] = spans
    return structs.replace(trace, threads=threads)


def _without_times(step: Step) -> Step:
    """Clear a step's times. Without a device they are those of the fake run, which mean nothing."""
    step.timed = False
    step.wall_ns = step.exposed_communication_ns = None
    step.phase_wall_ns = {}
    step.uncounted_ns = dict.fromkeys(step.uncounted_ns, 0)
    for rows in chain(step.layers.values(), step.ranges.values(), step.operators.values()):
        for work in rows.values():
            work.time_ns = work.counted_ns = 0
    return step


def _set_stored_sizes(model: Model, layers: ModelMap, fake_step: FakeStep, passes: TracedPasses) -> None:
    """Set each layer's bytes to what this rank stores. The stand-ins are neither packed nor sharded."""
    parallelism = fake_step.request.parallelism
    index_of = {id(parameter): index for index, parameter in enumerate(fake_step.parameters)}
    with_gradient = {event.weight for event in passes.backward if type(event) is GradientReady}
    for layer in model.layers.values():
        layer.param_bytes = layer.grad_bytes = layer.optimizer_bytes = 0
    for name, parameter in layers.weights():
        if (index := index_of.pop(id(parameter), None)) is None:  # a buffer, or another layer has counted it
            continue
        layer, weight = model.layers[name], passes.weights[index]
        whole, shard = weight.stored_bytes, weight.shard(weight.stored_bytes, parallelism.shards)
        states = [optimizer.state.get(fake_step.trained[id(parameter)], {}) for optimizer in fake_step.optimizers]
        layer.param_bytes = (layer.param_bytes or 0) + (shard if parallelism.splits_weights else whole)
        layer.optimizer_bytes = (layer.optimizer_bytes or 0) + sum(map(size_of, tensors_in(states)))
        if index in with_gradient:
            layer.grad_bytes += shard if parallelism.splits_gradients else whole
