"""What a profile holds: reduced steps and facts about the run. These types are the saved format.

Every profile that was ever saved must still decode. A new field needs a default and keeps the version, as readers
ignore fields that they do not know. Any other change, a new kind of record too, needs a new `FORMAT_VERSION` and a
tested migration. ``tests/fixtures/format1`` holds profiles of format 1; never record them again.

Times are whole nanoseconds.
"""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct, field, structs

from lightning_gpuprof.schema.collectives import DdpPass, Traffic
from lightning_gpuprof.schema.diagnosis import (
    CompileEvent,
    Idle,
    Pattern,
    StepTimeline,
    summed_patterns,
    summed_stalls,
)
from lightning_gpuprof.schema.memory import GpuMemory, Peak

FORMAT_VERSION = 2
PASSES = ("forward", "backward", "recompute")
PHASES = ("data", "transfer", *PASSES, "optimizer", "communication", "other", "unattributed")
ACTIVITIES = ("steps", "data", "evaluation", "checkpoints", "compilation", "profiler", "other")  # of a run's wall time
WARM_UP_STEPS = 10
MOST_REPEATS, MOST_RANKS = 4096, 65536  # of an estimate's step, and of its job

_STEP_TOTALS = (
    "samples",
    "tokens",
    "fetched_batches",
    "wall_ns",
    "busy_ns",
    "exposed_communication_ns",
    "worker_ns",
    "worker_batches",
)

_V = TypeVar("_V")


class Work(Struct, omit_defaults=True, gc=False):
    """The cost of some operators, such as those of one layer in one phase. Every field can be summed."""

    flops: int = 0
    time_ns: int = 0
    counted_ns: int = 0  # the part of `time_ns` in operators with FLOPs
    kernels: int = 0
    moved_bytes: int = 0  # inputs and outputs of the operators with FLOPs
    input_grad_flops: int = 0
    weight_grad_flops: int = 0
    net_bytes: int = 0  # device memory allocated minus freed
    uncounted: int = 0  # calls whose work has no formula
    unknown: int = 0  # calls recorded without what their formula needs, and kernels whose operator is not known
    dtype_flops: dict[str, int] = field(default_factory=dict)
    bound_ns: dict[str, int] | None = None  # of a prediction: `time_ns` by what bounds each kernel
    skipped_flops: dict[str, int] = field(default_factory=dict)  # by dtype: what causal or windowed kernels leave out
    upper_bounds: int = 0  # calls counted whole, though offsets may leave some of their work out
    attention_flops: int = 0  # the executed FLOPs that grow with the square of a sequence's length
    block_masked_flops: int = 0  # the part of `flops` in flex attention, whose block mask may skip any share of it

    def add(self, other: "Work") -> None:
        self.time_ns += other.time_ns
        self.kernels += other.kernels
        self.net_bytes += other.net_bytes
        self.uncounted += other.uncounted
        self.unknown += other.unknown
        self.counted_ns += other.counted_ns
        if other.bound_ns is not None:
            self.bound_ns = self.bound_ns or {}
            _merge(self.bound_ns, other.bound_ns, int.__add__)
        if other.flops:
            self.flops += other.flops
            self.moved_bytes += other.moved_bytes
            self.input_grad_flops += other.input_grad_flops
            self.weight_grad_flops += other.weight_grad_flops
            self.upper_bounds += other.upper_bounds
            self.attention_flops += other.attention_flops
            self.block_masked_flops += other.block_masked_flops
            for dtype, flops in other.dtype_flops.items():
                self.dtype_flops[dtype] = self.dtype_flops.get(dtype, 0) + flops
            if other.skipped_flops:
                _merge(self.skipped_flops, other.skipped_flops, int.__add__)


def total(works: Iterable[Work]) -> Work:
    """The sum of these, as a new `Work`."""
    result = Work()
    for work in works:
        result.add(work)
    return result


WorkTable = dict[str, dict[str, Work]]  # phase -> row -> work


