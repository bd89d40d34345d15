"""The summary: what ``to_dict()`` returns and what every report reads. ``docs/reference.md`` explains each field.

Calls, and a `Cost`'s FLOPs, times, kernels and bytes, are totals over the recorded steps. Sizes of memory are those of
the largest step. None means unknown.
"""

from typing import NamedTuple

from msgspec import Struct, field

from lightning_gpuprof.schema.memory import GpuMemory, LiveTensor, Moment, Saving

# The costs in a layer's row: the three passes, and all else that ran under its name.
LAYER_COSTS = ("forward", "backward", "recompute", "other")

_NOTABLY_HIGHER = 1.05


class LayerSize(NamedTuple):
    """One of the sizes that each layer has. Totals, roll-ups, comparisons and reports all follow `LAYER_SIZES`.

    A new size needs a row there, a field in `records.Layer`, one in `LayerRow` (and in `Memory` for its total), and the
    capture that fills it.
    """

    key: str  # the field of a summary's layer row
    label: str  # as a heading
    unit: str  # "B", or "" for a count
    compared: bool = True  # whether a comparison has it for each layer
    of_module: bool = True  # saved with the module in `records.Layer`; else with each step, by layer


LAYER_SIZES = (
    LayerSize("saved_bytes", "Saved for backward", "B", of_module=False),
    LayerSize("trainable_params", "Trainable parameters", ""),
    LayerSize("param_bytes", "Parameters", "B", compared=False),
    LayerSize("grad_bytes", "Gradients", "B"),
    LayerSize("optimizer_bytes", "Optimizer state", "B"),
    LayerSize("buffer_bytes", "Buffers", "B", compared=False),
)


class Cost(Struct, gc=False):
    """The FLOPs and the time of one row of a table."""

    flops: int | None = None
    time_s: float | None = None
    flops_per_s: float | None = None
    counted_time_s: float | None = None
    kernels: int | None = None
    complete: bool = True  # False: some work has no formula, so `flops` and its rates are lower bounds
    peak_share: float | None = None
    moved_bytes: int | None = None
    net_bytes: int | None = None
    bound: str | None = None  # of a prediction: what most of its time waits for
    executed_flops: int | None = None  # `flops` less what causal or windowed attention skips


class PhaseCost(Cost, gc=False):
    wall_s: float | None = None
    time_per_step_s: float | None = None  # updates weighted by how often they really happen
    flops_per_step: float | None = None  # the optimizer's, weighted likewise
    time_range_s: tuple[float, float] | None = None  # the fastest and the slowest step
    peak_bytes: int | None = None
    dtype_flops: dict[str, int] = field(default_factory=dict)  # `executed_flops` by dtype; empty if that is unknown


class LayerRow(Struct, gc=False):
    """A module's own figures, without its children's. `LAYER_COSTS` and `LAYER_SIZES` list them."""

    name: str
    type: str | None
    calls: int
    forward: Cost
    backward: Cost
    recompute: Cost
    other: Cost
    saved_bytes: int | None
    trainable_params: int | None
    param_bytes: int | None
    grad_bytes: int | None
    optimizer_bytes: int | None
    buffer_bytes: int | None = None
    dtype: str | None = None  # of most of its forward FLOPs, or else of its input
    input_shapes: list[list[int]] = field(default_factory=list)


class RangeRow(Struct):
    name: str
    calls: int
    forward: Cost
    backward: Cost
    recompute: Cost
    other: Cost  # every phase that is no pass


class NamedCost(Struct):
    """A row of the table of operators, or of kernels."""

    name: str
    phase: str
    cost: Cost


class Memory(Struct):
    saved_bytes: int | None
    param_bytes: int | None
    grad_bytes: int | None
    optimizer_bytes: int | None
    peak_bytes: int | None
    buffer_bytes: int | None = None
    reserved_bytes: int | None = None
    capacity_bytes: int | None = None
    at_peak: Moment | None = None
    largest: list[LiveTensor] = field(default_factory=list)
    timeline: list[Moment] = field(default_factory=list)
    savings: list[Saving] = field(default_factory=list)
    fits: bool | None = None
    gpus: list[GpuMemory] = field(default_factory=list)  # if there are several; the other figures are of all together
    run_peak_bytes: int | None = None  # the allocator's highest level in the whole run

    @property
    def highest_bytes(self) -> int | None:
        """The higher of the two peaks. Only the recorded one has CUDA graphs' pools."""
        return max((peak for peak in (self.peak_bytes, self.run_peak_bytes) if peak is not None), default=None)

    @property
    def peaks_outside_recording(self) -> bool:
        """Whether the run needed notably more than its recorded steps did."""
        return (self.run_peak_bytes or 0) > _NOTABLY_HIGHER * (self.peak_bytes or 0)


class Fused(Struct):
    """Compiled kernels that serve several layers. Their time is in the row of those layers' common ancestor."""

    layers: list[str]
    phase: str
    time_s: float | None


