"""Where a tensor's bytes are."""

from typing import Any

import torch


def local_tensors(tensor: Any) -> list[torch.Tensor]:
    """The plain tensors that hold this rank's part of a tensor: its shard, or its sparse parts."""
    if hasattr(tensor, "__tensor_flatten__"):
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [inner for part in parts if isinstance(part, torch.Tensor) for inner in local_tensors(part)]
    if tensor.layout is torch.strided:
        return [tensor]
    return [tensor._indices(), tensor._values()] if tensor.is_sparse else []


def storage_of(tensor: torch.Tensor) -> tuple[int, int]:
    """The identity and the size of a plain tensor's storage. Fake tensors have no address to go by."""
    storage = tensor.untyped_storage()
    return storage._cdata, storage.nbytes()


def base_of(value: Any) -> Any:
    """The tensor that a view is of; None for anything else."""
    return getattr(value, "_base", None)


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters
