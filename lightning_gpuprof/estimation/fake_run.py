"""Running a model on tensors that have shapes and no memory. The private torch APIs that this takes are all here.

Weights, and whatever depends on them, are fake tensors on the CPU: there, unlike on the meta device, autocast and
fused attention work. Small tensors that depend on no weight, such as masks and positions, stay real. Libraries read
those to choose a path, and would take a costlier one if they could not.
"""

import contextlib
import logging
from collections.abc import Iterator
from math import prod
from typing import Any

import torch
from torch import nn
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from lightning_gpuprof.analysis.flops.registry import has_formula
from lightning_gpuprof.capture.step.model_map import tensors_in
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.torch_internals import kineto, patches
from lightning_gpuprof.torch_internals.tensors import storage_of

_CPU = torch.device("cpu")
_MAX_REAL_BYTES = 32 * 2**20  # of one result
_MAX_REAL_BYTES_IN_ALL = 512 * 2**20
_MAX_GUESSES = 1000  # a loop that waits for a value would never end
_NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
# Operators with no formula that call products on any device, the meta device too.
_CALL_PRODUCTS = frozenset(f"aten::{name}" for name in ("_trilinear", "conv_tbc", "_euclidean_dist"))


class NeedsValues(Exception):
    """An operator's result, or its shape, depends on values that an estimate does not have."""


class Simulation:
    """One fake run. `dtype`, if given, replaces that of floating-point weights and inputs."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        self.operators = _Operators()
        self._dtype = dtype
        self._stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # holding the original keeps its id taken

    @contextlib.contextmanager
    def running(self, model: nn.Module) -> Iterator[None]:
        """Inside, the model holds stand-ins for its tensors. Afterwards it is as it was."""
        with contextlib.ExitStack() as stack:
            for module in model.modules():
                stack.enter_context(_attributes_kept(module))
                tables: tuple[Any, ...] = (module._parameters, module._buffers)
                for tensors in tables:
                    for name, tensor in list(tensors.items()):
                        if tensor is not None:
                            _check_plain(tensor, f"{type(module).__name__}.{name}")
                            tensors[name] = self._stand_in(tensor)
                            stack.callback(tensors.__setitem__, name, tensor)
            log = logging.getLogger(fake_tensor.__name__)  # it prints each error before raising it
            stack.enter_context(patches.replaced(log, "disabled", True))
            stack.enter_context(self.operators)
            stack.enter_context(_Arguments(self))
            yield

    def _stand_in(self, tensor: torch.Tensor) -> Any:
        if id(tensor) not in self._stand_ins:
            dtype = self._dtype if self._dtype and tensor.is_floating_point() else tensor.dtype
            with _unrecorded(), torch.utils._python_dispatch._disable_current_modes():
                made = self.operators.copy_of(tensor, dtype)
                if isinstance(tensor, nn.Parameter):
                    made = nn.Parameter(made, tensor.requires_grad)
                else:
                    made.requires_grad_(tensor.requires_grad)
            self._stand_ins[id(tensor)] = tensor, made
        return self._stand_ins[id(tensor)][1]

    def argument(self, value: Any) -> Any:
        """What a torch function gets in place of a value: everything is on the CPU, and nothing is the model's own."""
        if type(value) in (list, tuple):
            return type(value)(map(self.argument, value))
        if isinstance(value, torch.device):
            return _CPU
        if not isinstance(value, torch.Tensor) or isinstance(value, FakeTensor):
            return value
        recast = self._dtype not in (None, value.dtype) and value.is_floating_point() and not self.operators.made(value)
        return self._stand_in(value) if recast or id(value) in self._stand_ins or not value.is_cpu else value


class _Arguments(TorchFunctionMode):
    """Swaps the tensors that a step closes over, before autocast and autograd see them."""

    def __init__(self, simulation: Simulation) -> None:
        super().__init__()
        self._swap = simulation.argument

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.device:
            return func(*args, **kwargs or {})
        args = self._swap(tuple(args))
        kwargs = {key: _CPU if key == "device" else self._swap(value) for key, value in (kwargs or {}).items()}
        if func is torch.Tensor.cuda or func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.to and len(args) > 1 and isinstance(args[1], str | int):
            args = (args[0], _CPU, *args[2:])
        if func is torch.Tensor.__format__ and isinstance(args[0], FakeTensor) and not args[0].dim():
            args, func = (args[0].item(), *args[1:]), format
        return func(*args, **kwargs)


