"""What is open at one moment on one thread."""

from dataclasses import dataclass, field
from math import inf

from lightning_gpuprof.analysis.attribution.matmuls import Matmul
from lightning_gpuprof.analysis.attribution.places import INDUCTOR, Place
from lightning_gpuprof.analysis.attribution.tally import NO_OPERATOR, StepAccumulator
from lightning_gpuprof.schema.compiled import Launch
from lightning_gpuprof.schema.records import Work
from lightning_gpuprof.schema.trace import Span


@dataclass(slots=True, eq=False)
class OpaqueCall:
    """One call of an operator that may hide matmuls, such as a custom operator with no formula."""

    name: str
    place: Place
    step: StepAccumulator
    has_matmuls: bool = False  # that the trace shows
    time_ns: int = 0
    own_ns: int = 0  # in kernels that it launched itself, not through torch's operators


@dataclass(slots=True, eq=False)
class OpenNode:
    """An autograd node that is being evaluated."""

    name: str
    place: Place
    recompute_place: Place  # of the forward work that it does again; else the same as `place`
    number: int = -1  # its sequence number
    recompute_since: float = inf
    recompute_until: float = -inf
    last_recomputed: Matmul | None = None  # while no other operator has followed it
    matmuls: list[Matmul] = field(default_factory=list)  # of its backward work
    gradients: tuple[int, int] | None = None  # see `Trace.weight_gradients`


@dataclass(slots=True, eq=False)
class OpenGraph:
    """Where we are in a compiled graph whose launches are marked."""

    around: Place  # of the graph's call
    in_launch: bool = False  # its mark names all the matmuls that no operator shows
    is_counted: bool = False  # the mark gave the launch's FLOPs, so operators inside it add none
    fused: Work | None = None  # the time of a launch that serves several layers
    replay: tuple[Launch, ...] = ()  # the launches of a CUDA graph, until they are booked


class Frame:
    """An open span, with what it hands down to the spans inside it."""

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
        self.inner_ns = 0  # in the spans directly inside it
        self.timed = False  # whether its own time is an operator's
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

    def charge(
        self, place: Place, step: StepAccumulator, time_ns: int, kernels: int = 0, bound: str | None = None
    ) -> None:
        """Book time to the operator that is open."""
        if self.matmul is not None:
            work = self.matmul.work
            work.counted_ns += time_ns
        else:
            work = step.cell(place, self.operator)
            if self.opaque is not None:
                self.opaque.time_ns += time_ns
        work.time_ns += time_ns
        work.kernels += kernels
        if bound is not None:
            work.add(Work(bound_ns={bound: time_ns}))
        if self.compiled is not None and self.compiled.fused is not None:
            self.compiled.fused.time_ns += time_ns
