"""The model as a recorded step sees it: its layers, its optimizers, and where their tensors lie in memory.

`ModelMap` gives each module its layer's name and sizes. `ModelBlocks` and `StepBlocks` find the addresses of the
weights, the gradients and the optimizers' state, by which the allocations in a trace are told apart.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from lightning_gpuprof.capture.step.ranges import RangeMark, mark_of
from lightning_gpuprof.capture.timers.base import Timer
from lightning_gpuprof.garbage_collector import instances_of
from lightning_gpuprof.schema.compiled import common_ancestor
from lightning_gpuprof.schema.memory import STEP_END, STEP_START, KnownTensor, KnownTensors
from lightning_gpuprof.schema.records import Layer, Model, encodable
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.torch_internals import deepspeed, module_parts, tensors, trainers
from lightning_gpuprof.torch_internals.tensors import (
    ByteCounter,
    tensors_held_by,
    tensors_in,
)

_Names = dict[int, tuple[str, "weakref.ref[nn.Module]"]]  # by the id of each module
Owned = list[tuple[str, nn.Parameter]]  # parameters, each with the name of its layer
_LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)

Locate = Callable[[torch.Tensor], tuple[int, int] | None]  # a plain tensor's block: its address and its bytes


class ModelMap:
    """A model's modules as they are now, each with the name and the range of its layer.

    It keeps no module and no tensor alive, since a step of an unedited script may last while the script replaces its
    model.

    Args:
        earlier: The map of an earlier step, whose ranges are used again.
        keeps_names: A module keeps the name that it has in `earlier`, wherever the script has moved it.

    Attributes:
        marks: The range of each module, by its id.
    """

    def __init__(self, model: nn.Module, earlier: "ModelMap | None" = None, keeps_names: bool = False) -> None:
        self.marks: dict[int, RangeMark] = {}
        self._root = weakref.ref(model)
        self._types: dict[str, str] = {}
        self._references: list[tuple[str, weakref.ref[nn.Module]]] = []
        self._layers_of_parameters: dict[int, str] = {}
        self._marks_by_layer: dict[tuple[str, str], RangeMark] = {} if earlier is None else earlier._marks_by_layer
        self._given_names: _Names = earlier._given_names if earlier is not None and keeps_names else {}
        self.add_new_modules()

    def add_new_modules(self) -> None:
        """Map the modules that the model has gained."""
        model = self._root()
        modules = () if model is None else _named_modules(model, self._given_names)
        named = [(name, module) for name, module in modules if id(module) not in self.marks]
        self._types |= {name: _type_name(module) for name, module in named}  # the innermost comes last
        for name, module in named:
            layer = name, self._types[name]
            if layer not in self._marks_by_layer:
                self._marks_by_layer[layer] = RangeMark(Kind.LAYER, *layer)
            self.marks[id(module)] = self._marks_by_layer[layer]
            # A dead module's mark is removed, as another may get its id.
            self._references.append((name, weakref.ref(module, functools.partial(self.marks.pop, id(module)))))
            self._given_names[id(module)] = self._references[-1]

    @property
    def names(self) -> list[str]:
        return list(self._types)

    def _alive(self) -> list[tuple[str, nn.Module]]:
        return [(name, module) for name, reference in self._references if (module := reference()) is not None]

    @property
    def is_whole(self) -> bool:
        """Whether all the modules are still alive."""
        return len(self.marks) == len(self._references)

    @property
    def modules(self) -> list[nn.Module]:
        return [module for _, module in self._alive()]

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [parameter for _, parameter in self.owned_parameters()]

    def owned_parameters(self) -> Owned:
        """Each parameter once, with its first layer. Views and computed tensors that stand in for one are left out."""
        found: dict[int, tuple[str, nn.Parameter]] = {}
        for name, module in self._alive():
            for parameter in module_parts.own_parameters(module).values():
                if parameter.is_leaf and not isinstance(parameter, _LAZY):
                    found.setdefault(id(parameter), (name, parameter))
        return list(found.values())

    def modes(self) -> Hashable:
        """Which modules are in training mode, which parameters are trained, and which of those have no gradient."""
        trained = (parameter.grad is None if parameter.requires_grad else None for parameter in self.parameters)
        return *(module.training for module in self.modules), *trained

    def current_tensors(self) -> list[torch.Tensor]:
        """The parameters and buffers that are in place right now: FSDP swaps in unsharded ones for a while."""
        found: list[torch.Tensor] = []
        for module in self.modules:
            for parameter in _parameters_of(module).values():
                found += [parameter, *tensors.beside_weight(module, parameter)]
            found += _buffers_of(module)
        return found

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Each parameter, and the scales beside a packed one, with the name of its layer."""
        for name, module in self._alive():
            for parameter in _parameters_of(module).values():
                for tensor in tensors.lasting_parts(module, parameter):
                    yield name, tensor

    def describe(self, optimizers: Iterable[Any], grad_bytes: dict[int, int]) -> Model:
        """Each layer's parameters and sizes. Each byte counts once, in the first layer that holds it.

        `grad_bytes` has the size of each gradient, by the id of its parameter.
        """
        layers = {name: Layer(kind, buffer_bytes=0) for name, kind in self._types.items()}
        counter = ByteCounter()
        states: dict[int, list[Any]] = {}
        for optimizer in optimizers:
            for parameter, entries in getattr(optimizer, "state", {}).items():
                states.setdefault(id(parameter), []).append(entries)
        # An optimizer over master copies of the weights does not tell whose state is whose.
        updates_copies = bool(states) and states.keys().isdisjoint(map(id, self.parameters))
        homes: dict[int, str] = {}  # the full name of each parameter in its first layer
        self._layers_of_parameters = {}
        modules = self._alive()
        for name, module in modules:
            layer = layers[name]
            layer.updates_statistics = module.training and bool(vars(module).get("track_running_stats"))
            layer.supports_sdpa = trainers.supports_sdpa(module)
            for attribute, parameter in _parameters_of(module).items():
                key = id(parameter)
                if key not in homes:
                    homes[key] = encodable(f"{name}.{attribute}" if name else attribute)
                    _add_parameter(layer, module, parameter, counter)
                    self._layers_of_parameters[key] = name
                    is_hidden = parameter.requires_grad and (updates_copies or deepspeed.has_master_copy(parameter))
                    state = None if is_hidden else tensors_held_by(states.get(key))
                    state_bytes = None if state is None else counter.add(state)
                    layer.optimizer_bytes = _plus(layer.optimizer_bytes, state_bytes)
                if parameter.requires_grad:
                    layer.trainable[encodable(attribute)] = homes[key]
        for name, module in modules:
            layer = layers[name]
            layer.buffer_bytes = _plus(layer.buffer_bytes, counter.add(_buffers_of(module)))
            if module_parts.has_packed_weights(module):
                layer.param_bytes = None
        described = Model(layers)
        self.add_gradients(described, grad_bytes)
        return described

    def add_gradients(self, described: Model, grad_bytes: dict[int, int]) -> None:
        """Add the sizes of gradients to what `describe` returned last. Its parameters need not be alive."""
        for key, name in self._layers_of_parameters.items():
            described.layers[name].grad_bytes += grad_bytes.get(key, 0)


