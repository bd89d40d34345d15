"""The bytes of tensors that may share their memory."""

from collections.abc import Iterable

import torch

from lightning_gpuprof.torch_internals.tensors import local_tensors, storage_of


class ByteCounter:
    """Counts each byte once, for the first tensor that has it."""

    def __init__(self) -> None:
        self._views: set[tuple[int, int, int]] = set()  # storage, offset and size
        self._left: dict[int, int] = {}  # by storage: the bytes that are not counted yet
        self._kept: list[torch.Tensor] = []  # or a later storage might get the identity of a freed one

    def add(self, tensors: Iterable[torch.Tensor]) -> int | None:
        """The bytes of this rank's parts that are new; None if those of any tensor are out of reach."""
        total, all_sized = 0, True
        for tensor in tensors:
            parts = local_tensors(tensor)
            all_sized &= bool(parts)
            total += sum(map(self.new_bytes, parts))
        return total if all_sized else None

    def new_bytes(self, tensor: torch.Tensor) -> int:
        """As `add`, for one plain tensor."""
        storage, capacity = storage_of(tensor)
        item_bytes = tensor.element_size()
        size = tensor.numel() * item_bytes
        view = (storage, int(tensor.storage_offset()) * item_bytes, size)
        if view in self._views:
            return 0
        self._views.add(view)
        self._kept.append(tensor)
        left = self._left.get(storage, capacity)
        self._left[storage] = max(0, left - size)
        return min(size, left)
