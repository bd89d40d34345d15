"""The buffers that CUDA kernels allocate for the length of one call, which a fake run does not show.

Each rule gives the same number of buffers whatever the sizes, and an empty one where none is needed, so that the
events of a step line up from one batch size to another.
"""

import os
from collections.abc import Callable
from math import ceil

import torch

from lightning_gpuprof.analysis.flops.known_gpus import Gpu
from lightning_gpuprof.schema.fake_call import Operation, TensorInfo

_Rule = Callable[[Operation, Gpu], tuple[int, ...]]  # gives the bytes of each buffer of a call
_MATMULS = "mm addmm _addmm_activation bmm baddbmm"
USE_CUBLAS = frozenset(f"aten::{name}" for name in f"{_MATMULS} mv addmv dot _grouped_mm _scaled_mm".split())
_FLOAT_BYTES = 4
_CUBLASLT_WORKSPACE_BYTES = 2**20
# These operators copy an input that is not contiguous.
_NEED_CONTIGUOUS = frozenset(
    {"native_layer_norm", "native_layer_norm_backward", "native_group_norm", "native_group_norm_backward"}
    | {"_fused_rms_norm_backward", "_softmax", "_log_softmax", "_log_softmax_backward_data", "nll_loss_forward"}
)
# These take channels-last inputs too, and copy any other layout.
_NEED_DENSE = frozenset(
    {"native_batch_norm", "native_batch_norm_backward", "avg_pool2d", "avg_pool2d_backward"}
    | {"max_pool2d_with_indices", "max_pool2d_with_indices_backward"}
)
# How many results of the input's size each of these operators makes on its way.
_INTERMEDIATES = {
    "mse_loss": 1,
    "smooth_l1_loss": 1,
    "huber_loss": 1,
    "logsumexp": 1,
    "binary_cross_entropy_with_logits": 2,
    "soft_margin_loss_backward": 3,
}


def buffers_of(operation: Operation, gpu: Gpu) -> tuple[int, ...]:
    """The bytes of each buffer that the operator's kernels hold while they run."""
    rule = _RULES.get(operation.name)
    buffers = rule(operation, gpu) if rule is not None and operation.outputs else ()
    if operation.name in USE_CUBLAS and not keeps_cublas_workspaces():
        return *buffers, _CUBLASLT_WORKSPACE_BYTES if _uses_cublaslt(operation) else cublas_workspace_bytes(gpu)
    return buffers


def copied_inputs(operation: Operation) -> list[TensorInfo]:
    """The inputs that a kernel copies first, as it cannot read their layout."""
    return [tensor for tensor, is_copied in _layout_needs(operation) if is_copied]


def keeps_cublas_workspaces() -> bool:
    """Whether torch keeps a cuBLAS workspace for each thread. Otherwise each call allocates its own."""
    return torch.__version__ < "2.15" or os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE") == "1"


def cublas_workspace_bytes(gpu: Gpu) -> int:
    """The size of the workspace that torch gives cuBLAS by default on this GPU."""
    is_large = gpu.architecture.startswith(("sm90", "sm10", "sm12", "gfx"))
    return 32 * 2**20 if is_large else 8 * 2**20 + 128 * 2**10


def _uses_cublaslt(operation: Operation) -> bool:
    """torch calls cuBLASLt where it can add a bias, or apply scales, within the matmul's own kernel."""
    adds_bias = operation.name in ("aten::addmm", "aten::_addmm_activation") and len(operation.inputs[0].shape) == 1
    return adds_bias or operation.name == "aten::_scaled_mm"


def _layout_needs(operation: Operation) -> list[tuple[TensorInfo, bool]]:
    """Each input whose layout matters to the kernel, and whether it must be copied."""
    name = operation.name.removeprefix("aten::")
    inputs = operation.inputs
    if name in _MATMULS.split():
        return [(matrix, not _blas_can_read(matrix)) for matrix in inputs[-2:]]
    if name in ("convolution", "convolution_backward"):
        data, weight = operation.arguments["input"], operation.arguments["weight"]
        if any(tensor.is_channels_last and not tensor.is_contiguous for tensor in (data, weight)):
            return [(tensor, len(tensor.shape) > 1 and not tensor.is_channels_last) for tensor in inputs]
        return [(tensor, not tensor.is_contiguous) for tensor in inputs]
    if name in _NEED_CONTIGUOUS:
        return [(tensor, not tensor.is_contiguous) for tensor in inputs]
    if name in _NEED_DENSE:
        return [(tensor, not (tensor.is_contiguous or tensor.is_channels_last)) for tensor in inputs]
    return []


def _blas_can_read(matrices: TensorInfo) -> bool:
    (rows, columns), (row_stride, column_stride) = matrices.shape[-2:], matrices.strides[-2:]
    by_rows = (column_stride == 1 or columns == 1) and (row_stride >= columns or rows == 1)
    by_columns = (row_stride == 1 or rows == 1) and (column_stride >= rows or columns == 1)
    return by_rows or by_columns


def _copies(operation: Operation, gpu: Gpu) -> tuple[int, ...]:
    return tuple(tensor.dense_bytes if is_copied else 0 for tensor, is_copied in _layout_needs(operation))