def class_name(model: nn.Module) -> str:
    """The name of the model's class, inside any wrappers."""
    return _type_name([module for name, module in _named_modules(model, {}) if not name][-1])


class KnownOptimizers:
    """A run's optimizers, held weakly. They must be remembered, as a step that only accumulates shows none.

    One that was loaded from a checkpoint has state before its first step, and a GAN's second one may step only now and
    then. So more are looked for while none is known, or while some trainable parameters belong to no known one.
    """

    def __init__(self) -> None:
        self._by_id: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._has_searched = False

    def add(self, optimizers: Iterable[Any]) -> None:
        self._by_id.update({id(optimizer): optimizer for optimizer in optimizers})

    def add_if_of(self, model: ModelMap, candidates: Iterable[Any]) -> None:
        """Take the candidates that have state for those of the model's parameters that no known optimizer has."""
        if parameters := self._unclaimed(model):
            self.add(each for each in candidates if parameters.intersection(map(id, list(vars(each).get("state", ())))))

    def search_once(self, model: ModelMap) -> None:
        """If one may be missing, look among all objects of the process. That takes long, so it is done only once."""
        if not self._has_searched and self._unclaimed(model):
            self._has_searched = True
            self.add_if_of(model, instances_of(torch.optim.Optimizer))

    def alive(self) -> list[Any]:
        return list(self._by_id.values())

    def _unclaimed(self, model: ModelMap) -> set[int]:
        """The ids of the trainable parameters that no known optimizer has, or of all while none is known."""
        known = self.alive()
        wanted = {id(parameter) for parameter in model.parameters if parameter.requires_grad or not known}
        return wanted - _optimized_by(known).keys()


