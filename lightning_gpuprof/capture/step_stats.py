"""The small record of each step, and what it says of the step's load.

Python that runs once a step finds the processor's caches cold, and is several times slower for it. So a step only
notes what it sees. That is worked out later, for many steps at once.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Iterable
from itertools import chain, combinations_with_replacement
from typing import Any

import torch
from msgspec import Struct

from lightning_gpuprof.schema.records import Load, MemorySample
from lightning_gpuprof.torch_internals.loaders import MOST_AHEAD, Feed

_MOST_SOURCES = 64
_MOST_PARTS = 3
_ID_TYPES = (torch.int64, torch.int32)

Inputs = tuple[tuple[torch.Size, torch.dtype], ...]


class TimeMark(Struct, gc=False):
    """The end of a stretch of time, with the counters as they stood then."""

    activity: str = "steps"  # one of `records.ACTIVITIES`
    host_ns: int = 0
    timestamp: Any = None  # the device's
    compilations: int = 0
    next_node: int = 0
    loader_start_ns: int = 0  # of the stretch; whatever its activity, this is the next lap's wait for data


class StepStats(TimeMark, gc=False):
    """The end of a step, which is all the time in "steps" since the last one."""

    step: int = 0
    counts_as: str = "steps"  # another activity for a step that was recorded, compiled or broke
    began_ns: int = 0
    wait_ns: int | None = 0  # None where it was not seen
    work_end: Any = None  # the timestamp after the last backward or update, where the wait begins there
    batches: list[tuple[Feed, int | None]] = []  # those that arrived, with their samples
    passes: list[list[Inputs]] = []  # of the calls in each pass through the model
    trained_passes: int = 0  # those that a backward followed
    has_backward: bool = False
    has_failed: bool = False
    weights: int = 0  # of the optimizers that have stepped
    updated: bool = False  # one has, or the integration says so
    masks: list[Any] = []  # attention masks; from the step's end on, each one's size and a reading of its ones
    losses: list[Any] = []  # a reading for each backward
    loss_factor: float = 1  # turns their mean into the batch's loss
    loss_is_share: bool = False  # only the sum over the update cycle is a loss
    loss_divisor: float = 1  # the loop divided the last one by this
    with_cupti: bool = False
    memory: MemorySample | None = None
    load: Load | None = None

    def first_inputs(self) -> Inputs:
        return self.passes[0][0] if self.passes else ()


class LoadCounter:
    """Works out what each step was given. A loop may fetch its batches ahead, so they wait here for their steps.

    Attributes:
        has_loader: Whether any step has fetched its batch.
        feed: Of the steps' loaders, the one that keeps the most batches ready.
        sources: Those of all its loaders.
        counts_rows: Whether, with no loader, the first axis of the model's inputs is taken for the samples.
        nodes: Those of the last step's autograd graph.
    """

    def __init__(self, first: TimeMark) -> None:
        self.has_loader, self.feed, self.nodes = False, Feed(), 0
        self.counts_rows = True
        self.sources: list[int] = []
        self._last = first
        self._queues: dict[int, deque[int | None]] = {}  # by source: the samples of each batch that is not yet used
        self._ahead: dict[int, int] = {}  # by source: how many the loop keeps so
        self._samples: int | None = None  # of the last step that had a batch
        self._rows_were_samples = False
        self._twins: dict[int, tuple[int, ...]] = {}  # by the number of inputs, as for `_measure`

    def add(self, mark: TimeMark) -> None:
        """Call it with each mark in turn. It fills in a lap's load, and its wait where there is no loader."""
        last, self._last = self._last, mark
        if not isinstance(mark, StepStats):
            if mark.activity not in ("steps", "checkpoints"):
                self._queues.clear()
            return
        passes = []
        with contextlib.suppress(TypeError):  # the shapes of a pass that is being traced are symbols
            passes = [self._measure(calls) for calls in mark.passes[: mark.trained_passes or None]]
        rows = passes[0].rows if len(passes) == 1 else None
        if mark.batches or self._queues:
            self._take_batches(mark.batches, rows)
        if self.has_loader:
            mark.wait_ns, mark.work_end = mark.wait_ns or 0, None
        elif mark.wait_ns is not None and mark.work_end is None:
            mark.wait_ns = max(0, mark.began_ns - last.host_ns)
        self.nodes = mark.next_node - last.next_node
        if not self.has_loader:
            self._samples = rows if self.counts_rows else None
        load = mark.load = passes[0].load(self._samples) if passes else Load()
        for later in passes[1:]:
            load.add(later.load(self._samples))
        load.samples, load.nodes, load.weights = self._samples, self.nodes, mark.weights

    def _measure(self, calls: list[Inputs]) -> "_Pass":
        count = sum(map(len, calls))
        measured = _measure(tuple(calls), self._twins.get(count) or (0,) * count)
        self._twins[count] = measured.twins
        return measured

    def _take_batches(self, arrived: list[tuple[Feed, int | None]], rows: int | None) -> None:
        """Count the step's samples. A loader that only this step uses is an evaluation's."""
        self.has_loader, queues = True, self._queues
        for feed, samples in arrived:
            if feed.source not in queues:
                queues[feed.source] = deque(maxlen=MOST_AHEAD)
            queues[feed.source].append(samples)
        if len(self._ahead) > _MOST_SOURCES:
            self._ahead.clear()
        self.sources = [source for source in queues if source in self.sources] or list(queues)
        if feeds := [feed.inner or feed for feed, _ in arrived if feed.source in self.sources]:
            self.feed = max(feeds, key=lambda feed: feed.prefetched) if len(feeds) > 1 else feeds[0]
        counts = {self._take_from(source, rows) for source in self.sources}
        self._samples = counts.pop() if len(counts) == 1 else None
        self._queues = {source: queues[source] for source in self.sources if queues[source]}

    def _take_from(self, source: int, rows: int | None) -> int | None:
        queue = self._queues[source]
        ahead = self._ahead.setdefault(source, len(queue) - 1)
        samples = queue.popleft()
        while len(queue) > ahead:
            more = queue.popleft()
            # If the model was given one batch, the others were skipped or sent to other ranks.
            samples = more if more is None or samples is None or more == rows else samples + more
        may_be_short = self.feed.is_stream and self._rows_were_samples
        if may_be_short and rows is not None and samples is not None:
            samples = min(rows, samples)
        self._rows_were_samples = rows == samples
        return samples


