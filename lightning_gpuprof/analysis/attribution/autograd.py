"""From an autograd node to its layer: backward work belongs to the layer whose forward created the node.

Each thread counts the nodes that it creates. The profiler stamps a forward operator with the count as it begins, its
sequence number, and stamps the node with the same number when backward evaluates it. While the sweep walks forward,
`Creators` notes the place of each number. `AutogradNodes.open` then looks the node's number up.

Under activation checkpointing a node first runs a part of forward again. That work goes to the phase "recompute".
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Generic, NamedTuple, TypeVar

from msgspec.structs import replace

from lightning_gpuprof.analysis.attribution.places import ACCUMULATION, Place, Places
from lightning_gpuprof.analysis.attribution.sweep_state import Frame, OpenNode
from lightning_gpuprof.schema.trace import Kind, Span, Trace

_T = TypeVar("_T")
# Operators that say nothing about the grad mode: they take no tensor, or come with saving one.
_NEUTRAL = {
    f"aten::{name}"
    for name in ("detach", "empty", "empty_strided", "zeros", "ones", "full", "arange", "eye", "scalar_tensor")
} | {"aten::_efficientzerotensor"}
_VOTES = 2000  # enough to tell one thread from another


class Creators(Generic[_T]):
    """Tells which owner, such as a layer, created the autograd node of each sequence number on one thread.

    An operator is stamped with the next free number, so node n belongs to the last operator stamped n or less. An exact
    match would lose the extra nodes of in-place operations on views.
    """

    def __init__(self) -> None:
        self._numbers: list[int] = []
        self._owners: list[_T] = []
        self._first_owners: list[_T] = []

    def note(self, number: int, owner: _T) -> None:
        """Note that the nodes from this number on are `owner`'s. Call it in the order in which forward ran."""
        numbers = self._numbers
        if not numbers or number > numbers[-1]:
            numbers.append(number)
            self._owners.append(owner)
            self._first_owners.append(owner)
        elif number == numbers[-1]:
            self._owners[-1] = owner

    def shifted(self, by: int, below: int) -> "Creators[_T]":
        """A copy for a later step that makes the same nodes: it has the numbers under `below`, each raised `by`."""
        later: Creators[_T] = Creators()
        count = bisect_left(self._numbers, below)
        later._numbers = [number + by for number in self._numbers[:count]]
        later._owners, later._first_owners = self._owners[:count], self._first_owners[:count]
        return later

    def find(self, number: int) -> _T | None:
        """The owner that created this node; None if the node is older than all that were noted."""
        index = bisect_right(self._numbers, number)
        return self._owners[index - 1] if index else None

    def find_next(self, number: int) -> _T | None:
        """The owner of the first operator that ran after this node was created."""
        index = bisect_right(self._numbers, number)
        return self._first_owners[index] if index < len(self._numbers) else None


class AutogradPositions(NamedTuple):
    """The indices of autograd's events in one thread's sorted spans."""

    nodes: list[int]
    differentiable: list[int]  # operators that ran with gradients on


class AutogradNodes:
    """Learns from forward where each node was created, and places the node there when backward evaluates it."""

    def __init__(
        self,
        trace: Trace,
        threads: Mapping[Hashable, list[Span]],
        positions: Mapping[Hashable, AutogradPositions],
        places: Places,
    ) -> None:
        self.creators: dict[Hashable, Creators[Place]] = {thread: Creators() for thread in threads}
        self.callers: dict[str, str | None] = {}  # the layer that last called each layer in forward
        self._threads, self._positions, self._places = threads, positions, places
        self.forward_threads = _match_forward_threads(threads, positions)
        self._weight_gradients = trace.weight_gradients

    def open(self, frame: Frame, thread: Hashable, index: int) -> None:
        """Give a node's frame the layer that created the node. `index` is its position among its thread's spans."""
        span = frame.span
        forward_thread = self.forward_threads.get(span.forward_thread)
        creator = None if forward_thread is None else _creator(self.creators[forward_thread], span)
        layer, ranges = (creator.layer, creator.ranges) if creator else (None, ())
        if span.name.endswith("AccumulateGrad"):
            layer, ranges = ACCUMULATION, ()
        if frame.place.ranges:
            ranges = tuple(dict.fromkeys(ranges + frame.place.ranges))
        frame.place = place = self._places["backward", layer, ranges]
        frame.operator, frame.in_aten, frame.matmul = span.name, False, None
        frame.node = node = OpenNode(span.name, place, recompute_place=place, number=span.number)
        node.gradients = self._weight_gradients.get((forward_thread, span.number))
        if recomputed := self._recomputation_in(thread, index):
            # The node is the checkpointed function's last; the function itself ran where its layers were called.
            owner = layer if recomputed.first_layer is None else self.callers.get(recomputed.first_layer)
            node.recompute_since, node.recompute_until = recomputed.since, recomputed.until
            node.recompute_place = self._places["recompute", owner, ranges]

    def _recomputation_in(self, thread: Hashable, index: int) -> "_Recomputation | None":
        """Only a node that holds an operator with gradients on can recompute, so the others are not searched."""
        spans, differentiable = self._threads[thread], self._positions[thread].differentiable
        following = bisect_right(differentiable, index)
        has_gradients_on = following < len(differentiable) and spans[differentiable[following]].end <= spans[index].end
        return _find_recomputation(spans, index) if has_gradients_on else None

    def close(self, node: OpenNode) -> None:
        """Tell the node's matmuls what is known only now: which was cut short, and which gradients they compute."""
        # Checkpointing stops early by raising while the last operator saves its inputs: that one never runs.
        if node.last_recomputed is not None:
            node.last_recomputed.cut_short = True
        if node.gradients is not None and node.gradients[1] == len(node.matmuls):
            for matmul in node.matmuls:
                matmul.gradients = node.gradients


