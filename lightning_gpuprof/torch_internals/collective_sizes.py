"""The sizes of collectives whose events do not tell them, put into the names of our ranges around them."""

from collections.abc import Sequence
from typing import Any

import torch

from lightning_gpuprof.formats.kineto.messages import marked
from lightning_gpuprof.schema.collectives import collective_name
from lightning_gpuprof.torch_internals.features import Feature
from lightning_gpuprof.torch_internals.tensors import tensors_in

DDP_GRADIENTS = Feature(
    "torch.nn.parallel:DistributedDataParallel._get_ddp_logging_data",
    without="The bytes of DDP's all-reduces may be unknown",
)
_USED_FLAG_BYTES = 4  # to find unused parameters, DDP also reduces one flag for each


def _with_size(name: str, arguments: Sequence[Any], ranks: int | None) -> str:
    """For a call of a process group or a functional collective. Outputs come before inputs in their arguments."""
    groups = [tensors for argument in arguments if (tensors := list(tensors_in(argument)))]
    if not groups or ranks is None:
        return name
    own = groups[0] if collective_name(name) == "scatter" else groups[-1]
    if any(tensor.layout is not torch.strided for tensor in own):
        return name
    own_bytes = sum(tensor.numel() * tensor.element_size() for tensor in own)
    blocks = any(getattr(argument, "asyncOp", True) is False for argument in arguments[1:])
    return marked(name, own_bytes, ranks, blocks) if isinstance(own_bytes, int) else name  # symbolic in a compiler


def _with_gradient_size(name: str, modules: Sequence[Any]) -> str:
    """For the wait at the end of a backward pass, whose gradients these DDP modules average."""
    if not modules or not DDP_GRADIENTS.available():
        return name
    with DDP_GRADIENTS.attempted():
        facts = [module._get_ddp_logging_data() for module in modules]
        groups = {module.process_group.size() for module in modules}
        has_hook = any(each.get("comm_hook") for each in facts)  # it may compress them
        is_sparse = any(getattr(layer, "sparse", False) is True for module in modules for layer in module.modules())
        if len(groups) == 1 and not has_hook and not is_sparse:
            return marked(name, sum(map(_reduced_bytes, facts)), groups.pop())
    return name


def _reduced_bytes(facts: dict[str, Any]) -> int:
    has_flags = facts["find_unused_parameters"] and not facts.get("static_graph")
    return int(facts["total_parameter_size_bytes"] + has_flags * _USED_FLAG_BYTES * facts["num_parameter_tensors"])
