"""Frozen linear layers as bitsandbytes stores and runs them."""

import functools
from math import ceil
from typing import Any

import torch
from torch import nn

FORMATS = ("nf4", "int8")
_NF4_BLOCK = 64  # weights that share a scale
_SCALE_BLOCK = 256  # scales, of one byte each, that share a float32 scale in turn
_CODE_BYTES = 4 * (16 + 256 + 1)  # the two tables of values, and the scales' offset


def quantize_layers(model: nn.Module, storage: str) -> dict[int, int]:
    """Swap the layers' ``forward``. Gives the bytes of each packed weight with its scales, by the weight's id."""
    packed = {}
    for layer in quantized_layers(model):
        weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
        packed[id(layer.weight)] = _packed_bytes(storage, *weight.shape)
        vars(layer)["forward"] = functools.partial(_forward, storage, weight, layer.bias)
    return packed


def _packed_bytes(storage: str, rows: int, columns: int) -> int:
    if storage == "int8":
        return rows * columns + 4 * rows
    scales = ceil(rows * columns / _NF4_BLOCK)
    return ceil(rows * columns / 2) + scales + 4 * ceil(scales / _SCALE_BLOCK) + _CODE_BYTES


def quantized_layers(model: nn.Module) -> list[Any]:
    linears: dict[str, Any] = {name: module for name, module in model.named_modules() if _is_linear(module)}
    kept = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    kept |= {id(parameter) for head in _heads(model, linears) for parameter in head.parameters()}
    return [layer for layer in linears.values() if not layer.weight.requires_grad and id(layer.weight) not in kept]


def _is_linear(module: nn.Module) -> bool:
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):  # attention reads its weight directly
        return False
    is_gpt2s = type(module).__name__ == "Conv1D" and hasattr(module, "nf")
    return type(module).forward is nn.Linear.forward or is_gpt2s


def _heads(model: nn.Module, linears: dict[str, Any]) -> list[nn.Module]:
    """What the model names as its output head, or else its last linear layer, with the layer that it adapts."""
    getters = [getattr(module, "get_output_embeddings", None) for module in model.modules()]
    named = [head for getter in getters if callable(getter) and isinstance(head := getter(), nn.Module)]
    if named or not linears:
        return named
    last = next(reversed(linears))
    adapted = [name for name in linears if name.endswith(".base_layer")]
    return [linears[last], *(linears[name] for name in adapted if last.startswith(name.removesuffix("base_layer")))]


def _forward(storage: str, weight: torch.Tensor, bias: torch.Tensor | None, data: torch.Tensor) -> Any:
    return _QuantizedLinear.apply(data, bias, (storage, weight))  # in a tuple, or autograd would see the weight


class _QuantizedLinear(torch.autograd.Function):
    """It saves nothing: backward dequantises the weight again."""

    @staticmethod
    def forward(ctx: Any, data: torch.Tensor, bias: torch.Tensor | None, stored: tuple[str, torch.Tensor]) -> Any:
        storage, weight = ctx.stored = stored
        dtype = ctx.dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else data.dtype
        with torch.autocast("cpu", enabled=False):
            if storage == "nf4":
                bias = None if bias is None else bias.to(dtype)
                output = nn.functional.linear(data.to(dtype), _dequantized(weight, dtype), bias)
                return output.to(data.dtype)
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
    """A view, so that it takes no memory."""
    return weight.as_strided((weight.numel(),), (1,)).view(torch.int8)[: weight.numel()].view(weight.shape)
