"""Which tensors of a fake run have real values.

Weights, and whatever depends on them, are fake. Small tensors that depend on no weight, such as masks and positions,
stay real: libraries read those to choose a path, and would take a costlier one if they could not.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

_V = TypeVar("_V")
_MAX_BYTES = 32 * 2**20  # of one result
_MAX_ROUTING_BYTES = 256 * 2**20  # without its routing tables, a mixture of experts cannot go on
_MAX_BYTES_IN_ALL = 512 * 2**20
_ALWAYS_AFFORDED_BYTES = 2**16
_MAX_GUESSES = 1000  # a loop that waits for a value would never end


class NeedsValues(Exception):
    """An operator's result, or its shape, depends on values that an estimate does not have."""


@dataclass
class _RealStorage:
    """What is known of a real tensor's storage."""

    own_bytes: int | None = None  # None if it is the user's, which we must not write to
    is_stale: bool = False  # a write to it ran only on shapes, so its values are no longer right
    is_routing: bool = False  # its values come from assumed routing


class RealValues:
    """Keeps track of the real tensors, and of the memory that they take.

    A mixture of experts routes by values that depend on weights. We make up even choices for it, and call whatever is
    computed from those "routing".

    Attributes:
        guesses: How many values were read although they are unknown.
        used_routing: Whether a shape or a branch depended on made-up routing.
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
        """Whether the fake run made this tensor, and so may write to it."""
        storage = self._storages.get(tensor)
        return storage is not None and storage.own_bytes is not None

    def is_routing(self, tensor: torch.Tensor) -> bool:
        storage = self._storages.get(tensor)
        return storage is not None and storage.is_routing

    def affords(self, tensor: torch.Tensor, routing: bool = False) -> bool:
        """Whether a tensor of this size may be real."""
        size = tensor.numel() * tensor.element_size()
        if size < _ALWAYS_AFFORDED_BYTES:
            return True
        return size <= (_MAX_ROUTING_BYTES if routing else _MAX_BYTES) and self._bytes + size <= _MAX_BYTES_IN_ALL

    def keep(self, result: Any, routing: bool = False) -> Any:
        """Note the real tensors in a result as ours, and return the result."""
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
        """Note that a write to this tensor was skipped, so that its values count as unknown from now on."""
        storage = self._storages.get(tensor) or _RealStorage()
        storage.is_stale = True
        self._storages.set(tensor, storage)

    def guess(self, name: str, args: Any) -> Any:
        """Answer a read of an unknown value with 0.0 or False, or raise NeedsValues.

        A loss that is logged, or a check for NaN, need not stop an estimate. A whole number is refused, as it may be a
        size.
        """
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


class StorageMap(Generic[_V]):
    """Maps each storage to a value for as long as it lives, without keeping it alive. Views share their base's."""

    def __init__(self, when_freed: Callable[[_V], None] | None = None) -> None:
        self._values: dict[int, _V] = {}
        self._watchers: dict[int, Any] = {}
        self._when_freed = when_freed

    def get(self, tensor: torch.Tensor) -> _V | None:
        return self._values.get(id(tensor.untyped_storage())) if tensor.layout is torch.strided else None

    def set(self, tensor: torch.Tensor, value: _V) -> None:
        if tensor.layout is not torch.strided:
            return
        storage = tensor.untyped_storage()
        key = id(storage)
        self._values[key] = value
        if key not in self._watchers:
            self._watchers[key] = weakref.ref(storage, lambda _: self._forget(key))

    def clear(self) -> None:
        self._watchers.clear()
        self._values.clear()

    def _forget(self, key: int) -> None:
        del self._watchers[key]
        value = self._values.pop(key)
        if self._when_freed is not None:
            self._when_freed(value)


def tensors_among(values: Any) -> Iterator[torch.Tensor]:
    """The tensors among an operator's arguments or results."""
    if isinstance(values, torch.Tensor):
        yield values
    elif isinstance(values, list | tuple):
        for value in values:
            if isinstance(value, torch.Tensor):
                yield value
            elif isinstance(value, list | tuple):
                yield from tensors_among(value)
