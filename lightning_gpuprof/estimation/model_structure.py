"""What a model's modules show of its structure: which blocks repeat, and which weights are tied.

The repeated blocks, such as a transformer's layers, are what FSDP shards, checkpointing wraps and ``last:N`` counts.
"""

import contextlib
from collections.abc import Iterator

from torch import nn

from lightning_gpuprof.torch_internals.fake import swapped


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """Find the outermost modules with parameters that stand in a list, or in a row with others of their class.

    Each is a module that is called, and none is inside another. Single layers count only where nothing larger repeats.
    """
    blocks = list(_repeated_in(model, single_layers=False)) or _repeated_in(model, single_layers=True)
    return list(dict.fromkeys(blocks))


@contextlib.contextmanager
def ties_restored(model: nn.Module) -> Iterator[list[str]]:
    """Tie weights that are one in training, but came apart as the model was built without memory.

    accelerate's ``init_empty_weights`` makes a new parameter at each assignment, so a head is no longer its embedding.
    Yields the names of the copies that were replaced, and puts them back afterwards.
    """
    weights = {name: weight for name, weight in model.named_parameters(remove_duplicate=False) if weight.is_meta}
    sources = dict([*_ties_by_storage(weights), *_declared_ties(model)])
    tied = []
    with contextlib.ExitStack() as stack:
        for name, source in sources.items():
            if name in weights and source in weights and _is_copy(weights[name], weights[source]):
                owner, _, attribute = name.rpartition(".")
                weights[name] = weights[source]
                stack.enter_context(swapped(model.get_submodule(owner), attribute, weights[source]))
                tied.append(name)
        yield tied


def children_with_parameters(module: nn.Module) -> dict[str, nn.Module]:
    """The module's children that hold a parameter at any depth, by name."""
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
    """Whether the module has a ``forward``, which a container such as ``ModuleList`` lacks."""
    return type(module).forward is not nn.Module.forward


def _is_single_layer(module: nn.Module) -> bool:
    """Whether it is one layer, with or without an adapter. A method must not change which modules are blocks."""
    return hasattr(module, "base_layer") or not children_with_parameters(module).keys() - {"parametrizations"}


def _may_be_stage(module: nn.Module) -> bool:
    """Whether it looks like a stage of a vision model, which only groups the blocks of one resolution."""
    if type(module) is nn.Sequential:
        return len({type(child) for child in children_with_parameters(module).values()}) == 1
    return type(module).__name__.endswith("Stage")


def _ties_by_storage(weights: dict[str, nn.Parameter]) -> Iterator[tuple[str, str]]:
    """Pair each weight's name with that of the first weight that has the same elements of the same storage."""
    first: dict[object, str] = {}
    for name, weight in weights.items():
        if not nn.parameter.is_lazy(weight):
            yield name, first.setdefault((weight.untyped_storage(), weight.storage_offset(), weight.stride()), name)


def _declared_ties(model: nn.Module) -> Iterator[tuple[str, str]]:
    """The ties that Hugging Face's models list. After a cast, which copies each weight, only this list shows them."""
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        for name, source in vars(module).get("all_tied_weights_keys", {}).items():
            yield prefix + name, prefix + source


def _is_copy(weight: nn.Parameter, source: nn.Parameter) -> bool:
    kinds = {(each.shape, each.dtype, each.requires_grad) for each in (weight, source)}
    return weight is not source and len(kinds) == 1