def add_work(table: WorkTable, phase: str, row: str, work: Work) -> None:
    """Add work to a row of the table, which never keeps the object itself."""
    rows = table.setdefault(phase, {})
    if row not in rows:
        rows[row] = Work()
    rows[row].add(work)


def add_table(table: WorkTable, other: WorkTable) -> None:
    for phase, rows in other.items():
        sums = table.setdefault(phase, {}) if rows else {}
        for row, work in rows.items():
            (sums.get(row) or sums.setdefault(row, Work())).add(work)


class Copies(Struct, omit_defaults=True):
    """Device copies of one direction, or memsets."""

    count: int = 0
    time_ns: int = 0
    bytes: int = 0
    pageable: int = 0  # how many used pageable host memory
    overlapped_ns: int = 0  # the time hidden behind kernels
    maybe_pageable: int = 0  # how many do not tell whether their host memory was pinned

    def plus(self, other: "Copies") -> "Copies":
        return Copies(*(getattr(self, name) + getattr(other, name) for name in self.__struct_fields__))


class Load(Struct, omit_defaults=True, gc=False):
    """The size of some steps' batches, by measures that cost next to nothing, for setting steps against each other.

    A field is None if it is unknown for any of the steps.
    """

    samples: int | None = None
    size: int | None = None  # the ids in the model's inputs, or else the elements of its largest input
    pairs: int | None = None  # the pairs of positions within a sample, which attention grows with
    parts: list[int] | None = None  # the size of each input, where ids come beside others of another shape
    part_pairs: list[int] | None = None  # as `pairs`, within each part and between each two
    masked: int = 0  # the positions under an attention mask
    padding: int = 0  # those of them that it hides
    nodes: int = 0  # the nodes of the autograd graph
    weights: int = 0  # the weights that the optimizers updated

    def add(self, other: "Load") -> None:
        self.samples = None if self.samples is None or other.samples is None else self.samples + other.samples
        self.size = None if self.size is None or other.size is None else self.size + other.size
        self.pairs = None if self.pairs is None or other.pairs is None else self.pairs + other.pairs
        self.parts, self.part_pairs = _added(self.parts, other.parts), _added(self.part_pairs, other.part_pairs)
        self.masked += other.masked
        self.padding += other.padding
        self.nodes += other.nodes
        self.weights += other.weights


def _added(ours: list[int] | None, theirs: list[int] | None) -> list[int] | None:
    if ours is None or theirs is None or len(ours) != len(theirs):
        return None
    return [one + other for one, other in zip(ours, theirs, strict=True)]


