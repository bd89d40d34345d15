"""The raw events of one process. A live step, a torch.profiler trace and an Nsight report all become a `Trace`.

`analysis.attribution` reduces it to steps. Times are whole nanoseconds on one clock.
"""

from collections.abc import Hashable, Iterable
from enum import Enum, auto
from typing import Any

from msgspec import Struct, field

from lightning_gpuprof.schema.collectives import Message
from lightning_gpuprof.schema.diagnosis import Caller
from lightning_gpuprof.schema.memory import Block, GpuMemory, KnownTensors

NO_UPDATE = 0  # the `number` of a range of the optimizer's phase that is no update, such as a gradient scaler's
MAX_NESTING = 1000
TOO_DEEP = (
    f"the trace nests ranges deeper than the limit of {MAX_NESTING:,}. Is a range opened in a loop and closed late?"
)


class Kind(Enum):
    """What a span is, and so what its name means."""

    OPERATOR = auto()
    NODE = auto()  # the autograd engine evaluating one node; named like the node
    LAUNCH = auto()  # a call of the device's runtime, which may queue work or wait; `number` is its correlation id
    ALLOCATION = auto()  # `number` is the bytes allocated on the device, negative when freed
    COMMUNICATION = auto()  # a collective, or a wait for one
    STEP = auto()  # `number` is the step
    PHASE = auto()  # data, transfer, forward, backward, clip, optimizer or zero_grad
    LAYER = auto()  # a module's forward
    LAYER_BACKWARD = auto()  # a module's backward, for tools that record no autograd nodes
    GRAPH = auto()  # a call of a compiled graph whose launches are marked
    GRAPH_LAUNCH = auto()  # one of those launches; `schema.compiled` reads its name
    GRAPH_REPLAY = auto()  # a CUDA graph that runs in their place; its name lists them
    RANGE = auto()  # a range of the user's own
    NOTE = auto()  # any other range: it means nothing, but its time is not an operator's
    OVERHEAD = auto()  # our own work, or a compiler's
    SOURCE = auto()  # follows a host synchronisation, and names the line that made it


class Call(Struct, frozen=True):
    """The inputs of one operator call, in the order of its schema. FLOP formulas receive this.

    Attributes:
        name: The operator, such as ``aten::addmm``.
        shapes: Each argument's shape; empty for one that is no tensor.
        dtypes: Each argument's dtype, such as ``"bfloat16"``; ``None`` for one that is no tensor.
        scalars: Each argument's value if it is a number, a bool or a list of them, else ``None``.
    """

    name: str
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str | None, ...] = ()
    scalars: tuple[Any, ...] = ()


class Span(Struct, gc=False):
    """A range of time on one host thread."""

    kind: Kind
    name: str
    start: int
    end: int
    number: int = -1  # the autograd sequence number, unless `Kind` says otherwise
    forward_thread: int = 0  # for a node: the profiler's own id of the thread that created it
    call: Call | None = None  # readers keep it only for operators that have a formula
    block: Block | None = None  # of an allocation
    message: Message | None = None  # of a collective


def in_order(spans: Iterable[Span]) -> list[Span]:
    """Sort by time, with each span before those inside it. Of two with the same extent, the earlier one is outside."""
    launch = Kind.LAUNCH
    return sorted(spans, key=lambda span: (span.start, -span.end, span.kind is launch))


class Activity(Struct, gc=False):
    """A kernel or a copy on a device."""

    name: str
    start: int
    end: int
    correlation: int  # equal to the `number` of the LAUNCH span that queued it
    copy: str | None = None  # None for a kernel, else "to_device", "to_host", "on_device" or "memset"
    bytes: int = 0
    pageable: bool | None = False  # None for a copy whose host memory may be pinned or not
    bound: str | None = None  # of a predicted kernel: "compute", "bandwidth" or "launch"
    message: Message | None = None  # of a collective's kernel


class Trace(Struct):
    """Everything recorded in one process. Spans may come in any order."""

    threads: dict[Hashable, list[Span]] = field(default_factory=dict)
    activities: list[Activity] = field(default_factory=list)
    # The Python code that ran from each start to each end, in order. In a live step, each was sampled at its end.
    callers: list[tuple[int, int, Caller]] = field(default_factory=list)
    layer_types: dict[str, str] = field(default_factory=dict)
    optimizers: set[str] = field(default_factory=set)  # their classes
    marked: bool = False  # its steps and phases are our own marks: nothing is inferred, and nothing outside counts
    records_operators: bool = False  # if so, it lacks them only where none ran, as in a CUDA graph's replay
    allocated_at_start: int | None = None  # device bytes in use before the first ALLOCATION
    reserved_bytes: int | None = None  # the most that the caching allocator held
    capacity_bytes: int | None = None  # the most that it could have held
    gpus: list[GpuMemory] = field(default_factory=list)  # if there are several; the three figures above are their sums
    known_tensors: list[KnownTensors] = field(default_factory=list)  # they tell what the allocated blocks hold
    explained_bytes: int = 0  # an earlier trace's peak: a step that stays within it needs no explanation
    tf32: frozenset[str] | None = None  # of "matmul" and "convolution", those allowed TF32; None if unknown
    # (thread, sequence number) of a matmul's node -> (its gradients of weights, all its gradients)
    weight_gradients: dict[tuple[Hashable, int], tuple[int, int]] = field(default_factory=dict)
