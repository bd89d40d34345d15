"""Inferring the phases of another profiler's trace, which has none of our marks.

`layout` calls three functions in turn. `with_nodes` adds the autograd nodes that old traces lack.
`with_inferred_phases` takes the author's ranges with names such as "forward" for phases. `infer_phases` places the work
that is still in none, which stays in the phase "other" unless there is a reason to put it elsewhere:

- "transfer" gets the moves of a batch just after it is fetched.
- "optimizer" gets a gradient scaler's operators, and updates of weights where no optimizer has a range.
- "forward", if the trace has no range for it, gets a module's call, a range with "forward" in its name, an operator
  whose gradient backward computes, a matmul, convolution, attention, embedding or normalisation, and what lies between
  those, up to the loss. In a trace with no modules, no backward and no update, it gets all computation.
"""

import re
from bisect import bisect_right
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import NamedTuple

from msgspec import structs

from lightning_gpuprof.analysis.attribution import intervals
from lightning_gpuprof.analysis.attribution.autograd import Creators
from lightning_gpuprof.analysis.attribution.operators import COMPILED_FRAME
from lightning_gpuprof.analysis.attribution.places import INDUCTOR
from lightning_gpuprof.analysis.flops.registry import has_formula
from lightning_gpuprof.schema.trace import NO_UPDATE, Kind, Span, in_order

_MOVES = frozenset({"aten::to", "aten::copy_", "aten::pin_memory"})
_NO_COMPUTE = _MOVES | {"aten::item", "aten::is_nonzero", "aten::detach", "aten::detach_", "aten::lift_fresh"}
_OF_A_LAYER = re.compile(r"aten::(embedding(_bag)?|(layer|batch|group|instance|rms)_norm)$")
_FORWARD_RANGE = re.compile(r"(?!.*(backward|bwd)).*(forward|(?<![a-z])fwd)", re.IGNORECASE)
_SCALES_A_LOSS = ("aten::mul", "aten::div")
_SCALER = "aten::_amp_"
_OPTIMIZERS_UPDATE = re.compile(r"aten::(_fused_(adam|sgd|adagrad)|_foreach_(add|sub|addcdiv|addcmul|lerp)_$)")
_PLAIN_UPDATE = re.compile(r"aten::(add|sub|addcdiv|addcmul|lerp)_$")  # an update only if it follows backward
# "forward", "Forward pass", "## backward ##", "optimizer.step()", "fwd_3"; not "forward:embedding" or "Block.forward"
_AUTHORS_PHASE = re.compile(
    r"[\W_]*(?:(?:model|train|loss)[\W_]+)?(?:(?P<forward>forward|fwd)|(?P<backward>backward|bwd)"
    r"|(?P<optimizer>optimi[sz]er|optim|opt(?=[\W_]*step)))(?:[\W_]*(?:pass|step|phase|update))?[\W_\d]*",
    re.IGNORECASE,
)
_NODE_NAME = re.compile(r"\w+Backward\d*|torch::autograd::(AccumulateGrad|CopySlices|CopyBackwards|CppNode<.*>)")
_ENGINES_OWN = frozenset({"aten::add", "aten::add_", "aten::sum", "aten::to"})  # how autograd sums a node's results


def with_nodes(threads: dict[Hashable, list[Span]]) -> dict[Hashable, list[Span]]:
    """Put a node around each backward function, if the trace has none. Before 1.10, torch recorded none."""
    node = Kind.NODE
    if any(span.kind is node for spans in threads.values() for span in spans):
        return threads
    return {thread: [*_nodes_of(spans), *spans] for thread, spans in threads.items()}


def _nodes_of(spans: list[Span]) -> list[Span]:
    functions = {name for name in {span.name for span in spans} if _NODE_NAME.fullmatch(name)}
    if not functions:
        return []
    nodes: list[Span] = []
    is_open = False  # no other work has followed the last node
    for span in in_order(spans):
        if span.kind is not Kind.OPERATOR:
            continue
        if span.name in functions:
            nodes.append(structs.replace(span, kind=Kind.NODE, call=None))
            is_open = True
        elif is_open and span.end > nodes[-1].end:
            is_open = span.name in _ENGINES_OWN and span.number < 0
            if is_open:
                nodes[-1].end = span.end
    return nodes


