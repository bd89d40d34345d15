"""Reading the autograd graph just before backward, without unpacking or changing anything in it.

`GraphWalker` lists its nodes. `weight_gradients` tells from them which of a matmul's gradients are of weights, and
`SavedTensors` what they hold for backward. Saved-tensor hooks could tell that too, but would displace those of
checkpointing and of the user.
"""

import contextlib
import re
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.autograd.function import FunctionCtx

from lightning_gpuprof.analysis.attribution.autograd import Creators
from lightning_gpuprof.analysis.attribution.places import OUTSIDE
from lightning_gpuprof.capture.step.model_map import Locate
from lightning_gpuprof.schema.memory import KnownTensor
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.torch_internals import autograd, tensors
from lightning_gpuprof.torch_internals.tensors import tensors_held_by, tensors_in

_NodeKey = tuple[int, type]  # a node's number and type, as holding the node itself would keep its tensors alive

_FIRST_FACTOR = {"MmBackward0": 0, "BmmBackward0": 0, "AddmmBackward0": 1, "BaddbmmBackward0": 1}  # by edge
_DEPTH = 4
_FROZEN_LINEAR = "_QuantizedLinearBackward"  # of `estimate(quantize=)`

SavedInGraphs = dict[tuple[int, int], str]  # (a compiled graph's node, a storage) -> the layer that needs it

_TORCHSCRIPT_NODE = "DifferentiableGraphBackward"
_EXTENSION_NODE = "torch::autograd::CppNode"
_RANDOM_STATE = re.compile(r"fwd_\w*state")  # as reentrant checkpoints name their copies of the generators' states
_TORCHSCRIPT = Note(
    "no-saved-bytes", "Saved bytes are unknown: TorchScript does not show what a scripted or traced module keeps."
)
_UNSIZED = Note(
    "no-saved-bytes",
    "Saved bytes are unknown: the graph holds values whose size cannot be seen, such as the handles of saved-tensor "
    "hooks that keep the tensors elsewhere, or tensors of an opaque layout.",
)
_EXTENSION = Note(
    "saved-bytes-partly", "Saved bytes are a lower bound: they miss what the operators of C++ extensions keep."
)
_IN_PLACE_ON_A_VIEW = Note(
    "saved-bytes-partly",
    "Saved bytes are a lower bound: before 2.14, torch does not show what an in-place operation on a view keeps.",
)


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
    """Whether the graph behind these tensors has a node that was made before the one with this sequence number."""
    return any(not is_leaf(node) and autograd.sequence_number(node) < number for node in nodes_behind(roots))


def is_leaf(node: Any) -> bool:
    """Whether a node adds a gradient to a tensor's ``grad``."""
    return hasattr(node, "variable")


def _start_nodes(roots: Iterable[Any]) -> list[Any]:
    starts = (root.grad_fn if isinstance(root, torch.Tensor) else getattr(root, "node", None) for root in roots)
    return list(dict.fromkeys(node for node in starts if node is not None))


class GraphWalker:
    """Walks the graph of each backward call of a step.

    ``autograd.grad`` may be called hundreds of times on one growing graph, so its walks stop where an earlier one was.
    """

    def __init__(self) -> None:
        self._calls = 0
        self._walked: dict[_NodeKey, int | None] = {}  # the call that walked each, if it kept its graph

    def whole(self, roots: Iterable[Any]) -> Walk:
        """Walk the whole graph, as for ``backward``."""
        self._calls += 1
        return Walk(nodes_behind(roots), set())

    def new_part(self, roots: Iterable[Any], keeps_graph: bool) -> Walk:
        """Walk the nodes that no earlier call of this method has, as for ``autograd.grad``."""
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


def _node_types(*operators: str) -> frozenset[str]:
    return frozenset(f"{name}Backward{overload}" for name in operators for overload in ("", "0", "1"))


_REARRANGING = _node_types(
    *("T", "Transpose", "Permute", "View", "UnsafeView", "ReshapeAlias", "Expand", "Squeeze", "Unsqueeze", "Select"),
    *("Slice", "Split", "SplitWithSizes", "Unbind", "Clone", "ToCopy", "Alias", "Repeat", "Conj", "AsStrided"),
    *("WeightNormInterface", "_ToTorchTensor", "Redistribute"),
)
_PICKING = _node_types("Index", "IndexSelect", "Gather")
_JOINING = _node_types("Cat", "Stack")
# What a weight may be computed with, as under pruning, a parametrization or fake quantization.
_ELEMENTWISE = _node_types("Mul", "Div", "Add", "Sub", "Where", "MaskedFill", "Clamp", "Round", "Tril", "Triu")


