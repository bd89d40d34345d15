"""The phases of a trace that has no marks of ours."""

import re
from bisect import bisect_right
from collections.abc import Hashable, Mapping

from msgspec import structs

from lightning_gpuprof.schema.trace import Kind, Span

# "forward", "Forward pass", "## backward ##", "optimizer.step()", "fwd_3"; not "forward:embedding" or "Block.forward"
_AUTHORS_PHASE = re.compile(
    r"[\W_]*(?:(?:model|train|loss)[\W_]+)?(?:(?P<forward>forward|fwd)|(?P<backward>backward|bwd)"
    r"|(?P<optimizer>optimi[sz]er|optim|opt(?=[\W_]*step)))(?:[\W_]*(?:pass|step|phase|update))?[\W_\d]*",
    re.IGNORECASE,
)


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
