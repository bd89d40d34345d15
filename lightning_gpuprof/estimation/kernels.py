"""From an operator's call to the kernels that a GPU runs for it, each with the figures that decide its time."""

from collections.abc import Iterator
from math import ceil, prod

from msgspec import Struct, structs

from lightning_gpuprof.analysis.flops import registry
from lightning_gpuprof.estimation.temporaries import copied_inputs
from lightning_gpuprof.schema.fake_call import Operation, TensorInfo
from lightning_gpuprof.schema.trace import Call

_MatmulSides = tuple[int, int, int, int]  # the sizes of a batch of matmuls: their number, rows, columns and inner size


class PredictedKernel(Struct, frozen=True):
    """The work of one kernel, whatever the GPU. `timing` turns it into a time."""

    kind: str  # such as "matmul" or "softmax"; each has fitted constants of its own
    moved_bytes: int
    elements: int = 0  # how many it computes one by one, where that may take longer than moving them
    flops: int = 0  # as executed
    dtype: str = ""  # of its arithmetic, as the device table names it
    sides: _MatmulSides = (0, 0, 0, 0)
    launches: int = 1  # equal ones in a row; the other figures are their total


def _named(names: str) -> frozenset[str]:
    return frozenset(names.split())


_NO_KERNEL = _named(
    "empty empty_like empty_strided new_empty new_empty_strided empty_permuted _efficientzerotensor resize_ "
    "_local_scalar_dense is_same_size _use_cudnn_rnn_flatten_weight _assert_tensor_metadata record_stream"
)
_ONLY_WRITE = _named(
    "fill_ zero_ zeros_like ones_like full_like rand_like randn_like new_zeros new_ones new_full "
    "bernoulli_ normal_ uniform_ _foreach_zero_"
)
_GATHERING = _named("embedding index index_select gather take nll_loss_forward nll_loss2d_forward")
_SCATTERING = _named("index_put_ _index_put_impl_ index_add_ index_copy_ scatter_ scatter_add_ masked_scatter_")
_BATCHES_OF_TENSORS = 36  # how many tensors one kernel of a foreach operator takes
_KINDS = {
    "reduction": "sum mean amax amin max min argmax argmin any all prod var var_mean std linalg_vector_norm norm",
    "softmax": "_softmax _safe_softmax _log_softmax _log_softmax_backward_data",
    "softmax_backward": "_softmax_backward_data",
    "layer_norm": "native_layer_norm _fused_rms_norm native_group_norm",
    "layer_norm_backward": "native_layer_norm_backward _fused_rms_norm_backward native_group_norm_backward",
    "batch_norm": "native_batch_norm native_batch_norm_backward",
    "pooling": "max_pool2d_with_indices max_pool2d_with_indices_backward avg_pool2d avg_pool2d_backward "
    "_adaptive_avg_pool2d _adaptive_avg_pool2d_backward upsample_nearest2d upsample_nearest2d_backward "
    "upsample_bilinear2d upsample_bilinear2d_backward im2col col2im unfold_backward",
    "fft": "_fft_c2c _fft_r2c _fft_c2r",
    "concatenation": "cat stack",
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names.split()}


def kernels_of(operation: Operation, tf32: frozenset[str]) -> tuple[PredictedKernel, ...]:
    """The kernels that an operator launches. `tf32` names what may use TF32: "matmul", "convolution" or both."""
    name = operation.name.removeprefix("aten::")
    if operation.on_host or name in _NO_KERNEL or not any(tensor.elements for tensor in _tensors(operation)):
        return ()
    copies = [
        PredictedKernel("transposing", 2 * tensor.dense_bytes, tensor.elements) for tensor in copied_inputs(operation)
    ]
    if name in ("convolution", "convolution_backward"):
        return (*copies, *_convolution(operation, "convolution" in tf32))
    if "scaled_dot_product" in name:
        return (_attention(operation),)
    if name.startswith("_cudnn_rnn"):
        return (_rnn(operation, "convolution" in tf32),)
    if registry.has_formula(operation.name) and (kernel := _matmul(operation, "matmul" in tf32)):
        return (*copies, kernel)
    return (*copies, _memory_bound(operation, name))


def _tensors(operation: Operation) -> list[TensorInfo]:
    return [*operation.inputs, *operation.outputs]


def _bytes(tensors: list[TensorInfo] | tuple[TensorInfo, ...]) -> int:
    return sum(tensor.stored_bytes for tensor in tensors)


