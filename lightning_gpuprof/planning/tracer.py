"""The jobs of one model at any batch size and on any number of ranks, from a few fake steps.

A plan needs many jobs, and a fake step is slow. Three short cuts save most of them: sharding and accumulation are
derived from one traced batch, most equal blocks are skipped, and the log of a new batch size is interpolated from two
that were traced.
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

_REACH = 8  # extrapolate to at most this many times the traced batch. Beyond it, rounding or another path would show


@dataclass
class TraceCache:
    """What the tracers of one plan share, so that none repeats another's work."""

    results: dict[Any, Any] = field(default_factory=dict)  # operators' result shapes
    updates: dict[Hashable, TracedUpdate] = field(default_factory=dict)


class Tracer:
    """Gives the jobs of a model, which must not change while the tracer is in use.

    The attributes are set by the first call of `job`.

    Attributes:
        tokens: The tokens of one sample. None for a model without a token embedding.
        trained_params: How many parameters get a gradient.
        notes: What the step's figures take for granted.
    """

    def __init__(self, model: nn.Module, step: Callable[[int], Any], cache: TraceCache) -> None:
        self.tokens: float | None = None
        self.trained_params = 0
        self.notes: list[Note] = []
        self._step, self._cache, self._layers = step, cache, ModelMap(model)
        self._trainable = tuple((name, each.shape) for name, each in model.named_parameters() if each.requires_grad)
        self._runs = repeats.runs_among(repeated_blocks(model))
        self._traced: dict[
            Hashable, dict[int, TracedPasses]
        ] = {}  # by what decides the operators, then by the batch size
        self._expanded: dict[Hashable, TracedPasses] = {}

    def job(self, request: EstimateRequest, size: int) -> PredictedJob:
        """The job at this batch size. If the step fails with blocks skipped, it is traced whole from then on."""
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
        updates, parallelism = self._cache.updates, request.parallelism
        update_kind = *kind, parallelism.shards, parallelism.master_weights, self._trainable
        traced = self._traced.setdefault(kind, {})
        if update_kind not in updates:
            traced[size], updates[update_kind] = self._trace(request, size, with_update=True)
        if (kind, size) not in self._expanded:
            passes = traced.get(size) or _interpolated(traced, size)
            if passes is None:
                passes = traced[size] = self._trace(request, size, with_update=False)[0]
            self._expanded[kind, size] = repeats.expanded(passes, self._runs)
        return job_of(self._expanded[kind, size], updates[update_kind], parallelism, request.gpu)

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

        return trace_worst_case(replace(request, results=self._cache.results), step, trace)

    def _learn_from(self, fake_step: FakeStep, passes: TracedPasses) -> None:
        gradients = (event for event in passes.backward if type(event) is GradientReady)
        self.trained_params = sum(fake_step.parameters[gradient.weight].numel() for gradient in gradients)
        self.notes = list(assumptions.notes_on_passes(fake_step, [*passes.forward, *passes.backward]))


def _interpolated(traced: dict[int, TracedPasses], size: int) -> TracedPasses | None:
    """The passes at a batch size, from those of the two nearest traced sizes. None if the size must be traced.

    A batch of one always must, as torch takes short cuts for it.
    """
    nearest = sorted((other for other in traced if other > 1), key=lambda other: abs(other - size))[:2]
    if size == 1 or len(nearest) < 2 or size > _REACH * max(nearest):
        return None
    first, second = (traced[other] for other in nearest)
    interpolation = _Interpolation((size - nearest[0]) / (nearest[1] - nearest[0]))
    try:
        return replace(
            first,
            residents=interpolation.events(first.residents, second.residents),
            forward=interpolation.events(first.forward, second.forward),
            backward=interpolation.events(first.backward, second.backward),
        )
    except ValueError:
        return None


class _Interpolation:
    """Makes a log between two others: `distance` is 0 at the first and 1 at the second.

    Raises ValueError if the two differ in more than their sizes.
    """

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
    """Count the step's tokens from the calls of its embeddings, as a live profile does."""
    inputs = StepInputs(layers)

    def note(module: nn.Module, args: tuple[Any, ...]) -> None:
        if not in_backward():
            inputs.note_call(module, args)

    with contextlib.ExitStack() as stack:
        for module in layers.modules:
            if isinstance(module, nn.Embedding):
                stack.enter_context(module.register_forward_pre_hook(note))
        yield inputs
