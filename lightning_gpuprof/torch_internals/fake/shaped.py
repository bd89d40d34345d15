"""Tensors on the CPU that have a shape and no memory.

They are on the CPU because there, unlike on the meta device, autocast works, and unlike on a fake CUDA device,
autograd needs no driver.
"""

import logging
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_map_only

from lightning_gpuprof.torch_internals import patches

CPU = torch.device("cpu")
_MODE = FakeTensorMode(allow_fallback_kernels=False)  # a fallback would allocate its inputs
_MODE.cache_enabled = False  # ours is faster
_LOG = logging.getLogger(fake_tensor.__name__)
_ALIASING = frozenset({"aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes"})


class ShapeTensor(FakeTensor):
    """A FakeTensor to the libraries that ask. torch's own calls Python each time that C++ asks for its device, twenty
    times for each operator, which takes most of a fake step's time.
    """

    fake_mode, fake_device = _MODE, CPU
    constant = real_tensor = dispatch_keys = None
    device, layout = torch.Tensor.device, torch.Tensor.layout  # type: ignore[assignment]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FakeTensor(size={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        run = run_view if is_view(func) else run_on_shapes
        return run(func, args, kwargs or {})


def shaped_like(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Sparse tensors stay torch's own fake tensors."""
    if tensor.layout is not torch.strided:
        return tensor if isinstance(tensor, FakeTensor) else _MODE.from_tensor(tensor)
    make: Any = torch.Tensor._make_wrapper_subclass
    made: torch.Tensor = make(ShapeTensor, tensor.shape, tensor.stride(), dtype=dtype or tensor.dtype, device=CPU)
    return made


def on_meta(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype or tensor.dtype, device="meta")


def is_view(func: Any) -> bool:
    """Whether an operator only gives a tensor another shape, in place or not."""
    return bool(func.is_view or torch.Tag.inplace_view in func.tags or func._schema.name in _ALIASING)


def run_view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """These kernels never touch the data, and the result shares its storage with the input."""
    source = args[0]
    if type(source) is not ShapeTensor:
        return run_on_shapes(func, args, kwargs) if isinstance(source, FakeTensor) else func(*args, **kwargs)
    with torch._C._DisableTorchDispatch():
        if func._schema.is_mutable:
            with torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.Meta):  # the CPU's resize_ would allocate
                return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            return torch.Tensor._make_subclass(ShapeTensor, result)
        return [torch.Tensor._make_subclass(ShapeTensor, part) for part in result]


def run_on_shapes(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Any other operator, by torch's fake kernel. Real tensors among its arguments count only with their shapes."""
    originals: dict[int, torch.Tensor] = {}

    def to_fake(tensor: torch.Tensor) -> torch.Tensor:
        is_dense = tensor.layout is torch.strided
        fake = FakeTensor(_MODE, on_meta(tensor), CPU) if is_dense else shaped_like(tensor)
        originals[id(fake)] = tensor
        return fake

    fake_args, fake_kwargs = tree_map_only(torch.Tensor, to_fake, (args, kwargs))
    with patches.replaced(_LOG, "disabled", True), _MODE:  # it prints each error before raising it
        result = func(*fake_args, **fake_kwargs)
    return tree_map_only(
        torch.Tensor, lambda fake: originals[id(fake)] if id(fake) in originals else shaped_like(fake), result
    )
