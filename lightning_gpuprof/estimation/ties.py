"""Weights that are one in training, but came apart as the model was built without memory.

accelerate's ``init_empty_weights`` makes a new parameter at each assignment, so a head is no longer its embedding.
"""

import contextlib
from collections.abc import Iterator

from torch import nn

from lightning_gpuprof.torch_internals.fake import swapped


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
