"""Which of a matmul's gradients are of weights, and which of its inputs."""

from enum import Enum, auto
from typing import Any

import torch

from lightning_gpuprof.torch_internals import autograd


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
