"""The layer of an allocation in a compiled graph, which allocates a kernel's outputs just before it launches it."""

from bisect import bisect_left
from collections.abc import Sequence

from lightning_gpuprof.analysis.attribution.sweep_state import PlacedAllocation
from lightning_gpuprof.schema.compiled import common_ancestor, read_launch
from lightning_gpuprof.schema.trace import Kind, Span


class CompiledLayers:
    def __init__(self, marks: Sequence[Span]) -> None:
        self._graphs = [span for span in marks if span.kind is Kind.GRAPH]
        self._launches = sorted((span for span in marks if span.kind is Kind.GRAPH_LAUNCH), key=lambda span: span.end)
        self._ends = [span.end for span in self._launches]

    def of(self, event: PlacedAllocation) -> str | None:
        """That of the launch that it is in, or that comes next in its graph; else the layer that is running."""
        following = bisect_left(self._ends, event.time)
        if following < len(self._launches):
            span = self._launches[following]
            in_one_graph = any(graph.start <= event.time and span.end <= graph.end for graph in self._graphs)
            if in_one_graph and (launch := read_launch(span.name)) and launch.layers:
                return common_ancestor(launch.layers)
        return event.place.layer
