"""The model's layers: their names without wrappers, and the memory that their parameters take."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from lightning_gpuprof.capture.step.ranges import Mark
from lightning_gpuprof.schema.records import Layer, Model
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.torch_internals import tensors

_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module", "_original_module")
_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class ModelMap:
    """A model's modules as they are now, with the range of each. The ranges of an `earlier` map are used again."""

    def __init__(self, model: nn.Module, earlier: "ModelMap | None" = None) -> None:
        self._modules = list(_named_modules(model))
        self._types = {name: _type_name(module) for name, module in self._modules}  # the innermost comes last
        known = {} if earlier is None else earlier._marks_by_layer
        self._marks_by_layer: dict[tuple[str, str], Mark] = {
            layer: known.get(layer) or Mark(Kind.LAYER, *layer) for layer in self._types.items()
        }
        self.marks = {id(module): self._marks_by_layer[name, self._types[name]] for name, module in self._modules}
        self.modules = [module for _, module in self._modules]
        self.names = list(self._types)
        self.parameters = list(model.parameters())

    def current_parameters(self) -> list[torch.Tensor]:
        """Those in place right now: FSDP swaps in unsharded ones for a while."""
        owned = (tensors.own_parameters(module).values() for _, module in self._modules)
        return [parameter for parameters in owned for parameter in parameters if parameter is not None]

    def describe(self, optimizers: Iterable[Any], grad_bytes: dict[int, int]) -> Model:
        """`grad_bytes` goes by the id of each parameter."""
        state_bytes: dict[int, int] = {}
        for optimizer in optimizers:
            for parameter, state in getattr(optimizer, "state", {}).items():
                state_bytes[id(parameter)] = state_bytes.get(id(parameter), 0) + sum(map(size_of, tensors_in(state)))
        layers = {name: Layer(kind) for name, kind in self._types.items()}
        homes: dict[int, str] = {}
        for name, module in self._modules:
            layer = layers[name]
            layer.updates_statistics = module.training and bool(vars(module).get("track_running_stats"))
            for attribute, parameter in tensors.own_parameters(module).items():
                if parameter is None or nn.parameter.is_lazy(parameter):
                    continue
                key = id(parameter)
                if key not in homes:
                    homes[key] = f"{name}.{attribute}" if name else attribute
                    layer.params += parameter.numel()
                    layer.trainable_params += parameter.numel() if parameter.requires_grad else 0
                    layer.param_bytes += size_of(parameter)
                    layer.grad_bytes += grad_bytes.get(key, 0)
                    layer.optimizer_bytes += state_bytes.get(key, 0)
                if parameter.requires_grad:
                    layer.trainable[attribute] = homes[key]
        return Model(layers)


def size_of(tensor: torch.Tensor) -> int:
    """The bytes of this rank's part."""
    if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided:
        return tensor.nbytes
    return sum(part.numel() * part.element_size() for part in tensors.local_tensors(tensor))


def tensors_in(value: Any, depth: int = 4) -> Iterator[torch.Tensor]:
    """The tensors in nested lists, tuples and mappings."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth - 1)


def class_name(model: nn.Module) -> str:
    """The class of the model inside any wrappers."""
    return _type_name([module for name, module in _named_modules(model) if not name][-1])


def _named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """As ``named_modules()``, but a wrapper shares its name with the module that it wraps."""
    seen = set()
    stack = [("", model)]
    while stack:
        name, module = stack.pop()
        if id(module) in seen:
            continue
        seen.add(id(module))
        yield name, module
        for key, child in reversed(list(module.named_children())):
            wrapped = key in _WRAPPED or (key == "module" and isinstance(module, _WRAPPERS))
            child_name = f"{name}.{key}" if name else key
            stack.append((name if wrapped else child_name.encode(errors="backslashreplace").decode(), child))


def _type_name(module: nn.Module) -> str:
    kind = type(module)
    if kind.__bases__[0].__name__ == "FSDPModule":  # fully_shard swaps in a subclass
        kind = kind.__bases__[-1]
    return kind.__name__
