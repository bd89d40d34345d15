"""FLOP formulas of torch's own operators: two per multiply-add, as executed.

Positions refer to each operator's schema. Wrappers such as ``aten::linear`` and ``aten::einsum`` have no formula,
since the matmuls that they call do. A formula returns None where the amount of work depends on tensor values.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

from lightning_gpuprof.schema.trace import Call


class Count(NamedTuple):
    flops: int
    output_elements: int = 0
    operand: int = 0  # the argument whose dtype the arithmetic has
    input_grad_flops: int = 0
    weight_grad_flops: int = 0
    convolution: bool = False  # runs in cuDNN, which has a TF32 switch of its own


Formula = Callable[[Call], Count | None]


def _matmul(call: Call, at: int = 0) -> Count | None:
    """Matrices, batches of them, or vectors."""
    left, right = call.shapes[at], call.shapes[at + 1]
    if not left or not right:  # nested tensors have no shape
        return None
    columns = right[-1] if len(right) > 1 else 1
    packed = 2 if call.dtypes and "_x2" in (call.dtypes[at] or "") else 1  # two 4-bit floats in each element
    return Count(2 * prod(left) * columns * packed, prod(left[:-1]) * columns, at)


def _outer_product(call: Call) -> Count:
    elements = call.shapes[1][0] * call.shapes[2][0]
    return Count(2 * elements, elements, 1)


def _grouped_matmul(call: Call) -> Count | None:
    """Each row, column or inner index of a 2D operand belongs to exactly one group."""
    left, right = call.shapes[:2]
    if len(left) == 3 and len(right) == 2:
        return Count(2 * left[1] * prod(right), left[1] * right[1])
    return _matmul(call)


def _two_matmuls(call: Call) -> Count:
    a, b, c, d = call.shapes[:4]
    return Count(2 * prod(a) * b[-1] + 2 * prod(c) * d[-1], a[0] * b[-1])


def _linear(call: Call, weight: int, axis: int = 0) -> Count:
    """A matmul with a stored weight; `axis` of the argument `weight` has the output features."""
    features = call.shapes[weight][axis]
    return Count(2 * prod(call.shapes[0]) * features, prod(call.shapes[0][:-1]) * features)


def _fused_linear(call: Call) -> Count:
    return _linear(call, 2 if len(call.shapes) == 5 else 1)  # the binary overload has the other operand second


def _per_axis(value: int | Sequence[int], axes: int) -> Sequence[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * axes if len(values) == 1 else values


def _convolution(
    call: Call, stride: int, padding: int, dilation: int, transposed: tuple[int, int] | None = None
) -> Count:
    """A transposed one also needs the positions of its output padding and its groups."""
    (batch, _, *size), weight = call.shapes[:2]
    axes = len(size)
    geometry = zip(
        size, weight[2:], *(_per_axis(call.scalars[at], axes) for at in (stride, padding, dilation)), strict=True
    )
    if transposed:  # each input position meets every weight
        extra, groups = (call.scalars[at] for at in transposed)
        sides = [(n - 1) * s - 2 * p + d * (k - 1) + 1 for n, k, s, p, d in geometry]
        positions = prod(map(sum, zip(sides, _per_axis(extra, axes), strict=True)))
        return Count(2 * batch * prod(size) * prod(weight), batch * groups * weight[1] * positions, convolution=True)
    positions = prod((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in geometry)
    return Count(2 * batch * positions * prod(weight), batch * weight[0] * positions, convolution=True)


def _any_convolution(call: Call) -> Count:
    return _convolution(call, 3, 4, 5, transposed=(7, 8) if call.scalars[6] else None)


def _convolution_backward(call: Call, transposed: int, mask: int) -> Count:
    grad, data, weight = call.shapes[:3]
    forward = 2 * data[0] * prod((data if call.scalars[transposed] else grad)[2:]) * prod(weight)
    of_input, of_weight = (int(wanted) for wanted in call.scalars[mask][:2])
    return Count(
        forward * (of_input + of_weight),
        prod(data) * of_input + prod(weight) * of_weight,
        input_grad_flops=forward * of_input,
        weight_grad_flops=forward * of_weight,
        convolution=True,
    )


def _attention(call: Call, at: int = 0, sequence_axis: int = 2, offsets: int | None = None) -> Count | None:
    """Dense: a causal mask gives no discount. Key and value may have fewer heads than the query."""
    query, key, value = call.shapes[at : at + 3]
    if len(query) != 4 or (offsets is not None and call.shapes[offsets]):  # packed sequences of unknown lengths
        return None
    rows = prod(query[:3])
    return Count(2 * rows * key[sequence_axis] * (query[3] + value[3]), rows * value[3], at)


def _attention_backward(call: Call, sequence_axis: int = 2, offsets: int | None = None) -> Count | None:
    forward = _attention(call, 1, sequence_axis, offsets)
    if forward is None:
        return None
    return Count(2 * forward.flops, sum(map(prod, call.shapes[1:4])), 1, input_grad_flops=2 * forward.flops)


def _rnn_layer(call: Call, passes: int) -> Count:
    data, input_weight, hidden_weight = call.shapes[:3]
    tokens = prod(data[:-1])
    return Count(passes * 2 * tokens * (prod(input_weight) + prod(hidden_weight)), tokens * hidden_weight[-1])


_GATES = (1, 1, 4, 3)  # by cuDNN's and MIOpen's mode: ReLU, tanh, LSTM, GRU


def _rnn(call: Call, mode: int, projects: bool, passes: int) -> Count:
    """A whole stack. The scalars from `mode` on: hidden size, cuDNN's projection size, layers, ..., bidirectional."""
    scalars = list(call.scalars[mode:])
    projection = scalars.pop(2) if projects else 0
    gates, hidden, layers, directions = _GATES[scalars[0]], scalars[1], scalars[2], 2 if scalars[6] else 1
    *tokens, features = call.shapes[0]
    state = projection or hidden
    inputs = features + (layers - 1) * directions * state
    weights = directions * (gates * hidden * (inputs + layers * state) + layers * hidden * projection)
    return Count(passes * 2 * prod(tokens) * weights, prod(tokens) * directions * state, convolution=True)


