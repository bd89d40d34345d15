"""A run's optimizers, and the parameters that get gradients although none has them."""

import weakref
from collections.abc import Collection, Iterable
from typing import Any

import torch

from lightning_gpuprof.capture.step.model_map import ModelMap
from lightning_gpuprof.garbage_collector import instances_of
from lightning_gpuprof.schema.records import Model
from lightning_gpuprof.torch_internals import module_parts


class KnownOptimizers:
    """A run's optimizers, held weakly. In a plain loop, a step that only accumulates gradients shows none."""

    def __init__(self) -> None:
        self._by_id: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._has_searched = False

    def add(self, optimizers: Iterable[Any]) -> None:
        self._by_id.update({id(optimizer): optimizer for optimizer in optimizers})

    def add_if_of(self, model: ModelMap, candidates: Iterable[Any]) -> None:
        """If none is known, take those that have state for the model's parameters."""
        if not self._by_id:
            parameters = set(map(id, model.parameters))
            self.add(each for each in candidates if parameters.intersection(map(id, list(vars(each).get("state", ())))))

    def search_once(self, model: ModelMap) -> None:
        """If none is known, look at all in the process, which takes long."""
        if not (self._by_id or self._has_searched):
            self._has_searched = True
            self.add_if_of(model, instances_of(torch.optim.Optimizer))

    def alive(self) -> list[Any]:
        return list(self._by_id.values())


class Unoptimized:
    """A run's known optimizers may not be all: a second one may step only now and then, as a GAN's does."""

    def __init__(self) -> None:
        self._elsewhere: set[int] | None = None  # the ids of what any optimizer of the process has

    def add_to(self, described: Model, model: ModelMap, optimizers: Iterable[Any], graded: Collection[int]) -> None:
        """`graded` has the ids of the parameters that got a gradient."""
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


def _optimized_by(optimizers: Iterable[Any]) -> dict[int, torch.Tensor]:
    groups = (group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ()))
    return {id(parameter): parameter for group in groups for parameter in group["params"]}


def _without_optimizer(
    parameters: Collection[torch.Tensor], optimized: dict[int, torch.Tensor], graded: Collection[int]
) -> set[int]:
    """None where the optimizers work on copies, such as master weights or flat shards."""
    own = {id(parameter) for parameter in parameters}
    if own.isdisjoint(optimized):
        return set()
    copied = {tensor.numel() for key, tensor in optimized.items() if key not in own}
    with_gradients = (parameter for parameter in parameters if id(parameter) in graded)
    return {id(parameter) for parameter in with_gradients if parameter.numel() not in copied} - optimized.keys()
