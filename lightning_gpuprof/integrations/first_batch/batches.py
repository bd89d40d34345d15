"""Resizes a script's first batch, so that the planner can try other batch sizes without the script's loader."""

import copy
import dataclasses
import math
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.torch_internals.loaders import Feeds

FURTHER_BATCHES = 7  # so many more are fetched, as their shapes may vary
_MOST_REAL_BYTES = 32 * 2**20  # a larger tensor of numbers is given as its shape alone
_ID_TYPES = (torch.int64, torch.int32)


def loader_sizes(feeds: Feeds, loaders: Sequence[Any]) -> list[int]:
    """The batch size that each of these loaders was first asked for, where known. The script may read others too."""
    datasets = {id(getattr(loader, "dataset", None)) for loader in loaders}
    sizes = [(feed.source, feed.asked[0]) for feed in feeds.values() if feed.asked and feed.asked[0]]
    own = [size for source, size in sizes if source in datasets]
    return (own or [size for _, size in sizes])[-len(loaders) :]  # a loader may wrap the DataLoader that knows


class FirstBatch:
    """A batch of any structure, whose samples can be repeated or cut to another number.

    Its largest tensor is called the main one, and stands for the shape of a sample.

    Attributes:
        samples: The number of samples in the script's own batch.
    """

    def __init__(self, batch: Any, sizes: Sequence[int]) -> None:
        """`sizes` come from `loader_sizes`. A stream or a collate function may have delivered fewer samples."""
        self._batch = batch
        tensors = _tensors_in(batch)
        self._main = max(tensors, key=torch.Tensor.numel, default=None)
        sizes = [size for size in sizes if self._may_hold(size)]
        if not sizes and self._main is None:
            raise InputError("the size of the script's first batch is unknown: it holds no tensor. Use a DataLoader.")
        self._sizes = sizes or [len(tensors[0])]
        self.samples = sum(self._sizes)
        self._lengths = set(self._sizes)  # of the axes that grow with the batch
        self._is_packed = self._main is not None and self._axis_of(self._main) is None
        if self._main is not None and self._is_packed:  # samples lie end to end, as tokens or a graph's nodes do
            self._lengths.add(next((length for length in self._main.shape if length > 1), 1))
        self._resized: dict[int, Any] = {self.samples: batch}

    def _may_hold(self, size: int) -> bool:
        """Whether the batch may hold so many samples. If all its tensors agree on fewer rows, those are the samples."""
        tensors = _tensors_in(self._batch)
        rows = {len(tensor) for tensor in tensors}
        is_short = len(rows) == 1 and 1 < min(rows) < size
        return not is_short or any(size in tensor.shape[:2] for tensor in tensors)

    def of_size(self, size: int) -> Any:
        """A batch of `size` samples, which repeats them in turn. Its containers are new, as a step may change those."""
        from lightning_gpuprof.torch_internals.fake.dispatch_mode import unobserved

        if size not in self._resized:
            if self._main is None and not any(self._sample_lists(self._batch)):
                raise InputError(
                    f"plan cannot resize the script's batch, a {type(self._batch).__name__} that shows no tensor. "
                    f"To plan {size} samples in place of {self.samples}, change the script's own batch size."
                )
            with unobserved():
                self._resized = {self.samples: self._batch, size: self._scaled(self._batch, size / self.samples)}
        return _copied(self._resized[size])

    def _scaled(self, value: Any, factor: float) -> Any:
        if isinstance(value, torch.Tensor):
            axis = self._axis_of(value)
            return value if axis is None else _rows_of(value, axis, _cycled_indices(value.shape[axis], factor))
        if _is_array(value):
            return value[_cycled_indices(len(value), factor)] if len(value) in self._sizes else value
        if self._lists_samples(value):
            items = [value[index] for index in _cycled_indices(len(value), factor)]
            return type(value)(map(_cloned, items))
        return _map_parts(value, lambda part: self._scaled(part, factor))

    def _axis_of(self, tensor: torch.Tensor) -> int | None:
        """The axis of the samples: the first, or the second where time comes first. None if it has no such axis."""
        return next((axis for axis, length in enumerate(tensor.shape[:2]) if length in self._lengths), None)

    def _lists_samples(self, value: Any) -> bool:
        """Whether this is a list with one item for each sample, such as texts. A pair of inputs and labels is not."""
        return type(value) in (list, tuple) and len(value) in self._sizes and not self._holds_batches(value)

    def _holds_batches(self, value: Any) -> bool:
        def is_batch(part: Any) -> bool:
            if isinstance(part, torch.Tensor) or _is_array(part):
                return not set(part.shape[:2]).isdisjoint(self._sizes)
            return self._lists_samples(part) or self._holds_batches(part)

        parts = _parts_of(value)
        if isinstance(value, Mapping) or value is self._batch:
            return any(map(is_batch, parts))
        return bool(parts) and all(map(is_batch, parts))  # one sample may have as many boxes as there are samples

    def sample(self) -> str:
        """The shape of one sample in words, such as "2,048 tokens" or "3x224x224"."""
        if self._main is None:
            return "no known shape"
        shape, axis = list(self._main.shape), self._axis_of(self._main)
        is_listed = any(self._main is each for each in _tensors_in(list(self._sample_lists(self._batch))))
        if axis is not None and not is_listed:
            rows = shape.pop(axis)
            if self._is_packed:
                shape = [max(1, round(rows / self.samples)), *shape[axis:]]
        if self._main.dtype in _ID_TYPES and shape and (len(shape) == 1 or self._is_packed):
            return f"{math.prod(shape):,} tokens"
        return "x".join(map(str, shape or [1]))

    def _sample_lists(self, value: Any) -> Iterator[Any]:
        if self._lists_samples(value):
            yield value
        else:
            for part in _parts_of(value):
                yield from self._sample_lists(part)

    def largest_with(self, further: Sequence[Any]) -> tuple["FirstBatch", list[Note]]:
        """The largest of this batch and the `further` ones that came after it, with a note if their shapes vary."""
        *earlier, last = self, *(FirstBatch(batch, self._sizes) for batch in further if _tensors_in(batch))
        if last.samples < self.samples and all(batch.samples == self.samples for batch in earlier):
            last = FirstBatch(last.of_size(self.samples), self._sizes)  # an epoch's last: fill it up like the others
        largest = max([*earlier, last], key=FirstBatch._elements)
        # A packed batch does not show whether it is an epoch's last, whose samples would only seem shorter.
        batches = earlier if last._is_packed and last is not largest else [*earlier, last]
        shortest, longest = (pick(batches, key=FirstBatch._sample_size).sample() for pick in (min, max))
        if shortest == longest:
            return largest, []
        message = (
            f"The samples of the script's first {len(batches)} batches range from {shortest} to {longest}. The plan "
            f"is for the largest of these batches, with samples of {largest.sample()}. An average step is faster, "
            "and a later batch that is larger still needs more memory."
        )
        return largest, [Note("batches-vary", message)]

    def _elements(self) -> int:
        return sum(tensor.numel() for tensor in _tensors_in(self._batch))

    def _sample_size(self) -> float:
        return 0 if self._main is None else self._main.numel() / self.samples


