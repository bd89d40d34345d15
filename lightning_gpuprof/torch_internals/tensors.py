"""Finding the tensors in a batch or any other value, and finding where a tensor's bytes are."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from itertools import chain, islice
from numbers import Number
from typing import Any

import torch

from lightning_gpuprof.torch_internals.features import Feature, find

SPARSE_PARTS = Feature("torch:Tensor._indices", "torch:Tensor._values", without="A sparse tensor cannot be sized")
_tree_map_only = find("torch.utils._pytree:tree_map_only")
_ITEMS_SEEN, _VALUES_SEEN = 8, 32  # of each container, and in all
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_ROW_COMPRESSED = (torch.sparse_csr, torch.sparse_bsr)
_COLUMN_COMPRESSED = (torch.sparse_csc, torch.sparse_bsc)

_FACTS = (type(None), Number, str, Enum, torch.dtype, torch.device, torch.layout)  # values that hold no tensor


def tensors_in(value: Any, depth: int = 4) -> Iterator[torch.Tensor]:
    """The tensors in nested lists, tuples and mappings."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, list | tuple | Mapping):
        for item in stored_values(value) if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth - 1)


def first_tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    """The first few tensors in nested lists, tuples and mappings. It stops early, as a batch may be huge."""
    tensors, pending = [], list(values)
    for value in islice(pending, _VALUES_SEEN):
        if isinstance(value, torch.Tensor):
            if not value.is_nested:
                tensors.append(value)
        elif isinstance(value, list | tuple):
            pending += value[:_ITEMS_SEEN]
        elif isinstance(value, Mapping):
            pending += islice(stored_values(value), _ITEMS_SEEN)
    return tensors


def stored_values(mapping: Mapping[Any, Any]) -> Iterable[Any]:
    """A mapping's values, found without its own methods, as a lazy mapping would compute them."""
    if isinstance(mapping, dict):
        return dict.values(mapping)
    stores = (store for store in getattr(mapping, "__dict__", {}).values() if isinstance(store, dict))
    return chain.from_iterable(map(dict.values, stores))


def tensors_held_by(value: Any, depth: int = 5) -> list[torch.Tensor] | None:
    """The tensors in nested containers and plain objects; None if any part may hold memory that cannot be seen."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, _FACTS):
        return []
    parts = _parts_of(value) if depth else None
    if parts is None:
        return None
    held: list[torch.Tensor] = []
    for part in parts:
        if (inner := tensors_held_by(part, depth - 1)) is None:
            return None
        held += inner
    return held


def _parts_of(value: Any) -> Iterable[Any] | None:
    """None for a function, a module, or an object that does not keep its contents in attributes, as an array."""
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return stored_values(value)
    if callable(value):
        return None
    slots = [slot for kind in type(value).__mro__ for slot in vars(kind).get("__slots__", ())]
    attributes = [*getattr(value, "__dict__", {}).values()]
    return attributes + [getattr(value, slot, None) for slot in slots if not slot.startswith("__")] or None


def mapped(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """A copy of some nested containers, with `function` applied to each tensor."""
    return _tree_map_only(torch.Tensor, function, value)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether this is an ordinary dense tensor or parameter, of no subclass."""
    return type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_quantized