def _attention_backward(operation: Operation, gpu: Gpu) -> tuple[int, ...]:
    """The query's gradient adds up in float32, and grouped keys and values get one gradient for each query head."""
    query, key, value = (operation.arguments[name] for name in ("query", "key", "value"))
    batch, heads, length, width = query.shape
    rows = batch * heads * ceil(length / 128) * 128
    is_expanded = heads != key.shape[1] and "cudnn" not in operation.name
    expanded = [tensor.dense_bytes * heads // key.shape[1] if is_expanded else 0 for tensor in (key, value)]
    grad = operation.inputs[0]
    is_copied = "cudnn" not in operation.name and not grad.is_dense_in((0, 2, 1, 3))
    accumulator = rows * ceil(width / 32) * 32 * _FLOAT_BYTES
    return grad.dense_bytes if is_copied else 0, rows * _FLOAT_BYTES, accumulator, *expanded


def _reduction(operation: Operation, gpu: Gpu) -> tuple[int, ...]:
    """Only a reduction that keeps the innermost axis needs a buffer."""
    data, axes = operation.inputs[0], operation.arguments.get("dim")
    if not axes or not data.axes_in_memory or data.axes_in_memory[-1] in [axis % len(data.shape) for axis in axes]:
        return (0,)
    return (_partial_sums_bytes(operation.outputs[0].elements, data.elements, gpu),)


def _partial_sums_bytes(outputs: int, elements: int, gpu: Gpu) -> int:
    """A sum over outer axes, such as a bias's gradient, is split among blocks, each with a buffer for its threads."""
    if not outputs:
        return 0
    vector = next(width for width in (4, 2, 1) if outputs % width == 0)
    columns, length, most_threads = outputs // vector, elements // outputs, 512 // vector
    height = min(_power_of_two(length), most_threads // min(_power_of_two(columns), 32))
    width = min(_power_of_two(columns), most_threads // height)
    per_thread, blocks = ceil(length / height), ceil(columns / width)
    threads_per_sm = 1536 if gpu.architecture in ("sm86", "sm89", "sm120", "sm121") else 2048
    wanted_blocks = gpu.sms * (threads_per_sm // (width * height))
    if per_thread < 256 or blocks > wanted_blocks:
        return 0
    splits = max(min(ceil(wanted_blocks / blocks), ceil(per_thread / 16)), ceil(per_thread / 256))
    return _FLOAT_BYTES * outputs * splits * width * vector if splits > 1 else 0


def _power_of_two(limit: int) -> int:
    return 1 << max(0, limit.bit_length() - 1)


def _convolution_backward(operation: Operation, gpu: Gpu) -> tuple[int, ...]:
    grad = operation.arguments["grad_output"]
    sums_bias = operation.arguments["output_mask"][2] and grad.is_channels_last and not grad.is_contiguous
    return *_copies(operation, gpu), _partial_sums_bytes(grad.shape[1], grad.elements, gpu) if sums_bias else 0


def _softmax_backward(operation: Operation, gpu: Gpu) -> tuple[int, ...]:
    """The kernel first multiplies the gradient by the output, into a new tensor."""
    return (operation.inputs[0].dense_bytes,)


def _intermediates(operation: Operation, gpu: Gpu) -> tuple[int, ...]:
    """Some losses are several kernels in a row, whose results have the input's size."""
    data, count = operation.arguments["self"], _INTERMEDIATES[operation.name.removeprefix("aten::")]
    last_is_output = operation.outputs[0].shape == data.shape
    return *[data.dense_bytes] * (count - 1), 0 if last_is_output else data.dense_bytes


def _embedding_backward(operation: Operation, gpu: Gpu) -> tuple[int, ...]:
    """With many indices, the kernel sorts them and adds up runs of at most ten equal ones in float32."""
    grad, indices = operation.inputs[:2]
    segments = min(indices.elements, operation.arguments["num_weights"]) + indices.elements // 10
    sums = segments * grad.shape[-1] * _FLOAT_BYTES if indices.elements > 3072 else 0
    return 0 if grad.is_contiguous else grad.dense_bytes, sums


def _rnn(operation: Operation, gpu: Gpu) -> tuple[int, ...]:
    """cuDNN takes its sequences with time as the outermost axis."""
    sequences = [operation.arguments.get(name) for name in ("input", "grad_output")]
    order = (1, 0, 2) if operation.arguments["batch_first"] else (0, 1, 2)
    return tuple(
        tensor.dense_bytes if tensor and len(tensor.shape) == 3 and not tensor.is_dense_in(order) else 0
        for tensor in sequences
    )


# The rule for each operator. A key may hold several names, with spaces between them.
_TABLE: dict[str, _Rule] = {
    " ".join(_INTERMEDIATES): _intermediates,
    " ".join([_MATMULS, "convolution", *_NEED_CONTIGUOUS, *_NEED_DENSE]): _copies,
    "convolution_backward": _convolution_backward,
    "_scaled_dot_product_flash_attention_backward _scaled_dot_product_efficient_attention_backward "
    "_scaled_dot_product_cudnn_attention_backward": _attention_backward,
    "sum mean linalg_vector_norm": _reduction,
    "_softmax_backward_data": _softmax_backward,
    "embedding_dense_backward": _embedding_backward,
    "_cudnn_rnn _cudnn_rnn_backward": _rnn,
}


_RULES = {f"aten::{name}": rule for names, rule in _TABLE.items() for name in names.split()}
