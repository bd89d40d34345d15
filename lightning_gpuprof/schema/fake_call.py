"""One call of an operator on fake tensors, as plain data. Predictions of time and memory start from this."""

from math import prod
from typing import Any, NamedTuple

from msgspec import Struct


class TensorInfo(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    item_bytes: int

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def dense_bytes(self) -> int:
        """The size of a contiguous copy."""
        return self.elements * self.item_bytes

    @property
    def stored_bytes(self) -> int:
        """What reading it moves: an expanded axis repeats the same bytes."""
        return self.item_bytes * prod(size for size, stride in zip(self.shape, self.strides, strict=True) if stride)

    @property
    def axes_in_memory(self) -> tuple[int, ...]:
        """The axes that are longer than 1 and not expanded, from the outermost in memory to the innermost."""
        axes = [axis for axis, size in enumerate(self.shape) if size > 1 and self.strides[axis]]
        return tuple(sorted(axes, key=lambda axis: -self.strides[axis]))

    def is_dense_in(self, order: tuple[int, ...]) -> bool:
        """Whether it has no gaps when its axes are laid out in this order, outermost first."""
        expected = 1
        for axis in reversed(order):
            if self.shape[axis] > 1 and self.strides[axis] != expected:
                return False
            expected *= self.shape[axis]
        return True

    @property
    def is_contiguous(self) -> bool:
        return self.is_dense_in(tuple(range(len(self.shape))))

    @property
    def is_channels_last(self) -> bool:
        return len(self.shape) in (4, 5) and self.is_dense_in((0, *range(2, len(self.shape)), 1))


class Operation(Struct, eq=False):
    """One call of an operator. Equal calls share one object, so what follows from a call can be cached by identity."""

    name: str  # such as "aten::addmm"
    arguments: dict[str, Any]  # by name, in the order of the schema; a tensor is a TensorInfo, a list a tuple
    outputs: tuple[TensorInfo, ...]  # those that it makes, and the arguments that it writes to
    on_host: bool = False  # its tensors are scalars that stay on the CPU, such as an optimizer's step count

    @property
    def inputs(self) -> list[TensorInfo]:
        found = []
        for value in self.arguments.values():
            if isinstance(value, TensorInfo):
                found.append(value)
            elif isinstance(value, tuple):
                found += [item for item in value if isinstance(item, TensorInfo)]
        return found