def _creator(creators: Creators[Place], node: Span) -> Place | None:
    """TorchScript makes one node for a whole graph, before any operator of it runs."""
    if node.name.endswith("DifferentiableGraphBackward"):
        return creators.find_next(node.number)
    return creators.find(node.number)


def find_autograd_spans(spans: list[Span]) -> AutogradPositions:
    """Find the nodes and the forward operators among one thread's sorted spans. It changes the list.

    torch records a node as two spans, and only the inner one has reliable numbers. So the outer span is replaced by one
    that has them, and afterwards only nodes and forward operators have a sequence number.
    """
    found = AutogradPositions([], [])
    node_kind, operator_kind = Kind.NODE, Kind.OPERATOR
    node = None
    for index, span in enumerate(spans):
        if span.kind is node_kind:
            node = span
            found.nodes.append(index)
        elif span.number >= 0 and span.kind is operator_kind:
            if node is not None and span.name == node.name:
                spans[found.nodes[-1]] = replace(node, number=span.number, forward_thread=span.forward_thread)
                spans[index] = replace(span, number=-1)
            elif span.forward_thread:
                spans[index] = replace(span, number=-1)
            else:
                found.differentiable.append(index)
    return found


def _match_forward_threads(
    threads: Mapping[Hashable, list[Span]], positions: Mapping[Hashable, AutogradPositions]
) -> dict[int, Hashable]:
    """Match the profiler's own thread ids, which nodes carry, with the threads of the trace.

    Each thread counts from zero, so numbers alone can fit several. ``AddmmBackward0`` votes for the thread whose
    operator of that number is ``aten::addmm``.
    """
    candidates = [thread for thread in threads if positions[thread].differentiable]
    nodes = [threads[thread][index] for thread in threads for index in positions[thread].nodes]
    if len(candidates) < 2:
        return dict.fromkeys({node.forward_thread for node in nodes}, candidates[0]) if candidates else {}
    names = {
        thread: {
            threads[thread][index].number: threads[thread][index].name for index in positions[thread].differentiable
        }
        for thread in candidates
    }
    votes: dict[int, Counter[Hashable]] = {}
    for node in nodes:
        ballot = votes.setdefault(node.forward_thread, Counter())
        if ballot.total() < _VOTES:
            for thread in candidates:
                if (name := names[thread].get(node.number)) is not None:
                    stem = name.removeprefix("aten::").replace("_", "").lower()
                    ballot[thread] += 10 if node.name.lower().startswith(stem) else 1
    return {number: ballot.most_common(1)[0][0] for number, ballot in votes.items() if ballot}


class _Recomputation(NamedTuple):
    """The part of a node in which checkpointing runs forward again."""

    since: int
    until: int  # operators of the node that start between the two are forward work
    first_layer: str | None  # the first that it calls


def _find_recomputation(spans: list[Span], at: int) -> _Recomputation | None:
    """Forward work inside the node at `at`: operators with gradients on, followed by backward work with them off.

    Under ``create_graph`` gradients stay on to the node's end, and that is not recomputation. Nor is the work of
    hooks that run before the node's own function: FSDP's makes views of the gathered weights with gradients on.
    """
    node = spans[at]
    since = node.start
    until = nested_until = node.start - 1
    first_layer = None
    backward_follows = False
    for index in range(at + 1, len(spans)):
        span = spans[index]
        if span.end > node.end:
            break
        if span.end <= nested_until:
            continue
        if span.kind is Kind.NODE:
            nested_until, backward_follows = span.end, True
        elif span.kind is Kind.OPERATOR and span.name == node.name:
            since = span.start
            until, first_layer, backward_follows = node.start - 1, None, False
        elif span.kind is Kind.LAYER:
            first_layer = span.name if first_layer is None else first_layer
        elif span.kind is Kind.OPERATOR and span.name not in _NEUTRAL:
            if span.number >= 0:
                until, backward_follows = max(until, span.end), False
            elif span.end > until and "::" in span.name:
                backward_follows = True
    return _Recomputation(since, until, first_layer) if backward_follows and until >= node.start else None