def _cycled_indices(length: int, factor: float) -> list[int]:
    return [index % length for index in range(max(1, round(length * factor)))]


def _rows_of(tensor: torch.Tensor, axis: int, indices: list[int]) -> torch.Tensor:
    shape = [*tensor.shape[:axis], len(indices), *tensor.shape[axis + 1 :]]
    shaped = torch.empty(shape, dtype=tensor.dtype, device="meta")
    if shaped.nbytes > _MOST_REAL_BYTES and tensor.dtype not in _ID_TYPES:
        return shaped
    return tensor.index_select(axis, torch.tensor(indices))


def _cloned(value: Any) -> Any:
    """Copy all tensors, since a sample that comes twice takes memory twice."""
    return value.clone() if isinstance(value, torch.Tensor) else _map_parts(value, _cloned)


def _copied(value: Any) -> Any:
    """Copy the containers, and keep the tensors in them."""
    return _map_parts(value, _copied)


def _is_array(value: Any) -> bool:
    return type(value).__module__ == "numpy" and bool(getattr(value, "shape", ()))


def _tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value] if value.dim() else []
    return [tensor for part in _parts_of(value) for tensor in _tensors_in(part)]


def _parts_of(value: Any) -> list[Any]:
    parts: list[Any] = []

    def note(part: Any) -> Any:
        parts.append(part)
        return part

    _map_parts(value, note)
    return parts


def _map_parts(value: Any, change: Callable[[Any], Any]) -> Any:
    """A container like this one, with each of its parts changed. Anything else is given back as it is."""
    if isinstance(value, list | tuple):
        items = list(map(change, value))
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict | UserDict):
        rebuilt = copy.copy(value)
        for key, part in value.items():
            rebuilt[key] = change(part)
        return rebuilt
    if isinstance(value, Mapping):
        return {key: change(part) for key, part in value.items()}
    names = _attributes_of(value)
    if names:
        value = copy.copy(value)
        for name in names:
            object.__setattr__(value, name, change(getattr(value, name)))  # a dataclass may be frozen
    return value


def _attributes_of(value: Any) -> list[str]:
    """The attributes to look into: those of a dataclass, or of a plain object that holds tensors."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [field.name for field in dataclasses.fields(value)]
    attributes = {} if isinstance(value, torch.Tensor | torch.nn.Module) else getattr(value, "__dict__", {})
    return list(attributes) if any(isinstance(part, torch.Tensor) for part in attributes.values()) else []