class _Factor(Enum):
    """What an operand of a matmul is."""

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


@dataclass
class _SavedStorage:
    """One storage that a graph holds, from the backward call `first` through the call `last`."""

    identity: int
    node: int  # the number of the first node to save it
    capacity: int
    first: int = 0
    last: int = 0
    address: int | None = None  # on the device, where that is wanted
    # While only parts of it are saved, and nothing says that this step made it: the storage, and each part's bytes.
    reference: "weakref.ref[Any] | None" = None
    views: dict[tuple[int, int], int] = field(default_factory=dict)

    def size(self) -> int:
        """Its bytes, asked after the step. Of one that outlives the step, as a dataset, only the saved slices count."""
        if self.reference is not None and self.reference() is not None:
            return min(self.capacity, sum(self.views.values()))
        return self.capacity

    def absorb(self, other: "_SavedStorage") -> None:
        self.node, self.last = min(self.node, other.node), max(self.last, other.last)
        self.views |= other.views
        if other.reference is None:
            self.reference = None


class SavedTensors:
    """Adds up what a step's graphs hold for backward.

    Each storage counts once, under the first layer to save it. The model's own tensors do not count.

    Attributes:
        notes: Why the sizes are unknown, or only a lower bound.
    """

    def __init__(self, locate: Locate | None = None) -> None:
        self._locate = locate
        self.notes: set[Note] = set()
        self._first_node = autograd.next_sequence_number()
        self._next_nodes: list[int] = []  # for each backward call, the number of the first node that came after it
        self._seen: list[dict[int, _SavedStorage]] = []  # for each backward call, what its graph held, by identity
        self._continued_by: dict[int, int] = {}  # a call whose graph was kept -> the last one that went through it

    def read(self, walk: Walk, own_tensors: set[int]) -> None:
        """Read the graph of a backward that is about to run. `own_tensors` are the model's storages."""
        call = len(self._seen)
        self._next_nodes.append(autograd.next_sequence_number())
        self._continued_by.update(dict.fromkeys(walk.continues, call))
        held: dict[int, _SavedStorage] = {}
        for value, node in self._saved_in(walk.nodes):
            if not self._hold_all(held, value, node) and autograd.can_read_saved():
                self.notes.add(_UNSIZED)
        self._seen.append({identity: storage for identity, storage in held.items() if identity not in own_tensors})

    def _saved_in(self, nodes: list[Any]) -> Iterator[tuple[Any, int]]:
        """Each saved value, with its node's number."""
        checkpoints: dict[Any, int] = {}
        for node in map(autograd.unwrapped, nodes):
            attributes = autograd.saved_attributes(node.__class__)
            if not attributes:
                self._note_if_closed(node)
                continue
            number = autograd.sequence_number(node)
            if isinstance(node, FunctionCtx):
                yield from ((tensor, number) for tensor in _kept_on_context(node))
            for saved in _slots(node, attributes):
                data = getattr(saved, "data", None)
                if data is None:
                    continue
                if not isinstance(data, torch.Tensor) and (frame := autograd.checkpoint_frame(saved)) is not None:
                    checkpoints[frame] = min(number, checkpoints.get(frame, number))
                else:
                    yield data, number
        for frame, number in checkpoints.items():
            yield from ((value, number) for value in autograd.checkpoint_inputs(frame) if value is not None)

    def _note_if_closed(self, node: Any) -> None:
        """Leave a note for a node that may hold tensors without showing them."""
        kind = type(node).__name__
        if kind == "CopySlices":
            self.notes.add(_IN_PLACE_ON_A_VIEW)
        elif kind == "CppFunction":
            if node.name().endswith(_TORCHSCRIPT_NODE):
                self.notes.add(_TORCHSCRIPT)
            elif node.name().startswith(_EXTENSION_NODE):
                self.notes.add(_EXTENSION)

    def _hold_all(self, held: dict[int, _SavedStorage], value: Any, node: int) -> bool:
        """Add a saved tensor, or what a pack hook has made of one. Returns whether all of it could be sized."""
        inside = tensors_held_by(value)
        if not inside:
            return False
        try:
            for tensor in inside:
                if _is_of_parameter(tensor):
                    continue
                if not (parts := tensors.local_tensors(tensor)):
                    return False
                for part in parts:
                    self._hold(held, part, node)
        except (RuntimeError, ValueError):  # torch.func's wrappers have no storage
            return False
        return True

    def _hold(self, held: dict[int, _SavedStorage], tensor: torch.Tensor, node: int) -> None:
        identity, capacity = tensors.storage_of(tensor)
        storage = _SavedStorage(identity, node, capacity)
        size = tensor.numel() * tensor.element_size()
        if size < capacity and not self._is_from_this_step(tensor):
            storage.reference = weakref.ref(tensor.untyped_storage())
            storage.views[int(tensor.storage_offset()), size] = size
        if held.setdefault(identity, storage) is not storage:
            held[identity].absorb(storage)
        elif self._locate is not None and (block := self._locate(tensor)) is not None:
            storage.address = block[0]

    def _is_from_this_step(self, tensor: torch.Tensor) -> bool:
        base = tensors.base_of(tensor)
        maker = (tensor if base is None else base).grad_fn
        return maker is not None and autograd.sequence_number(maker) >= self._first_node

    @property
    def _is_out_of_sight(self) -> bool:
        return _TORCHSCRIPT in self.notes or _UNSIZED in self.notes or not autograd.can_read_saved()

    def by_layer(self, creators: Creators[str | None], in_graphs: SavedInGraphs) -> dict[str, int] | None:
        """Each layer's saved bytes at the backward call where their sum was highest; None if that is not known."""
        if not self._seen or self._is_out_of_sight:
            return None
        storages = [(storage, storage.size()) for storage in self._lifetimes()]
        changes = [0] * (len(self._seen) + 1)
        for storage, size in storages:
            changes[storage.first] += size
            changes[storage.last + 1] -= size
        totals = list(accumulate(changes))
        fullest = totals.index(max(totals))
        sizes: dict[str, int] = {}
        for storage, size in storages:
            if storage.first <= fullest <= storage.last:
                layer = in_graphs.get((storage.node, storage.identity), creators.find(storage.node))
                layer = OUTSIDE if layer is None else layer
                sizes[layer] = sizes.get(layer, 0) + size
        return sizes

    def blocks(self, creators: Creators[str | None]) -> list[list[KnownTensor]]:
        """For each backward call, what was saved on the device; nothing if some of it could not be seen."""
        return [
            [
                KnownTensor(storage.address, storage.size(), creators.find(storage.node))
                for storage in held.values()
                if storage.address is not None
            ]
            for held in ([] if self._is_out_of_sight else self._seen)
        ]

    def _lifetimes(self) -> list[_SavedStorage]:
        """Find each storage's first and last call: from when its node was made, while its graph was kept."""
        kept_until = list(range(len(self._seen)))
        for call in sorted(self._continued_by, reverse=True):
            kept_until[call] = kept_until[self._continued_by[call]]
        lifetimes: dict[int, list[_SavedStorage]] = {}
        for call, held in enumerate(self._seen):
            for identity, storage in held.items():
                storage.first, storage.last = min(call, bisect_right(self._next_nodes, storage.node)), kept_until[call]
                earlier = lifetimes.setdefault(identity, [])
                while earlier and earlier[-1].last >= storage.first:
                    storage.first = min(storage.first, earlier[-1].first)
                    storage.absorb(earlier.pop())
                earlier.append(storage)
        return [storage for storages in lifetimes.values() for storage in storages]


def storages_of(values: Iterable[torch.Tensor]) -> set[int]:
    """The identities of the storages that hold this rank's parts of these tensors."""
    found: set[int] = set()
    for value in values:
        with contextlib.suppress(RuntimeError, ValueError):  # it has no storage
            found.update(tensors.storage_of(part)[0] for part in tensors.local_tensors(value))
    return found


def _kept_on_context(context: FunctionCtx) -> Iterator[torch.Tensor]:
    """What a custom function keeps in attributes of its ``ctx``, without ``save_for_backward``."""
    return tensors_in([value for name, value in vars(context).items() if not _RANDOM_STATE.match(name)])


def _slots(node: Any, attributes: tuple[str, ...]) -> list[Any]:
    slots: list[Any] = []
    for attribute in attributes:
        try:
            slot = getattr(node, attribute)
        except RuntimeError:  # freed by an earlier backward
            continue
        slots += slot if isinstance(slot, tuple | list) else [slot]
    return slots


def _is_of_parameter(value: Any) -> bool:
    """Whether a tensor is a parameter or a view of one, even of a module that is not profiled, such as a teacher."""
    return isinstance(value, torch.nn.Parameter) or isinstance(tensors.base_of(value), torch.nn.Parameter)