def _arithmetic(dtype: str, allows_tf32: bool) -> str:
    return "tf32" if dtype == "float32" and allows_tf32 else dtype


def _memory_bound(operation: Operation, name: str) -> PredictedKernel:
    """The kernel of an operator without matmuls, whose time mostly follows from the bytes that it moves."""
    inputs, outputs = operation.inputs, operation.outputs
    elements = max(tensor.elements for tensor in _tensors(operation))
    if name in _ONLY_WRITE:
        return PredictedKernel("elementwise", _bytes(outputs))
    if name.startswith(("_foreach_", "_fused_adam", "_fused_sgd")):
        launches = ceil(len(outputs) / _BATCHES_OF_TENSORS)
        return PredictedKernel("elementwise", _bytes(_tensors(operation)), launches=max(1, launches))
    if name in _GATHERING:
        return PredictedKernel("strided", 2 * _bytes(outputs) + _bytes(inputs[1:]), outputs[0].elements)
    if name in _SCATTERING:
        return PredictedKernel("strided", 3 * _bytes(inputs[1:]), max(tensor.elements for tensor in inputs[1:]))
    if name == "copy_":
        inputs = inputs[1:]
    moved_bytes = _bytes(inputs) + _bytes(outputs)
    if registry.hides_work(operation.name) and name not in _KIND_OF:
        return PredictedKernel("unknown", moved_bytes, elements)
    return PredictedKernel(_KIND_OF.get(name) or _access_pattern(inputs, outputs), moved_bytes, elements)


def _access_pattern(inputs: list[TensorInfo], outputs: tuple[TensorInfo, ...]) -> str:
    """The kind of an elementwise kernel. Operands of one shape and layout get the vectorised one, which is fastest."""
    operands = [tensor for tensor in inputs if tensor.shape]
    if not outputs or not outputs[0].axes_in_memory:
        return "elementwise"
    result = outputs[0]
    alike = [tensor for tensor in operands if tensor.shape == result.shape and tensor.axes_in_memory]
    innermost = result.axes_in_memory[-1]
    if any(tensor.strides[innermost] and tensor.axes_in_memory[-1] != innermost for tensor in alike):
        return "transposing"
    is_dense = len(alike) == len(operands) and all(
        tensor.is_dense_in(result.axes_in_memory) for tensor in (result, *alike)
    )
    return "elementwise" if is_dense else "strided"


def _call_of(operation: Operation) -> Call:
    """The call in the form that the FLOP formulas take."""
    values = list(operation.arguments.values())
    return Call(
        operation.name,
        shapes=tuple(value.shape if isinstance(value, TensorInfo) else () for value in values),
        dtypes=tuple(value.dtype if isinstance(value, TensorInfo) else None for value in values),
        scalars=tuple(None if isinstance(value, TensorInfo) else value for value in values),
    )


