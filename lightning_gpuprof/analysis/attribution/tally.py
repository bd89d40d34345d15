"""What the sweep collects about one step, before it becomes a record."""

from dataclasses import dataclass, field

from msgspec import Struct

from lightning_gpuprof.analysis.attribution.matmuls import Matmul
from lightning_gpuprof.analysis.attribution.places import Place
from lightning_gpuprof.analysis.attribution.syncs import Sync
from lightning_gpuprof.schema.memory import Block
from lightning_gpuprof.schema.records import Work, WorkTable
from lightning_gpuprof.schema.trace import Activity, Span

NO_OPERATOR = "(kernels outside operators)"


class LaunchedWork(Struct, gc=False):
    """Work on the device, with where the host was when it launched it."""

    activity: Activity
    launch: Span
    place: Place
    operator: str
    matmul: Matmul | None
    node: int | None  # the sequence number of the autograd node


class PlacedAllocation(Struct, gc=False):
    time: int
    size: int  # negative when freed
    place: Place
    operator: str | None = None
    in_matmul: bool = False
    block: Block | None = None


@dataclass(slots=True, eq=False)
class StepAccumulator:
    """One step's work by place and operator, and the events that its timelines are made of."""

    span: Span
    cells: dict[Place, dict[str, Work]] = field(default_factory=dict)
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
    queued: list[LaunchedWork] = field(default_factory=list)  # those with a launch, in its order on each thread
    syncs: list[Sync] = field(default_factory=list)
    marks: list[Span] = field(default_factory=list)  # phases, overhead, collectives and sources
    allocations: list[PlacedAllocation] = field(default_factory=list)
    launched: bool = False  # the host queued device work
    has_kernels: bool = False  # and the trace has a kernel of that work
    lost_kernels: int = 0
    lost_a_replay: bool = False  # some or all of the kernels of a CUDA graph
    collective_kernels: set[str] = field(default_factory=set)  # their names
    forward_collectives: dict[int, bool] = field(default_factory=dict)  # by their start: whether a layer was open
    lacks_scalars: bool = False  # some call has shapes, but not the other arguments that its formula needs
    # With host times only:
    collectives: list[Span] = field(default_factory=list)
    computing: list[Span] = field(default_factory=list)  # operators that waited for no collective

    def cell(self, place: Place, operator: str) -> Work:
        operators = self.cells.get(place)
        if operators is None:
            operators = self.cells[place] = {}
        work = operators.get(operator)
        if work is None:
            work = operators[operator] = Work()
        return work

    def add_allocation(self, allocation: PlacedAllocation) -> None:
        self.cell(allocation.place, allocation.operator or NO_OPERATOR).net_bytes += allocation.size
        self.allocations.append(allocation)

    def add_uncounted(self, place: Place, operator: str, time_ns: int, listed_as: str = "") -> None:
        """Mark the place's FLOPs as a lower bound, and list the work that has no formula."""
        if place.is_pass:
            name = listed_as or operator
            self.cell(place, operator).uncounted += 1
            self.uncounted_ns[name] = self.uncounted_ns.get(name, 0) + time_ns
