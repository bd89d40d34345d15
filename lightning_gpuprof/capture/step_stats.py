"""What is noted of every step, recorded or not, and how its samples and the size of its inputs follow from that.

Python that runs once a step finds the processor's caches cold, and is several times slower for it. So during a step
the observer only fills in a `StepStats`. The history hands these to a `LoadCounter` later, many at a time.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import chain, combinations_with_replacement
from typing import Any

import torch
from msgspec import Struct
from torch import nn

from lightning_gpuprof.schema.records import Load, MemorySample, Note
from lightning_gpuprof.torch_internals.loaders import MOST_AHEAD, Feed
from lightning_gpuprof.torch_internals.module_parts import all_modules

SEQUENCE_LAYERS = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)  # these know which axis holds the batch
_MOST_SOURCES = 64
_MOST_PARTS = 3
_ID_TYPES = (torch.int64, torch.int32)
_NO_SAMPLES = Note(
    "no-samples",
    "Samples a second are unknown: neither a DataLoader's batch size nor the shapes of the model's inputs tell how "
    "many samples a step has.",
)

Inputs = tuple[tuple[torch.Size, torch.dtype], ...]  # of the tensors that one call of a model is given


class TimeMark(Struct, gc=False):
    """The moment at which a stretch of one activity ends, with the counters as they stood then."""

    activity: str = "steps"  # one of `records.ACTIVITIES`
    host_ns: int = 0
    timestamp: Any = None  # on the device's clock, where it has one
    compilations: int = 0  # so far in the process
    next_node: int = 0  # the sequence number that autograd's next node will get
    loader_start_ns: int = 0  # spent on starting a loader's workers, which counts as the next step's wait for data


class StepStats(TimeMark, gc=False):
    """What the observer saw of one step, and the moment at which it ended.

    A step lasts for all the time in the activity "steps" since the last step ended. A pass is the calls of the model
    between two fetches or two runs of backward.
    """

    step: int = 0
    counts_as: str = "steps"  # "profiler" for a step that was recorded, and "other" for one that broke
    began_ns: int = 0
    wait_ns: int | None = 0  # for batches; None where it was not seen
    work_end: Any = None  # without a loader: the timestamp after the last backward or update, where the wait begins
    batches: list[tuple[Feed, int | None]] = []  # those that arrived, each with its number of samples
    has_guessed_samples: bool = False  # no sampler told those numbers, so they come from the batches' shapes
    sequences: int = 0  # the batch size of the first of the `SEQUENCE_LAYERS`, in a step whose layers were all seen
    passes: list[list[Inputs]] = []  # for each pass, the inputs of its first few calls
    trained_passes: int = 0  # how many of them a backward followed
    has_backward: bool = False
    has_failed: bool = False
    weights: int = 0  # the number of weights in the optimizers that have stepped
    updated: bool = False  # an optimizer has stepped, or the integration says so
    masks: list[Any] = []  # attention masks; once the step has ended, each one's size and a reading of its ones
    losses: list[Any] = []  # a reading for each backward
    loss_factor: float = 1  # turns their mean into the batch's loss
    loss_is_share: bool = False  # only the sum over the update cycle is a loss
    loss_divisor: float = 1  # the loop divided the last loss by this
    with_cupti: bool = False
    memory: MemorySample | None = None
    load: Load | None = None  # filled in by `LoadCounter`

    def first_inputs(self) -> Inputs:
        """The inputs of the step's first call of a model."""
        return self.passes[0][0] if self.passes else ()


