"""Tensors on the CPU that have a shape and no memory, and the shapes of operators' results on them.

They are on the CPU because there, unlike on the meta device, autocast works, and unlike on a fake CUDA device, autograd
needs no driver. torch's fake kernels give most results. `SHAPE_RULES` has those for which torch's kernel is missing,
wrong or slow.
"""

import logging
from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_map_only

from lightning_gpuprof.torch_internals import patches

CPU = torch.device("cpu")
_MODE = FakeTensorMode(allow_fallback_kernels=False)  # a fallback would allocate its inputs
_MODE.cache_enabled = False  # ours is faster
_LOG = logging.getLogger(fake_tensor.__name__)
_ALIASING = frozenset({"aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes"})
# The vectors that cuDNN keeps of one time step of a layer, by its mode: ReLU, tanh, LSTM and GRU.
_CUDNN_KEPT_VECTORS = (1, 1, 5, 6)
_IsKnown = Callable[[torch.Tensor], bool]  # whether a tensor has its values
# The operators whose real kernels call matmuls, which `show_inner_matmuls` makes visible.
CALL_MATMULS = frozenset(
    f"aten::{name}" for name in ("_trilinear", "conv_tbc", "_euclidean_dist", "affine_grid_generator")
)


class ShapeTensor(FakeTensor):
    """A faster FakeTensor, which libraries still recognise as one.

    torch's own calls Python whenever C++ asks for its device. That happens twenty times for each operator, and would
    take most of a fake step's time.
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
    """A fake tensor with this one's shape and strides. A sparse tensor becomes one of torch's own fake tensors."""
    if tensor.layout is not torch.strided:
        return tensor if isinstance(tensor, FakeTensor) else _MODE.from_tensor(tensor)
    make: Any = torch.Tensor._make_wrapper_subclass
    made: torch.Tensor = make(ShapeTensor, tensor.shape, tensor.stride(), dtype=dtype or tensor.dtype, device=CPU)
    return made


def on_meta(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A tensor on the meta device with this one's shape and strides."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype or tensor.dtype, device="meta")


def is_view(func: Any) -> bool:
    """Whether an operator only gives a tensor another shape, in place or not."""
    return bool(func.is_view or torch.Tag.inplace_view in func.tags or func._schema.name in _ALIASING)


def run_view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a view operator by its real kernel, which never touches the data. The result shares the input's storage."""
    source = args[0]
    if type(source) is not ShapeTensor:
        return run_on_shapes(func, args, kwargs) if isinstance(source, FakeTensor) else func(*args, **kwargs)
    with torch._C._DisableTorchDispatch():
        if func._schema.is_mutable:
            # The CPU's resize_ would allocate. In torch 2.6, the second guard alone would leave its key set.
            with torch._C._PreserveDispatchKeyGuard(), torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.Meta):
                return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            return torch.Tensor._make_subclass(ShapeTensor, result)
        return [torch.Tensor._make_subclass(ShapeTensor, part) for part in result]


