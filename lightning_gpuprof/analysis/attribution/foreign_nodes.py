"""Autograd nodes for traces from before torch 1.10, which have no event around the engine's work on a node."""

import re
from collections.abc import Hashable

from msgspec import structs

from lightning_gpuprof.schema.trace import Kind, Span, in_order

_NODE_NAME = re.compile(r"\w+Backward\d*|torch::autograd::(AccumulateGrad|CopySlices|CopyBackwards|CppNode<.*>)")
_ENGINES_OWN = frozenset({"aten::add", "aten::add_", "aten::sum", "aten::to"})  # it fits and adds up a node's results


def with_nodes(threads: dict[Hashable, list[Span]]) -> dict[Hashable, list[Span]]:
    """The same threads, with a node around each backward function if the trace has none."""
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
