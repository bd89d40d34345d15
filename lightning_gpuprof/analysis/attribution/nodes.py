"""The autograd nodes of a trace: each works for the layer whose forward created it."""

from bisect import bisect_right
from collections.abc import Hashable, Mapping

from lightning_gpuprof.analysis.attribution.autograd import (
    AutogradPositions,
    Creators,
    Recomputation,
    forward_threads,
    recomputation,
)
from lightning_gpuprof.analysis.attribution.places import ACCUMULATION, Place, Places
from lightning_gpuprof.analysis.attribution.sweep_state import Frame, OpenNode
from lightning_gpuprof.schema.trace import Span, Trace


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
        self.forward_threads = forward_threads(threads, positions)
        self._weight_gradients = trace.weight_gradients

    def open(self, frame: Frame, thread: Hashable, index: int) -> None:
        """`index` is the position of the node's span among those of its thread."""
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
        if recomputed := self._recomputation(thread, index):
            # The node is the checkpointed function's last; the function itself ran where its layers were called.
            owner = layer if recomputed.first_layer is None else self.callers.get(recomputed.first_layer)
            node.recompute_since, node.recompute_until = recomputed.since, recomputed.until
            node.recompute_place = self._places["recompute", owner, ranges]

    def _recomputation(self, thread: Hashable, index: int) -> Recomputation | None:
        spans, differentiable = self._threads[thread], self._positions[thread].differentiable
        following = bisect_right(differentiable, index)
        has_gradients_on = following < len(differentiable) and spans[differentiable[following]].end <= spans[index].end
        return recomputation(spans, index) if has_gradients_on else None

    def close(self, node: OpenNode) -> None:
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
