"""Frozen linear layers as bitsandbytes stores and runs them.

bitsandbytes' kernels cannot run on fake tensors. So each quantized layer keeps a plain fake weight, which is logged
with its packed size, and gets a ``forward`` that makes the same allocations and matmuls as the real one.
"""

import contextlib
import functools
from collections.abc import Iterator
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_gpuprof.torch_internals.fake import swapped

FORMATS = ("nf4", "int8")
_SCALE_BLOCK = 256  # under double quantization, this many one-byte scales share a float32 scale
_FLOAT_BYTES = 4


class QuantFormat(NamedTuple):
    """How one layer's weight is quantized."""

    name: str  # "int8", or one of the 4-bit formats, which differ only in their 16 values
    block: int = 64  # how many 4-bit weights share a scale
    has_quantized_scales: bool = True
    compute_dtype: torch.dtype | None = None  # outside autocast. By default, the input's

    def packed_bytes(self, rows: int, columns: int) -> int:
        """The size of a packed weight, with its scales and its tables of values."""
        if self.name == "int8":
            return rows * columns + _FLOAT_BYTES * rows
        weights, scales = ceil(rows * columns / 2) + 16 * _FLOAT_BYTES, ceil(rows * columns / self.block)
        if not self.has_quantized_scales:
            return weights + _FLOAT_BYTES * scales
        table_and_offset = 256 + 1
        return weights + scales + _FLOAT_BYTES * (ceil(scales / _SCALE_BLOCK) + table_and_offset)


@contextlib.contextmanager
def unpacked(model: nn.Module, name: str | None) -> Iterator[dict[nn.Module, QuantFormat]]:
    """Yield the format of each layer that bitsandbytes has loaded, or else of each that is to be stored as `name`.

    Inside, the loaded layers have plain weights on the meta device, in the shapes that they had before they were
    packed.
    """
    loaded: dict[Any, QuantFormat] = {layer: found for layer in model.modules() if (found := _loaded_format(layer))}
    plain = (weight for weight in model.parameters() if type(weight) is nn.Parameter and weight.is_floating_point())
    dtype = next((weight.dtype for weight in plain), None)
    with contextlib.ExitStack() as stack:
        for layer in loaded:
            weight = torch.empty(layer.out_features, layer.in_features, dtype=dtype, device="meta")
            stack.enter_context(swapped(layer, "weight", nn.Parameter(weight, requires_grad=False)))
        # A model that was loaded so has already chosen which layers stay as they are.
        yield loaded or (dict.fromkeys(quantized_layers(model), QuantFormat(name)) if name else {})


def quantize_layers(formats: dict[Any, QuantFormat]) -> dict[int, int]:
    """Replace the layers' ``forward``, and return the bytes of each packed weight by the weight's id."""
    packed = {}
    for layer, storage in formats.items():
        weight = layer.weight.T if _is_conv1d(layer) else layer.weight
        packed[id(layer.weight)] = storage.packed_bytes(*weight.shape)
        vars(layer)["forward"] = functools.partial(_forward, storage, weight, getattr(layer, "bias", None))
    return packed


def _loaded_format(layer: nn.Module) -> QuantFormat | None:
    """The format of a bitsandbytes layer. It counts as packed even before its move to a GPU, which really packs it."""
    weight: Any = dict(layer.named_parameters(recurse=False)).get("weight")
    if weight is None or weight.requires_grad or not hasattr(layer, "in_features"):
        return None
    classes = {each.__name__ for each in type(weight).__mro__}
    if "Int8Params" in classes:
        return None if getattr(weight, "has_fp16_weights", False) else QuantFormat("int8")
    if "Params4bit" not in classes:
        return None
    state = getattr(weight, "quant_state", None)
    return QuantFormat(
        name=getattr(state, "quant_type", getattr(weight, "quant_type", "nf4")),
        block=getattr(state, "blocksize", getattr(weight, "blocksize", 64)),
        has_quantized_scales=getattr(state, "nested", getattr(weight, "compress_statistics", True)),
        compute_dtype=getattr(layer, "compute_dtype", None),
    )


def quantized_layers(model: nn.Module) -> list[Any]:
    """The layers that ``quantize=`` packs: the frozen linear ones, except the head and those tied to an embedding."""
    linears: dict[str, Any] = {name: module for name, module in model.named_modules() if _is_linear(module)}
    kept = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    kept |= {id(parameter) for head in _heads(model, linears) for parameter in head.parameters()}
    return [layer for layer in linears.values() if not layer.weight.requires_grad and id(layer.weight) not in kept]


def _is_linear(module: nn.Module) -> bool:
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):  # attention reads its weight directly
        return False
    return type(module).forward is nn.Linear.forward or _is_conv1d(module)


def _is_conv1d(module: nn.Module) -> bool:
    """Whether it is the ``Conv1D`` of transformers, which is GPT-2's linear layer with a transposed weight."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def _heads(model: nn.Module, linears: dict[str, Any]) -> list[nn.Module]:
    """What the model names as its output head, or else its last linear layer, with the layer that it adapts."""
    getters = [getattr(module, "get_output_embeddings", None) for module in model.modules()]
    named = [head for getter in getters if callable(getter) and isinstance(head := getter(), nn.Module)]
    if named or not linears:
        return named
    last = next(reversed(linears))
    adapted = [name for name in linears if name.endswith(".base_layer")]
    return [linears[last], *(linears[name] for name in adapted if last.startswith(name.removesuffix("base_layer")))]


def _forward(storage: QuantFormat, weight: torch.Tensor, bias: torch.Tensor | None, data: torch.Tensor) -> Any:
    return _QuantizedLinear.apply(data, bias, (storage, weight))  # in a tuple, or autograd would see the weight


class _QuantizedLinear(torch.autograd.Function):
    """A quantized layer's matmul. Backward dequantises the weight again, so that forward need not keep it."""

    @staticmethod
    def forward(
        ctx: Any, data: torch.Tensor, bias: torch.Tensor | None, stored: tuple[QuantFormat, torch.Tensor]
    ) -> Any:
        storage, weight = ctx.stored = stored
        own_dtype = storage.compute_dtype or data.dtype
        dtype = ctx.dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else own_dtype
        with torch.autocast("cpu", enabled=False):
            if storage.name != "int8":
                bias = None if bias is None else bias.to(dtype)
                output = nn.functional.linear(data.to(dtype), _dequantized(weight, dtype), bias)
                return output.to(data.dtype)
            ctx.data = data  # bitsandbytes holds it so, out of checkpointing's reach, although backward never reads it
            rows = data.reshape(-1, data.shape[-1]).to(torch.int8)
            sums = torch.mm(rows, _as_int8(weight).T)
            return sums.to(torch.int32).to(data.dtype).view(*data.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        of_data, of_bias, _ = ctx.needs_input_grad
        grad = grad.to(ctx.dtype)
        bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0) if of_bias else None
        return grad @ _dequantized(ctx.stored[1], grad.dtype) if of_data else None, bias_grad, None


def _dequantized(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return weight.new_empty(weight.shape, dtype=dtype).fill_(0)


def _as_int8(weight: torch.Tensor) -> torch.Tensor:
    """The weight as an int8 view, which takes no memory."""
    return weight.as_strided((weight.numel(),), (1,)).view(torch.int8)[: weight.numel()].view(weight.shape)
