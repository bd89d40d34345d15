"""The jobs of one model at any batch size and on any ranks, from a few fake steps.

Sharding and accumulation are derived, equal blocks are skipped, and every size is linear in the batch.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import structs
from torch import nn

from lightning_gpuprof.capture.step.inputs import StepInputs
from lightning_gpuprof.capture.step.model_map import ModelMap
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.estimation import assumptions
from lightning_gpuprof.estimation.events import Allocation, GradientReady, LogEvent, TracedPasses, TracedUpdate
from lightning_gpuprof.estimation.fake_step import FakeStep, trace_worst_case
from lightning_gpuprof.estimation.job import PredictedJob, job_of
from lightning_gpuprof.estimation.model_structure import repeated_blocks
from lightning_gpuprof.estimation.request import EstimateRequest
from lightning_gpuprof.planning import repeats
from lightning_gpuprof.schema.fake_call import Operation, TensorInfo
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.torch_internals.fake.dispatch_mode import in_backward

_REACH = 8  # times the largest traced batch. Further out, a rounded size or another path would matter


@dataclass
class TraceCache:
    """What the tracers of one plan learn for each other."""

    results: dict[Any, Any] = field(default_factory=dict)  # of operators
    updates: dict[Hashable, TracedUpdate] = field(default_factory=dict)


class Tracer:
    """For a model that does not change while this lives.

    Attributes:
        tokens: Those of one sample, once a job was asked for. None for a model without a token embedding.
        trained_params: Those that get a gradient, likewise.
        notes: What the step's figures take for granted, likewise.
    """

    def __init__(self, model: nn.Module, step: Callable[[int], Any], known: TraceCache) -> None:
        self.tokens: float | None = None
        self.trained_params = 0
        self.notes: list[Note] = []
        self._step, self._known, self._layers = step, known, ModelMap(model)
        self._trainable = tuple((name, each.shape) for name, each in model.named_parameters() if each.requires_grad)
        self._runs = repeats.runs_among(list(dict.fromkeys(repeated_blocks(model))))
        self._traced: dict[
            Hashable, dict[int, TracedPasses]
        ] = {}  # by what decides the operators, then by the batch size
        self._written_out: dict[Hashable, TracedPasses] = {}

    def job(self, request: EstimateRequest, size: int) -> PredictedJob:
        if self._runs:
            with contextlib.suppress(InputError, repeats.BlocksDifferError):
                return self._job(request, size)
            skipping, self._runs = self._runs, []
            traced, self._traced = self._traced, {}
            try:
                return self._job(request, size)
            except InputError:  # the fault is the step's, such as a batch of one under BatchNorm
                self._runs, self._traced = skipping, traced
                raise
        return self._job(request, size)

    def _job(self, request: EstimateRequest, size: int) -> PredictedJob:
        kind = request.precision, request.gathers_in_half, request.gpu and request.gpu.architecture
        updates, update_kind = self._known.updates, (*kind, request.parallelism.shards, self._trainable)
        traced = self._traced.setdefault(kind, {})
        if update_kind not in updates:
            traced[size], updates[update_kind] = self._trace(request, size, with_update=True)
        if (kind, size) not in self._written_out:
            passes = traced.get(size) or _scaled(traced, size)
            if passes is None:
                passes = traced[size] = self._trace(request, size, with_update=False)[0]
            self._written_out[kind, size] = repeats.expanded(passes, self._runs)
        return job_of(self._written_out[kind, size], updates[update_kind], request.parallelism, request.gpu)

    def _trace(self, request: EstimateRequest, size: int, with_update: bool) -> tuple[TracedPasses, TracedUpdate]:
        step = functools.partial(self._step, size)

        def trace(fake_step: FakeStep) -> tuple[TracedPasses, TracedUpdate]:
            update = TracedUpdate([], [])
            with fake_step.prepared():
                with repeats.skipping(fake_step.blocks, self._runs), _watching_embeddings(self._layers) as inputs:
                    passes = fake_step.run_passes(step)
                tokens = inputs.tokens()
                self.tokens = tokens and tokens / size
                if with_update:
                    update = fake_step.run_update(repeats.expanded(passes, self._runs))
            if not any(self._traced.values()):
                self._learn_from(fake_step, repeats.expanded(passes, self._runs))
            return passes, update

        return trace_worst_case(replace(request, results=self._known.results), step, trace)

    def _learn_from(self, fake_step: FakeStep, passes: TracedPasses) -> None:
        gradients = (event for event in passes.backward if type(event) is GradientReady)
        self.trained_params = sum(fake_step.parameters[gradient.weight].numel() for gradient in gradients)
        self.notes = list(assumptions.notes_on_passes(fake_step, [*passes.forward, *passes.backward]))


def _scaled(traced: dict[int, TracedPasses], size: int) -> TracedPasses | None:
    """From the two nearest sizes, if they ran the same operators. A batch of one takes short cuts of its own."""
    known = sorted((other for other in traced if other > 1), key=lambda other: abs(other - size))[:2]
    if size == 1 or len(known) < 2 or size > _REACH * max(known):
        return None
    first, second = (traced[other] for other in known)
    line = _Interpolation((size - known[0]) / (known[1] - known[0]))
    try:
        return replace(
            first,
            residents=line.events(first.residents, second.residents),
            forward=line.events(first.forward, second.forward),
            backward=line.events(first.backward, second.backward),
        )
    except ValueError:
        return None


class _Interpolation:
    """A point on the line through two logs: 0 is the first, and 1 the second. Raises ValueError if they differ."""

    def __init__(self, distance: float) -> None:
        self._distance = distance
        self._operation = functools.cache(self._new_operation)

    def events(self, first: list[Any], second: list[Any]) -> list[Any]:
        return [self._event(one, other) for one, other in zip(first, second, strict=True)]

    def _event(self, one: LogEvent, other: LogEvent) -> LogEvent:
        if type(one) is Operation and type(other) is Operation and one.name == other.name:
            return self._operation(one, other)
        if type(one) is Allocation and type(other) is Allocation:
            return structs.replace(one, size=max(0, self._value(one.size, other.size)))
        if one != other:
            raise ValueError("other events")
        return one

    def _new_operation(self, one: Operation, other: Operation) -> Operation:
        arguments = {name: self._value(value, other.arguments.get(name)) for name, value in one.arguments.items()}
        return Operation(one.name, arguments, self._value(one.outputs, other.outputs), one.on_host)

    def _value(self, one: Any, other: Any) -> Any:
        if type(one) is int and type(other) is int:
            return one + round((other - one) * self._distance)
        if isinstance(one, tuple) and isinstance(other, tuple):
            items = [self._value(*pair) for pair in zip(one, other, strict=True)]
            return TensorInfo(*items) if isinstance(one, TensorInfo) else tuple(items)
        return one


@contextlib.contextmanager
def _watching_embeddings(layers: ModelMap) -> Iterator[StepInputs]:
    inputs = StepInputs(layers)

    def note(module: nn.Module, args: tuple[Any, ...]) -> None:
        if not in_backward():
            inputs.note_call(module, args)

    with contextlib.ExitStack() as stack:
        for module in layers.modules:
            if isinstance(module, nn.Embedding):
                stack.enter_context(module.register_forward_pre_hook(note))
        yield inputs