def local_tensors(tensor: Any) -> list[torch.Tensor]:
    """The plain tensors that hold this rank's part of a tensor: its shard, its sparse parts, its codes and scales.

    Empty if they are out of reach.
    """
    if is_plain(tensor):
        return [tensor]
    if hasattr(tensor, "__tensor_flatten__"):
        return _within([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
    if tensor.is_sparse:
        SPARSE_PARTS.require()
        return [tensor._indices(), tensor._values()]
    if tensor.layout in _ROW_COMPRESSED:
        return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
    if tensor.layout in _COLUMN_COMPRESSED:
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()]
    if tensor.layout is not torch.strided:
        return []
    if tensor.is_quantized and tensor.qscheme() != torch.per_tensor_affine:
        return [tensor, tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()]
    if _only_wraps(tensor):
        slots = (getattr(tensor, name, None) for name in getattr(type(tensor), "__slots__", ()))
        return _within([*vars(tensor).values(), *slots])
    return [tensor]


def _within(values: list[Any]) -> list[torch.Tensor]:
    return [inner for value in values if isinstance(value, torch.Tensor) for inner in local_tensors(value)]


def _only_wraps(tensor: torch.Tensor) -> bool:
    """Whether a subclass has no memory of its own. A fake tensor stands for memory that it would have."""
    if tensor.is_meta or not tensor.numel() or hasattr(tensor, "fake_mode"):
        return False
    try:
        return tensor.untyped_storage().nbytes() > 0 and tensor.data_ptr() == 0
    except RuntimeError:
        return True


def beside_weight(module: torch.nn.Module, weight: torch.Tensor) -> list[torch.Tensor]:
    """What libraries keep beside a parameter as part of its value: bitsandbytes' scales, and DeepSpeed's shard."""
    if type(weight) is torch.nn.Parameter and not vars(weight):
        return []
    found = [getattr(weight, name, None) for name in ("CB", "SCB", "ds_tensor")]
    if hasattr(weight, "SCB"):  # the first forward moves them to the module
        found += [getattr(getattr(module, "state", None), name, None) for name in ("CB", "SCB")]
    state = getattr(weight, "quant_state", None)
    while state is not None:  # the scales may be quantized in turn
        found.append(getattr(state, "absmax", None))
        state = getattr(state, "state2", None)
    return _within(found)


def lasting_parts(module: torch.nn.Module, weight: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that hold a parameter's value on this rank. What ZeRO-3 has gathered beside its shard is a copy."""
    beside = beside_weight(module, weight)
    return beside if beside and hasattr(weight, "ds_tensor") else [weight, *beside]


def unpacked_numel(weight: torch.Tensor) -> int:
    """How many weights a parameter stands for. bitsandbytes packs two into an element, and ZeRO-3 leaves it empty."""
    if hasattr(weight, "ds_numel"):
        return int(weight.ds_numel)
    shape = getattr(getattr(weight, "quant_state", None), "shape", None)
    return weight.numel() if shape is None else torch.Size(shape).numel()


def storage_of(tensor: torch.Tensor) -> tuple[int, int]:
    """The identity and the size of a plain tensor's storage. Fake tensors have no address to go by.

    torch keeps one Python object for a storage for as long as that lives.
    """
    storage = tensor.untyped_storage()
    return id(storage), storage.nbytes()


def base_of(value: Any) -> Any:
    """The tensor that a view is of; None for anything else."""
    return getattr(value, "_base", None)


def size_of(tensor: torch.Tensor) -> int:
    """The bytes of this rank's part of a tensor."""
    if is_plain(tensor):
        return tensor.nbytes
    return sum(part.numel() * part.element_size() for part in local_tensors(tensor))


class ByteCounter:
    """Counts each byte once, for the first tensor that has it."""

    def __init__(self) -> None:
        self._views: set[tuple[int, int, int]] = set()  # storage, offset and size
        self._left: dict[int, int] = {}  # by storage: the bytes that are not counted yet
        self._kept: list[torch.Tensor] = []  # or a later storage might get the identity of a freed one

    def add(self, tensors: Iterable[torch.Tensor]) -> int | None:
        """The bytes of this rank's parts that are new; None if those of any tensor are out of reach."""
        total, all_sized = 0, True
        for tensor in tensors:
            parts = local_tensors(tensor)
            all_sized &= bool(parts)
            total += sum(map(self.new_bytes, parts))
        return total if all_sized else None

    def new_bytes(self, tensor: torch.Tensor) -> int:
        """As `add`, for one plain tensor."""
        storage, capacity = storage_of(tensor)
        item_bytes = tensor.element_size()
        size = tensor.numel() * item_bytes
        view = (storage, int(tensor.storage_offset()) * item_bytes, size)
        if view in self._views:
            return 0
        self._views.add(view)
        self._kept.append(tensor)
        left = self._left.get(storage, capacity)
        self._left[storage] = max(0, left - size)
        return min(size, left)
