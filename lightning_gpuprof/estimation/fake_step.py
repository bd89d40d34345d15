"""One training step in steady state, on fake tensors."""

import contextlib
import itertools
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from lightning_gpuprof.capture.step import autograd_graph
from lightning_gpuprof.capture.step.model_map import size_of, tensors_in
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.estimation import lightning_module
from lightning_gpuprof.estimation.quantization import quantize_layers
from lightning_gpuprof.estimation.request import Request, takes
from lightning_gpuprof.estimation.sharding import Sharding
from lightning_gpuprof.estimation.step_log import StepLog
from lightning_gpuprof.formats.kineto.event_names import mark_name
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.torch_internals.fake import cuda_dispatch
from lightning_gpuprof.torch_internals.fake.operators import Operators
from lightning_gpuprof.torch_internals.fake.stand_ins import StandIns
from lightning_gpuprof.torch_internals.fake.values import NeedsValues
from lightning_gpuprof.torch_internals.kineto import record_function

GRADIENTS_READY = "gradients ready"
FIRST_UPDATE = (
    "first update"  # the range of the update that creates the optimizer's state, which is no part of the step
)


class FakeStep:
    """Call `run` inside `prepared`.

    Attributes:
        stored_bytes: What this rank holds of each parameter, by the id of its stand-in.
        trained: For each of those, the tensor that the optimizer updates: the parameter itself, or its shard.
        grad_bytes: The size of its gradient, likewise.
        grad_blocks: The identity and the size of each gradient's allocation, at the mark `GRADIENTS_READY`.
        packed: The bytes of each quantized weight before sharding, likewise.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.log = StepLog(request.gpu)
        self.operators = Operators(self.log)
        self.optimizers: list[Any] = []
        self.stored_bytes: dict[int, int] = {}
        self.trained: dict[int, torch.Tensor] = {}
        self.packed: dict[int, int] = {}
        self.grad_bytes: dict[int, int] = {}
        self.grad_blocks: list[tuple[int, int]] = []
        self._sharding: Sharding | None = None

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        """Inside, the model has fake weights and its optimizers exist. Errors come out as messages for the user."""
        request = self.request
        with contextlib.ExitStack() as stack:
            stack.enter_context(_settings(request.dtype))
            stack.enter_context(StandIns(self.operators, request.dtype).in_place(request.model))
            stack.callback(self.log.close)
            stack.enter_context(self._explained())
            lightning_module.do_without_trainer(request.model)
            if request.gpu is not None:
                stack.enter_context(cuda_dispatch.as_on_gpu(request.gpu.architecture))
            with self.log.paused():
                self._place_weights()
                self._make_optimizers()
            yield

    def run(self, step: Callable[[], Any]) -> None:
        sharding, autocast_dtype = self._sharding, self.request.autocast_dtype
        autocast = torch.autocast("cpu", autocast_dtype) if autocast_dtype else contextlib.nullcontext()
        with sharding.forward() if sharding else contextlib.nullcontext(), autocast:
            loss = step()
        if isinstance(loss, Mapping) and any(map(lightning_module.is_lightning_module, self.request.model.modules())):
            loss = loss.get("loss")
        with sharding.backward() if sharding else contextlib.nullcontext():
            self._backward(loss)
        self.grad_bytes = {key: size_of(each.grad) for key, each in self.trained.items() if each.grad is not None}
        self._locate_gradients()
        for optimizer in self.optimizers:
            with record_function(FIRST_UPDATE), self.log.paused():
                optimizer.step()
            self.log.add_state(tensors_in(list(optimizer.state.values())))
            optimizer.step()
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        for parameter in self.trained.values():
            parameter.grad = None

    def _locate_gradients(self) -> None:
        with record_function(mark_name(Kind.NOTE, GRADIENTS_READY)):
            gradients = (each.grad for each in self.trained.values() if each.grad is not None)
            self.grad_blocks = list(filter(None, map(self.log.locate, gradients)))

    def _place_weights(self) -> None:
        request, model = self.request, self.request.model
        self.packed = quantize_layers(model, request.quantize) if request.quantize else {}
        self.trained = {id(parameter): parameter for parameter in model.parameters()}
        self.stored_bytes = {key: self.packed.get(key) or size_of(tensor) for key, tensor in self.trained.items()}
        if request.shards > 1:
            self._sharding = Sharding(model, request.shards, self.stored_bytes, self.log)
            self.trained = dict(self._sharding.shard_of)
            self.stored_bytes = {id(each): self._sharding.shard_bytes(each) for each in model.parameters()}
        for module in _children_first(model):  # the order in which model.to(device) moves them
            for parameter in module.parameters(recurse=False):
                self.log.add_resident(self.trained[id(parameter)], self.stored_bytes[id(parameter)])
                self.log.add_resident(parameter, 0)  # if that was its shard
            for buffer in module.buffers(recurse=False):
                self.log.add_resident(buffer, size_of(buffer))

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
                self._adapt(group)
            for parameter in [parameter for parameter in optimizer.state if id(parameter) in self.trained]:
                optimizer.state[self.trained[id(parameter)]] = optimizer.state.pop(parameter)

    def _adapt(self, group: dict[str, Any]) -> None:
        if any(id(parameter) not in self.trained for parameter in group["params"]):
            raise InputError(
                "estimate: the optimizer has parameters that are not the model's, or were taken from it before the "
                "estimate. Make it from the parameters that it is given, and pass a model that holds them all."
            )
        group["params"] = [self.trained[id(parameter)] for parameter in group["params"]]
        leaves_it_to_torch = group.get("foreach", False) is None and not group.get("fused")
        if self.request.gpu is not None and leaves_it_to_torch and not group.get("differentiable"):
            group["foreach"] = not isinstance(group.get("lr"), torch.Tensor)

    def _backward(self, loss: Any) -> None:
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
                f"estimate: the step failed on fake tensors{guessed}: {type(error).__name__}: {error}\n"
                "If it works on real tensors, measure it with profile() instead."
            ) from error


def logged_step(request: Request, step: Callable[[], Any]) -> StepLog:
    """A step's operators and memory, without its layers."""
    fake_step = FakeStep(request)
    with fake_step.prepared():
        fake_step.run(step)
    return fake_step.log


def _children_first(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    return itertools.chain(*map(_children_first, module.children()), [module])


@contextlib.contextmanager
def _settings(dtype: torch.dtype | None) -> Iterator[None]:
    """Train eagerly whatever the caller has set, and leave the random generators where they were."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if (numpy := sys.modules.get("numpy")) is not None:
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(dtype or torch.get_default_dtype())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        yield
