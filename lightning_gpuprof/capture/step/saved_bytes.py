"""What a step's autograd graphs hold for backward, read without unpacking or changing anything in them."""

import contextlib
import re
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from lightning_gpuprof.analysis.attribution.autograd import Creators
from lightning_gpuprof.analysis.attribution.places import OUTSIDE
from lightning_gpuprof.capture.step.autograd_graph import Walk
from lightning_gpuprof.capture.step.holdings import Locate
from lightning_gpuprof.schema.memory import KnownTensor
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.torch_internals import autograd, tensors
from lightning_gpuprof.torch_internals.tensors import tensors_held_by, tensors_in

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
        """After the step. What outlives it, such as a dataset, is not held for backward beyond the saved slices."""
        if self.reference is not None and self.reference() is not None:
            return min(self.capacity, sum(self.views.values()))
        return self.capacity

    def absorb(self, other: "_SavedStorage") -> None:
        self.node, self.last = min(self.node, other.node), max(self.last, other.last)
        self.views |= other.views
        if other.reference is None:
            self.reference = None


class SavedTensors:
    """Each storage counts once, under the first layer to save it. The model's own tensors do not count."""

    def __init__(self, locate: Locate | None = None) -> None:
        self._locate = locate
        self.notes: set[Note] = set()
        self._first_node = autograd.next_sequence_number()
        self._next_nodes: list[int] = []  # for each backward call, the number of the first node that came after it
        self._seen: list[dict[int, _SavedStorage]] = []  # for each call
        self._continued_by: dict[int, int] = {}  # a call whose graph was kept -> the last one that went through it

    def read(self, walk: Walk, own_tensors: set[int]) -> None:
        """Call it before each backward. `own_tensors` are the storages of parameters and buffers."""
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
        kind = type(node).__name__
        if kind == "CopySlices":
            self.notes.add(_IN_PLACE_ON_A_VIEW)
        elif kind == "CppFunction":
            if node.name().endswith(_TORCHSCRIPT_NODE):
                self.notes.add(_TORCHSCRIPT)
            elif node.name().startswith(_EXTENSION_NODE):
                self.notes.add(_EXTENSION)

    def _hold_all(self, held: dict[int, _SavedStorage], value: Any, node: int) -> bool:
        """`value` is a tensor, or what a pack hook has made of one. Returns whether all of it could be sized."""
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
        """The bytes at the backward call at which they were most; None if none ran, or if they are out of sight."""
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
        """For each backward call, what was saved on the device; nothing if some of it is out of sight."""
        return [
            [
                KnownTensor(storage.address, storage.size(), creators.find(storage.node))
                for storage in held.values()
                if storage.address is not None
            ]
            for held in ([] if self._is_out_of_sight else self._seen)
        ]

    def _lifetimes(self) -> list[_SavedStorage]:
        """A storage was held at every call since its node was made, and for as long as its graph was kept."""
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
    """Also of a module outside the profiled one, such as a teacher."""
    return isinstance(value, torch.nn.Parameter) or isinstance(tensors.base_of(value), torch.nn.Parameter)
