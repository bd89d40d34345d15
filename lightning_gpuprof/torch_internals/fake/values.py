"""Which tensors of a fake run have real values.

Weights, and whatever depends on them, are fake. Small tensors that depend on no weight, such as masks and positions,
stay real: libraries read those to choose a path, and would take a costlier one if they could not.
"""

from dataclasses import dataclass
from typing import Any

import torch

from lightning_gpuprof.torch_internals.fake.storages import StorageMap, tensors_among

_MAX_BYTES = 32 * 2**20  # of one result
_MAX_ROUTING_BYTES = 256 * 2**20  # without its routing tables, a mixture of experts cannot go on
_MAX_BYTES_IN_ALL = 512 * 2**20
_ALWAYS_AFFORDED_BYTES = 2**16
_MAX_GUESSES = 1000  # a loop that waits for a value would never end


class NeedsValues(Exception):
    """An operator's result, or its shape, depends on values that an estimate does not have."""


@dataclass
class _RealStorage:
    own_bytes: int | None = None  # None if it is the user's, which we must not write to
    is_stale: bool = False  # it missed a write
    is_routing: bool = False  # its values come from assumed routing


class RealValues:
    """Attributes:
    guesses: How many values were read although they are unknown.
    used_routing: Whether a shape or a branch depended on assumed routing.
    """

    def __init__(self) -> None:
        self.guesses = 0
        self.used_routing = False
        self._storages: StorageMap[_RealStorage] = StorageMap(self._release)
        self._bytes = 0

    def is_known(self, tensor: torch.Tensor) -> bool:
        if type(tensor) is not torch.Tensor or not tensor.is_cpu:
            return False
        storage = self._storages.get(tensor)
        return storage is None or not storage.is_stale

    def is_ours(self, tensor: torch.Tensor) -> bool:
        storage = self._storages.get(tensor)
        return storage is not None and storage.own_bytes is not None

    def is_routing(self, tensor: torch.Tensor) -> bool:
        storage = self._storages.get(tensor)
        return storage is not None and storage.is_routing

    def affords(self, tensor: torch.Tensor, routing: bool = False) -> bool:
        size = tensor.numel() * tensor.element_size()
        if size < _ALWAYS_AFFORDED_BYTES:
            return True
        return size <= (_MAX_ROUTING_BYTES if routing else _MAX_BYTES) and self._bytes + size <= _MAX_BYTES_IN_ALL

    def keep(self, result: Any, routing: bool = False) -> Any:
        """Take note of real results of our own."""
        for tensor in tensors_among(result):
            storage = self._storages.get(tensor)
            if storage is not None:
                storage.is_routing |= routing
            elif tensor.layout is torch.strided:
                size = tensor.untyped_storage().nbytes()
                self._storages.set(tensor, _RealStorage(own_bytes=size, is_routing=routing))
                self._bytes += size
        return result

    def miss_write(self, tensor: torch.Tensor) -> None:
        storage = self._storages.get(tensor) or _RealStorage()
        storage.is_stale = True
        self._storages.set(tensor, storage)

    def guess(self, name: str, args: Any) -> Any:
        """A loss that is logged, or a check for NaN, need not stop us. A whole number may well be a size."""
        self.guesses += 1
        if name == "aten::_local_scalar_dense" and self.guesses <= _MAX_GUESSES:
            if args[0].dtype is torch.bool:
                return False
            if args[0].is_floating_point():
                return 0.0
        raise NeedsValues(name)

    def even_choices(self, scores: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        """Real values for `chosen`, the indices of each row's best `scores`: the rows take the columns in turn."""
        if not chosen.numel() or not self.affords(chosen, routing=True):
            return chosen
        columns = scores.shape[-1]
        per_row = chosen.numel() * columns // scores.numel()
        stride = 1 if per_row == columns else per_row  # a full ranking starts one further in each row
        starts = torch.arange(chosen.numel() // per_row, device="cpu") * stride
        indices = (starts[:, None] + torch.arange(per_row, device="cpu")) % columns
        result: torch.Tensor = self.keep(indices.view(chosen.shape).clone(), routing=True)
        return result

    def _release(self, storage: _RealStorage) -> None:
        self._bytes -= storage.own_bytes or 0