def with_inferred_phases(threads: Mapping[Hashable, list[Span]]) -> dict[Hashable, list[Span]]:
    """Take the author's ranges as phases where torch's own marks, which are exact, are missing."""
    node, phase, authors = Kind.NODE, Kind.PHASE, Kind.RANGE
    node_ends = sorted(span.end for spans in threads.values() for span in spans if span.kind is node)
    exact = {span.name for spans in threads.values() for span in spans if span.kind is phase}
    if node_ends:
        exact.add("backward")

    def inferred(span: Span) -> Span:
        if span.kind is authors and (match := _AUTHORS_PHASE.fullmatch(span.name)) and match.lastgroup not in exact:
            span = structs.replace(span, kind=phase, name=str(match.lastgroup))
        if span.kind is phase and span.name == "optimizer" and "forward" not in exact:
            return _after_closure(span, node_ends)
        return span

    return {
        thread: [inferred(span) if span.kind is authors or span.kind is phase else span for span in spans]
        for thread, spans in threads.items()
    }


def _after_closure(optimizer: Span, node_ends: list[int]) -> Span:
    """An optimizer that is given a closure runs forward and backward inside its own range. Its own work follows."""
    ended = bisect_right(node_ends, optimizer.end)
    if ended and node_ends[ended - 1] > optimizer.start:
        return structs.replace(optimizer, start=node_ends[ended - 1])
    return optimizer


class InferredPhases(NamedTuple):
    """What `infer_phases` has found."""

    forward: intervals.Intervals  # when it ran, if the trace has no range for it
    ranges: list[Span]  # for the main thread's moves of a batch, its gradient scaler, and updates that have no range


@dataclass(slots=True)
class _Outermost:
    """A piece of work that is inside no other: an operator, launch, module call, node or phase, or a step's start."""

    span: Span
    is_forward: bool = False
    has_gradients: bool = False  # an operator in it ran in grad mode

    @property
    def ends_forward(self) -> bool:
        return self.span.kind in (Kind.NODE, Kind.PHASE, Kind.STEP)


class _BetweenPhases(NamedTuple):
    """The pieces between one node, phase or start of a step and the next."""

    opener: Span | None
    pieces: list[_Outermost]

    @property
    def follows_backward(self) -> bool:
        return self.opener is not None and (self.opener.kind is Kind.NODE or _is_phase(self.opener, "backward"))


def infer_phases(threads: Mapping[Hashable, list[Span]], main: Hashable, *, has_forward_range: bool) -> InferredPhases:
    """Find the phases of the work that no phase's range holds, by the rules at the top of this file.

    It goes through the main thread's work in order, together with the nodes and the forward work of the other threads.
    """
    evaluated = {span.number for spans in threads.values() for span in spans if span.kind is Kind.NODE}
    by_thread = {thread: _outermost_spans(spans, evaluated) for thread, spans in threads.items()}
    own = by_thread.pop(main, [])
    others = [piece for piece in chain(*by_thread.values()) if piece.is_forward or piece.span.kind is Kind.NODE]
    pieces = sorted(own + others, key=lambda piece: piece.span.start)
    if not has_forward_range and _is_inference_without_modules(pieces):
        for piece in own:
            piece.is_forward = _computes(piece.span)
    has_optimizer = any(_is_phase(piece.span, "optimizer") for piece in pieces)
    shows_grad_mode = any(piece.is_forward and piece.has_gradients for piece in pieces)
    passes, ranges = [], []
    for stretch in _split_at_phases(pieces):
        forward = [] if has_forward_range else _forward_in(stretch, shows_grad_mode)
        before, after = _operators_around(forward, stretch)
        passes += _with_work_between(forward)
        if stretch.opener is not None and _is_phase(stretch.opener, "data"):
            moves = takewhile(lambda span: span.name in _MOVES, before)
            ranges += [Span(Kind.PHASE, "transfer", span.start, span.end) for span in moves]
        scaling = [span for span in before + after if span.name.startswith(_SCALER)]
        ranges += [Span(Kind.PHASE, "optimizer", span.start, span.end, NO_UPDATE) for span in scaling]
        if not has_optimizer:
            ranges += _update(before, stretch.follows_backward) + _update(after, follows_backward=False)
    return InferredPhases(intervals.union(passes), ranges)


