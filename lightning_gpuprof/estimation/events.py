"""What a step's log holds beside operators and allocations."""

from dataclasses import dataclass
from math import ceil
from typing import Literal, NamedTuple

from msgspec import Struct

from lightning_gpuprof.schema.fake_call import Operation


class TraceMarker(Struct, gc=False):
    """The events from here to the next mark belong where the trace has the range of this number."""

    number: int


class BlockBoundary(Struct, gc=False):
    """A repeated block starts or ends its part of a pass."""

    block: int
    starts: bool


class GradientReady(Struct, gc=False):
    """A weight's gradient is complete."""

    weight: int
    identity: int | None  # of its allocation; a sparse gradient has none


class BackwardStart(Struct, gc=False):
    """The last point at which a loop can free the gradients of the update before."""


class BufferCopy(Struct, gc=False):
    """Memory-bound work that no traced operator stands for, such as filling a collective's buffer."""

    operator: Literal["aten::copy_", "aten::add_", "aten::split_with_sizes_copy", "aten::_chunk_cat"]
    moved_bytes: int
    host_operators: int = 1  # it takes the host as long as so many operators


class StreamRecord(Struct, gc=False):
    """Like a CUDA event: it is reached when the compute that was launched before it has run."""

    ticket: int


class CollectiveLaunch(Struct, gc=False):
    """It runs on its group's stream, beside compute, and reaches its own `ticket` as it ends."""

    name: str
    size_bytes: int  # as nccl-tests counts it
    ranks: int
    stride: int  # between the ranks of its group
    after: int  # the ticket that it waits for
    ticket: int


class StreamWait(Struct, gc=False):
    """Compute goes on only once this ticket is reached."""

    ticket: int


Landmark = TraceMarker | BlockBoundary | GradientReady  # a traced step has these
Derived = (
    BackwardStart | BufferCopy | StreamRecord | CollectiveLaunch | StreamWait
)  # accumulation and other ranks add these


class Allocation(Struct, gc=False):
    identity: int
    size: int
    stream: str = ""  # each stream has its own cache
    once: bool = False  # it is made only if it is not alive yet
    is_input: bool = False
    first_size: int = 0  # of a weight that a script may bring to the GPU before it casts or shards it


class Free(Struct, gc=False):
    identity: int
    is_zero_grad: bool = False


LogEvent = Allocation | Free | Operation | Landmark | Derived


class MemoryLog(NamedTuple):
    residents: list[Allocation]
    events: list[LogEvent]


# MERGED
# One batch on one GPU, as plain data. The steps of a job of any size are derived from it.


# Each source of allocations numbers them in a range of its own, so that their logs can be joined.
PASS_IDS, REPEAT_IDS, UPDATE_IDS, KERNEL_IDS, JOB_IDS, LATER_BATCH_IDS = (index << 40 for index in range(6))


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
