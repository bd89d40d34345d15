"""Making torch dispatch fake CPU tensors as it would CUDA tensors.

Autocast's lists, and the composite operators that ask for the device, are C++ code that other C++ code calls. So we
register kernels of our own under a dispatch key that nothing else uses, just above the CPU's autocast. The key is
switched on for one thread and one estimate: no kernel of torch's is replaced.

`_REPLACEMENTS`, at the end, has what composite operators such as attention call on a GPU. Each of its functions takes
the GPU's architecture and then the operator's arguments, and returns ``NotImplemented`` where the CPU does the same.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from lightning_gpuprof.torch_internals import patches
from lightning_gpuprof.torch_internals.fake.dispatch_mode import unobserved
from lightning_gpuprof.torch_internals.fake.values import tensors_among

_aten: Any = torch.ops.aten
_HALF = (torch.float16, torch.bfloat16)
_BEFORE_AMPERE = ("sm60", "sm70", "sm75")
_SMALL_SHARED_MEMORY = ("sm86", "sm89", "sm120", "sm121")
_CUDNN_FIRST = ("sm90", "sm100", "sm103") if torch.__version__ >= "2.9" else ()
_EFFICIENT_TAKES_GROUPS = torch.__version__ >= "2.14"
_RNN_MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}
_PYTHON_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.Python) | torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_KEY_NAME = "AutocastIPU"
_KEY = getattr(torch._C.DispatchKey, _KEY_NAME)
_CPU_AUTOCAST = torch._C.DispatchKey.AutocastCPU
_architecture: contextvars.ContextVar[str] = contextvars.ContextVar("architecture")
# torch tells which operators CUDA's autocast covers, but not how. Those not named here run in float32.
_LOWER_PRECISION = frozenset(
    {
        *("_convolution", "convolution", "conv1d", "conv2d", "conv3d", "conv_tbc", "prelu", "_cudnn_rnn"),
        *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "cudnn_convolution"),
        *("cudnn_convolution_transpose", "linear", "matmul", "einsum", "mm", "mv", "bmm", "addmm", "addmv", "addr"),
        *("addbmm", "baddbmm", "chain_matmul", "linalg_multi_dot", "linalg_vecdot", "_grouped_mm"),
        *("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell", "_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"),
        *("scaled_dot_product_attention", "_scaled_dot_product_flash_attention"),
    }
)
_WIDEST_INPUT = frozenset(
    {"addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot"}
    | {"grid_sampler", "index_put", "tensordot", "scatter_add"}
)
_FLOAT32_RESULT = frozenset(
    {"prod", "softmax", "log_softmax", "cumprod", "cumsum", "sum", "linalg_vector_norm", "linalg_matrix_norm"}
)


@contextlib.contextmanager
def as_on_gpu(architecture: str) -> Iterator[None]:
    """Inside, operators are chosen as on a GPU of this architecture, and the CPU's autocast stands for CUDA's."""
    _register()
    with contextlib.ExitStack() as stack:
        stack.callback(_architecture.reset, _architecture.set(architecture))
        stack.enter_context(patches.wrapped(torch.autocast, "__init__", _autocast_on_cpu))
        for question in ("is_autocast_enabled", "get_autocast_dtype"):
            stack.enter_context(patches.wrapped(torch, question, _asking_the_cpu))
        stack.enter_context(torch._C._IncludeDispatchKeyGuard(_KEY))
        stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(_KEY, False))
        yield


def _autocast_on_cpu(initialize: Callable[..., None]) -> Callable[..., None]:
    def call(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda" and _architecture.get(None) is not None:
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        initialize(self, device_type, dtype, *args, **kwargs)

    return call


def _asking_the_cpu(ask: Callable[[str], Any]) -> Callable[[str], Any]:
    """Answer a question about CUDA's autocast with the CPU's state. peft asks, and would cast its inputs to float32."""

    def call(device_type: str = "cuda") -> Any:
        is_ours = device_type == "cuda" and _architecture.get(None) is not None
        return ask("cpu" if is_ours and torch.is_autocast_enabled("cpu") else device_type)

    return call


@functools.cache
def _register() -> tuple[torch.library.Library, ...]:
    """Register our kernels, once. They stay registered for as long as the returned libraries live."""
    others = torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    aten = torch.library.Library("aten", "IMPL")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        if not full_name.startswith("aten::"):
            continue
        name = full_name.removeprefix("aten::")
        stem, _, overload = name.partition(".")
        on_cuda, on_cpu = has_kernel(full_name, "AutocastCUDA"), has_kernel(full_name, "AutocastCPU")
        replacement = _REPLACEMENTS.get(name)
        casts_alike = on_cuda == on_cpu and stem != "grid_sampler"
        if replacement is not None or not casts_alike:
            operator = getattr(getattr(torch.ops.aten, stem), overload or "default")
            kernel = _CudaOverride(operator, stem, on_cuda, replacement)
            aten.impl(name, kernel.run, _KEY_NAME, with_keyset=True)
    return others, aten


class _CudaOverride:
    """Our kernel for one operator. It applies CUDA's autocast rule, if there is one, and then calls what CUDA would."""

    def __init__(self, operator: Any, stem: str, is_autocast: bool, replacement: Callable[..., Any] | None) -> None:
        self._operator, self._stem, self._is_autocast, self._replacement = operator, stem, is_autocast, replacement

    def run(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction(), contextlib.ExitStack() as stack:
            if self._is_autocast and torch.is_autocast_enabled("cpu"):
                stack.enter_context(torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_CPU_AUTOCAST)))
                args, kwargs = self._cast(args, kwargs)
                return self._operator(*args, **kwargs)  # the casts may have changed which keys apply
            if self._replacement is not None:
                result = self._replacement(_architecture.get(), *args, **kwargs)
                if result is not NotImplemented:
                    return result
            return self._operator.redispatch(keys.remove(_KEY).remove(_CPU_AUTOCAST), *args, **kwargs)

    def _cast(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._stem in _FLOAT32_RESULT:
            return args, self._with_float32_result(args, kwargs)
        dtype = torch.float32
        if self._stem in _LOWER_PRECISION:
            dtype = torch.get_autocast_dtype("cpu")
        elif self._stem in _WIDEST_INPUT and all(tensor.dtype != torch.float32 for tensor in tensors_among(args)):
            return args, kwargs
        return tree_map_only(
            torch.Tensor, lambda tensor: tensor.to(dtype) if _is_cast(tensor) else tensor, (args, kwargs)
        )

    def _with_float32_result(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        positional = [argument.name for argument in self._operator._schema.arguments[: len(args)]]
        if "dtype" in positional or kwargs.get("dtype") is not None or not _is_cast(args[0]):
            return kwargs
        return kwargs | {"dtype": torch.float32}


def _is_cast(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def _dropout(architecture: str, data: Any, p: float, train: bool) -> Any:
    """On a GPU dropout is one kernel, which keeps a mask of one byte for each element."""
    return torch.native_dropout(data, p, True)[0] if train and 0 < p < 1 and data.numel() else NotImplemented


def _softmax(kernel: Any, architecture: str, data: Any, dim: int, dtype: Any = None) -> Any:
    """A GPU's softmax goes from float16 to float32 without a cast first."""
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
    """Call the fused attention that torch would pick, with the padding and the mask that it needs."""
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
    """The fused RMSNorm with its backward. torch's own is out of reach, as it decomposes the operator on a CPU."""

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


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "dropout": _dropout,
    "softmax.int": functools.partial(_softmax, _aten._softmax),
    "log_softmax.int": functools.partial(_softmax, _aten._log_softmax),
    "scaled_dot_product_attention": _attention,
    "rms_norm": _rms_norm,
    **{f"{kind}.input": functools.partial(_rnn, kind, False) for kind in _RNN_MODES},
    **{f"{kind}.data": functools.partial(_rnn, kind, True) for kind in _RNN_MODES},
}