def _matmul(operation: Operation, allows_tf32: bool) -> PredictedKernel | None:
    """The kernel of an operator with a FLOP formula. It is slower if its rows do not start at multiples of 16 bytes."""
    call = _call_of(operation)
    count = registry.count(call)
    if count is None or not count.flops or not operation.outputs:
        return None
    result, dtype = operation.outputs[0], _arithmetic(call.dtypes[count.operand] or "float32", allows_tf32)
    *batches, rows, columns = (1, 1, *result.shape)
    batch, inner = prod(batches), max(1, count.flops // (2 * max(1, result.elements)))
    if operation.name == "aten::_grouped_mm" and len(result.shape) == 2:  # each group gets as many rows
        batch = max(tensor.shape[0] for tensor in operation.inputs[:2] if len(tensor.shape) == 3)
        rows = ceil(rows / batch)
    is_aligned = all(
        max(matrix.strides[-2:], default=0) * matrix.item_bytes % 16 == 0 for matrix in _factors(operation)
    )
    kind = "matmul" if is_aligned or dtype in ("float32", "float64") else "unaligned_matmul"
    sides = (batch, rows, columns, inner)
    return PredictedKernel(kind, _bytes(_tensors(operation)), flops=count.flops, dtype=dtype, sides=sides)


def _factors(operation: Operation) -> list[TensorInfo]:
    return [tensor for tensor in _tensors(operation) if len(tensor.shape) > 1 and min(tensor.shape[-2:]) > 1]


def _attention(operation: Operation) -> PredictedKernel:
    query, key, value = (operation.arguments[name] for name in ("query", "key", "value"))
    batch, heads, rows, width = query.shape
    kernel = attention_kernel(
        "efficient_attention" if "efficient" in operation.name else "attention",
        (batch * heads, rows, key.shape[2], (width + value.shape[3]) // 2),
        query.dtype,
        _bytes(_tensors(operation)),
        is_causal=operation.arguments["is_causal"],
    )
    if operation.name.endswith("backward"):  # five matmuls to forward's two, as it computes the scores again
        return structs.replace(kernel, flops=kernel.flops * 5 // 2)
    return kernel


def attention_kernel(
    kind: str, sides: _MatmulSides, dtype: str, moved_bytes: int, *, is_causal: bool
) -> PredictedKernel:
    """The forward kernel of fused attention. `sides` has the heads of the whole batch, queries, keys and head width."""
    heads, rows, columns, width = sides
    pairs = rows * columns
    if is_causal:  # the blocks on the diagonal are computed whole
        pairs = min(pairs, pairs // 2 + 64 * rows)
    return PredictedKernel(kind, moved_bytes, flops=4 * heads * pairs * width, dtype=dtype, sides=sides)


def _rnn(operation: Operation, allows_tf32: bool) -> PredictedKernel:
    """cuDNN launches one matmul for the gates of each time step and layer."""
    arguments = operation.arguments
    data, hidden = arguments["input"], arguments["hx"]
    count = registry.count(_call_of(operation))
    flops = count.flops if count else 0
    stacks, batch, width = hidden.shape
    launches = max(1, stacks * prod(data.shape[:-1]) // batch)
    gates = arguments["weight"][0].shape[0]
    sides = (1, batch, gates, max(1, flops // (2 * launches * batch * gates)))
    moved_bytes = launches * gates * (width + 2 * batch) * data.item_bytes
    dtype = _arithmetic(data.dtype, allows_tf32)
    return PredictedKernel("matmul", moved_bytes, flops=flops, dtype=dtype, sides=sides, launches=launches)


def _convolution(operation: Operation, allows_tf32: bool) -> Iterator[PredictedKernel]:
    """cuDNN computes the result and each of the two gradients as a matmul for each group."""
    arguments = operation.arguments
    data, weight, groups = arguments["input"], arguments["weight"], arguments["groups"]
    result = arguments.get("grad_output") or operation.outputs[0]
    if arguments["transposed"]:
        data, result = result, data
    dtype, window = _arithmetic(weight.dtype, allows_tf32), prod(weight.shape[2:])
    channels_out, channels_in = weight.shape[0] // groups, weight.shape[1]
    positions = result.elements // weight.shape[0]
    flops, moved_bytes = 2 * positions * weight.elements, data.dense_bytes + weight.dense_bytes + result.dense_bytes
    wants_input, wants_weight, wants_bias = arguments.get("output_mask", (False, False, False))
    all_sides = [
        sides
        for sides, is_wanted in (
            ((groups, positions, channels_out, channels_in * window), operation.name == "aten::convolution"),
            ((groups, positions, channels_in, channels_out * window), wants_input),
            ((groups, channels_out, channels_in * window, positions), wants_weight),
        )
        if is_wanted
    ]
    is_channels_last = result.is_channels_last
    for sides in all_sides:
        if channels_in == 1 and groups > 1:
            kind = "depthwise_channels_last" if is_channels_last else "depthwise"
            yield PredictedKernel(kind, moved_bytes, elements=flops // 2, flops=flops, dtype=dtype)
            continue
        if not is_channels_last and dtype != "float32":  # tensor cores want the channels last
            if window > 1:
                yield PredictedKernel("layout_conversion", 2 * moved_bytes, launches=3)
            else:  # only some of these are converted
                yield PredictedKernel("pointwise_layout_conversion", moved_bytes, launches=3)
        kind = "convolution" if groups == 1 else "grouped_convolution"
        yield PredictedKernel(kind, moved_bytes, flops=flops, dtype=dtype, sides=sides)
    biased = operation.outputs[0] if arguments.get("bias") else None
    if biased is not None:
        yield PredictedKernel("strided", 2 * biased.dense_bytes, biased.elements)
    if wants_bias:
        yield PredictedKernel("reduction", arguments["grad_output"].dense_bytes, arguments["grad_output"].elements)