class Step(Struct, tag="step", tag_field="record", omit_defaults=True):
    """One recorded step, reduced to its figures, or the sum of several."""

    step: int
    timed: bool = True  # False where the timer returned nothing for it
    updates: int = 0  # optimizer steps
    lost_kernels: int = 0  # launches whose kernel is not in the trace
    # Where an unknown number of kernels is missing: "replay" of a CUDA graph, or "end" of the step.
    losses: list[str] = field(default_factory=list)
    samples: int | None = None
    tokens: int | None = None  # the ids given to the token embedding, padding included
    input_shapes: list[list[int]] = field(default_factory=list)
    load: Load | None = None  # not kept in a sum
    fetched_batches: int | None = None  # where one step fetches the batches of several
    wall_ns: int | None = None  # on the host
    elapsed_ns: int | None = None  # until the device had done the step's work too; not kept in a sum
    phase_wall_ns: dict[str, int] = field(default_factory=dict)  # only phases that the source can mark
    layers: WorkTable = field(default_factory=dict)  # each layer's own work, without its children's
    layer_calls: dict[str, int] = field(default_factory=dict)  # in order of first call
    ranges: WorkTable = field(default_factory=dict)
    range_calls: dict[str, int] = field(default_factory=dict)
    operators: WorkTable = field(default_factory=dict)
    kernels: WorkTable = field(default_factory=dict)
    uncounted_ns: dict[str, int] = field(default_factory=dict)  # by name, the time of work that has no formula
    compiled: list[str] = field(default_factory=list)  # layers that hold a compiled region with no layer detail
    fused: WorkTable = field(default_factory=dict)  # kernels that serve several layers, by those layers' joined names
    unsplit_replays: list[str] = field(default_factory=list)  # layers that hold the whole of a CUDA graph
    copies: dict[str, Copies] = field(default_factory=dict)
    busy_ns: int | None = None  # time in which the device ran anything
    exposed_communication_ns: int | None = None  # communication that no compute hid
    worker_ns: int | None = None  # what DataLoader workers spent on the batches that arrived
    worker_batches: int | None = None
    workers: int = 0
    saved_bytes: dict[str, int] | None = None  # by layer; in a sum, those of the largest step
    peak_bytes: dict[str, int] = field(default_factory=dict)  # by phase; in a sum, the largest
    reserved_bytes: int | None = None  # the most that the caching allocator held; in a sum, the largest
    peak: Peak | None = None  # only of a step that went higher than those before it; in a sum, the highest
    gpus: list[GpuMemory] = field(default_factory=list)  # if there are several; in a sum, the largest figures of each
    stalls: list[Idle] = field(default_factory=list)  # with `busy_ns`, they add up to `elapsed_ns`
    # Where a trace's only step holds many updates: the same, for each of them. Not kept in a sum.
    stalls_by_update: list[list[Idle]] = field(default_factory=list)
    timeline: StepTimeline | None = None  # not kept in a sum
    patterns: list[Pattern] = field(default_factory=list)
    compile_events: list[CompileEvent] = field(default_factory=list)  # of the run so far
    update_source: str | None = None  # the user's line that steps the optimizer
    optimizers: list[str] = field(default_factory=list)  # the classes of those that stepped, where they are known
    ddp: str | None = None  # "dynamic" or "static" where DistributedDataParallel ran, by its kind of graph
    ddp_passes: list[DdpPass] = field(default_factory=list)  # not kept in a sum
    collectives: dict[str, Traffic] = field(default_factory=dict)  # by name
    paused_ns: int = 0  # in long gaps that the program makes between kernels, or operators; not kept in a sum
    ranks_per_batch: int | None = 1  # those that work on the same batch; None if several may, and it is unknown
    repeats: Annotated[int, Meta(ge=1, le=MOST_REPEATS)] = 1  # an estimate's stands for so many equal steps in a row

    def add(self, other: "Step") -> None:
        """Add another step to this sum. The comments on the fields say which are not simply summed."""
        self.updates += other.updates
        self.lost_kernels += other.lost_kernels
        self.losses = sorted({*self.losses, *other.losses})
        self.gpus = _fullest(self.gpus + other.gpus)
        self.workers = max(self.workers, other.workers)
        self.input_shapes = self.input_shapes or other.input_shapes
        for name in _STEP_TOTALS:
            if (value := getattr(other, name)) is not None:
                setattr(self, name, (getattr(self, name) or 0) + value)
        for name in ("phase_wall_ns", "layer_calls", "range_calls", "uncounted_ns"):
            _merge(getattr(self, name), getattr(other, name), int.__add__)
        for name in ("layers", "ranges", "operators", "kernels", "fused"):
            add_table(getattr(self, name), getattr(other, name))
        self.compiled = list(dict.fromkeys(self.compiled + other.compiled))
        self.unsplit_replays = list(dict.fromkeys(self.unsplit_replays + other.unsplit_replays))
        self.stalls = summed_stalls(self.stalls + other.stalls)
        self.patterns = summed_patterns(self.patterns + other.patterns)
        self.compile_events = other.compile_events or self.compile_events
        self.update_source = self.update_source or other.update_source
        self.optimizers = sorted({*self.optimizers, *other.optimizers})
        self.ddp = self.ddp or other.ddp
        _merge(self.copies, other.copies, Copies.plus)
        _merge(self.collectives, other.collectives, Traffic.plus)
        if self.ranks_per_batch is not None:
            self.ranks_per_batch = other.ranks_per_batch and max(self.ranks_per_batch, other.ranks_per_batch)
        _merge(self.peak_bytes, other.peak_bytes, max)
        if other.reserved_bytes is not None:
            self.reserved_bytes = max(self.reserved_bytes or 0, other.reserved_bytes)
        if other.peak and (not self.peak or other.peak.moment.total_bytes > self.peak.moment.total_bytes):
            self.peak = other.peak
        if other.saved_bytes is not None and sum(other.saved_bytes.values()) >= sum((self.saved_bytes or {}).values()):
            self.saved_bytes = other.saved_bytes