_TABLE: dict[str, Formula] = {
    "mm bmm mv dot vdot _int_mm _scaled_mm _scaled_mm_v2": _matmul,
    "addmm addmm_ _addmm_activation baddbmm baddbmm_ addbmm addbmm_ addmv addmv_": partial(_matmul, at=1),
    "addr addr_": _outer_product,
    "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2": _grouped_matmul,
    "inductor::_mm_plus_mm": _two_matmuls,
    "mkldnn_linear _weight_int8pack_mm": partial(_linear, weight=1),
    "_weight_int4pack_mm _weight_int4pack_mm_for_cpu": partial(_linear, weight=3, axis=1),
    "mkl::_mkl_linear": partial(_linear, weight=2),
    "mkldnn::_linear_pointwise": _fused_linear,
    "convolution _convolution convolution_overrideable": _any_convolution,
    "cudnn_convolution": partial(_convolution, padding=2, stride=3, dilation=4),
    "cudnn_convolution_transpose": partial(_convolution, padding=2, stride=4, dilation=5, transposed=(3, 6)),
    "cudnn_convolution_relu miopen_convolution_relu": partial(_convolution, stride=3, padding=4, dilation=5),
    "cudnn_convolution_add_relu miopen_convolution_add_relu": partial(_convolution, stride=5, padding=6, dilation=7),
    "miopen_convolution miopen_depthwise_convolution mkldnn_convolution": partial(
        _convolution, padding=3, stride=4, dilation=5
    ),
    "miopen_convolution_transpose": partial(_convolution, padding=3, stride=5, dilation=6, transposed=(4, 7)),
    "_conv_depthwise2d conv_depthwise3d": partial(_convolution, stride=4, padding=5, dilation=6),
    "convolution_backward": partial(_convolution_backward, transposed=7, mask=10),
    "convolution_backward_overrideable": partial(_convolution_backward, transposed=6, mask=9),
    "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention "
    "_scaled_dot_product_fused_attention_overrideable _cudnn_attention_forward": _attention,
    "_scaled_dot_product_flash_attention_backward _scaled_dot_product_flash_attention_for_cpu_backward "
    "_scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward "
    "_scaled_dot_product_fused_attention_overrideable_backward _cudnn_attention_backward": _attention_backward,
    "_flash_attention_forward flash_attn::_flash_attn_forward": partial(_attention, sequence_axis=1),
    "_flash_attention_backward flash_attn::_flash_attn_backward": partial(_attention_backward, sequence_axis=1),
    "_efficient_attention_forward": partial(_attention, sequence_axis=1, offsets=4),
    "_efficient_attention_backward": partial(_attention_backward, sequence_axis=1, offsets=6),
    "mkldnn_rnn_layer": partial(_rnn_layer, passes=1),
    "mkldnn_rnn_layer_backward": partial(_rnn_layer, passes=2),
    "_cudnn_rnn": partial(_rnn, mode=6, projects=True, passes=1),
    "_cudnn_rnn_backward": partial(_rnn, mode=10, projects=True, passes=2),
    "miopen_rnn": partial(_rnn, mode=5, projects=False, passes=1),
    "miopen_rnn_backward": partial(_rnn, mode=10, projects=False, passes=2),
}

FORMULAS: dict[str, Formula] = {
    name if "::" in name else f"aten::{name}": formula for names, formula in _TABLE.items() for name in names.split()
}