class _Operators(TorchDispatchMode):
    """Runs each operator for real if that is possible and cheap, and else on fake tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()  # of the operators that ran
        self.guesses = 0  # values that were read although they are unknown
        self._fake_mode = FakeTensorMode(allow_fallback_kernels=False)  # a fallback would allocate its inputs
        self._real_bytes = 0
        self._made: dict[int, Any] = {}  # real storages of our own; holding each keeps its identity taken
        self._stale: dict[int, Any] = {}  # real storages that missed a write

    def made(self, tensor: torch.Tensor) -> bool:
        return _storage_id(tensor) in self._made

    def copy_of(self, tensor: torch.Tensor, dtype: torch.dtype) -> Any:
        """A tensor like this one on the CPU, with its values only if it is small and no weight."""
        if tensor.layout is not torch.strided:
            return tensor.detach().to(_CPU, dtype)
        if isinstance(tensor, nn.Parameter | FakeTensor) or not self._affords(tensor):
            return self._fake(tensor, dtype)
        if not tensor.is_meta:
            return self._keep(tensor.detach().to(_CPU, dtype, copy=True))
        is_counter = not tensor.dim() and not tensor.is_floating_point()  # BatchNorm may divide by its own
        return self._keep(torch.zeros((), dtype=dtype, device=_CPU)) if is_counter else self._fake(tensor, dtype)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func._schema.name, kwargs or {}
        if name.startswith(("prim::", "profiler::")):
            return func(*args, **kwargs)
        self.names.add(name)
        with torch._C.DisableTorchFunction():
            if has_formula(name):
                with kineto.record_function("ran"):  # checkpointing records products that never get this far
                    pass
            elif name in _CALL_PRODUCTS:
                with _unrecorded():
                    on_meta = tree_map_only(torch.Tensor, _on_meta, args)
                func(*on_meta, **kwargs)
            elif name == "aten::affine_grid_generator":  # its real kernel has this product, its meta kernel none
                batch, _, columns = args[0].shape
                torch.bmm(_on_meta(args[0]).new_empty(batch, prod(args[1][2:]), columns), _on_meta(args[0]).mT)
            with _unrecorded():  # or the trace would have each operator twice, and its decomposition too
                return self._run(func, name, args, kwargs)

    def _run(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = list(tensors_in((args, kwargs)))
        if (func.is_view or torch.Tag.inplace_view in func.tags) and not any(isinstance(t, FakeTensor) for t in inputs):
            return self._keep(func(*args, **kwargs)) if name == "aten::lift_fresh" else func(*args, **kwargs)
        written = [tensor for tensor in _written(func, args, kwargs) if not isinstance(tensor, FakeTensor)]
        known = not has_formula(name) and all(map(self._is_known, inputs)) and all(map(self.made, written))
        if not known and (own := self._own_kernel(name, args, kwargs)) is not None:
            return tree_map_only(torch.Tensor, self._fake, own)
        if known and written:
            return func(*args, **kwargs)
        try:
            result = self._run_fake(func, args, kwargs)
        except (*_NEEDS_VALUES, fake_tensor.UnsupportedOperatorException) as error:
            if known:
                return self._keep(func(*args, **kwargs))
            if not isinstance(error, _NEEDS_VALUES):
                raise
            return self._guess(name, args)
        if known and all(map(self._affords, tensors_in(result))):
            return self._keep(func(*args, **kwargs))
        self._stale.update((_storage_id(tensor), tensor) for tensor in written)
        if name == "aten::mkldnn_rnn_layer":
            return (*result[:3], self._fake(_lstm_workspace(args[0], args[2])))
        return result

    def _run_fake(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        originals: dict[int, torch.Tensor] = {}

        def fake(tensor: torch.Tensor) -> torch.Tensor:
            if isinstance(tensor, FakeTensor):
                return tensor
            made = self._fake(tensor)
            originals[id(made)] = tensor
            return made

        args, kwargs = tree_map_only(torch.Tensor, fake, (args, kwargs))
        with self._fake_mode:
            result = func(*args, **kwargs)
        return originals.get(id(result), result)

    def _own_kernel(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Results on the meta device, for calls whose shapes we can tell although torch's fake kernel cannot."""
        if name == "aten::_grouped_mm":  # a mixture of experts in float32
            left, right = args[:2]
            groups = () if left.dim() != right.dim() else (len(left if left.dim() == 3 else args[2]),)
            return _on_meta(left, kwargs.get("out_dtype")).new_empty(*groups, left.shape[-2], right.shape[-1])
        if name == "aten::index" and any(map(self._is_known_mask, args[1])):
            axes = (it.nonzero(as_tuple=True) if self._is_known_mask(it) else (it,) for it in args[1])
            indices = [index for group in axes for index in group]
            if not any(it is not None and it.dtype is torch.bool for it in indices):
                return torch.ops.aten.index(_on_meta(args[0]), tree_map_only(torch.Tensor, _on_meta, indices))
        if name == "aten::masked_select" and self._is_known_mask(args[1]):
            shape = torch.broadcast_shapes(args[0].shape, args[1].shape)
            return _on_meta(args[0]).new_empty(int(args[1].sum()) * shape.numel() // max(1, args[1].numel()))
        if name == "aten::_ctc_loss" and self._is_known(args[3]):  # lengths in a tensor
            scores, (steps, batch, _) = _on_meta(args[0]), args[0].shape
            return scores.new_empty(batch), scores.new_empty(batch, steps, 2 * int(args[3].max()) + 1)
        return _on_meta(args[1]) if name == "aten::_ctc_loss_backward" else None

    def _guess(self, name: str, args: Any) -> Any:
        """A loss that is logged, or a check for NaN, need not stop us. A whole number may well be a size."""
        self.guesses += 1
        if name == "aten::_local_scalar_dense" and self.guesses <= _MAX_GUESSES:
            if args[0].dtype is torch.bool:
                return False
            if args[0].is_floating_point():
                return 0.0
        raise NeedsValues(name)

    def _is_known(self, tensor: torch.Tensor) -> bool:
        return type(tensor) is torch.Tensor and tensor.is_cpu and _storage_id(tensor) not in self._stale

    def _is_known_mask(self, index: torch.Tensor | None) -> bool:
        return index is not None and index.dtype is torch.bool and self._is_known(index)

    def _affords(self, tensor: torch.Tensor) -> bool:
        size = tensor.numel() * tensor.element_size()
        return size <= _MAX_REAL_BYTES and (size < 2**16 or self._real_bytes + size <= _MAX_REAL_BYTES_IN_ALL)

    def _keep(self, result: Any) -> Any:
        for tensor in tensors_in(result):
            if tensor.layout is torch.strided:
                storage = self._made[_storage_id(tensor)] = tensor.untyped_storage()
                self._real_bytes += storage.nbytes()
        return result

    def _fake(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        if tensor.layout is not torch.strided:
            return self._fake_mode.from_tensor(tensor)
        return FakeTensor(self._fake_mode, _on_meta(tensor, dtype), _CPU)


def _on_meta(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype or tensor.dtype, device="meta")


def _storage_id(tensor: torch.Tensor) -> int:
    return storage_of(tensor)[0] if tensor.layout is torch.strided else id(tensor)


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    for index, argument in enumerate(func._schema.arguments if func._schema.is_mutable else ()):
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield from tensors_in(args[index] if index < len(args) else kwargs.get(argument.name))


def _lstm_workspace(data: torch.Tensor, hidden_weight: torch.Tensor) -> torch.Tensor:
    """What oneDNN keeps of an LSTM layer for backward. torch's fake kernel makes it empty."""
    (steps, batch, features), hidden, size = data.shape, hidden_weight.shape[1], data.element_size()

    def row(length: int, size: int) -> int:  # whole cache lines, and never a multiple of 256 elements
        padded = length + -length % (64 // size)
        return (padded if padded % 256 else padded + 64 // size) * size

    widest, states = max(features, hidden), 2 * (steps + 1) * batch
    gates, outputs = steps * batch * row(4 * hidden, size), steps * batch * row(hidden, size)
    state_rows = (row(widest, size), row(widest, 4), row(widest, 4), hidden * size, hidden * 4)
    parts = (gates, outputs, *(states * width for width in state_rows))
    return torch.empty(sum(part + -part % 4096 for part in parts), dtype=torch.uint8, device="meta")


def _check_plain(tensor: torch.Tensor, name: str) -> None:
    if nn.parameter.is_lazy(tensor):
        raise InputError(f"estimate: {name} has no shape yet. Call the lazy model once; the meta device will do.")
    if type(tensor) not in (torch.Tensor, nn.Parameter, FakeTensor) or tensor.is_quantized:
        raise InputError(
            f"estimate: {name} is a {type(tensor).__name__} of {tensor.dtype}, and only plain tensors can be faked. "
            "Estimate the model before it is sharded or quantized."
        )


@contextlib.contextmanager
def _attributes_kept(module: nn.Module) -> Iterator[None]:
    """Undo what forward stores on a module: a cached fake tensor would break the next real step."""
    attributes = vars(module)
    containers = [attributes, *(value for value in attributes.values() if isinstance(value, list | dict | set))]
    contents: list[tuple[Any, Any]] = [(it, dict(it) if isinstance(it, dict) else list(it)) for it in containers]
    try:
        yield
    finally:
        for container, content in contents:
            if _identities(container) != _identities(content):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(content)


def _identities(container: Any) -> list[Any]:
    return [(key, id(it)) for key, it in container.items()] if isinstance(container, dict) else list(map(id, container))


@contextlib.contextmanager
def _unrecorded() -> Iterator[None]:
    """Hide our own operators from the profiler."""
    torch.autograd._enable_record_function(False)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.autograd._enable_record_function(True)  # type: ignore[attr-defined]
