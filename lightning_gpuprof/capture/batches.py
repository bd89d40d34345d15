"""What each step is given, and how long it waits for that: from its loader's batches and its model's inputs."""

from collections import deque
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch

from lightning_gpuprof.capture.observer import NO_BATCH
from lightning_gpuprof.schema.records import Load
from lightning_gpuprof.torch_internals.loaders import Feed

_MASK = "attention_mask"
_ITEMS_SEEN, _VALUES_SEEN = 8, 32  # of each container, and in all
_MOST_AHEAD, _MOST_SOURCES = 1024, 64
_ID_TYPES = frozenset({torch.int64, torch.int32})


class _Batch(NamedTuple):
    samples: int | None
    masks: list[torch.Tensor]
    may_be_short: bool


class _Pass(NamedTuple):
    """The inputs of the first call that a pass through the model makes."""

    size: int
    rows: int | None  # the first axis, where all inputs agree on it
    masks: list[torch.Tensor]


class Batches:
    """Collects what happens in a step, until `take`.

    Attributes:
        has_loader: Whether any step has fetched its batch.
        wants_inputs: Whether the pass that comes next is still to be measured.
        feed: The loader that keeps the most batches ready, of those that the steps use.
        fetched: The batches that have arrived since the last step.
    """

    def __init__(self) -> None:
        self.has_loader = self.wants_inputs = False
        self.feed = Feed()
        self._queues: dict[int, deque[_Batch]] = {}  # by source: fetched, and not yet used
        self._ahead: dict[int, int] = {}  # by source: how many the loop keeps so
        self._sources: list[int] = []  # of the last step that had any
        self._samples: int | None = None  # of that step
        self._rows_were_samples = False
        self._deepest: Feed | None = None
        self._passes: list[_Pass] = []
        self.fetched = self._trained_passes = self._wait_ns = 0

    def feeds_steps(self, source: int) -> bool:
        return source in self._sources

    def has_fetched_from(self, source: int) -> bool:
        """Since the last step."""
        return source in self._queues

    def note_feed(self, feed: Feed) -> None:
        if self._deepest is None or feed.prefetched > self._deepest.prefetched:
            self._deepest = feed

    def note_batch(self, feed: Feed, batch: Any, wait_ns: int) -> None:
        self._wait_ns += wait_ns
        if batch is NO_BATCH:
            return
        self.note_feed(feed)
        samples = feed.next_samples() or _shared_rows(first_tensors([batch]))
        masks = _masks_in(batch) if type(batch) not in (list, tuple) and isinstance(batch, Mapping) else []
        queue = self._queues.get(feed.source)
        if queue is None:
            queue = self._queues[feed.source] = deque(maxlen=_MOST_AHEAD)
        queue.append(_Batch(samples, masks, feed.is_stream))
        self.fetched, self.wants_inputs = self.fetched + 1, True

    def note_inputs(self, tensors: list[torch.Tensor], keywords: Mapping[str, Any]) -> None:
        self._passes.append(_Pass(_size_of(tensors), _shared_rows(tensors), _masks_in(keywords)))
        self.wants_inputs = False

    def note_backward(self) -> None:
        self._trained_passes, self.wants_inputs = len(self._passes), True

    def forget(self) -> None:
        """What has been fetched and called since the last step was for none."""
        self._queues.clear()
        self._begin_anew()

    def _begin_anew(self) -> None:
        self._passes, self._deepest = [], None
        self.fetched = self._trained_passes = self._wait_ns = 0

    def take(self) -> tuple[Load, list[torch.Tensor], int]:
        """The step's load but for its padding, its attention masks, and its wait for a loader."""
        passes = self._passes[: self._trained_passes] if self._trained_passes else self._passes
        rows = passes[0].rows if len(passes) == 1 else None
        masks = self._take_batches(rows) if self._queues else []
        samples = self._samples if self.has_loader else rows
        load = Load(samples)
        if passes:
            load.size = load.pairs = 0
            for size, own_rows, _ in passes:
                load.size += size
                load.pairs += size * size // (own_rows or samples or 1)
            masks = masks or [mask for each in passes for mask in each.masks]
        wait_ns, self.feed = self._wait_ns, self._deepest or self.feed
        self._begin_anew()
        return load, masks, wait_ns

    def _take_batches(self, rows: int | None) -> list[torch.Tensor]:
        """Count the step's samples, and return its masks. A loader that only this step uses is an evaluation's."""
        self.has_loader = True
        self._sources = [source for source in self._queues if source in self._sources] or list(self._queues)
        if len(self._ahead) > _MOST_SOURCES:
            self._ahead.clear()
        counts, masks, queues = set(), [], {}
        for source in self._sources:
            queue = self._queues[source]
            ahead = self._ahead.setdefault(source, len(queue) - 1)
            batches = [queue.popleft() for _ in range(max(1, len(queue) - ahead))]
            if batches[-1].samples == rows:  # any others were skipped, or sent to other ranks
                del batches[:-1]
            counts.add(self._count(batches, rows))
            masks += [mask for batch in batches for mask in batch.masks]
            if queue:
                queues[source] = queue
        self._queues, self._samples = queues, counts.pop() if len(counts) == 1 else None
        return masks

    def _count(self, batches: list[_Batch], rows: int | None) -> int | None:
        samples = 0
        for batch in batches:
            if batch.samples is None:
                return None
            samples += batch.samples
        is_short = batches[-1].may_be_short and self._rows_were_samples and rows is not None and rows < samples
        self._rows_were_samples = is_short or rows == samples
        return rows if is_short else samples


def first_tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    """The first few in nested lists, tuples and mappings. A batch may hold thousands of objects."""
    tensors, pending = [], list(values)
    for value in islice(pending, _VALUES_SEEN):
        if isinstance(value, torch.Tensor):
            if not value.is_nested:
                tensors.append(value)
        elif isinstance(value, (list, tuple)):
            pending += value[:_ITEMS_SEEN]
        elif value is not None and isinstance(value, Mapping):
            pending += islice(value.values(), _ITEMS_SEEN)
    return tensors


def _size_of(tensors: list[torch.Tensor]) -> int:
    """The ids, of which labels and masks of the same shape are no more. Without any, the largest tensor's elements."""
    if len(tensors) == 1:
        return tensors[0].numel()
    shapes_of_ids = {tensor.shape for tensor in tensors if tensor.dtype in _ID_TYPES and tensor.dim() > 1}
    return sum(map(torch.Size.numel, shapes_of_ids)) or max(map(torch.Tensor.numel, tensors))


def _shared_rows(tensors: list[torch.Tensor]) -> int | None:
    rows = {shape[0] for tensor in tensors if (shape := tensor.shape)}
    return rows.pop() if len(rows) == 1 else None


def _masks_in(named: Mapping[Any, Any]) -> list[torch.Tensor]:
    """Also those of a decoder, or of the two halves of a pair."""
    if not named:
        return []
    masks = (named[name] for name in islice(named.keys(), _VALUES_SEEN) if type(name) is str and name.endswith(_MASK))
    return [mask for mask in masks if type(mask) is torch.Tensor and mask.dim() == 2]
