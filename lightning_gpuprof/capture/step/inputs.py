"""What a recorded step was given, and what each of its layers was given at its first call."""

import contextlib
import inspect
import weakref
from collections import Counter
from itertools import islice
from math import prod
from typing import Any, NamedTuple

from torch import nn

from lightning_gpuprof.capture.step.model_map import ModelMap
from lightning_gpuprof.capture.user_code import calling_lines, library_of, users_line
from lightning_gpuprof.schema.records import Model
from lightning_gpuprof.torch_internals.module_parts import own_parameters
from lightning_gpuprof.torch_internals.tensors import tensors_in

_SHAPES_KEPT = 8
_TENSORS_KEPT = 4
_FRAMES_SEARCHED = 100  # about 20 nested modules; with no limit, the cost would grow with the depth squared


class _Lookup(NamedTuple):
    """One call of an embedding."""

    embedding: weakref.ref[nn.Embedding]
    table_then: int  # `_table_of` it at the time of the call
    width: int
    ids: tuple[int, ...]  # the shape of the ids

    @property
    def table(self) -> int:
        """The embedding's table after the step. During a call, FSDP and estimates put another weight in its place."""
        embedding = self.embedding()
        return self.table_then if embedding is None else _table_of(embedding)


class StepInputs:
    """The shapes of a step's batch, and the number of its tokens.

    It learns of the batch from the adapter, or else from the first layer that is called.
    """

    def __init__(self, model: ModelMap) -> None:
        self.shapes: list[list[int]] = []
        self._model = model
        self._lookups: list[_Lookup] = []

    def note_batch(self, batch: Any) -> None:
        tensors = (tensor for tensor in islice(tensors_in(batch), _SHAPES_KEPT) if not tensor.is_nested)
        self.shapes = [[size for size in tensor.shape if isinstance(size, int)] for tensor in tensors]

    def note_call(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """Learn from a layer's call in forward."""
        if not self.shapes:
            self.note_batch(args)
        if isinstance(module, nn.Embedding):
            for ids in islice(tensors_in(args), 1):
                self.note_lookup(module, (1, ids.numel()) if ids.is_nested else tuple(ids.shape))

    def note_lookup(self, embedding: nn.Embedding, shape: tuple[int, ...]) -> None:
        """Learn that an embedding was given ids of this shape."""
        self._lookups.append(_Lookup(weakref.ref(embedding), _table_of(embedding), embedding.embedding_dim, shape))

    def tokens(self) -> int | None:
        """How many ids the token embedding was given; None without one.

        A Hugging Face model names that embedding. Otherwise it is, of the widest embeddings that get sequences, the one
        with the most ids: position ids are shared by the batch, and relative biases are narrow.
        """
        lookups = self._lookups
        if not lookups:
            return None
        if (named := self._named_token_tables()) is not None:
            lookups = [lookup for lookup in lookups if lookup.table in named]
        else:
            sequences = [lookup for lookup in lookups if len(lookup.ids) > 1]
            widest = max((lookup.width for lookup in sequences), default=0)
            lookups = [lookup for lookup in sequences if lookup.width == widest]
        ids_by_table: Counter[int] = Counter()
        for lookup in lookups:
            ids_by_table[lookup.table] += prod(lookup.ids)
        return max(ids_by_table.values(), default=None)

    def _named_token_tables(self) -> set[int] | None:
        """The tables that the model names as its token embeddings; None if it has no ``get_input_embeddings``."""
        owners: list[Any] = [module for module in self._model.modules if hasattr(type(module), "get_input_embeddings")]
        tables = set()
        for owner in owners:
            with contextlib.suppress(NotImplementedError, AttributeError):
                parts = owner.get_input_embeddings().modules()
                tables |= {_table_of(part) for part in parts if isinstance(part, nn.Embedding)}
        return tables if owners else None


def _table_of(embedding: nn.Embedding) -> int:
    """An identity that tied embeddings share. Reading ``weight`` would run a parametrization, which may have state."""
    return id(own_parameters(embedding).get("weight", embedding))


class _FirstCall(NamedTuple):
    shapes: list[list[int]]
    dtype: str | None
    source: str | None
    definition: str | None
    library: str


class FirstCalls:
    """Each layer's input shapes and source lines, from its first recorded call. Later calls cost one look-up.

    Attributes:
        update_source: The user's line that stepped an optimizer.
    """

    def __init__(self) -> None:
        self.update_source: str | None = None
        self._calls: dict[str, _FirstCall] = {}

    def note_layer(self, name: str, module: nn.Module, args: tuple[Any, ...]) -> None:
        if name in self._calls:
            return
        tensors = [tensor for tensor in islice(tensors_in(args, depth=2), _TENSORS_KEPT) if not tensor.is_nested]
        shapes = [[size for size in tensor.shape if isinstance(size, int)] for tensor in tensors]
        dtype = str(tensors[0].dtype).removeprefix("torch.") if tensors else None
        self._calls[name] = _FirstCall(shapes, dtype, _direct_source(), *_definition(module))

    def note_update(self) -> None:
        self.update_source = self.update_source or _direct_source()

    def add_to(self, model: Model) -> None:
        """Fill these into the description of the model."""
        for name, layer in model.layers.items():
            if name in self._calls:
                layer.input_shapes, layer.input_dtype, layer.source, layer.definition, layer.library = self._calls[name]


def _direct_source() -> str | None:
    """The user's line that made the running call; None if a library made it, as that line would be of ``fit``."""
    source, library = users_line(islice(calling_lines(), _FRAMES_SEARCHED))
    return None if library else source


def _definition(module: nn.Module) -> tuple[str | None, str]:
    """Where a module's ``forward`` is defined: its first line if it is the user's, and else its library."""
    forward: Any = inspect.getattr_static(type(module), "forward", None)
    code = getattr(inspect.unwrap(forward), "__code__", None)
    if code is None:
        return None, ""
    return users_line([(code.co_filename, code.co_firstlineno)])[0], library_of(code.co_filename) or ""
