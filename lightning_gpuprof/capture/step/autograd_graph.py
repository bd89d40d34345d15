"""Reading the autograd graph just before backward: its nodes, and which of a matmul's gradients are of weights."""

from collections.abc import Iterable
from enum import Enum, auto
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


def _node_types(*operators: str) -> frozenset[str]:
    return frozenset(f"{name}Backward{overload}" for name in operators for overload in ("", "0", "1"))


_FIRST_FACTOR = {"MmBackward0": 0, "BmmBackward0": 0, "AddmmBackward0": 1, "BaddbmmBackward0": 1}  # its edge
_REARRANGING = _node_types(
    *("T", "Transpose", "Permute", "View", "UnsafeView", "ReshapeAlias", "Expand", "Squeeze", "Unsqueeze", "Select"),
    *("Slice", "Split", "SplitWithSizes", "Unbind", "Clone", "ToCopy", "Alias", "Repeat", "Conj", "AsStrided"),
    *("WeightNormInterface", "_ToTorchTensor", "Redistribute"),
)
_PICKING = _node_types("Index", "IndexSelect", "Gather")
_JOINING = _node_types("Cat", "Stack")
# What a weight may be computed with, as under pruning, a parametrization or fake quantization.
_ELEMENTWISE = _node_types("Mul", "Div", "Add", "Sub", "Where", "MaskedFill", "Clamp", "Round", "Tril", "Triu")
_DEPTH = 4
_FROZEN_LINEAR = "_QuantizedLinearBackward"  # of `estimate(quantize=)`


class _Factor(Enum):
    WEIGHT = auto()
    INPUT = auto()
    UNKNOWN = auto()


def weight_gradients(nodes: list[Any]) -> dict[int, tuple[int, int]]:
    """For each matmul, by sequence number: how many gradients it has of weights, and how many in all.

    One with a factor that may be either is left out, and so stays unsplit.
    """
    found = {}
    for node in nodes:
        first = _FIRST_FACTOR.get(type(node).__name__)
        if first is not None:
            factors = [_factor(edge, _DEPTH) for edge, _ in node.next_functions[first:] if edge is not None]
            if _Factor.UNKNOWN not in factors:
                found[autograd.sequence_number(node)] = (factors.count(_Factor.WEIGHT), len(factors))
        elif type(node).__name__ == _FROZEN_LINEAR:
            found[autograd.sequence_number(node)] = (0, 1)
    return found


def _factor(node: Any, depth: int) -> _Factor:
    """What a matmul's operand is, judged by the node that made it and by up to `depth` nodes before that."""
    node = _before_rearranging(node)
    kind = type(node).__name__
    if _parameter(node) is not None:
        return _Factor.WEIGHT
    if not depth or not (kind in _PICKING or kind in _JOINING or kind in _ELEMENTWISE or kind == "MmBackward0"):
        return _Factor.INPUT
    sources = [_before_rearranging(edge) for edge, _ in node.next_functions if edge is not None]
    parameters = [parameter for parameter in map(_parameter, sources) if parameter is not None]
    if kind == "MmBackward0":  # of two weights, as LoRA's are when they are merged
        return _Factor.UNKNOWN if len(parameters) == 2 else _Factor.INPUT
    computed = [source for source in sources if _parameter(source) is None]
    if any(_factor(source, depth - 1) is _Factor.INPUT for source in computed):
        return _Factor.INPUT
    if kind in _PICKING and parameters:  # whole matrices are experts, while rows may be embeddings
        return _Factor.WEIGHT if parameters[0].dim() > 2 else _Factor.UNKNOWN
    if kind in _JOINING and len(parameters) == len(node.next_functions):  # all its parts are trainable
        return _Factor.WEIGHT
    if computed:  # none of them is an input, so this may be a derived weight
        return _Factor.UNKNOWN
    if any(parameter.dim() == 2 for parameter in parameters):
        return _Factor.UNKNOWN  # a masked weight, or an activation plus a position table
    return _Factor.INPUT  # a frozen activation with a scale, a bias or a class token


def _before_rearranging(node: Any) -> Any:
    while type(node).__name__ in _REARRANGING:
        node = next((edge for edge, _ in node.next_functions if edge is not None), None)
    return node


def _parameter(node: Any) -> torch.nn.Parameter | None:
    variable = getattr(node, "variable", None)
    return variable if isinstance(variable, torch.nn.Parameter) else None
