"""Recording a fake step like a live one, and giving its trace the predicted kernels and allocations."""

import contextlib
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch

from lightning_gpuprof.analysis.attribution.steps import reduce_trace
from lightning_gpuprof.capture.device import Device, cuda_tf32_allowed
from lightning_gpuprof.capture.observer import Listener, Observer, is_recording
from lightning_gpuprof.capture.step.model_map import ModelMap, size_of, tensors_in
from lightning_gpuprof.capture.step.recorder import Recorder, StepFacts
from lightning_gpuprof.capture.timers.base import WeightGradients
from lightning_gpuprof.capture.timers.kernels import KinetoTimer
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.estimation import allocator, predicted_trace, step_log
from lightning_gpuprof.estimation.assumptions import assumptions
from lightning_gpuprof.estimation.fake_step import FIRST_UPDATE, GRADIENTS_READY, FakeStep
from lightning_gpuprof.estimation.request import Request
from lightning_gpuprof.estimation.target import capacity_bytes
from lightning_gpuprof.estimation.timing import TimeModel, fitted
from lightning_gpuprof.schema.memory import Held, Holdings
from lightning_gpuprof.schema.records import Cycle, Model, Record, Step
from lightning_gpuprof.schema.trace import Trace
from lightning_gpuprof.torch_internals import autograd, other_profilers


def record(request: Request, step: Callable[[], Any]) -> list[Record]:
    """All of an estimate's records but its header."""
    if is_recording() or other_profilers.any_is_active():
        raise InputError("estimate uses torch's profiler, and another one is active. Call it outside profiled steps.")
    fake_step = FakeStep(request)
    with fake_step.prepared():
        layers = ModelMap(request.model)
        predictor = _Predictor(fake_step.log)
        recorder = Recorder(0, layers, predictor, infer_forward=True)
        observer = Observer(Listener())
        with observer.installed(), observer.recording(recorder), contextlib.ExitStack() as closing:
            closing.callback(recorder.stop)
            recorder.start_timer()
            recorder.begin()
            fake_step.run(step)
        if recorder.error is not None:
            raise recorder.error
        recorder.note_state(fake_step.optimizers)
        if request.shards > 1:
            predictor.holdings = _of_shards(predictor.holdings, layers, fake_step)
        model = layers.describe(fake_step.optimizers, recorder.backward.grad_bytes)
        if request.quantize or request.shards > 1:
            _set_stored_sizes(model, layers, fake_step)
    reduced = recorder.reduce(StepFacts())
    if not recorder.backward.ran and autograd.can_read_saved():
        reduced.saved_bytes = {}
    cycles = [Cycle(first_step=0, steps=1, time_ns=reduced.elapsed_ns)] if reduced.elapsed_ns else []
    return [model, reduced, *cycles, *assumptions(fake_step, ran_backward=recorder.backward.ran)]


class _Predictor(KinetoTimer):
    def __init__(self, log: step_log.StepLog) -> None:
        super().__init__(Device(torch.device("cpu")), kernels=False)
        self._log = log
        self.sees_allocations = True

    def locate(self, tensor: torch.Tensor) -> tuple[int, int] | None:
        return self._log.locate(tensor)

    def reduce(self, weight_gradients: WeightGradients) -> Step:
        log, gpu, trace = self._log, self._log.gpu, self.take_trace()
        _drop_first_updates(trace)
        trace.weight_gradients = weight_gradients
        trace.tf32 = cuda_tf32_allowed(rocm=gpu.architecture.startswith("gfx")) if gpu else frozenset()
        if gpu is None:
            memory, clock = allocator.exact_sizes(log.residents, log.events), None
        else:
            memory = allocator.replay(log.residents, log.events, capacity_bytes(gpu))
            trace.reserved_bytes, trace.capacity_bytes = memory.reserved_bytes, capacity_bytes(gpu)
            clock = predicted_trace.Clock(TimeModel(gpu, fitted()), trace.tf32)
        spans = chain(*trace.threads.values())
        marks = {int(span.name[len(step_log.MARK) :]): span for span in spans if span.name.startswith(step_log.MARK)}
        predicted_trace.fill_in(trace, marks, log.events, memory, clock)
        (step,), _ = reduce_trace(trace, host_time=gpu is None)
        if gpu is None:
            return _without_times(step)
        step.exposed_communication_ns = None
        return step


def _of_shards(holdings: Sequence[Holdings], layers: ModelMap, fake_step: FakeStep) -> list[Holdings]:
    """The model shows its full-size stand-ins, but the parameters and gradients that this rank holds are shards."""
    shards = [
        (name, fake_step.trained[id(weight)]) for name, weight in layers.weights() if id(weight) in fake_step.trained
    ]
    parameters = [Held(*block, layer=name) for name, shard in shards if (block := fake_step.log.locate(shard))]
    return [
        Holdings("parameters", parameters),
        Holdings("gradients", [Held(*block) for block in fake_step.grad_blocks], GRADIENTS_READY),
        *(found for found in holdings if found.kind not in ("parameters", "gradients")),
    ]


def _drop_first_updates(trace: Trace) -> None:
    for thread, spans in trace.threads.items():
        for update in [span for span in spans if span.name == FIRST_UPDATE]:
            spans = [span for span in spans if not (update.start <= span.start and span.end <= update.end)]
        trace.threads[thread] = spans


def _without_times(step: Step) -> Step:
    step.timed = False
    step.wall_ns = step.exposed_communication_ns = None
    step.phase_wall_ns = {}
    step.uncounted_ns = dict.fromkeys(step.uncounted_ns, 0)
    for rows in chain(step.layers.values(), step.ranges.values(), step.operators.values()):
        for work in rows.values():
            work.time_ns = work.counted_ns = 0
    return step


def _set_stored_sizes(model: Model, layers: ModelMap, fake_step: FakeStep) -> None:
    """The stand-ins have their full sizes, but this rank holds them packed, or holds only a shard."""
    owned: dict[str, list[int]] = {name: [] for name in model.layers}
    seen: set[int] = set()
    for module in layers.modules:
        keys = [id(parameter) for parameter in module.parameters(recurse=False) if id(parameter) not in seen]
        owned[layers.marks[id(module)].name] += keys
        seen.update(keys)
    for name, keys in owned.items():
        layer = model.layers[name]
        states = [each.state.get(fake_step.trained[key], {}) for key in keys for each in fake_step.optimizers]
        layer.param_bytes = sum(fake_step.stored_bytes[key] for key in keys)
        layer.grad_bytes = sum(fake_step.grad_bytes.get(key, 0) for key in keys)
        layer.optimizer_bytes = sum(map(size_of, tensors_in(states)))