class _Pass(Struct, gc=False):
    """What one pass through the model was given. `size` and `parts` are as in `Load`."""

    size: int
    parts: list[int]
    rows: int | None
    twins: tuple[int, ...]

    def load(self, samples: int | None) -> Load:
        rows = self.rows or samples or 1
        load = Load(size=self.size, pairs=self.size * self.size // rows)
        if len(self.parts) > 1:
            load.parts = self.parts
            load.part_pairs = [one * other // rows for one, other in combinations_with_replacement(self.parts, 2)]
        return load


@functools.lru_cache(maxsize=512)
def _measure(calls: tuple[Inputs, ...], twins: tuple[int, ...]) -> _Pass:
    """Inputs that have always had one shape count once, as ids with their labels and mask do.

    `twins` gives, for each input, the position of the first such one. A source and its target only match by chance.
    """
    inputs, rows = list(chain(*calls)), shared_rows(shape for shape, _ in calls[0])
    firsts: dict[object, int] = {}
    ids, others = {}, {}
    for position, (shape, dtype) in enumerate(inputs):
        if are_ids(shape, dtype):
            ids[position] = firsts.setdefault((twins[position], shape), position)
        elif dtype.is_floating_point and (len(shape) > 2 or position == 0):  # images or sound, and no labels
            others[position] = shape.numel()
    if not ids:
        return _Pass(max(shape.numel() for shape, _ in inputs), [], rows, twins)
    sizes = [inputs[position][0].numel() for position in firsts.values()]
    parts = [sum(others.values()), *sizes] if others else sizes
    if len(parts) > _MOST_PARTS:
        parts = [*parts[: _MOST_PARTS - 1], sum(parts[_MOST_PARTS - 1 :])]
    return _Pass(sum(sizes), parts, rows, tuple(ids.get(position, twin) for position, twin in enumerate(twins)))


def are_ids(shape: torch.Size, dtype: torch.dtype) -> bool:
    return dtype in _ID_TYPES and len(shape) > 1


def shared_rows(shapes: Iterable[Any]) -> int | None:
    """The first axis, where all agree on it."""
    rows = {shape[0] for shape in shapes if shape}
    return rows.pop() if len(rows) == 1 else None
