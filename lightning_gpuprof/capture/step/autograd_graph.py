"""Reading the autograd graph just before backward, without unpacking or changing anything in it."""

from collections.abc import Iterable
from typing import Any

import torch

from lightning_gpuprof.analysis.attribution.autograd import Creators
from lightning_gpuprof.analysis.attribution.places import OUTSIDE
from lightning_gpuprof.capture.step.model_map import tensors_in
from lightning_gpuprof.torch_internals import autograd, tensors

_MATMULS = {"MmBackward0": 0, "BmmBackward0": 0, "AddmmBackward0": 1, "BaddbmmBackward0": 1}  # the first factor's edge
_REARRANGING = (
    *("T", "Transpose", "Permute", "View", "UnsafeView", "ReshapeAlias", "Expand", "Squeeze", "Unsqueeze", "Select"),
    *("Slice", "Split", "SplitWithSizes", "Unbind", "Clone", "ToCopy", "Alias"),
)
_REARRANGING_NODES = frozenset(f"{name}Backward{overload}" for name in _REARRANGING for overload in "01")
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_Held = dict[int, tuple[int, int]]  # storage -> (the number of the first node to save it, bytes)


def nodes_behind(roots: Iterable[Any]) -> list[Any]:
    """Every node that tensors or gradient edges lead to."""
    starts = (root.grad_fn if isinstance(root, torch.Tensor) else getattr(root, "node", None) for root in roots)
    nodes = list(dict.fromkeys(node for node in starts if node is not None))
    seen = {None, *nodes}
    for node in nodes:
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                nodes.append(following)
    return nodes


def weight_gradients(nodes: list[Any]) -> dict[int, tuple[int, int]]:
    """For each matmul, by sequence number: how many gradients it has of weights, and how many in all."""
    found = {}
    for node in nodes:
        first = _MATMULS.get(type(node).__name__)
        if first is not None:
            factors = [edge for edge, _ in node.next_functions[first:] if edge is not None]
            found[autograd.sequence_number(node)] = (sum(map(_is_weight, factors)), len(factors))
    return found


def _is_weight(node: Any) -> bool:
    while type(node).__name__ in _REARRANGING_NODES:
        node = node.next_functions[0][0]
    return isinstance(getattr(node, "variable", None), torch.nn.Parameter)


class SavedTensors:
    """What a step's graphs hold: each storage once, under the first layer to save it, and no parameter."""

    def __init__(self) -> None:
        self._moments: list[tuple[int, _Held]] = []  # as each backward began: the next node's number, and what was held

    def read(self, nodes: list[Any], parameters: list[torch.Tensor]) -> None:
        """Call it before each backward. Nodes that are older than an earlier one were held then too."""
        held = _held_by(nodes, parameters)
        older = held
        for first_unborn, earlier in reversed(self._moments):
            if not (older := {storage: held for storage, held in older.items() if held[0] < first_unborn}):
                break
            earlier.update((storage, min(held, earlier.get(storage, held))) for storage, held in older.items())
        self._moments.append((autograd.next_sequence_number(), held))

    def by_layer(self, creators: Creators[str | None]) -> dict[str, int] | None:
        """The bytes at the moment when they were most; None if no backward ran."""
        if not self._moments:
            return None
        most = max((held for _, held in self._moments), key=lambda held: sum(size for _, size in held.values()))
        sizes: dict[str, int] = {}
        for number, size in most.values():
            layer = creators.find(number)
            layer = OUTSIDE if layer is None else layer
            sizes[layer] = sizes.get(layer, 0) + size
        return sizes


def _held_by(nodes: list[Any], parameters: list[torch.Tensor]) -> _Held:
    held: _Held = {}
    checkpoints: dict[Any, int] = {}

    def hold(value: Any, number: int) -> None:
        for storage, size in _storages(value):
            if storage not in held or number < held[storage][0]:
                held[storage] = (number, size)

    for node in nodes:
        attributes = autograd.saved_attributes(node.__class__)
        number = autograd.sequence_number(node) if attributes else 0
        for attribute in attributes:
            try:
                slot = getattr(node, attribute)
            except RuntimeError:  # freed by an earlier backward
                continue
            for saved in slot if isinstance(slot, tuple | list) else (slot,):
                data = getattr(saved, "data", None)
                if data is None or _is_of_parameter(data):
                    continue
                if not isinstance(data, torch.Tensor) and (frame := autograd.checkpoint_frame(saved)) is not None:
                    checkpoints[frame] = min(number, checkpoints.get(frame, number))
                else:
                    hold(data, number)
    for frame, number in checkpoints.items():
        hold(autograd.checkpoint_inputs(frame), number)
    for storage, _ in _storages(parameters):
        held.pop(storage, None)
    return held


def _is_of_parameter(value: Any) -> bool:
    """Also of a module outside the profiled one, such as a teacher."""
    return isinstance(value, torch.nn.Parameter) or isinstance(tensors.base_of(value), torch.nn.Parameter)


def _storages(value: Any) -> list[tuple[int, int]]:
    found = []
    for tensor in (value,) if isinstance(value, torch.Tensor) else tensors_in(value):
        try:
            if type(tensor) in _PLAIN and tensor.layout is torch.strided:
                found.append(tensors.storage_of(tensor))
            else:
                found += map(tensors.storage_of, tensors.local_tensors(tensor))
        except (RuntimeError, ValueError):  # torch.func's wrappers and lazy parameters have no storage
            continue
    return found