class Header(Struct, tag="header", tag_field="record"):
    """The first record of a rank's file."""

    format_version: int
    name: str
    timer: str
    stage: str = "fit"
    rank: int = 0
    world_size: int = 1
    run: str = ""  # the same on all ranks of a run, and unique to it
    created_ns: int = 0
    device: str | None = None
    gpu: bool = False
    precision: str | None = None
    peak_tflops: float | None = None
    depth: int | None = None
    versions: dict[str, str] = field(default_factory=dict)
    # The peaks that a prediction was made with. Its GPU may be one that the device table lacks.
    peak_flops_per_s: dict[str, float] | None = None
    peak_bytes_per_s: float | None = None
    gpu_count: int = 1  # of those that hold a part of this rank's model
    trainer: str | None = None  # "lightning" or "transformers", whose terms advice can then use
    # Of a prediction:
    nodes: int | None = None
    step_time_range_s: tuple[float, float] | None = None  # on fast and on slow links, where their rate is a guess

    def __post_init__(self) -> None:
        self.name = encodable(self.name)


class Layer(Struct, omit_defaults=True):
    """A module's own parameters. One that several modules share counts in the first."""

    type: str
    params: int = 0
    trainable_params: int = 0
    param_bytes: int | None = 0  # None where a weight does not show its size
    grad_bytes: int = 0
    optimizer_bytes: int | None = 0  # None where it cannot be sized, or told from other layers'
    trainable: dict[str, str] = field(default_factory=dict)  # attribute -> the full name under which it counts
    updates_statistics: bool = False  # a normalisation layer in training mode with running statistics
    buffer_bytes: int | None = None  # None where it was not measured
    unoptimized_params: int = 0  # those that got a gradient, but belong to no optimizer
    # Of its first recorded call:
    input_shapes: list[list[int]] = field(default_factory=list)
    input_dtype: str | None = None
    source: str | None = None  # the user's line that made the call
    definition: str | None = None  # the first line of its ``forward``, if that is the user's
    library: str = ""  # the package that has its ``forward``, if that is not the user's
    supports_sdpa: bool | None = None  # of a Hugging Face model: whether its attention can be switched to torch's


class Model(Struct, tag="model", tag_field="record"):
    """The modules, in the order of ``named_modules()``. Written again when it changes."""

    layers: dict[str, Layer]
    measured: bool = True  # False where only names and types are known


class Cycle(Struct, tag="cycle", tag_field="record", omit_defaults=True, gc=False):
    """Unprofiled steps that make up whole updates, from which the step time comes.

    Steps that lived off batches which had piled up are left out. Later in a run, one record holds several cycles.
    """

    first_step: int
    steps: int
    time_ns: int
    data_wait_ns: int | None = None  # the part of `time_ns` spent waiting for batches
    updates: int = 1  # 0 before the run's first, when each step is a cycle
    warmth: int = WARM_UP_STEPS  # the steps of the run before it, up to that many; 1 right after a pause
    with_cupti: bool = False  # CUPTI was attached
    load: Load | None = None  # None in format 1, where each step is like the recorded ones

    def add(self, other: "Cycle") -> None:
        self.steps += other.steps
        self.time_ns += other.time_ns
        self.updates += other.updates
        self.warmth = min(self.warmth, other.warmth)
        self.with_cupti |= other.with_cupti
        own_wait, other_wait = self.data_wait_ns, other.data_wait_ns
        self.data_wait_ns = None if own_wait is None or other_wait is None else own_wait + other_wait
        if self.load is not None and other.load is not None:
            self.load.add(other.load)


