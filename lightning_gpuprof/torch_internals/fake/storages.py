"""Following the storages of tensors without keeping them alive."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch

_V = TypeVar("_V")


class StorageMap(Generic[_V]):
    """A value for each storage, for as long as the storage lives. Views share their base's."""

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
