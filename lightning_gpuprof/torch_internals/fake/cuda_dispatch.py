"""Making torch dispatch fake CPU tensors as it would CUDA tensors.

Autocast's lists, and the composite operators that ask for the device, are C++ code that other C++ code calls. So we
register kernels of our own under a dispatch key that nothing else uses, just above the CPU's autocast. The key is
switched on for one thread and one estimate: no kernel of torch's is replaced.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from lightning_gpuprof.torch_internals import patches
from lightning_gpuprof.torch_internals.fake import cuda_operators
from lightning_gpuprof.torch_internals.fake.storages import tensors_among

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
    """peft, for one, asks about CUDA's autocast, and casts a layer's input to float32 without it."""

    def call(device_type: str = "cuda") -> Any:
        is_ours = device_type == "cuda" and _architecture.get(None) is not None
        return ask("cpu" if is_ours and torch.is_autocast_enabled("cpu") else device_type)

    return call


@functools.cache
def _register() -> tuple[torch.library.Library, ...]:
    """The kernels stay registered for as long as their libraries live."""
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
        replacement = cuda_operators.REPLACEMENTS.get(name)
        casts_alike = on_cuda == on_cpu and stem != "grid_sampler"
        if replacement is not None or not casts_alike:
            operator = getattr(getattr(torch.ops.aten, stem), overload or "default")
            kernel = _CudaOverride(operator, stem, on_cuda, replacement)
            aten.impl(name, kernel.run, _KEY_NAME, with_keyset=True)
    return others, aten


class _CudaOverride:
    """One operator: CUDA's autocast rule, if it has one, and then CUDA's choice of what to call."""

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