class UnoptimizedParameters:
    """Finds the parameters that get a gradient although no optimizer has them.

    The known optimizers may not be all, as a second one may step only now and then, like a GAN's. So before any
    parameter is reported, all the optimizers of the process are searched.
    """

    def __init__(self) -> None:
        self._elsewhere: set[int] | None = None  # the ids of what any optimizer of the process has

    def add_to(self, described: Model, model: ModelMap, optimizers: Iterable[Any], graded: Collection[int]) -> None:
        """Count them into each described layer. `graded` has the ids of the parameters that got a gradient."""
        unused = _without_optimizer(model.parameters, _optimized_by(optimizers), graded)
        if unused and self._elsewhere is None:
            self._elsewhere = set(_optimized_by(instances_of(torch.optim.Optimizer)))
        unused -= self._elsewhere or set()
        for module in model.modules if unused else ():
            layer = described.layers[model.marks[id(module)].name]
            for parameter in module_parts.own_parameters(module).values():
                if parameter is not None and id(parameter) in unused:
                    unused.remove(id(parameter))
                    layer.unoptimized_params += parameter.numel()


class ModelBlocks:
    """Finds the blocks of memory with a model's parameters, gradients and optimizer state, as they are now."""

    def __init__(self, model: ModelMap, locate: Locate) -> None:
        self._model, self._locate = model, locate

    def parameters(self) -> list[KnownTensor]:
        return self._blocks_of(self._model.weights())

    def gradients(self, parameters: Owned) -> list[KnownTensor]:
        return self._blocks_of((layer, grad) for layer, parameter in parameters if (grad := parameter.grad) is not None)

    def optimizer_state(self, optimizers: Iterable[Any]) -> list[KnownTensor]:
        layers = {id(parameter): layer for layer, parameter in self._model.owned_parameters()}
        return self._blocks_of(
            (layers.get(id(parameter)), tensor)
            for optimizer in optimizers
            for parameter, state in getattr(optimizer, "state", {}).items()
            for tensor in tensors_in(state)
        )

    def _blocks_of(self, by_layer: Iterable[tuple[str | None, Any]]) -> list[KnownTensor]:
        """The blocks of these tensors. One that several layers share, as a flat buffer, is their common ancestor's."""
        counter = ByteCounter()
        found: dict[int, KnownTensor] = {}
        whole: set[int] = set()
        for layer, tensor in by_layer:
            for part in tensors.local_tensors(tensor):
                if (block := self._locate(part)) is None:
                    continue
                address, capacity = block
                known, item_bytes = found.get(address), part.itemsize if part.is_floating_point() else 0
                if known is None and part.nbytes == capacity:  # as most do, it has its block to itself
                    found[address] = KnownTensor(address, capacity, layer, item_bytes)
                    whole.add(address)
                elif address not in whole and (size := counter.new_bytes(part)):
                    if known is None:
                        known = found[address] = KnownTensor(address, 0, layer, item_bytes)
                    elif known.layer is not None and layer is not None:
                        known.layer = common_ancestor((known.layer, layer))
                    known.bytes = min(known.bytes + size, capacity)
        return list(found.values())