class Uncounted(Struct):
    """Work that may hold matmuls, but has no FLOP formula."""

    op: str
    time_s: float | None


class Finding(Struct):
    id: str
    message: str
    level: str = "advice"  # "advice" about the model, or a "note" on how to read the figures
    layer: str | None = None  # the one that it is most about
    source: str | None = None  # ``file:line`` in the user's code
    saves_s: float | None = None  # about this much of one step


class Stall(Struct):
    """The GPU's idle time that has one cause and place."""

    cause: str
    idle_s: float
    count: int  # gaps; for the cause "sync", synchronisations
    layer: str | None
    source: str | None
    between: tuple[str, str] | None = None  # the work before and after a long gap


class Interval(Struct):
    name: str
    start_s: float
    duration_s: float
    idle_s: float = 0.0  # in gaps too short to be listed


class Gap(Struct):
    cause: str
    start_s: float
    duration_s: float
    layer: str | None
    source: str | None
    between: tuple[str, str] | None = None


class Timeline(Struct):
    """One recorded step. `device` and `gaps` together cover it once."""

    step: int
    duration_s: float
    host: list[Interval]
    device: list[Interval]
    gaps: list[Gap]


class CopyRow(Struct):
    direction: str
    count: int
    time_s: float
    bytes: int | None
    pageable: int | None
    overlapped_s: float


class Workers(Struct):
    """What DataLoader workers spent on the batches that reached the recorded steps."""

    count: int
    batches: int
    time_s: float


class Gradients(Struct):
    """Backward FLOPs by what they compute."""

    input_flops: int
    weight_flops: int
    unsplit_flops: int  # of operators that do not tell the two apart


class Device(Struct):
    name: str | None
    gpu: bool
    peak_flops_per_s: dict[str, float]  # for the dtypes that ran
    peak_bytes_per_s: float | None
    dtype_flops: dict[str, int]
    busy_s: float | None


class Collective(Struct):
    """The collectives of one kind. Sizes and bandwidth are as nccl-tests defines them."""

    name: str
    count: int
    bytes: int | None
    time_s: float
    bus_gb_per_s: float | None


class Straggler(Struct):
    rank: int
    cause: str  # "data", "compute" or "host"


class Job(Struct):
    """The figures of all ranks together."""

    world_size: int
    ranks: list[int]
    flops: int | None
    flops_per_s: float | None
    slowest_rank: int | None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    straggler: Straggler | None = None
    nodes: int | None = None  # only a prediction tells


class Loss(Struct):
    first: float | None  # the mean of the first tenth of the steps; None if that is not finite
    last: float | None
    finite: bool  # in every step


class Point(Struct):
    """A stretch of the run. Its times are the means of its unprofiled steps."""

    step: int  # the first
    step_time_s: float | None
    data_wait_s: float | None
    loss: float | None
    device_bytes: int | None
    host_bytes: int | None


class History(Struct):
    """The whole run, of which the recorded steps are a small part."""

    steps: int
    wall_s: float
    spent_s: dict[str, float]  # by `records.ACTIVITIES`; they add up to `wall_s`
    points: list[Point]
    step_time_spread_s: tuple[float, float] | None  # the means of the fastest and slowest fifth of the steady steps


class Summary(Struct, kw_only=True):
    """The figures of one rank. No field has a default, so that `totals.summary.summarize` cannot leave one out."""

    format_version: int
    name: str
    stage: str
    timer: str
    rank: int
    steps: list[int]
    partial: bool
    step_time_s: float | None
    step_time_range_s: tuple[float, float] | None
    profiled_step_time_s: float | None
    data_wait_s: float | None
    samples_per_s: float | None
    tokens_per_s: float | None
    mfu: float | None
    hfu: float | None
    batch_size: int | None  # the samples of the largest recorded step
    tokens_per_step: float | None
    padding_share: float | None
    unpadded_tokens_per_s: float | None
    steps_per_update: int
    update_time_s: float | None
    idle_share: float | None  # of a steady step
    loss: Loss | None
    history: History | None
    precision: str | None
    input_shapes: list[list[int]]
    trainable_params: int | None
    device: Device
    phases: dict[str, PhaseCost]
    gradients: Gradients | None
    exposed_communication_s: float | None
    collectives: list[Collective]
    copies: list[CopyRow]
    workers: Workers | None
    layers: list[LayerRow]
    memory: Memory
    ranges: list[RangeRow]
    operators: list[NamedCost]
    kernels: list[NamedCost]
    fused: list[Fused]
    stalls: list[Stall]
    timeline: Timeline | None
    uncounted: list[Uncounted]
    findings: list[Finding]
    job: Job

    @property
    def partial_sizes(self) -> tuple[str, ...]:
        """The keys of those `LAYER_SIZES` that are lower bounds in this run."""
        return ("saved_bytes",) if any(finding.id == "saved-bytes-partly" for finding in self.findings) else ()
