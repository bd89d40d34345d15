"""A step as the FLOP counter knows it, and how one that began like the last takes over that one's operators."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from msgspec import structs

from lightning_gpuprof.analysis.attribution import compiled
from lightning_gpuprof.schema.trace import Kind, Span, Trace

_OUR_KINDS = (Kind.STEP, Kind.PHASE, Kind.LAYER, Kind.RANGE, Kind.OVERHEAD, *compiled.KINDS)


class RangeKey(NamedTuple):
    """All that is known of a range as it opens. Steps with equal keys did equal work."""

    kind: Kind
    name: str
    depth: int
    nodes_before: int
    inputs: tuple[Hashable, ...]  # for a layer


@dataclass
class CountedStep:
    first_node: int
    keys: list[RangeKey] = field(default_factory=list)  # of each range that opened on the step's thread
    backward: list[str] = field(default_factory=list)  # the layers, as backward went through them
    repeated: int = 0  # how many keys, from the first on, were as in the last step
    resumed: list[int] = field(default_factory=list)  # the ranges that were open when recording began
    trace: Trace = field(default_factory=lambda: Trace(marked=True))

    @functools.cached_property
    def ranges(self) -> list[Span]:
        """The span of each key, once the trace is whole."""
        return _our_ranges(self.trace)

    def can_be_repeated(self) -> bool:
        """Layer inputs vouch only for the matmuls that come after them."""
        first_inputs = next((index for index, key in enumerate(self.keys) if key.inputs), None)
        if first_inputs is None or len(self.ranges) != len(self.keys):
            return False
        return not _has_matmuls(self.trace, 0, self.ranges[first_inputs].start)

    def take_start_from(self, last: "CountedStep") -> None:
        """Fill in the part of this step that was not recorded, with `last`'s spans from before the first difference."""
        differs_at = last.start_of_range(self.repeated)
        recorded = _our_ranges(self.trace)
        time_shift = 0
        if recorded:  # the copies must end just before the recording begins
            time_shift = (recorded[0].start - 1) - differs_at
        # The recording began by opening the ranges that were open already. They get their true starts back.
        for index, span in zip(self.resumed, recorded[: len(self.resumed)], strict=True):
            span.start = last.ranges[index].start + time_shift
        self._copy_spans(last, differs_at, time_shift)
        self._copy_weight_gradients(last, differs_at)

    def start_of_range(self, index: int) -> int:
        """After the last range comes the end of the step."""
        whole_step = self.ranges[0]
        return self.ranges[index].start if index < len(self.ranges) else whole_step.end

    def _copy_spans(self, last: "CountedStep", until: int, time_shift: int) -> None:
        recorded_again = {id(last.ranges[index]) for index in self.resumed}
        node_shift = self.first_node - last.first_node
        for thread, spans in last.trace.threads.items():
            copies = self.trace.threads.setdefault(thread, [])
            for span in spans:
                if span.start < until and id(span) not in recorded_again:
                    start, end = span.start + time_shift, min(span.end, until) + time_shift
                    number = span.number + node_shift if span.number >= 0 else -1
                    copies.append(structs.replace(span, start=start, end=end, number=number))

    def _copy_weight_gradients(self, last: "CountedStep", until: int) -> None:
        """Copy the entries of the nodes whose spans were copied, and shift their numbers as those of the spans were.

        They are chosen by span, not by their numbers: autograd's own thread numbers a reentrant checkpoint's nodes.
        """
        node_shift = self.first_node - last.first_node
        earlier = (span for span in chain(*last.trace.threads.values()) if span.start < until)
        copied_nodes = {span.number for span in earlier if _is_of_backward(span)}
        for (thread, number), gradients in last.trace.weight_gradients.items():
            if number in copied_nodes:
                self.trace.weight_gradients[thread, number + node_shift] = gradients

    def may_differ_earlier(self, last: "CountedStep") -> bool:
        """Matmuls since the last edge of a range lead up to a layer's new inputs, so they may have changed too."""
        if not self.resumed or self.keys[self.repeated].kind is not Kind.LAYER:
            return False
        differs_at = last.start_of_range(self.repeated)
        edges = (time for span in last.ranges[: self.repeated] for time in (span.start, span.end))
        return _has_matmuls(last.trace, max(time for time in edges if time < differs_at), differs_at)


def _is_of_backward(span: Span) -> bool:
    """A node, or the event of its function: only those name a forward thread."""
    return span.kind is Kind.NODE or bool(span.forward_thread)


def _our_ranges(trace: Trace) -> list[Span]:
    """Those on the step's thread, in the order in which they opened."""
    for spans in trace.threads.values():
        ours = sorted((span for span in spans if span.kind in _OUR_KINDS), key=lambda span: (span.start, -span.end))
        if ours and ours[0].kind is Kind.STEP:
            return ours
    return []


def _has_matmuls(trace: Trace, start: int, end: int) -> bool:
    return any(span.call is not None and start <= span.start < end for span in chain(*trace.threads.values()))