class StepBlocks:
    """Collects, in the course of one step, which blocks of memory hold what.

    It is idle unless the timer sees allocations.

    An address is used again and again, so each finding comes with its moment: the name of an empty range in the trace.
    """

    def __init__(self, model: ModelMap, timer: Timer) -> None:
        self.locate = timer.locate if timer.sees_allocations else None
        self._blocks = None if self.locate is None else ModelBlocks(model, self.locate)
        self._timer = timer
        self._gradients: list[KnownTensors] = []
        self._graph_moments: list[str] = []
        self._state: list[KnownTensors] = []

    def before_step(self, model: ModelMap) -> None:
        if self._blocks is not None:
            self._gradients.append(
                KnownTensors("gradients", self._blocks.gradients(model.owned_parameters()), STEP_START)
            )

    def before_backward(self) -> None:
        if self._blocks is not None:
            self._graph_moments.append(self._mark_moment(f"saved {len(self._graph_moments)}"))

    def after_backward(self, parameters: Owned) -> None:
        if self._blocks is not None:
            moment = self._mark_moment(f"gradients {len(self._gradients)}")
            self._gradients.append(KnownTensors("gradients", self._blocks.gradients(parameters), moment))

    def _mark_moment(self, name: str) -> str:
        self._timer.exit(self._timer.enter(mark_of(Kind.NOTE, name)))
        return name

    def note_state(self, optimizers: Iterable[Any], when: str = STEP_END) -> None:
        """Find the parameters and the optimizers' state, in place of any that were found before."""
        if self._blocks is not None:
            self._state = [
                KnownTensors("parameters", self._blocks.parameters(), when),
                KnownTensors("optimizer", self._blocks.optimizer_state(optimizers), when),
            ]

    def finish(self, saved_blocks: Callable[[], list[list[KnownTensor]]]) -> list[KnownTensors]:
        """All that was found. `saved_blocks` gives what was saved at each backward, or nothing if that is not known."""
        if self._blocks is None:
            return []
        return [
            *self._state,
            *self._gradients,
            *(
                KnownTensors("saved", known, moment)
                for known, moment in zip(saved_blocks(), self._graph_moments, strict=False)
            ),
        ]


def _add_parameter(layer: Layer, module: nn.Module, parameter: nn.Parameter, counter: "ByteCounter") -> None:
    count = tensors.unpacked_numel(parameter)
    layer.params += count
    layer.trainable_params += count if parameter.requires_grad else 0
    layer.param_bytes = _plus(layer.param_bytes, counter.add(tensors.lasting_parts(module, parameter)))


def _plus(first: int | None, second: int | None) -> int | None:
    return None if first is None or second is None else first + second


def _parameters_of(module: nn.Module) -> dict[str, nn.Parameter]:
    own = module_parts.own_parameters(module).items()
    return {name: parameter for name, parameter in own if not isinstance(parameter, _LAZY)}


def _buffers_of(module: nn.Module) -> list[torch.Tensor]:
    """A module's registered buffers, and the lasting tensors that are plain attributes, such as a cached mask."""
    registered = list(module_parts.own_buffers(module).values())
    # `isinstance` is slow with torch.Tensor, and a model has many attributes.
    attributes = [value for value in module_parts.plain_attributes(module) if torch.Tensor in type(value).__mro__]
    lasting = [tensor for tensor in attributes if not tensor.requires_grad]
    return [buffer for buffer in registered + lasting if not isinstance(buffer, _LAZY)]


def _named_modules(model: nn.Module, given: _Names) -> Iterator[tuple[str, nn.Module]]:
    """As ``named_modules()``, but a wrapper shares its name with the module that it wraps."""
    seen = set()
    stack = [("", model)]
    while stack:
        name, module = stack.pop()
        if id(module) in seen:
            continue
        seen.add(id(module))
        if id(module) in given and given[id(module)][1]() is module:
            name = given[id(module)][0]
        yield name, module
        for key, child in reversed(list(module.named_children())):
            wrapped = module_parts.is_wrapped_child(module, key)
            child_name = f"{name}.{key}" if name else key
            stack.append((name if wrapped else encodable(child_name), child))


def _type_name(module: nn.Module) -> str:
    kind = type(module)
    if kind.__bases__[0].__name__ == "FSDPModule":  # fully_shard swaps in a subclass
        kind = kind.__bases__[-1]
    return encodable(kind.__name__)


def _optimized_by(optimizers: Iterable[Any]) -> dict[int, torch.Tensor]:
    groups = (group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ()))
    return {id(parameter): parameter for group in groups for parameter in group["params"]}


def _without_optimizer(
    parameters: Collection[torch.Tensor], optimized: dict[int, torch.Tensor], graded: Collection[int]
) -> set[int]:
    """The ids of parameters with a gradient and no optimizer, unless one may have a copy, such as a master weight."""
    own = {id(parameter) for parameter in parameters}
    if own.isdisjoint(optimized):
        return set()
    copied = {tensor.numel() for key, tensor in optimized.items() if key not in own}
    with_gradients = (parameter for parameter in parameters if id(parameter) in graded)
    return {id(parameter) for parameter in with_gradients if parameter.numel() not in copied} - optimized.keys()
