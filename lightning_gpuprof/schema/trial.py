"""The messages of a trial, and the result of ``tune``. None means unknown.

A trial is a script's command, started with some change and ended after a few steps. It gets a `Request`, and each of
its ranks answers with a `Measurement` or a `Failure`.
"""

from typing import Literal

from msgspec import Struct

from lightning_gpuprof.schema.records import Cycle

Verdict = Literal["kept", "no-gain", "changes-training", "failed"]
CHANGES = (
    *("workers", "pin-memory", "tf32", "bf16", "fused-optimizer"),
    *("channels-last", "cudnn-benchmark", "no-checkpointing", "compile"),
)
_MUCH_NOISE = 0.2


class Proposal(Struct, kw_only=True):
    """How one of `CHANGES` would be made in this script, or why it cannot be."""

    id: str = ""
    edit: str = ""
    sources: list[str] = []  # the lines to edit, as ``file:line``; none where the script's own are unknown
    obstacle: str = ""  # why it cannot apply
    doubt: str = ""  # why the profile gives no reason for it
    loop: str = ""  # "lightning", "transformers", "fabric", "accelerate" or "plain"
    loaders: list[str | None] = []  # the lines that make those to change
    workers: int = 0
    extra_patience_s: float = 0  # how much longer its trial may wait for a step, as for compiling


class Request(Struct, kw_only=True):
    """What a trial is to change, and how long it is to run."""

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
    """What one rank of a trial has measured."""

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
    """Why a rank of a trial has no measurement."""

    message: str
    is_refusal: bool = False  # no trial of this script would do better


class TriedChange(Struct, kw_only=True):
    """One change, measured alone against the script as it is."""

    id: str
    verdict: Verdict
    speedup: float | None = None
    edit: str  # sentences, with the code in backticks
    source: str | None  # ``file:line`` in the user's code
    reason: str = ""  # for any verdict but "kept"
    step_time_s: float | None = None
    peak_bytes: int | None = None
    one_off_s: float | None = None  # None too where it is lost in the noise of starting the script
    pays_back_at_step: int | None = None


class UntriedChange(Struct):
    id: str
    reason: str


class Tuning(Struct, kw_only=True):
    """What ``tune`` has found, as its JSON has it."""

    speedup: float  # measured with all kept changes together; 1 if there are none
    trials: list[TriedChange]
    not_tried: list[UntriedChange]
    name: str  # of the model
    device: str | None
    gpu: bool  # if not, a peak is of the training process's host memory, without its loader's workers
    ranks: int
    steps: int  # of each trial
    noise: float | None  # the share by which a change must beat the script as it is; None if nothing was tried
    step_time_s: float | None  # of the script as it is
    peak_bytes: int | None
    tuned_step_time_s: float | None = None  # these two are with the kept changes, if there are any
    tuned_peak_bytes: int | None = None
    notes: list[str] = []

    @property
    def is_noisy(self) -> bool:
        """Whether the noise is so large that it can hide a gain that is worth having."""
        return (self.noise or 0) > _MUCH_NOISE
