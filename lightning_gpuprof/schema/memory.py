"""Device memory at single moments of a step: what a trace tells of it, and what a profile and its summary keep."""

from collections.abc import Mapping

from msgspec import Struct, field

from lightning_gpuprof.units import scaled

KIND_LABELS = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "saved": "saved for backward",
    "graphs": "CUDA graphs' pools",
    "other": "other",
}
KINDS = tuple(KIND_LABELS)
STEP_START, STEP_END = "start", "end"
LOSS_CHUNKS = 8  # the number that the saving of a chunked loss assumes
_WAYS = {
    "fused-optimizer": "a fused optimizer",
    "chunked-loss": f"a loss in {LOSS_CHUNKS} chunks",
    "checkpointing": "checkpointing {layers}",
    "8-bit-optimizer": "an 8-bit optimizer",
}
_COSTS = {
    "fused-optimizer": "A fused optimizer (fused=True) costs nothing.",
    "chunked-loss": "A loss in chunks, each under a checkpoint, runs the head's forward twice.",
    "checkpointing": "Checkpointed blocks run their forward twice.",
    "8-bit-optimizer": "An 8-bit optimizer, as in bitsandbytes or torchao, rounds its state.",
}


class Block(Struct, gc=False):
    """What the allocator reported with one allocation or free."""

    address: int | None = None  # any number that no two live blocks share
    allocated_bytes: int | None = None  # in all, afterwards
    reserved_bytes: int | None = None  # on its GPU, afterwards
    gpu: int = 0  # that GPU's index


class GpuMemory(Struct):
    """One of several GPUs that a process uses."""

    index: int
    peak_bytes: int
    reserved_bytes: int | None = None
    capacity_bytes: int | None = None


class KnownTensor(Struct, gc=False):
    """A tensor whose address we know, or several of one kind that share a block of the allocator."""

    address: int
    bytes: int
    layer: str | None = None
    item_bytes: int = 0  # of one element, if they are floats


class KnownTensors(Struct):
    """All the tensors of one kind at one moment, such as the parameters at the step's end."""

    kind: str
    tensors: list[KnownTensor]
    when: str = STEP_END  # or `STEP_START`, or the name of a NOTE span


class Moment(Struct, omit_defaults=True):
    """What is allocated at one point of a step."""

    phase: str
    layer: str | None
    bytes: dict[str, int | None]  # by kind; one that the source cannot tell is None, and is part of "other"
    in_loss: bool = False  # an operator of the loss allocates, whichever module calls it

    @property
    def total_bytes(self) -> int:
        return sum(filter(None, self.bytes.values()))


class LiveTensor(Struct):
    """One of the largest blocks that are alive at the peak."""

    bytes: int
    kind: str
    layer: str | None
    operator: str | None  # that allocated it; None if it is older than the step


class Saving(Struct):
    """How much lower the peak would be after some changes, made together."""

    ways: list[str]
    bytes: int
    layers: list[str] = field(default_factory=list)  # the blocks to checkpoint, as patterns such as "layers.*"


class Peak(Struct, omit_defaults=True):
    """A step's highest memory, explained. Like all that is saved, it only gains fields with defaults."""

    moment: Moment
    largest: list[LiveTensor] = field(default_factory=list)
    timeline: list[Moment] = field(default_factory=list)
    savings: list[Saving] = field(default_factory=list)  # the cheapest first
    capacity_bytes: int | None = None  # the most that the allocator could have had


def describe_place(moment: Moment) -> str:
    """Where a moment lies, in words such as ``in the backward of lm_head``."""
    if moment.in_loss:
        return f"in the {moment.phase} of the loss" + (f" (inside {moment.layer})" if moment.layer else "")
    if moment.layer is None:
        return "between phases" if moment.phase == "other" else f"in the {moment.phase} phase"
    return f"in the {moment.phase} of {moment.layer or '(root)'}"


def describe_kinds(sizes: Mapping[str, int | None]) -> str:
    """The sizes by kind, the largest first, such as ``parameters 2.00 GB, other 1.20 MB``."""
    known = sorted(((size, kind) for kind, size in sizes.items() if size), reverse=True)
    return ", ".join(f"{KIND_LABELS.get(kind, kind)} {scaled(size, 'B')}" for size, kind in known)


def describe_ways(saving: Saving) -> str:
    """A saving's changes, in words such as ``a fused optimizer plus checkpointing layers.*``."""
    layers = ", ".join("the top-level blocks" if family == "*" else family for family in saving.layers)
    return " plus ".join(_WAYS.get(way, way).replace("{layers}", layers) for way in saving.ways)


def describe_cost(saving: Saving) -> str:
    """What a saving costs, in one sentence for each of its changes."""
    return " ".join(_COSTS[way] for way in saving.ways if way in _COSTS)


def listed_savings(savings: list[Saving]) -> list[Saving]:
    """The savings that reports name: the cheapest, each change alone, and the one that frees the most."""
    most = max(savings, key=lambda saving: saving.bytes, default=None)
    return [saving for saving in savings if len(saving.ways) == 1 or saving in (savings[0], most)]
