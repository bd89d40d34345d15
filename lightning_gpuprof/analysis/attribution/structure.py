"""The frame of a trace: its main thread, its steps, and phases where the trace has no marks of ours."""

import re
from bisect import bisect_right
from collections.abc import Hashable
from dataclasses import dataclass, field

from lightning_gpuprof.analysis.attribution.autograd import Outline, outline
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.schema.trace import Kind, Span, Trace

# "forward", "Forward pass", "## backward ##", "optimizer.step()", "fwd_3"; not "forward:embedding" or "Block.forward"
_AUTHORS_PHASE = re.compile(
    r"[\W_]*(?:(?:model|train|loss)[\W_]+)?(?:(?P<forward>forward|fwd)|(?P<backward>backward|bwd)"
    r"|(?P<optimizer>optimi[sz]er|optim|opt(?=[\W_]*step)))(?:[\W_]*(?:pass|step|phase|update))?[\W_\d]*",
    re.IGNORECASE,
)
_FRAMING = (Kind.STEP, Kind.PHASE, Kind.RANGE)


@dataclass
class Layout:
    main: Hashable
    outlines: dict[Hashable, Outline]
    steps: list[Span]  # in order of time; at least one
    phases: set[str]  # the phases that have ranges
    has_operators: bool
    notes: list[Note] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.starts = [step.start for step in self.steps]

    def step_at(self, time: int) -> int:
        """The index of the last step begun by then, or of the first."""
        return max(0, bisect_right(self.starts, time) - 1)


def lay_out(trace: Trace) -> Layout:
    """Sort the trace's spans, outermost first, and find its frame. Unmarked traces get their phases inferred."""
    for spans in trace.threads.values():
        _sort(spans)
    framing = {thread: [span for span in spans if span.kind in _FRAMING] for thread, spans in trace.threads.items()}
    marks = [span for spans in framing.values() for span in spans]
    if not trace.marked:
        _infer_phases(trace, marks)
    outlines = {thread: outline(spans) for thread, spans in trace.threads.items()}

    def weight(thread: Hashable) -> tuple[bool, int, int, int]:
        kinds = [span.kind for span in framing[thread]]
        differentiable = len(outlines[thread].differentiable)
        return Kind.STEP in kinds, kinds.count(Kind.PHASE), differentiable, len(trace.threads[thread])

    main = max(trace.threads, key=weight, default=None)
    steps = [span for span in framing.get(main, ()) if span.kind is Kind.STEP]
    phases = {span.name for span in marks if span.kind is Kind.PHASE}
    notes = []
    if not steps and not trace.marked:
        steps = [Span(Kind.STEP, "", 0, 0, 0)]
        notes.append(Note("no-steps", "The trace marks no steps, so all of it is shown as one step."))
    if "forward" not in phases and not trace.marked:
        message = "The trace has no forward range: work that belongs to no other phase counts as forward."
        notes.append(Note("forward-inferred", message))
    has_operators = any(span.kind is Kind.OPERATOR for spans in trace.threads.values() for span in spans)
    return Layout(main, outlines, steps, phases, has_operators, notes)


def _sort(spans: list[Span]) -> None:
    launch = Kind.LAUNCH
    spans.sort(key=lambda span: (span.start, -span.end, span.kind is launch))


def _infer_phases(trace: Trace, marks: list[Span]) -> None:
    """Take the author's ranges as phases where torch's own marks, which are exact, are missing."""
    node_kind = Kind.NODE
    node_ends = sorted(span.end for spans in trace.threads.values() for span in spans if span.kind is node_kind)
    exact = {span.name for span in marks if span.kind is Kind.PHASE} | ({"backward"} if node_ends else set())
    moved = False
    for span in marks:
        if span.kind is Kind.RANGE and (match := _AUTHORS_PHASE.fullmatch(span.name)) and match.lastgroup not in exact:
            span.kind, span.name = Kind.PHASE, str(match.lastgroup)
    for span in marks:
        # An optimizer that is given a closure runs forward and backward inside its own range.
        if span.kind is Kind.PHASE and span.name == "optimizer" and "forward" not in exact:
            index = bisect_right(node_ends, span.end)
            if index and node_ends[index - 1] > span.start:
                span.start, moved = node_ends[index - 1], True
    if moved:
        for spans in trace.threads.values():
            _sort(spans)
