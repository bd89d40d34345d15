"""What a module holds, where torch and its wrappers keep it under private names."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module", "_original_module")
_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def all_modules(model: nn.Module) -> Iterator[nn.Module]:
    """As ``modules()``, which passes each module up through a generator for each level above it."""
    seen = set()
    stack = [model]
    while stack:
        module = stack.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield module
            stack += reversed([child for _, child in module._modules.items() if child is not None])


def all_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """Not by ``parameters()``, which models override and shadow. A shared one comes once for each module."""
    for module in all_modules(model):
        yield from (parameter for _, parameter in own_parameters(module).items() if parameter is not None)


def all_buffers(model: nn.Module) -> Iterator[torch.Tensor]:
    for module in all_modules(model):
        yield from (buffer for _, buffer in own_buffers(module).items() if buffer is not None)


def plain_attributes(module: nn.Module) -> list[Any]:
    """Without the hook tables and other bookkeeping, which are most of them."""
    attributes = vars(module)
    return [attributes[name] for name in sorted(attributes.keys() - _OF_EVERY_MODULE)]


def has_parameters(module: nn.Module) -> bool:
    return next(all_parameters(module), None) is not None


def is_built(module: nn.Module) -> bool:
    """Whether ``nn.Module.__init__`` has run."""
    return "_modules" in vars(module)


def is_wrapped_child(module: nn.Module, name: str) -> bool:
    """Whether the module is only a wrapper around its child of this name."""
    return name in _WRAPPED or (name == "module" and isinstance(module, _DATA_PARALLEL))


def has_packed_weights(module: nn.Module) -> bool:
    """Those of ``torch.ao``'s quantized layers are in an object that does not show its size."""
    return isinstance(vars(module).get("_packed_params"), torch.ScriptObject)
