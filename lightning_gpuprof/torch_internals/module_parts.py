"""What a module holds, where torch and its wrappers keep it under private names."""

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


def plain_attributes(module: nn.Module) -> list[Any]:
    """Without the hook tables and other bookkeeping, which are most of them."""
    attributes = vars(module)
    return [attributes[name] for name in sorted(attributes.keys() - _OF_EVERY_MODULE)]


def has_parameters(module: nn.Module) -> bool:
    """Not by ``parameters()``, which models override and shadow."""
    return any(value is not None for part in nn.Module.modules(module) for _, value in own_parameters(part).items())


def is_built(module: nn.Module) -> bool:
    """Whether ``nn.Module.__init__`` has run."""
    return "_modules" in vars(module)


def is_wrapped_child(module: nn.Module, name: str) -> bool:
    """Whether the module is only a wrapper around its child of this name."""
    return name in _WRAPPED or (name == "module" and isinstance(module, _DATA_PARALLEL))


def has_packed_weights(module: nn.Module) -> bool:
    """Those of ``torch.ao``'s quantized layers are in an object that does not show its size."""
    return isinstance(vars(module).get("_packed_params"), torch.ScriptObject)