class LoadCounter:
    """Works out each step's `Load`: its samples, the size of its inputs, and its autograd nodes.

    The samples are those that the loader's sampler put into the batch. Without a sampler they are read from shapes:
    from the first axis, unless one of the `SEQUENCE_LAYERS` shows that the model takes its sequences first.

    Attributes:
        has_loader: Whether any step has fetched its batch from a loader.
        feed: The one among the steps' loaders that keeps the most batches ready.
        sources: The ids of the datasets of all the steps' loaders.
        counts_rows: Whether the samples may be read from the model's inputs where there is no loader.
        nodes: How many autograd nodes the last step made.
    """

    def __init__(self, first: TimeMark) -> None:
        self.has_loader, self.feed, self.nodes = False, Feed(), 0
        self.counts_rows = True
        self.sources: list[int] = []
        self._last = first
        self._batch_axis: int | None = 0  # of the model's first input; None while it is in doubt
        # A loop may fetch its batches ahead, so their samples wait here for their steps. Both go by source.
        self._queues: dict[int, deque[int | None]] = {}
        self._kept_ahead: dict[int, int] = {}
        self._samples: int | None = None  # of the last step that had a batch
        self._loader_is_guessed = self._rows_were_samples = False
        self._steps = self._steps_without_samples = 0
        self._shape_groups: dict[int, tuple[int, ...]] = {}  # by the number of inputs; see `_group_ids`

    def look_at(self, model: nn.Module) -> None:
        """Doubt the first axis if the model has sequence-first layers. Once compiled, their calls cannot be seen."""
        layers = (layer for layer in all_modules(model) if isinstance(layer, SEQUENCE_LAYERS))
        if any(not getattr(layer, "batch_first", True) for layer in layers):
            self._batch_axis = None

    def notes(self) -> list[Note]:
        """The reason why the run has no rate of samples, if it has none."""
        return [_NO_SAMPLES] if 2 * self._steps_without_samples > self._steps else []

    def add(self, mark: TimeMark) -> None:
        """Take the run's next mark. For a step, fill in its load, and its wait for data where there is no loader."""
        last, self._last = self._last, mark
        if not isinstance(mark, StepStats):
            if mark.activity not in ("steps", "checkpoints"):  # what was fetched ahead has gone into that activity
                self._queues.clear()
            return
        stats, passes = mark, []
        with contextlib.suppress(TypeError):  # the shapes of a pass that is being traced are symbols
            if stats.sequences and stats.passes:
                self._find_batch_axis(stats.first_inputs()[0][0], stats.sequences)
            passes = [self._measure(calls) for calls in stats.passes[: stats.trained_passes or None]]
        samples = self._count_samples(stats, passes[0] if len(passes) == 1 else None)
        if self.has_loader:
            stats.wait_ns, stats.work_end = stats.wait_ns or 0, None
        elif stats.wait_ns is not None and stats.work_end is None:
            stats.wait_ns = max(0, stats.began_ns - last.host_ns)
        self.nodes = stats.next_node - last.next_node
        load = stats.load = passes[0].load(samples) if passes else Load()
        for later in passes[1:]:
            load.add(later.load(samples))
        load.samples, load.nodes, load.weights = samples, self.nodes, stats.weights
        if passes:
            self._steps += 1
            self._steps_without_samples += samples is None

    def _find_batch_axis(self, shape: torch.Size, sequences: int) -> None:
        """Compare the shape of the model's first input with the number of sequences that a layer ran on."""
        matching = [axis for axis, size in enumerate(shape[:2]) if size == sequences]
        if len(matching) == 1:
            self._batch_axis = matching[0]
        elif not matching:  # the model may cut each sample into several sequences
            self._batch_axis = 0 if shape and shape[0] and sequences % shape[0] == 0 else None

    def _measure(self, calls: list[Inputs]) -> "_PassSize":
        count = sum(map(len, calls))
        size = _size_of_pass(tuple(calls), self._shape_groups.get(count) or (0,) * count, self._batch_axis)
        self._shape_groups[count] = size.shape_groups
        return size

    def _count_samples(self, stats: StepStats, only_pass: "_PassSize | None") -> int | None:
        if stats.batches:
            self._loader_is_guessed = stats.has_guessed_samples
        if stats.batches or self._queues:
            self._take_batches(stats.batches, only_pass.rows if only_pass else None)
        if self.has_loader and (self._batch_axis == 0 or not self._loader_is_guessed):
            return self._samples
        return only_pass.rows if only_pass and only_pass.rows_are_samples and self.counts_rows else None

    def _take_batches(self, arrived: list[tuple[Feed, int | None]], rows: int | None) -> None:
        """Queue the batches that have arrived, and take the step's own. Several loaders must agree on its samples."""
        self.has_loader, queues = True, self._queues
        for feed, samples in arrived:
            if feed.source not in queues:
                queues[feed.source] = deque(maxlen=MOST_AHEAD)
            queues[feed.source].append(samples)
        if len(self._kept_ahead) > _MOST_SOURCES:
            self._kept_ahead.clear()
        # A loader that joins the usual ones for a single step is an evaluation's.
        self.sources = [source for source in queues if source in self.sources] or list(queues)
        if feeds := [feed.inner or feed for feed, _ in arrived if feed.source in self.sources]:
            self.feed = max(feeds, key=lambda feed: feed.prefetched) if len(feeds) > 1 else feeds[0]
        counts = {self._cut_if_short(self._take_from(source, rows), rows) for source in self.sources}
        self._samples = counts.pop() if len(counts) == 1 else None
        self._queues = {source: queues[source] for source in self.sources if queues[source]}

    def _take_from(self, source: int, rows: int | None) -> int | None:
        """The samples of one loader's waiting batches, but for as many as the loop kept ahead in its first step."""
        queue = self._queues[source]
        kept_ahead = self._kept_ahead.setdefault(source, len(queue) - 1)
        samples = queue.popleft()
        while len(queue) > kept_ahead:
            following = queue.popleft()
            if samples is None or following is None:
                samples = following
            elif following == rows:  # the model got this one alone: the others were skipped, or sent to other ranks
                samples = rows
            else:
                samples += following
        return samples

    def _cut_if_short(self, samples: int | None, rows: int | None) -> int | None:
        """An IterableDataset's last batch may be shorter than was asked for, which only the model's input shows."""
        if self.feed.is_stream and self._rows_were_samples and rows is not None and samples is not None:
            samples = min(rows, samples)
        self._rows_were_samples = rows == samples
        return samples


