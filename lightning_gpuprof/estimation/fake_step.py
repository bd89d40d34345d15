"""Running one training step on fake tensors, as it would run in steady state.

`FakeStep` runs forward, backward and the optimizer once, and logs what they do. `trace_worst_case` is the way in: it
runs the step again where the first one is not typical, because it casts weights or branches on random numbers.
"""

import contextlib
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import ceil
from typing import Any, NamedTuple, TypeVar

import torch

from lightning_gpuprof.capture.step import autograd_graph
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.estimation import lightning_module, quantization
from lightning_gpuprof.estimation.events import (
    Allocation,
    Free,
    GradientReady,
    LogEvent,
    TracedPasses,
    TracedUpdate,
    TracedWeight,
)
from lightning_gpuprof.estimation.job import PredictedJob, job_of
from lightning_gpuprof.estimation.model_structure import repeated_blocks, ties_restored
from lightning_gpuprof.estimation.request import EstimateRequest, takes
from lightning_gpuprof.estimation.step_log import StepLog, block_hooks
from lightning_gpuprof.formats.kineto.event_names import mark_name
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.torch_internals.fake import cuda
from lightning_gpuprof.torch_internals.fake.dispatch_mode import FakeDispatchMode
from lightning_gpuprof.torch_internals.fake.random_draws import Line, RandomDraws
from lightning_gpuprof.torch_internals.fake.stand_ins import StandIns, only_stand_ins
from lightning_gpuprof.torch_internals.fake.values import NeedsValues
from lightning_gpuprof.torch_internals.kineto import record_function
from lightning_gpuprof.torch_internals.tensors import size_of, tensors_in

