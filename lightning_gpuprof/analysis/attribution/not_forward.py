"""In a trace with no forward range, the operators that are known to be no part of forward.

They are those that move a batch just after it is fetched, those between the end of a backward pass and the start of
the next forward one, and the seed of the first gradient. Each gets a phase range of its own extent.
"""

import re
from collections.abc import Hashable, Iterator

from lightning_gpuprof.analysis.flops.registry import has_formula
from lightning_gpuprof.schema.trace import Kind, Span, in_order

_BETWEEN_PHASES = ""
_MOVES = frozenset({"aten::to", "aten::copy_", "aten::pin_memory"})
_UPDATES = re.compile(r"aten::(_fused_(adam|sgd|adagrad)|(_foreach_)?(add|sub|addcdiv|addcmul|lerp)_$)")
# A loop does these with gradients on, also outside forward.
_NEUTRAL = frozenset(
    {*_MOVES, "aten::item", "aten::detach", "aten::is_nonzero", "aten::lift_fresh", "aten::detach_", "aten::empty"}
)
_LANDMARKS = (Kind.OPERATOR, Kind.NODE, Kind.PHASE, Kind.LAYER)


def without_forward(threads: dict[Hashable, list[Span]], main: Hashable) -> dict[Hashable, list[Span]]:
    """The sorted spans of each thread that needs such ranges, with them."""
    added: dict[Hashable, list[Span]] = {}
    nodes_elsewhere: list[Span] = []
    for thread, spans in threads.items():
        outermost = list(_outermost(spans)) if thread != main else []
        nodes = [span for span in outermost if span.kind is Kind.NODE]
        operators = [span for span in outermost if span.kind is Kind.OPERATOR]
        nodes_elsewhere += nodes
        if nodes and all(span.number < 0 for span in operators):  # autograd's own thread, which runs hooks too
            added[thread] = [_phase(_BETWEEN_PHASES, span) for span in operators]
    if main in threads:
        has_optimizer = any(span.kind is Kind.PHASE and span.name == "optimizer" for span in threads[main])
        added[main] = []
        for phase, operators in _stretches(threads[main], nodes_elsewhere):
            may_update = phase == _BETWEEN_PHASES and not has_optimizer
            added[main] += _with_update(operators) if may_update else [_phase(phase, span) for span in operators]
    return {thread: in_order([*phases, *threads[thread]]) for thread, phases in added.items() if phases}


def _stretches(spans: list[Span], nodes_elsewhere: list[Span]) -> list[tuple[str, list[Span]]]:
    """The main thread's runs of outermost operators that are not forward, each with its phase."""
    steps = [span for span in spans if span.kind is Kind.STEP]
    stretches: list[tuple[str, list[Span]]] = []
    phase: str | None = None  # None for forward
    previous = None
    for span in in_order([*steps, *_outermost(spans), *nodes_elsewhere]):
        before, phase = phase, _phase_from(span, phase)
        if phase is not None and phase != before:
            stretches.append((phase, []))
            if span.kind is Kind.NODE and previous is not None and previous.name == "aten::ones_like":
                stretches[-1][1].append(previous)
        if phase is not None and span.kind is Kind.OPERATOR:
            stretches[-1][1].append(span)
        previous = span
    return stretches


def _with_update(operators: list[Span]) -> list[Span]:
    """Ranges for what follows backward, where no optimizer has one: it runs from the first update to the last."""
    updates = [index for index, span in enumerate(operators) if _UPDATES.match(span.name)]
    if not updates:
        return [_phase(_BETWEEN_PHASES, span) for span in operators]
    first, last = updates[0], updates[-1]
    around = [_phase(_BETWEEN_PHASES, span) for span in (*operators[:first], *operators[last + 1 :])]
    return [*around, Span(Kind.PHASE, "optimizer", operators[first].start, operators[last].end)]


def _phase_from(span: Span, phase: str | None) -> str | None:
    """The phase that holds from this outermost span on, given the one before it."""
    if span.kind is Kind.NODE:
        return _BETWEEN_PHASES
    if span.kind is Kind.PHASE:
        return "transfer" if span.name == "data" else phase
    if span.kind in (Kind.STEP, Kind.LAYER) or (phase == "transfer" and span.name not in _MOVES):
        return None
    starts_forward = has_formula(span.name) or (span.number >= 0 and span.name not in _NEUTRAL)
    return None if starts_forward else phase


def _outermost(spans: list[Span]) -> Iterator[Span]:
    end = None
    for span in spans:
        if span.kind in _LANDMARKS and (end is None or span.end > end):
            end = span.end
            yield span


def _phase(name: str, around: Span) -> Span:
    return Span(Kind.PHASE, name, around.start, around.end)