class _PassSize(Struct, gc=False):
    """What one pass through the model was given. `size` and `parts` are as in `Load`."""

    size: int
    parts: list[int]
    rows: int | None  # the length of the inputs' batch axis
    rows_are_samples: bool  # nothing casts doubt on that axis
    shape_groups: tuple[int, ...]

    def load(self, samples: int | None) -> Load:
        rows = self.rows or samples or 1
        load = Load(size=self.size, pairs=self.size * self.size // rows)
        if len(self.parts) > 1:
            load.parts = self.parts
            load.part_pairs = [one * other // rows for one, other in combinations_with_replacement(self.parts, 2)]
        return load


@functools.lru_cache(maxsize=512)
def _size_of_pass(calls: tuple[Inputs, ...], shape_groups: tuple[int, ...], batch_axis: int | None) -> _PassSize:
    """A pass is measured by its ids, or else by its largest input."""
    inputs = tuple(chain(*calls))
    rows, rows_are_samples = _rows_of([shape for shape, _ in calls[0]], batch_axis)
    shape_groups, id_sizes = _group_ids(inputs, shape_groups)
    if not id_sizes:
        return _PassSize(max(shape.numel() for shape, _ in inputs), [], rows, rows_are_samples, shape_groups)
    media_sizes = [  # images or sound beside the ids, and no labels
        shape.numel()
        for position, (shape, dtype) in enumerate(inputs)
        if dtype.is_floating_point and (len(shape) > 2 or position == 0)
    ]
    parts = [sum(media_sizes), *id_sizes] if media_sizes else id_sizes
    if len(parts) > _MOST_PARTS:
        parts = [*parts[: _MOST_PARTS - 1], sum(parts[_MOST_PARTS - 1 :])]
    return _PassSize(sum(id_sizes), parts, rows, rows_are_samples, shape_groups)


def _rows_of(shapes: list[torch.Size], batch_axis: int | None) -> tuple[int | None, bool]:
    """The length of the batch axis of a call's inputs, and whether it can be taken for the samples."""
    first = shapes[0]
    if batch_axis == 1:
        return first[1] if len(first) > 1 else None, True
    if batch_axis is None:
        return shared_rows(shapes), len(first) > 1 and first[0] == first[1]
    return shared_rows(shapes), samples_by_shape(shapes) is not None


def _group_ids(inputs: Inputs, groups: tuple[int, ...]) -> tuple[tuple[int, ...], list[int]]:
    """Group the inputs of ids that have had one shape in every pass so far, and give each group's size.

    Ids, their labels and their mask so count once. A source and its target count apart as soon as their lengths have
    differed. A group is named by the position of its first input, and `groups` has the one of each input until now.
    """
    new_groups = list(groups)
    first_positions: dict[tuple[int, torch.Size], int] = {}
    for position, (shape, dtype) in enumerate(inputs):
        if are_ids(shape, dtype):
            new_groups[position] = first_positions.setdefault((groups[position], shape), position)
    return tuple(new_groups), [shape.numel() for _, shape in first_positions]


def are_ids(shape: torch.Size, dtype: torch.dtype) -> bool:
    """Whether a tensor looks like a batch of sequences of token ids."""
    return dtype in _ID_TYPES and len(shape) > 1


def shared_rows(shapes: Iterable[Any]) -> int | None:
    """The length of the first axis, where all these shapes agree on it."""
    rows = {shape[0] for shape in shapes if shape}
    return rows.pop() if len(rows) == 1 else None


def samples_by_shape(shapes: Sequence[torch.Size]) -> int | None:
    """`shared_rows`, unless the tensors may be images with no batch axis, whose first axis holds their channels."""
    rows = shared_rows(shapes)
    if rows not in (1, 3):
        return rows
    images = sum(len(shape) == 3 for shape in shapes)
    may_be_channels = len(shapes[0]) == 3 and (rows == 3 or images > 1)  # a single grey image is one sample anyway
    return None if may_be_channels else rows


def sequences_in(layer: nn.Module, given: Any) -> int:
    """The batch size of the first argument of one of the `SEQUENCE_LAYERS`; 0 if it cannot be told."""
    if isinstance(given, nn.utils.rnn.PackedSequence):
        return int(given.batch_sizes[0])
    if not isinstance(given, torch.Tensor) or given.is_nested:
        return 0
    if given.dim() < (2 if isinstance(layer, nn.RNNCellBase) else 3):  # torch takes it for one sample
        return 1
    size = given.shape[0 if getattr(layer, "batch_first", True) else 1]
    return size if type(size) is int else 0  # it is a symbol while the model is being traced
