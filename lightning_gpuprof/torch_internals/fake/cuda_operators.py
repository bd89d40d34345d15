"""What torch's composite operators call on a GPU, where that differs from the CPU.

Each function takes the GPU's architecture and then the operator's arguments. ``NotImplemented`` means that the CPU
does the same.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import pad

from lightning_gpuprof.torch_internals.fake.operators import unobserved

_aten: Any = torch.ops.aten
_HALF = (torch.float16, torch.bfloat16)
_BEFORE_AMPERE = ("sm60", "sm70", "sm75")
_SMALL_SHARED_MEMORY = ("sm86", "sm89", "sm120", "sm121")
_CUDNN_FIRST = ("sm90", "sm100", "sm103") if torch.__version__ >= "2.9" else ()
_EFFICIENT_TAKES_GROUPS = torch.__version__ >= "2.14"
_RNN_MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}


def _dropout(architecture: str, data: Any, p: float, train: bool) -> Any:
    """One kernel, which keeps a mask of one byte for each element."""
    return torch.native_dropout(data, p, True)[0] if train and 0 < p < 1 and data.numel() else NotImplemented


def _softmax(kernel: Any, architecture: str, data: Any, dim: int, dtype: Any = None) -> Any:
    """From float16 to float32 it needs no cast first."""
    is_fused = data.dtype == torch.float16 and dtype == torch.float32 and type(data) is not torch.Tensor
    return kernel(data, dim, True) if is_fused else NotImplemented


def _attention(
    architecture: str,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    tensors = (query, key, value)
    back_end = _attention_back_end(architecture, tensors, attn_mask, is_causal)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), query.new_full((), -torch.inf))
    keeps_statistics = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if back_end == "flash":
        width = query.shape[-1]
        padded = [pad(tensor, (0, -width % 8)) if width % 8 else tensor for tensor in tensors]
        output = _aten._scaled_dot_product_flash_attention(*padded, dropout_p, is_causal, scale=scale)[0]
        return output[..., :width] if width % 8 else output
    if back_end == "cudnn":
        attend = _aten._scaled_dot_product_cudnn_attention
        return attend(*tensors, attn_mask, keeps_statistics, dropout_p, is_causal, scale=scale)[0]
    if back_end == "efficient":
        bias = None if attn_mask is None else _aligned(attn_mask).expand(*query.shape[:3], key.shape[2])
        attend = _aten._scaled_dot_product_efficient_attention
        return attend(*tensors, bias, keeps_statistics, dropout_p, is_causal, scale=scale)[0]
    attend = _aten._scaled_dot_product_attention_math
    return attend(*tensors, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def _attention_back_end(architecture: str, tensors: tuple[Any, ...], mask: Any, is_causal: bool) -> str:
    """The first back end that is switched on and takes these inputs, in torch's order."""
    query, key, value = tensors
    if any(tensor.dim() != 4 or tensor.stride(-1) != 1 or not tensor.numel() for tensor in tensors):
        return "math"
    if not len(query) == len(key) == len(value) or (mask is not None and mask.stride(-1) != 1):
        return "math"
    switches = torch.backends.cuda
    widths = (query.shape[-1], value.shape[-1])
    is_half, is_old = query.dtype in _HALF, architecture in _BEFORE_AMPERE
    if architecture in _CUDNN_FIRST and switches.cudnn_sdp_enabled() and is_half:
        takes_mask = mask is None or (mask.dim() in (2, 4) and not mask.requires_grad)
        if takes_mask and all(width % 8 == 0 for width in widths) and (max(widths) <= 128 or widths[0] in (192, 256)):
            return "cudnn"
    if switches.flash_sdp_enabled() and is_half and not is_old and mask is None:
        lacks_memory = architecture in _SMALL_SHARED_MEMORY and 192 < widths[0] <= 224 and query.requires_grad
        is_square = query.shape[2] == key.shape[2]
        if widths[0] == widths[1] <= 256 and not lacks_memory and (is_square or not is_causal):
            return "flash"
    dtypes = (torch.float16, torch.float32) if is_old else (*_HALF, torch.float32)
    if switches.mem_efficient_sdp_enabled() and query.dtype in dtypes:
        takes_heads = query.shape[1] == key.shape[1] or _EFFICIENT_TAKES_GROUPS
        if takes_heads and all(width * query.element_size() % 16 == 0 for width in widths):
            return "efficient"
    return "math"


def _aligned(mask: Any) -> Any:
    """The memory-efficient kernel reads rows that start at multiples of 8 elements."""
    if all(stride % 8 == 0 for stride in mask.stride()[:-1]):
        return mask
    width = mask.shape[-1]
    return pad(mask, (0, 8 - width % 8))[..., :width]


class _FusedRmsNorm(torch.autograd.Function):
    """torch's own formula is out of reach: for a CPU tensor it decomposes the operator first."""

    @staticmethod
    def forward(ctx: Any, data: Any, shape: list[int], weight: Any) -> Any:
        output, scale = _aten._fused_rms_norm.default.redispatch(_PYTHON_KEY, data, shape, weight, None)
        ctx.shape = shape
        ctx.save_for_backward(data, scale, weight)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        data, scale, weight = ctx.saved_tensors
        wanted = [ctx.needs_input_grad[0], ctx.needs_input_grad[2]]
        of_data, of_weight = _aten._fused_rms_norm_backward(grad, data, ctx.shape, scale, weight, wanted)
        return of_data, None, of_weight


_PYTHON_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.Python) | torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def _rms_norm(architecture: str, data: Any, normalized_shape: list[int], weight: Any = None, eps: Any = None) -> Any:
    if not hasattr(_aten, "_fused_rms_norm_backward") or (weight is not None and weight.dtype != data.dtype):
        return NotImplemented
    return _FusedRmsNorm.apply(data.contiguous(), normalized_shape, weight)


def _rnn(kind: str, is_packed: bool, architecture: str, data: Any, *args: Any) -> Any:
    """cuDNN runs the whole stack in one operator."""
    if not torch.backends.cudnn.enabled:
        return NotImplemented
    if is_packed:
        sizes, states, weights, _, layers, dropout, train, bidirectional = args
        with unobserved():
            batch_sizes, batch_first = sizes.tolist(), False
    else:
        states, weights, _, layers, dropout, train, bidirectional, batch_first = args
        batch_sizes = []
    hidden, cell = states if kind == "lstm" else (states, None)
    width = hidden.shape[2] if cell is None else cell.shape[2]
    projection = hidden.shape[2] if hidden.shape[2] != width else 0
    per_layer = len(weights) // (layers * (2 if bidirectional else 1))
    flat_weights = weights[0].detach()  # stands for the one buffer that the weights are views of
    sizes = (_RNN_MODES[kind], width, projection, layers)
    options = (batch_first, dropout, train, bidirectional, batch_sizes, None)
    results = _aten._cudnn_rnn(data, weights, per_layer, flat_weights, hidden, cell, *sizes, *options)
    return results[:3] if kind == "lstm" else results[:2]


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "dropout": _dropout,
    "softmax.int": functools.partial(_softmax, _aten._softmax),
    "log_softmax.int": functools.partial(_softmax, _aten._log_softmax),
    "scaled_dot_product_attention": _attention,
    "rms_norm": _rms_norm,
    **{f"{kind}.input": functools.partial(_rnn, kind, False) for kind in _RNN_MODES},
    **{f"{kind}.data": functools.partial(_rnn, kind, True) for kind in _RNN_MODES},
}
