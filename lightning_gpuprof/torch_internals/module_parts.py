"""What a module holds. We call the methods of ``nn.Module`` itself, as models override and shadow them."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lightning_gpuprof.torch_internals import dynamo
from lightning_gpuprof.torch_internals.features import Feature

CHILDREN = Feature(
    reads=["_modules"], works=lambda: "_modules" in _TABLES, without="A script's models cannot be gathered"
)
WRAPPERS = Feature(
    reads=["_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module", "_original_module"],
    without="A wrapper has a row of its own",
)
_CONTAINERS = (list, dict, set)
_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_TABLES: frozenset[str] = _OF_EVERY_MODULE - {"training"}


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """A module's parameters by name, without those of its children."""
    return dict(nn.Module.named_parameters(module, recurse=False, remove_duplicate=False))


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """A module's buffers by name, without those of its children."""
    return dict(nn.Module.named_buffers(module, recurse=False, remove_duplicate=False))


def all_modules(model: nn.Module) -> Iterator[nn.Module]:
    """As ``modules()``, which is slow in a deep model: it passes each module up through a generator for each level."""
    seen = set()
    stack = [model]
    while stack:
        module = stack.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield module
            stack += reversed([child for _, child in nn.Module.named_children(module)])


def all_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """The parameters of all modules. A shared one comes once for each module that has it."""
    for module in all_modules(model):
        yield from own_parameters(module).values()


def all_buffers(model: nn.Module) -> Iterator[torch.Tensor]:
    for module in all_modules(model):
        yield from own_buffers(module).values()


def plain_attributes(module: nn.Module) -> list[Any]:
    """The values of a module's attributes, without the hook tables and other bookkeeping that every module has."""
    return [value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE]


def has_parameters(module: nn.Module) -> bool:
    return next(all_parameters(module), None) is not None


def is_built(module: nn.Module) -> bool:
    """Whether ``nn.Module.__init__`` has run."""
    return not _TABLES.isdisjoint(vars(module))


def is_wrapped_child(module: nn.Module, name: str) -> bool:
    """Whether the module is only a wrapper around its child of this name."""
    is_data_parallel = name == "module" and isinstance(module, _DATA_PARALLEL)
    return name in WRAPPERS.reads or is_data_parallel or dynamo.compiled_module(module) is not None


def has_packed_weights(module: nn.Module) -> bool:
    """Whether this is one of ``torch.ao``'s quantized layers, whose weights do not show their size."""
    is_quantized = type(module).__module__.startswith("torch.ao.")
    return is_quantized and any(isinstance(value, torch.ScriptObject) for value in vars(module).values())


@contextlib.contextmanager
def attributes_kept(module: nn.Module) -> Iterator[None]:
    """Undo what forward stores on a module: a cached fake tensor would break the next real step."""
    attributes = vars(module)
    containers: list[Any] = [attributes, *(value for value in attributes.values() if isinstance(value, _CONTAINERS))]
    empty = [container for container in containers if not container]  # most are, as tables of hooks
    filled = [(container, _contents(container)) for container in containers if container]
    try:
        yield
    finally:
        for container in filter(None, empty):
            container.clear()
        for container, contents in filled:
            if not _is_unchanged(container, contents):
                container.clear()
                refill = container.extend if isinstance(container, list) else container.update
                refill(contents)


def _contents(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _is_unchanged(container: Any, contents: Any) -> bool:
    if len(container) != len(contents) or not all(map(operator.is_, container, contents)):
        return False
    return not isinstance(container, dict) or all(map(operator.is_, container.values(), contents.values()))
