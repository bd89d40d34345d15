"""What the sweep keeps as it walks: a `Frame` for each open span, and a `StepAccumulator` for each step."""

from dataclasses import dataclass, field
from math import inf

from msgspec import Struct

from lightning_gpuprof.analysis.attribution.matmuls import Matmul
from lightning_gpuprof.analysis.attribution.places import INDUCTOR, Place
from lightning_gpuprof.analysis.attribution.syncs import Sync
from lightning_gpuprof.schema.compiled import Launch
from lightning_gpuprof.schema.memory import Block
from lightning_gpuprof.schema.records import Work, WorkTable
from lightning_gpuprof.schema.trace import Activity, Span

NO_OPERATOR = "(kernels outside operators)"


class QueuedWork(Struct, gc=False):
    """A kernel or a copy, together with where the host was when it launched it."""

    activity: Activity
    launch: Span
    place: Place
    operator: str
    matmul: Matmul | None
    node: int | None  # the sequence number of the autograd node


class PlacedAllocation(Struct, gc=False):
    """An allocation or a free on the device, together with where the host was when it made it."""

    time: int
    size: int  # negative when freed
    place: Place
    operator: str | None = None
    in_matmul: bool = False
    block: Block | None = None


@dataclass(slots=True, eq=False)
class StepAccumulator:
    """Collects one step's work by place and operator, and the events that its timelines are made of.

    `steps` turns it into a `Step`, which explains the fields that have the same name there.
    """

    span: Span
    work_by_place: dict[Place, dict[str, Work]] = field(default_factory=dict)  # and then by operator
    updates: int = 0
    layer_calls: dict[str, int] = field(default_factory=dict)
    range_calls: dict[str, int] = field(default_factory=dict)
    compiled: dict[str, None] = field(default_factory=dict)  # the rows that hold an unmarked graph, in order
    compiled_frames: dict[str, None] = field(default_factory=dict)  # those that Dynamo ran code in, with a graph or not
    mapped_graphs: int = 0  # calls of compiled graphs whose launches are marked
    fused: WorkTable = field(default_factory=dict)
    unsplit_replays: dict[str, None] = field(default_factory=dict)
    uncounted_ns: dict[str, int] = field(default_factory=dict)
    kernels: WorkTable = field(default_factory=dict)
    activities: list[Activity] = field(default_factory=list)
    earlier: list[Activity] = field(default_factory=list)  # of the first step: what was queued before it
    queued: list[QueuedWork] = field(default_factory=list)  # the activities whose launch is known, in launch order
    syncs: list[Sync] = field(default_factory=list)
    marks: list[Span] = field(default_factory=list)  # phases, overhead, collectives and sources
    allocations: list[PlacedAllocation] = field(default_factory=list)
    has_launches: bool = False  # the host queued device work
    has_kernels: bool = False  # and the trace has a kernel of that work
    lost_kernels: int = 0
    lost_a_replay: bool = False  # some or all of the kernels of a CUDA graph
    collective_kernels: set[str] = field(default_factory=set)  # their names
    forward_collectives: dict[int, bool] = field(default_factory=dict)  # by their start: whether a layer was open
    lacks_scalars: bool = False  # some call has shapes, but not the other arguments that its formula needs
    # With host times only:
    collectives: list[Span] = field(default_factory=list)
    computing: list[Span] = field(default_factory=list)  # operators that waited for no collective

    def work_at(self, place: Place, operator: str) -> Work:
        """The totals of one operator at one place, for the caller to add to."""
        operators = self.work_by_place.get(place)
        if operators is None:
            operators = self.work_by_place[place] = {}
        work = operators.get(operator)
        if work is None:
            work = operators[operator] = Work()
        return work

    def add_allocation(self, allocation: "PlacedAllocation") -> None:
        self.work_at(allocation.place, allocation.operator or NO_OPERATOR).net_bytes += allocation.size
        self.allocations.append(allocation)

    def add_uncounted(self, place: Place, operator: str, time_ns: int, listed_as: str = "") -> None:
        """Mark the place's FLOPs as a lower bound, and list the work that has no formula."""
        if place.is_pass:
            name = listed_as or operator
            self.work_at(place, operator).uncounted += 1
            self.uncounted_ns[name] = self.uncounted_ns.get(name, 0) + time_ns


