"""A model's repeated blocks, such as a transformer's layers."""

import contextlib
from collections.abc import Iterator

from torch import nn

from lightning_gpuprof.torch_internals.fake import swapped


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules with parameters that stand in a list, or in a row with others of their class.

    Each is a module that is called, and none is inside another. Single layers count only where nothing larger repeats.
    """
    blocks = list(_repeated_in(model, single_layers=False)) or _repeated_in(model, single_layers=True)
    return list(dict.fromkeys(blocks))


def children_with_parameters(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in module.named_children() if any(True for _ in child.parameters())}


def _repeated_in(parent: nn.Module, single_layers: bool, is_stage: bool = False) -> Iterator[nn.Module]:
    children = children_with_parameters(parent)
    is_sequence = isinstance(parent, nn.Sequential | nn.ModuleDict)
    row = [type(child) for name, child in children.items() if is_sequence or any(map(str.isdigit, name))]
    is_list = isinstance(parent, nn.ModuleList) or (is_stage and is_sequence)
    for child in children.values():
        repeats = is_list or row.count(type(child)) > 1
        if _is_single_layer(child):
            if repeats and single_layers and _is_called(child) and not isinstance(child, nn.Embedding):
                yield child
        elif repeats and _is_called(child):
            inner = list(_repeated_in(child, single_layers, is_stage=True)) if _may_be_stage(child) else []
            yield from inner or [child]
        else:
            yield from _repeated_in(child, single_layers, is_stage)


def _is_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _is_single_layer(module: nn.Module) -> bool:
    """With an adapter or without, so that a method does not change which modules are blocks."""
    return hasattr(module, "base_layer") or not children_with_parameters(module).keys() - {"parametrizations"}


def _may_be_stage(module: nn.Module) -> bool:
    """A stage of a vision model only groups the blocks of one resolution."""
    if type(module) is nn.Sequential:
        return len({type(child) for child in children_with_parameters(module).values()}) == 1
    return type(module).__name__.endswith("Stage")


# MERGED
# Weights that are one in training, but came apart as the model was built without memory.
#
# accelerate's ``init_empty_weights`` makes a new parameter at each assignment, so a head is no longer its embedding.


@contextlib.contextmanager
def ties_restored(model: nn.Module) -> Iterator[list[str]]:
    """Inside, those weights are tied. Gives the names of the copies that are gone."""
    weights = {name: weight for name, weight in model.named_parameters(remove_duplicate=False) if weight.is_meta}
    sources = dict([*_by_storage(weights), *_declared(model)])
    tied = []
    with contextlib.ExitStack() as stack:
        for name, source in sources.items():
            if name in weights and source in weights and _is_copy(weights[name], weights[source]):
                owner, _, attribute = name.rpartition(".")
                weights[name] = weights[source]
                stack.enter_context(swapped(model.get_submodule(owner), attribute, weights[source]))
                tied.append(name)
        yield tied


def _by_storage(weights: dict[str, nn.Parameter]) -> Iterator[tuple[str, str]]:
    """Each weight, and the first that has the same elements of the same storage."""
    first: dict[object, str] = {}
    for name, weight in weights.items():
        if not nn.parameter.is_lazy(weight):
            yield name, first.setdefault((weight.untyped_storage(), weight.storage_offset(), weight.stride()), name)


def _declared(model: nn.Module) -> Iterator[tuple[str, str]]:
    """The ties that Hugging Face's models make as they load. These outlast a cast, which gives each its own storage."""
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        for name, source in vars(module).get("all_tied_weights_keys", {}).items():
            yield prefix + name, prefix + source


def _is_copy(weight: nn.Parameter, source: nn.Parameter) -> bool:
    kinds = {(each.shape, each.dtype, each.requires_grad) for each in (weight, source)}
    return weight is not source and len(kinds) == 1
