"""One batch on one GPU, as plain data. The steps of a job of any size are derived from it."""

from dataclasses import dataclass
from math import ceil

from msgspec import Struct

from lightning_gpuprof.estimation.events import Allocation, LogEvent

# Each source of allocations numbers them in a range of its own, so that their logs can be joined.
OF_PASSES, OF_REPEATS, OF_UPDATE, OF_KERNELS, OF_JOB, OF_LATER_BATCHES = (index << 40 for index in range(6))


class TracedWeight(Struct, frozen=True, kw_only=True):
    identity: int  # of its allocation
    block: int | None  # the repeated block that has it to itself
    trainable: bool
    rows: int
    stored_bytes: int  # packed, if it is quantized
    gathered_bytes: int  # less than that under FSDP's mixed precision

    def shard(self, size: int, ranks: int) -> int:
        """One rank's part of one of the two sizes. The rows are padded to a multiple of the ranks."""
        return size * ceil(self.rows / ranks) // max(1, self.rows)


@dataclass(frozen=True, kw_only=True)
class TracedPasses:
    """Forward and backward. No event frees the gradients."""

    weights: list[TracedWeight]
    residents: list[Allocation]  # the weights, buffers and inputs, which are older than the step
    forward: list[LogEvent]
    backward: list[LogEvent]
    under_lightning: bool  # whose Trainer frees an update's gradients only after the next forward


@dataclass(frozen=True)
class TracedUpdate:
    """The optimizers' step, on the whole weights or on one rank's shards of them."""

    residents: list[Allocation]
    events: list[LogEvent]