class MemorySample(Struct, omit_defaults=True, gc=False):
    """The memory in use as a step ends. It is taken now and then, after an update if the run has them."""

    step: int
    host_bytes: int | None = None  # the resident memory of this process, without mapped files
    device_bytes: int | None = None  # what is allocated
    peak_bytes: int | None = None  # the allocator's highest level in the run so far


class Period(Struct, tag="period", tag_field="record", omit_defaults=True, gc=False):
    """Consecutive steps, with all that ran since the period before. A run's periods cover its wall time once.

    Each of the first 500 steps has its own, and later ones grow with the run. The last may hold no step.
    """

    first_step: int
    steps: int = 0
    # By activity. A step that was recorded, compiled or broke lies whole under "profiler", "compilation" or "other",
    spent_ns: dict[str, int] = field(default_factory=dict)
    unusual_steps: dict[str, int] | None = None  # and is counted here under the same key
    loss: float | None = None  # the mean of the finite ones
    losses: int = 0  # the steps in that mean
    loss_divisor: int = 1  # the loop divided each by this just before backward, perhaps for accumulation
    not_finite_step: int | None = None  # the first whose loss was NaN or infinite
    memory: MemorySample | None = None  # the latest


class BetweenSteps(Struct, tag="interlude", tag_field="record", omit_defaults=True):
    """The host's work and synchronisations between a recorded step and the next, apart from fetches and saves."""

    step: int
    work: list[Idle] = field(default_factory=list)


class Slowdown(Struct, gc=False):
    """The median step without its wait for data, just before the first window and with CUPTI attached after it."""

    before_ns: int
    after_ns: int


CUPTI_IN_STEP_TIME = "cupti-in-step-time"  # the id of a note that comparisons act on
CUPTI_REMEDY = "With TEARDOWN_CUPTI=1 it is detached after the last window, unless the job has CUDA graphs."


class Note(Struct, tag="note", tag_field="record", frozen=True):
    """Something that the reader of the numbers must know."""

    id: str
    message: str

    def __post_init__(self) -> None:
        structs.force_setattr(self, "message", encodable(self.message))


class Progress(Struct, tag="progress", tag_field="record"):
    """The state of the run. It is written whenever it changes, so the last one is right however the process ends."""

    partial: bool  # not all of the selected steps were recorded
    steps_per_update: float | None = None  # as configured, where the loop tells
    cycle: int = 0  # the steps of an early update cycle; 0 until there was one
    is_running: bool = False  # the run had not ended
    has_loader: bool = True  # False where the wait for data is all the time between two steps
    workers: int = 0  # of the DataLoader
    prefetched: int = 0  # the most batches that they keep ready
    streams: bool = False  # its dataset is an iterable, which each worker reads from its start
    slowdown: Slowdown | None = None  # only one that CUPTI explains


Record = Header | Model | Step | BetweenSteps | Cycle | Period | Note | Progress


def encodable(text: str) -> str:
    """The text with NUL and lone surrogates written as escapes.

    Profilers end a name at NUL. Python keeps a file name that is not UTF-8 in surrogates, and JSON cannot carry them.
    """
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def _fullest(gpus: list[GpuMemory]) -> list[GpuMemory]:
    """Each GPU once, with its highest peak, the capacity then, and the most that was reserved."""
    by_index: dict[int, GpuMemory] = {}
    for gpu in sorted(gpus, key=lambda gpu: (gpu.index, gpu.peak_bytes)):
        lower = by_index.get(gpu.index, gpu)
        reserved = max(gpu.reserved_bytes or 0, lower.reserved_bytes or 0)
        by_index[gpu.index] = structs.replace(gpu, reserved_bytes=reserved or None)
    return list(by_index.values())


def _merge(into: dict[str, _V], other: dict[str, _V], combine: Callable[[_V, _V], Any]) -> None:
    for key, value in other.items():
        into[key] = combine(into[key], value) if key in into else value