def _outermost_spans(spans: list[Span], evaluated: set[int]) -> list[_Outermost]:
    """One thread's pieces. `evaluated` has the sequence numbers of the nodes that backward ran."""
    pieces: list[_Outermost] = []
    creators: Creators[_Outermost] = Creators()
    outermost = None
    for span in spans:
        if span.kind is Kind.STEP:
            pieces.append(_Outermost(span))
            continue
        if outermost is None or span.end > outermost.span.end:
            if not _is_piece(span):
                continue
            outermost = _Outermost(span)
            pieces.append(outermost)
        if not (outermost.is_forward or outermost.ends_forward):
            outermost.is_forward = _shows_forward(span)
        if span.kind is Kind.OPERATOR and span.number >= 0:
            outermost.has_gradients = True
            creators.note(span.number, outermost)
    for creator in filter(None, map(creators.find, evaluated)):
        creator.is_forward = not creator.ends_forward
    return pieces


def _is_piece(span: Span) -> bool:
    if span.kind is Kind.OPERATOR:  # old traces record the user's ranges, which may hold a whole step, as operators
        return "::" in span.name or span.number >= 0 or span.name.startswith((*COMPILED_FRAME, INDUCTOR))
    return span.kind in (Kind.NODE, Kind.PHASE, Kind.LAUNCH) or _shows_forward(span)


def _shows_forward(span: Span) -> bool:
    if span.kind is Kind.OPERATOR:
        return has_formula(span.name) or _OF_A_LAYER.match(span.name) is not None
    return span.kind is Kind.LAYER or (span.kind is Kind.RANGE and _FORWARD_RANGE.match(span.name) is not None)


def _is_inference_without_modules(pieces: list[_Outermost]) -> bool:
    """Operators show that nothing trains, and no module shows where the model ends."""
    spans = [piece.span for piece in pieces]
    kinds = {span.kind for span in spans}
    if Kind.OPERATOR not in kinds or Kind.NODE in kinds or Kind.LAYER in kinds:
        return False
    return not any(
        span.name in ("backward", "optimizer") or span.name.startswith(_SCALER) or _OPTIMIZERS_UPDATE.match(span.name)
        for span in spans
    )


def _computes(span: Span) -> bool:
    return "Launch" in span.name if span.kind is Kind.LAUNCH else span.name not in _NO_COMPUTE


def _split_at_phases(pieces: list[_Outermost]) -> list[_BetweenPhases]:
    stretches = [_BetweenPhases(None, [])]
    for piece in pieces:
        if piece.ends_forward:
            stretches.append(_BetweenPhases(piece.span, []))
        else:
            stretches[-1].pieces.append(piece)
    return stretches


def _forward_in(stretch: _BetweenPhases, shows_grad_mode: bool) -> list[Span]:
    """The pieces of a stretch that are forward work.

    After backward, a matmul without gradients may be a metric's or an update's. It counts only where it could be a
    frozen part of the next pass: other forward work comes with it, and no module's call shows where the model is.
    """
    pieces = [piece for piece in stretch.pieces if piece.is_forward]
    if stretch.follows_backward and shows_grad_mode:
        certain = [piece for piece in pieces if piece.has_gradients or piece.span.kind is not Kind.OPERATOR]
        if not certain or any(piece.span.kind is Kind.LAYER for piece in certain):
            pieces = certain
    return [piece.span for piece in pieces]


def _with_work_between(forward: list[Span]) -> list[Span]:
    """Join the pieces of forward into one span that ends with the loss.

    The scaling of the loss, for a gradient scaler or for accumulation, stays apart, as metrics often come before it.
    """
    scalings = list(takewhile(lambda span: span.name in _SCALES_A_LOSS, reversed(forward)))
    up_to_loss = forward[: len(forward) - len(scalings)]
    if not up_to_loss:
        return scalings
    return [Span(Kind.PHASE, "forward", up_to_loss[0].start, max(span.end for span in up_to_loss)), *scalings]


def _operators_around(forward: list[Span], stretch: _BetweenPhases) -> tuple[list[Span], list[Span]]:
    """The stretch's operators before forward, and those after it."""
    operators = [piece.span for piece in stretch.pieces if piece.span.kind is Kind.OPERATOR]
    if not forward:
        return operators, []
    start, end = forward[0].start, max(span.end for span in forward)
    return [span for span in operators if span.start < start], [span for span in operators if span.end > end]


def _update(operators: list[Span], follows_backward: bool) -> list[Span]:
    """One range from the first update to the last, if there is any."""
    updates = [
        span
        for span in operators
        if _OPTIMIZERS_UPDATE.match(span.name) or (follows_backward and _PLAIN_UPDATE.match(span.name))
    ]
    return [Span(Kind.PHASE, "optimizer", updates[0].start, updates[-1].end)] if updates else []


def _is_phase(span: Span, name: str) -> bool:
    return span.kind is Kind.PHASE and span.name == name
