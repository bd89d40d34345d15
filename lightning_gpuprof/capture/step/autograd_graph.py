"""Walking the autograd graph just before backward."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from lightning_gpuprof.torch_internals import autograd

_NodeKey = tuple[int, type]  # Python's object for a node does not last, and holding one would keep its tensors


class Walk(NamedTuple):
    """The nodes of one backward call."""

    nodes: list[Any]
    continues: set[int]  # the earlier calls whose kept graphs it reaches, and whose nodes are left out


def nodes_behind(roots: Iterable[Any]) -> list[Any]:
    """Every node that tensors or gradient edges lead to."""
    nodes = _start_nodes(roots)
    seen = {None, *nodes}
    for node in nodes:
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                nodes.append(following)
    return nodes


def reaches_before(roots: Iterable[Any], number: int) -> bool:
    """Whether their graph has a node that was made before the one with this sequence number."""
    return any(not is_leaf(node) and autograd.sequence_number(node) < number for node in nodes_behind(roots))


def _start_nodes(roots: Iterable[Any]) -> list[Any]:
    starts = (root.grad_fn if isinstance(root, torch.Tensor) else getattr(root, "node", None) for root in roots)
    return list(dict.fromkeys(node for node in starts if node is not None))


class GraphWalker:
    """Walks the graph of each backward call of a step.

    ``autograd.grad`` may be called hundreds of times on one growing graph, so its walks stop where an earlier one was.
    """

    def __init__(self) -> None:
        self._calls = 0
        self._walked: dict[_NodeKey, int | None] = {}  # to the call that walked it, if that kept its graph

    def whole(self, roots: Iterable[Any]) -> Walk:
        self._calls += 1
        return Walk(nodes_behind(roots), set())

    def new_part(self, roots: Iterable[Any], keeps_graph: bool) -> Walk:
        call, self._calls = self._calls, self._calls + 1
        walk = Walk([], set())
        pending = _start_nodes(roots)
        seen = {None, *pending}
        for node in pending:
            if not is_leaf(node):
                key = (autograd.sequence_number(node), type(node))
                if key in self._walked:
                    if (earlier := self._walked[key]) is not None and earlier != call:
                        walk.continues.add(earlier)
                    continue
                self._walked[key] = call if keeps_graph else None
            walk.nodes.append(node)
            following = [edge for edge, _ in node.next_functions if edge not in seen]
            seen.update(following)
            pending += dict.fromkeys(following)
        return walk


def is_leaf(node: Any) -> bool:
    """Whether a node adds a gradient to a tensor's ``grad``."""
    return hasattr(node, "variable")
