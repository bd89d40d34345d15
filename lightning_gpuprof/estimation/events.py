"""The log of a step, as plain data: the kinds of event in it, and the traced batch that they make up.

A log is a list of events in the order in which the host reaches them. A fake step logs operators, allocations, frees,
block boundaries and finished gradients. `job` then adds the copies, collectives and waits of a job on several GPUs. The
allocator reads only the allocations and frees, and the clock reads the rest.
"""

from dataclasses import dataclass
from math import ceil
from typing import Literal, NamedTuple

from msgspec import Struct

from lightning_gpuprof.schema.fake_call import Operation

# Where each source of allocations starts to number them. The ranges do not overlap, so their logs can be joined.
PASS_IDS, REPEAT_IDS, UPDATE_IDS, KERNEL_IDS, JOB_IDS, LATER_BATCH_IDS = (index << 40 for index in range(6))


class Allocation(Struct, gc=False):
    """A request for device memory. It lives until the `Free` that has the same `identity`."""

    identity: int
    size: int
    stream: str = ""  # each stream has its own cache
    once: bool = False  # made by the first step and then kept, as the optimizer's state is
    is_input: bool = False  # part of the batch
    first_size: int = 0  # a weight's size if a script moves it to the GPU first, and casts or shards it there


class Free(Struct, gc=False):
    """The end of an allocation. Those of ``zero_grad`` are flagged, because scripts differ in when they call it."""

    identity: int
    is_zero_grad: bool = False


class TraceMarker(Struct, gc=False):
    """Ties the log to the profiler's trace: the events up to the next marker belong in the range of this number."""

    number: int


class BlockBoundary(Struct, gc=False):
    """A repeated block starts or ends its part of a pass."""

    block: int
    starts: bool


class GradientReady(Struct, gc=False):
    """Backward has finished a weight's gradient."""

    weight: int  # an index into `TracedPasses.weights`
    identity: int | None  # of its allocation; a sparse gradient has none


class BackwardStart(Struct, gc=False):
    """Backward starts. This is the last point at which a loop can free the gradients of the previous update."""


class BufferCopy(Struct, gc=False):
    """Memory-bound work that no traced operator stands for, such as filling a collective's buffer."""

    operator: Literal["aten::copy_", "aten::add_", "aten::split_with_sizes_copy", "aten::_chunk_cat"]
    moved_bytes: int
    host_operators: int = 1  # its cost to the host, in units of one plain operator


class StreamRecord(Struct, gc=False):
    """Records a CUDA event on the compute stream. The event completes when all earlier kernels have run."""

    cuda_event: int


class CollectiveLaunch(Struct, gc=False):
    """A collective, which runs on its group's own stream, beside compute."""

    name: str
    size_bytes: int  # as nccl-tests counts it
    ranks: int
    stride: int  # the distance between the ranks of its group
    after: int  # the CUDA event that it waits for
    cuda_event: int  # completes when the collective ends


class StreamWait(Struct, gc=False):
    """The compute stream waits for a CUDA event."""

    cuda_event: int


_TracedEvent = Operation | Allocation | Free | TraceMarker | BlockBoundary | GradientReady


_DerivedEvent = BackwardStart | BufferCopy | StreamRecord | CollectiveLaunch | StreamWait


LogEvent = _TracedEvent | _DerivedEvent


class MemoryLog(NamedTuple):
    """What the allocator replays: the allocations that are older than the step, and the events of one update."""

    residents: list[Allocation]
    events: list[LogEvent]


class TracedWeight(Struct, frozen=True, kw_only=True):
    """The sizes of one parameter, from which its shards, buckets and collectives follow."""

    identity: int  # of its allocation
    block: int | None  # the index of the repeated block that owns it; None if it is shared, or outside the blocks
    trainable: bool
    rows: int
    stored_bytes: int  # packed, if it is quantized
    gathered_bytes: int  # as the passes use it, which is less than stored under FSDP's mixed precision
    master_bytes: int  # of the copy that DeepSpeed would update, which is in float32 at least

    def shard(self, size: int, ranks: int) -> int:
        """One rank's part of one of these sizes. The rows are padded to a multiple of the ranks."""
        return size * ceil(self.rows / ranks) // max(1, self.rows)


@dataclass(frozen=True, kw_only=True)
class TracedPasses:
    """Forward and backward of one batch on one GPU. No event frees the gradients: `job` decides when that happens."""

    weights: list[TracedWeight]
    residents: list[Allocation]  # the weights, buffers and inputs, which are older than the step
    forward: list[LogEvent]
    backward: list[LogEvent]
    under_lightning: bool  # Lightning frees an update's gradients only after the next forward


@dataclass(frozen=True)
class TracedUpdate:
    """The optimizers' step, on the whole weights or on one rank's shards of them."""

    residents: list[Allocation]
    events: list[LogEvent]
