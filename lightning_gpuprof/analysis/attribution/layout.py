"""Preparing a trace for the sweep: sorting its spans, and finding its main thread and its steps."""

from bisect import bisect_right
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

from lightning_gpuprof.analysis.attribution.autograd import AutogradPositions, find_autograd_spans
from lightning_gpuprof.analysis.attribution.foreign_traces import infer_phases, with_inferred_phases, with_nodes
from lightning_gpuprof.analysis.attribution.intervals import Intervals
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.schema.trace import Activity, Kind, Span, Trace, in_order

_NO_STEPS = Note(
    "no-steps",
    "The trace marks no steps, so all of it is shown as one step. To mark them, give torch.profiler a schedule and "
    'call prof.step(), or push an NVTX range such as "step 7" around each.',
)
_NO_FORWARD = Note(
    "forward-inferred",
    "The trace has no forward range, so forward is told by its modules and operators, and work that they do not place "
    'is in the phase other. To mark forward, wrap it in record_function("forward") or an NVTX range of that name.',
)
_WORK = (Kind.OPERATOR, Kind.ALLOCATION, Kind.LAUNCH, Kind.NODE)  # nine in ten of a trace's spans


@dataclass
class Layout:
    """A trace made ready for the sweep."""

    threads: dict[Hashable, list[Span]]  # each thread's spans in order of time, the outermost first
    ranges: dict[Hashable, list[Span]]  # the same without operators, nodes, launches and allocations
    main: Hashable  # the thread of the training loop
    autograd: dict[Hashable, AutogradPositions]
    steps: list[Span]  # in order of time
    marked: bool  # its steps and phases are our own marks
    marks_steps: bool  # if not, the whole trace is one step
    inferred_forward: Intervals  # when forward ran, where no range marks it
    has_operators: bool
    notes: list[Note] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.starts = [step.start for step in self.steps]

    @cached_property
    def ddp_forwards(self) -> list[Span]:
        """The ranges that DistributedDataParallel opens around its forward."""
        return [span for span in self.ranges[self.main] if span.name == "DistributedDataParallel.forward"]

    def step_at(self, time: int) -> int:
        """The index of the last step begun by then, or of the first."""
        return max(0, bisect_right(self.starts, time) - 1)


def lay_out(trace: Trace) -> Layout:
    """Prepare a trace without changing it. Another profiler's also gets the phases that it does not mark."""
    unsorted = trace.threads if trace.marked else with_inferred_phases(with_nodes(trace.threads))
    threads = {thread: in_order(spans) for thread, spans in unsorted.items()}
    autograd = {thread: find_autograd_spans(spans) for thread, spans in threads.items()}
    ranges = {thread: _ranges(spans) for thread, spans in threads.items()}

    def claim_to_be_main(thread: Hashable) -> tuple[bool, int, int, int]:
        """Steps weigh most, then phases, then forward operators, and last the number of spans."""
        kinds = [span.kind for span in ranges[thread]]
        return Kind.STEP in kinds, kinds.count(Kind.PHASE), len(autograd[thread].differentiable), len(threads[thread])

    main = max(threads, key=claim_to_be_main, default=None)
    steps = [span for span in ranges.get(main, ()) if span.kind is Kind.STEP]
    phases = {span.name for spans in ranges.values() for span in spans if span.kind is Kind.PHASE}
    has_forward_range = "forward" in phases
    marks_steps = bool(steps) or trace.marked
    notes = []

    def replace(changed: dict[Hashable, list[Span]]) -> None:
        for thread, spans in changed.items():
            threads[thread], autograd[thread], ranges[thread] = spans, find_autograd_spans(spans), _ranges(spans)

    if not marks_steps:
        steps = [_whole_trace(trace)]
        notes.append(_NO_STEPS)
    elif not trace.marked:
        replace(_without_earlier(threads, steps[0]))
    inferred_forward: Intervals = []
    if not trace.marked:
        inferred_forward, phase_ranges = infer_phases(threads, main, has_forward_range=has_forward_range)
        if phase_ranges:
            replace({main: in_order([*phase_ranges, *threads[main]])})
        if not has_forward_range:
            notes.append(_NO_FORWARD)
    has_operators = any(span.kind is Kind.OPERATOR for spans in threads.values() for span in spans)
    return Layout(
        threads=threads,
        ranges=ranges,
        main=main,
        autograd=autograd,
        steps=steps,
        marked=trace.marked,
        marks_steps=marks_steps,
        inferred_forward=inferred_forward,
        has_operators=has_operators or trace.records_operators,
        notes=notes,
    )


def _ranges(spans: list[Span]) -> list[Span]:
    return [span for span in spans if span.kind not in _WORK]


def _without_earlier(threads: dict[Hashable, list[Span]], first_step: Span) -> dict[Hashable, list[Span]]:
    """Drop the work before the first step, but not its allocations. Returns only the threads that had any."""
    return {
        thread: [span for span in spans if span.end >= first_step.start or span.kind is Kind.ALLOCATION]
        for thread, spans in threads.items()
        if spans and spans[0].start < first_step.start
    }


def _whole_trace(trace: Trace) -> Span:
    """One step from the first work to the last. A user's range may have been open since long before."""
    no_work = (Kind.RANGE, Kind.NOTE, Kind.LAUNCH)
    work: list[Span | Activity] = [
        span for spans in trace.threads.values() for span in spans if span.kind not in no_work
    ]
    work += trace.activities
    start, end = min((item.start for item in work), default=0), max((item.end for item in work), default=0)
    return Span(Kind.STEP, "", start, end, number=0)