def run_on_shapes(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run any other operator by torch's fake kernel. Real tensors among its arguments count only with their shapes."""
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


def lstm_workspace(data: torch.Tensor, hidden_weight: torch.Tensor) -> torch.Tensor:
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


def cudnn_rnn_reserve(args: Any) -> torch.Tensor:
    """What cuDNN keeps of a recurrent stack for backward, which torch's fake kernel makes empty.

    The sizes are those that ``cudnnGetRNNTempSpaceSizes`` gives in cuDNN 9.24, without dropout's one bit for a value.
    """
    data, (mode, hidden, projection, layers, _, _, train, bidirectional) = args[0], args[6:14]
    in_a_layer = _CUDNN_KEPT_VECTORS[mode] * hidden + (hidden + projection if projection else 0)
    in_a_direction = layers * in_a_layer + (layers - 1) * hidden  # a layer's output is kept as the next one's input
    elements = prod(data.shape[:-1]) * (2 if bidirectional else 1) * in_a_direction if train else 0
    return torch.empty(elements * data.element_size(), dtype=torch.uint8, device="meta")


def show_inner_matmuls(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Run, on the meta device, the matmuls that an operator's real kernel calls, so that the profiler sees them."""
    if func._schema.name == "aten::affine_grid_generator":  # its meta kernel has none
        batch, _, columns = args[0].shape
        matrices = on_meta(args[0])
        torch.bmm(matrices.new_empty(batch, prod(args[1][2:]), columns), matrices.mT)
    else:
        func(*tree_map_only(torch.Tensor, on_meta, args), **kwargs)


def foreach_result(name: str, args: Any) -> Any:
    """The result of a foreach operator. torch's fake kernels take a millisecond for each tensor."""
    if name.endswith("_"):
        return None
    is_reduction = name in ("aten::_foreach_norm", "aten::_foreach_max", "aten::_foreach_powsum")
    return [on_meta(tensor).new_empty(()) if is_reduction else tensor for tensor in args[0]]


def _grouped_mm(args: Any, kwargs: dict[str, Any], is_known: _IsKnown) -> Any:
    """torch's fake kernel takes only bfloat16."""
    left, right = args[:2]
    groups: tuple[int, ...] = ()
    if left.dim() == right.dim():
        groups = (len(left) if left.dim() == 3 else len(args[2]),)
    return on_meta(left, kwargs.get("out_dtype")).new_empty(*groups, left.shape[-2], right.shape[-1])


def _index(args: Any, kwargs: dict[str, Any], is_known: _IsKnown) -> Any:
    """Indexing by a mask has a known shape if the mask has its values."""
    masks = [index for index in args[1] if index is not None and index.dtype is torch.bool]
    if not masks or not all(map(is_known, masks)):
        return None
    indices: list[Any] = []
    for index in args[1]:
        is_mask = index is not None and index.dtype is torch.bool
        indices += index.nonzero(as_tuple=True) if is_mask else [index]
    return torch.ops.aten.index(on_meta(args[0]), tree_map_only(torch.Tensor, on_meta, indices))


def _masked_select(args: Any, kwargs: dict[str, Any], is_known: _IsKnown) -> Any:
    data, mask = args[:2]
    if not is_known(mask):
        return None
    repeats = torch.broadcast_shapes(data.shape, mask.shape).numel() // max(1, mask.numel())
    return on_meta(data).new_empty(int(mask.sum()) * repeats)


def _ctc_loss(args: Any, kwargs: dict[str, Any], is_known: _IsKnown) -> Any:
    scores, target_lengths = on_meta(args[0]), args[3]
    if not isinstance(target_lengths, torch.Tensor) or not is_known(target_lengths):
        return None
    steps, batch, _ = scores.shape
    return scores.new_empty(batch), scores.new_empty(batch, steps, 2 * int(target_lengths.max()) + 1)


def _ctc_loss_backward(args: Any, kwargs: dict[str, Any], is_known: _IsKnown) -> Any:
    return on_meta(args[1])


def _cudnn_rnn_backward(args: Any, kwargs: dict[str, Any], is_known: _IsKnown) -> Any:
    data, weights, _, _, hidden, cell = args[:6]
    wants_weights = args[-1][3]
    weight_gradients = [on_meta(weight) for weight in weights] if wants_weights else []
    return on_meta(data), on_meta(hidden), None if cell is None else on_meta(cell), weight_gradients


def _fused_rms_norm(args: Any, kwargs: dict[str, Any], is_known: _IsKnown) -> Any:
    data, normalized = on_meta(args[0]), len(args[1])
    statistics = (*data.shape[:-normalized], *[1] * normalized)
    return data.new_empty(data.shape), data.new_empty(statistics, dtype=torch.promote_types(data.dtype, torch.float32))


def _weight_norm_backward(args: Any, kwargs: dict[str, Any], is_known: _IsKnown) -> Any:
    _, direction, magnitude = args[:3]
    return on_meta(direction), on_meta(magnitude)


def _add_in_place(args: Any, kwargs: dict[str, Any], is_known: _IsKnown) -> Any:
    """torch 2.6 has no fake kernel that adds a sparse gradient to a weight."""
    target, added = args[:2]
    return on_meta(target) if type(target) is ShapeTensor and getattr(added, "is_sparse", False) else None


def _batch_norm(args: Any, kwargs: dict[str, Any], is_known: _IsKnown) -> Any:
    """torch's fake kernel works out the whole formula, which would take most of a convolutional network's estimate."""
    statistics = _per_channel(args[0], torch.promote_types(args[0].dtype, torch.float32))
    return _dense_like(args[0]), statistics, statistics


def _batch_norm_backward(args: Any, kwargs: dict[str, Any], is_known: _IsKnown) -> Any:
    _, data, weight = args[:3]
    of_weight = _per_channel(data, (data if weight is None else weight).dtype)
    gradients = (_dense_like(data), of_weight, of_weight)
    return tuple(gradient if is_wanted else None for gradient, is_wanted in zip(gradients, args[-1], strict=True))


def _per_channel(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(data.shape[1], dtype=dtype, device="meta")


def _dense_like(data: torch.Tensor) -> torch.Tensor:
    layout = suggest_memory_format(data)
    return torch.empty(data.shape, dtype=data.dtype, device="meta", memory_format=layout)


# Each rule gives the result on the meta device, or None to leave the call to torch.
SHAPE_RULES: dict[str, Callable[[Any, dict[str, Any], _IsKnown], Any]] = {
    "aten::_grouped_mm": _grouped_mm,
    "aten::index": _index,
    "aten::masked_select": _masked_select,
    "aten::_ctc_loss": _ctc_loss,
    "aten::_ctc_loss_backward": _ctc_loss_backward,
    "aten::_cudnn_rnn_backward": _cudnn_rnn_backward,
    "aten::native_batch_norm": _batch_norm,
    "aten::native_batch_norm_backward": _batch_norm_backward,
    "aten::_fused_rms_norm": _fused_rms_norm,
    "aten::_weight_norm_interface_backward": _weight_norm_backward,
    "aten::add_": _add_in_place,
}
