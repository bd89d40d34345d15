"""What each layer was given when a run first recorded it, and which of the user's lines called it."""

import inspect
from itertools import islice
from typing import Any, NamedTuple

from torch import nn

from lightning_gpuprof.capture.step.model_map import tensors_in
from lightning_gpuprof.capture.user_code import calling_lines, users_line
from lightning_gpuprof.schema.records import Model

_TENSORS_KEPT = 4
_FRAMES_SEARCHED = 100  # some 20 levels of torch's containers; with no limit, nesting would cost its square


class _Call(NamedTuple):
    shapes: list[list[int]]
    dtype: str | None
    source: str | None
    definition: str | None


class FirstCalls:
    """Looks at a layer once in a run, so that later steps pay one look-up for it.

    Attributes:
        update_source: The user's line that stepped an optimizer.
    """

    def __init__(self) -> None:
        self.update_source: str | None = None
        self._calls: dict[str, _Call] = {}

    def note_layer(self, name: str, module: nn.Module, args: tuple[Any, ...]) -> None:
        if name in self._calls:
            return
        tensors = [tensor for tensor in islice(tensors_in(args, depth=2), _TENSORS_KEPT) if not tensor.is_nested]
        shapes = [[size for size in tensor.shape if isinstance(size, int)] for tensor in tensors]
        dtype = str(tensors[0].dtype).removeprefix("torch.") if tensors else None
        self._calls[name] = _Call(shapes, dtype, _direct_source(), _definition(module))

    def note_update(self) -> None:
        self.update_source = self.update_source or _direct_source()

    def add_to(self, model: Model) -> None:
        for name, layer in model.layers.items():
            if name in self._calls:
                layer.input_shapes, layer.input_dtype, layer.source, layer.definition = self._calls[name]


def _direct_source() -> str | None:
    """None if a library made the call: the user's line would then be that of the whole model, or of ``fit``."""
    source, library = users_line(islice(calling_lines(), _FRAMES_SEARCHED))
    return None if library else source


def _definition(module: nn.Module) -> str | None:
    code = getattr(inspect.getattr_static(type(module), "forward", None), "__code__", None)
    return None if code is None else users_line([(code.co_filename, code.co_firstlineno)])[0]
