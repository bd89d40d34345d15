"""A trial is a script's command, started with some change and ended after a few steps. These are its two messages."""

from msgspec import Struct

from lightning_gpuprof.schema.records import Cycle

CHANGES = (
    *("workers", "pin-memory", "tf32", "bf16", "fused-optimizer"),
    *("channels-last", "cudnn-benchmark", "no-checkpointing", "compile"),
)


class Proposal(Struct, kw_only=True):
    """One of `CHANGES`, in the terms of a script."""

    id: str = ""
    edit: str = ""
    sources: list[str] = []  # the lines to edit, as ``file:line``; none where the script's own are unknown
    obstacle: str = ""  # why it cannot apply
    doubt: str = ""  # why the profile gives no reason for it
    loop: str = ""  # "lightning", "transformers", "fabric", "accelerate" or "plain"
    loaders: list[str | None] = []  # the lines that make those to change
    workers: int = 0


class Request(Struct, kw_only=True):
    steps: int | None = None  # by default, as many as ``run --stop`` would train
    records: bool = False  # whether some steps are profiled
    proposes: bool = False
    changes: list[Proposal] = []
    method: str | None = None
    later_methods: list[str] = []  # refused now if the model lacks their parts


class Restart(Struct):
    """What it takes to start and end a loader's workers in each epoch."""

    epoch_steps: int
    time_s: float
    in_cycles_s: float  # what the steady cycles happen to hold of such starts


class Measurement(Struct, kw_only=True, tag=True):
    """What one rank saw."""

    world_size: int
    steps: int
    total_steps: int | None  # that the script would train, where that is known
    cycles: list[Cycle]  # the steady ones, of a trial that records nothing
    restart: Restart | None = None
    losses: list[float | None]  # by step
    samples_per_update: int | None  # the usual number
    sample_keys: list[int]  # equal for equal samples, in the order of their arrival
    reads_a_stream: bool  # an IterableDataset
    peak_bytes: int | None  # on its GPUs, or else on the host
    proposals: list[Proposal] = []


class Failure(Struct, tag=True):
    message: str
    is_refusal: bool = False  # no trial of this script would do better