_T = TypeVar("_T")
GRADIENTS_READY = "gradients ready"  # names the moment in the trace at which backward has ended
UPDATE = "the update"  # names the range around the work that only an update's last step does
FIRST_UPDATE = "first update"  # names the range that creates the optimizer's state, which is left out of the step
_ANY_LEARNING_RATE = 1e-3  # replaces a tensor rate, which rules out `foreach` unless the optimizer is capturable
# These optimizers use `foreach` kernels on a GPU unless they are told otherwise. Adafactor, for one, does not.
_FOREACH_BY_DEFAULT = tuple(
    getattr(torch.optim, name)
    for name in ("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
)


@dataclass(frozen=True)
class StartConditions:
    """What a fake step must start from, to be the worst case in steady state. Most steps need none of this."""

    casts: dict[str, torch.dtype] = field(default_factory=dict)  # the dtypes that earlier steps leave, by weight name
    deciding_lines: tuple[Line, ...] = ()  # the source lines whose random draws change what the step runs
    low_lines: frozenset[Line] = frozenset()  # those of them that get their lowest number, and not their highest


class PassesOutcome(NamedTuple):
    """What one forward and backward showed about the conditions that matter to them."""

    casts: dict[str, torch.dtype]  # the weights that they left in another dtype
    lines: tuple[Line, ...]  # the source lines that drew random numbers
    cost: int  # the bytes that they allocated in all, which grow with both their work and their peak


class FakeStep:
    """One step on fake tensors. Inside `prepared`, call `run_passes` and then `run_update`.

    Attributes:
        parameters: The fake tensors that stand in for the model's parameters.
        weights: Their sizes, as plain data, in the same order.
        trained: By the id of each stand-in, what the optimizer updates: the stand-in itself, or this rank's shard.
        packed: By the id of each quantized weight's stand-in, its packed size in bytes.
        formats: How each quantized layer is stored.
        retied: The names of the weights whose tie was restored.
        outcome: What `run_passes` showed.
    """

    def __init__(
        self, request: EstimateRequest, marks: bool = False, conditions: StartConditions | None = None
    ) -> None:
        self.request = request
        self.conditions = conditions or StartConditions()
        self._draws = RandomDraws(self.conditions.low_lines)
        self.log = StepLog(marks)
        self.operators = FakeDispatchMode(self.log, self._draws, request.results)
        self.optimizers: list[Any] = []
        self.blocks = repeated_blocks(request.model)
        self.parameters: list[torch.nn.Parameter] = []
        self.weights: list[TracedWeight] = []
        self.trained: dict[int, torch.Tensor] = {}
        self.packed: dict[int, int] = {}
        self.formats: dict[torch.nn.Module, quantization.QuantFormat] = {}
        self.retied: list[str] = []
        self.outcome = PassesOutcome({}, (), 0)

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        """Inside, the model has fake weights and its optimizers exist. Errors come out as messages for the user."""
        request = self.request
        with contextlib.ExitStack() as stack:
            self.retied = stack.enter_context(ties_restored(request.model))
            self.formats = stack.enter_context(quantization.unpacked(request.model, request.quantize))
            own_dtypes = [parameter.dtype for parameter in request.model.parameters()]
            stack.enter_context(self._draws.installed(request.model))
            stack.enter_context(_settings(request.dtype))
            stack.enter_context(StandIns(self.operators, request.dtype, self.conditions.casts).in_place(request.model))
            stack.callback(self.log.close)
            stack.enter_context(self._explained())
            lightning_module.do_without_trainer(request.model)
            if request.gpu is not None:
                stack.enter_context(cuda.as_on_gpu(request.gpu.architecture))
            with self.log.paused():
                with only_stand_ins():
                    self._place_weights(own_dtypes)
                self._make_optimizers()
            yield

    def run_passes(self, step: Callable[[], Any]) -> TracedPasses:
        """Run the user's forward, and backward from the loss that it returns."""
        autocast_dtype = self.request.autocast_dtype
        autocast = torch.autocast("cpu", autocast_dtype) if autocast_dtype else contextlib.nullcontext()
        dtypes = [(name, weight, weight.dtype) for name, weight in self.request.model.named_parameters()]
        self.log.take_events()  # drop what was logged while a process's first recorder checked torch's features
        with block_hooks(self.log, self.blocks, self.parameters):
            self.log.mark()  # gives a place in the trace to what a job does before the first layer
            with autocast:
                loss = step()
            modules = self.request.model.modules()
            if isinstance(loss, Mapping) and any(map(lightning_module.is_lightning_module, modules)):
                loss = loss.get("loss")
            forward = self.log.take_events()
            self._backward(loss)
        with record_function(mark_name(Kind.NOTE, GRADIENTS_READY)):
            pass
        backward = _with_last_gradients(self.log.take_events())
        del loss
        backward += [event for event in self.log.take_events() if type(event) is Free]
        self.outcome = PassesOutcome(
            casts={name: weight.dtype for name, weight, before in dtypes if weight.dtype != before},
            lines=tuple(self._draws.lines),
            cost=sum(event.size for event in (*forward, *backward) if type(event) is Allocation),
        )
        return TracedPasses(
            weights=self.weights,
            residents=self.log.residents,
            forward=forward,
            backward=backward,
            under_lightning=lightning_module.is_lightning_module(self.request.model),
        )

    def refuse_sparse_shards(self) -> None:
        """Raise InputError if a sharded model got a sparse gradient. Call it after `run_passes`."""
        if self.request.parallelism.shards == 1:
            return
        for name, weight in self.request.model.named_parameters():
            if weight.grad is not None and weight.grad.is_sparse:
                raise InputError(
                    f"estimate: {name} gets a sparse gradient, which cannot be sharded. Build its layer with "
                    "sparse=False, or give replicas= in place of shards=."
                )

    def run_update(self, passes: TracedPasses) -> TracedUpdate:
        """Step the optimizers twice, and log the second step, in which their state already exists.

        Each weight that gets a gradient in `passes` is updated.
        """
        with record_function(mark_name(Kind.NOTE, UPDATE)):
            self.log.begin_update()
            with record_function(FIRST_UPDATE), self.log.paused():
                for event in passes.backward:
                    if type(event) is GradientReady:
                        self._hand_over_gradient(self.parameters[event.weight])
                for optimizer in self.optimizers:
                    optimizer.step()
            for optimizer in self.optimizers:
                self.log.add_state(tensors_in(list(optimizer.state.values())))
                optimizer.step()
            self.log.mark()
        return TracedUpdate(self.log.residents, self.log.take_events())

    def _hand_over_gradient(self, parameter: torch.Tensor) -> None:
        """Give a gradient to what the optimizer updates. The passes account for its memory, so the update does not."""
        trained = self.trained[id(parameter)]
        if trained.grad is None:
            trained.grad = torch.empty_like(trained)
        for tensor in (trained, trained.grad, parameter.grad):
            if tensor is not None:
                self.log.keep(tensor)

    def _place_weights(self, own_dtypes: list[torch.dtype]) -> None:
        """Log the weights and buffers as resident, and make this rank's shard of each weight that trains.

        `own_dtypes` are those of the parameters before their stand-ins took the dtype of the passes.
        """
        request, model, shards = self.request, self.request.model, self.request.parallelism.shards
        self.packed = quantization.quantize_layers(self.formats)
        self.parameters = list(model.parameters())
        identities = {}
        for module in _children_first(model):  # the order in which model.to(device) moves them
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                identities[id(tensor)] = self.log.add_resident(tensor, self.packed.get(id(tensor)) or size_of(tensor))
        if request.held_bytes:
            self.log.add_held(request.held_bytes)
        block_of = _blocks_by_weight(model, self.blocks)
        for parameter, own_dtype in zip(self.parameters, own_dtypes, strict=True):
            key, dtype = id(parameter), own_dtype if request.gathers_in_half else parameter.dtype
            master_dtype = torch.promote_types(dtype, torch.float32)
            rows, *rest = parameter.shape or (1,)
            self.weights.append(
                TracedWeight(
                    identity=identities[key],
                    block=block_of.get(key),
                    trainable=parameter.requires_grad,
                    rows=rows,
                    master_bytes=parameter.numel() * master_dtype.itemsize,
                    stored_bytes=self.packed.get(key) or parameter.numel() * dtype.itemsize,
                    gathered_bytes=self.packed.get(key) or size_of(parameter),
                )
            )
            self.trained[key] = parameter
            if shards > 1 and parameter.requires_grad:
                updated_dtype = master_dtype if request.parallelism.master_weights else dtype
                shard = parameter.detach().new_empty(ceil(rows / shards), *rest, dtype=updated_dtype)
                self.trained[key] = torch.nn.Parameter(shard)

    def _make_optimizers(self) -> None:
        make = self.request.optimizer
        trainable = [parameter for parameter in self.request.model.parameters() if parameter.requires_grad]
        if make is None or not trainable:
            return
        made = make(trainable) if takes(make, 1) else make()
        self.optimizers = lightning_module.optimizers_in(made)
        if not all(isinstance(optimizer, torch.optim.Optimizer) for optimizer in self.optimizers):
            raise InputError(f"estimate: optimizer gave a {type(made).__name__}, not one torch optimizer.")
        lightning_module.show_optimizers(self.request.model, made)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                self._prepare_group(optimizer, group)
            for parameter in [parameter for parameter in optimizer.state if id(parameter) in self.trained]:
                optimizer.state[self.trained[id(parameter)]] = optimizer.state.pop(parameter)

    def _prepare_group(self, optimizer: Any, group: dict[str, Any]) -> None:
        """Point a parameter group at this rank's shards, and choose the kernels that torch would choose on a GPU."""
        if any(id(parameter) not in self.trained for parameter in group["params"]):
            raise InputError(
                "estimate: the optimizer has parameters that are not the model's, or were taken from it before the "
                "estimate. Make it from the parameters that it is given, and pass a model that holds them all."
            )
        group["params"] = [self.trained[id(parameter)] for parameter in group["params"]]
        if group.get("capturable"):  # torch allows it only on a real GPU. Its counters take next to no memory
            group.update(capturable=False, lr=_ANY_LEARNING_RATE)
        leaves_it_to_torch = group.get("foreach", False) is None and not group.get("fused")
        takes_foreach = isinstance(optimizer, _FOREACH_BY_DEFAULT) and not group.get("differentiable")
        if self.request.gpu is not None and leaves_it_to_torch and takes_foreach:
            group["foreach"] = not isinstance(group.get("lr"), torch.Tensor)

    def _backward(self, loss: Any) -> None:
        """Run backward, and leave the gradients of tensors outside the model as they were."""
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise InputError(f"estimate: step must return the loss, a tensor of one element, but it gave {found}.")
        if not loss.requires_grad:
            return
        leaves = [node.variable for node in autograd_graph.nodes_behind([loss]) if hasattr(node, "variable")]
        with contextlib.ExitStack() as stack:
            for leaf in leaves:
                if id(leaf) not in self.trained:  # an input, or another model's weight
                    stack.callback(setattr, leaf, "grad", leaf.grad)
                    leaf.grad = None
            del leaves
            torch.autograd.backward(loss)  # `loss.backward()` would switch off the swapping of arguments

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn any failure of the step into a message that says what the user can do."""
        try:
            yield
        except InputError:
            raise
        except NeedsValues as error:
            raise InputError(
                f"estimate: the step needs the values of a tensor in {error}, and they are unknown: they depend on "
                "weights, or on a meta or very large input. Give masks and lengths as real tensors, or use profile()."
            ) from error
        except Exception as error:
            guessed = ", after unknown values were read as 0 or False" if self.operators.values.guesses else ""
            raise InputError(
                f"estimate: the step failed on fake tensors{guessed}: {type(error).__name__}: {error}. "
                "If it works on real tensors, measure it with profile() instead."
            ) from error


def trace_worst_case(
    request: EstimateRequest, step: Callable[[], Any], trace: Callable[[FakeStep], _T], marks: bool = False
) -> _T:
    """Call `trace` with a fake step that is the worst case in steady state, and return its result.

    For most steps that is the first one. If the step casts weights or branches at random, other conditions are tried,
    and `trace` is called a second time with the costliest.
    """

    def outcome_of(conditions: StartConditions) -> PassesOutcome:
        trial = FakeStep(request, conditions=conditions)
        with trial.prepared():
            trial.run_passes(step)
        return trial.outcome

    first = FakeStep(request, marks)
    result = trace(first)
    if not first.outcome.casts and not first.outcome.lines:
        return result
    conditions = _worst_conditions(outcome_of)
    return result if conditions == first.conditions else trace(FakeStep(request, marks, conditions))


def traced_job(request: EstimateRequest, step: Callable[[], Any]) -> PredictedJob:
    """Trace an update's operators, memory and collectives. No profiler runs, so nothing is assigned to layers."""

    def trace(fake_step: FakeStep) -> tuple[TracedPasses, TracedUpdate]:
        with fake_step.prepared():
            passes = fake_step.run_passes(step)
            fake_step.refuse_sparse_shards()
            return passes, fake_step.run_update(passes)

    passes, update = trace_worst_case(request, step, trace)
    return job_of(passes, update, request.parallelism, request.gpu)


def _worst_conditions(outcome_of: Callable[[StartConditions], PassesOutcome]) -> StartConditions:
    """Let a first step make its casts. Then give each random line its lowest draw in turn, and keep the costlier."""
    outcome = outcome_of(StartConditions())
    conditions, tried = StartConditions(outcome.casts), set()
    if outcome.casts and outcome.lines:
        outcome = outcome_of(conditions)
    while line := next((line for line in outcome.lines if line not in tried), None):
        tried.add(line)
        low_lines = conditions.low_lines | {line}
        with contextlib.suppress(InputError):  # a step may not survive the loss of all its layers
            other = outcome_of(replace(conditions, low_lines=low_lines))
            if other.cost != outcome.cost:
                conditions = replace(conditions, deciding_lines=(*conditions.deciding_lines, line))
            if other.cost > outcome.cost:
                conditions, outcome = replace(conditions, low_lines=low_lines), other
    return conditions


def _with_last_gradients(backward: list[LogEvent]) -> list[LogEvent]:
    """Keep only the last `GradientReady` of each weight.

    Under reentrant checkpointing, a weight that is used twice gets its gradient in two parts.
    """
    last = {event.weight: event for event in backward if type(event) is GradientReady}
    return [event for event in backward if type(event) is not GradientReady or event is last[event.weight]]


def _blocks_by_weight(model: torch.nn.Module, blocks: list[torch.nn.Module]) -> dict[int, int]:
    """Map the id of each parameter that belongs to one block alone to that block's index."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    return {
        id(parameter): index
        for index, block in enumerate(blocks)
        for parameter in block.parameters()
        if uses[id(parameter)] == 1
    }


def _children_first(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    return itertools.chain(*map(_children_first, module.children()), [module])


@contextlib.contextmanager
def _settings(dtype: torch.dtype | None) -> Iterator[None]:
    """Inside, the step runs eagerly with gradients in the given default dtype, whatever the caller has set."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(dtype or torch.get_default_dtype())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Paged optimizers are not supported on cpu")  # bitsandbytes sees no GPU
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        yield