@dataclass(slots=True, eq=False)
class OpenNode:
    """An autograd node that is being evaluated."""

    name: str
    place: Place
    recompute_place: Place  # for the forward work that checkpointing does again in it; else the same as `place`
    number: int = -1  # its sequence number
    recompute_since: float = inf
    recompute_until: float = -inf
    last_recomputed: Matmul | None = None  # the last recomputed matmul, until another operator follows it
    matmuls: list[Matmul] = field(default_factory=list)  # of its backward work
    gradients: tuple[int, int] | None = None  # see `Trace.weight_gradients`


@dataclass(slots=True, eq=False)
class OpenGraph:
    """The state of a call of a compiled graph whose launches carry our marks."""

    around: Place  # the place from which the graph was called
    in_launch: bool = False  # inside a marked launch, whose mark names the matmuls that no operator shows
    is_counted: bool = False  # the mark gave the launch's FLOPs, so operators inside it add none
    fused: Work | None = None  # the time of a launch that serves several layers
    replay: tuple[Launch, ...] = ()  # the launches of a CUDA graph, until they are attributed


@dataclass(slots=True, eq=False)
class OpaqueCall:
    """One call of an operator that may hide matmuls, such as a custom operator with no formula."""

    name: str
    place: Place
    step: StepAccumulator
    has_matmuls: bool = False  # the trace shows matmuls inside it
    time_ns: int = 0
    own_ns: int = 0  # in kernels that it launched itself, not through torch's operators


class Frame:
    """One entry of the sweep's stack: an open span, with the place and the operator that work inside it belongs to.

    A frame starts with what the frame around it has. Opening its span may then change that: a layer's range sets
    `place`, an operator sets `operator`, and an autograd node sets both.
    """

    __slots__ = (
        "compiled",
        "end",
        "in_aten",
        "inner_ns",
        "matmul",
        "node",
        "opaque",
        "operator",
        "place",
        "span",
        "step",
        "timed",
    )

    def __init__(self, span: Span, place: Place, step: StepAccumulator, outer: "Frame | None") -> None:
        self.span, self.end, self.place, self.step = span, span.end, place, step
        self.inner_ns = 0  # the time of the spans directly inside it
        self.timed = False  # whether its time on the host counts as an operator's
        self.in_aten: bool = outer.in_aten if outer else False  # inside an operator whose work we know
        self.operator: str = outer.operator if outer else NO_OPERATOR  # the row of the operator table
        self.matmul: Matmul | None = outer.matmul if outer else None
        self.opaque: OpaqueCall | None = outer.opaque if outer else None
        self.node: OpenNode | None = outer.node if outer else None
        self.compiled: OpenGraph | None = outer.compiled if outer else None

    def is_known_work(self) -> bool:
        """Whether the work that is done right here is known to hold no matmul that we have not counted."""
        if self.in_aten:
            return True
        compiled = self.compiled
        if compiled is None or self.opaque is not None:
            return False
        return bool(compiled.replay) or (compiled.in_launch and self.operator == INDUCTOR)

    def add_time(
        self, place: Place, step: StepAccumulator, time_ns: int, kernels: int = 0, bound: str | None = None
    ) -> None:
        """Add a kernel's time, or an operator's own, to the step's work for this place and the open operator.

        A matmul keeps its time in its own `Work`. That joins the step's when its FLOPs are known, in
        `OperatorCalls.finish`.
        """
        if self.matmul is not None:
            work = self.matmul.work
            work.counted_ns += time_ns
        else:
            work = step.work_at(place, self.operator)
            if self.opaque is not None:
                self.opaque.time_ns += time_ns
        work.time_ns += time_ns
        work.kernels += kernels
        if bound is not None:
            work.add(Work(bound_ns={bound: time_ns}))
        if self.compiled is not None and self.compiled.fused is not None:
            self.compiled.fused.time_ns += time_ns
