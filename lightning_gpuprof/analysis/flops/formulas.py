"""FLOP formulas of matmuls, convolutions and recurrent layers: two FLOPs per multiply-add, as executed.

Positions refer to each operator's schema: torch's own, or that in ``bitsandbytes/_ops.py`` or in torchao's ``ops.py``
and kernels. Wrappers such as ``aten::linear`` and ``aten::einsum`` have no formula, since the matmuls that they call
do. A formula returns None where the amount of work depends on tensor values.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

from lightning_gpuprof.schema.trace import Call

Shape = tuple[int, ...]

_GATES = (1, 1, 4, 3)  # by cuDNN's and MIOpen's mode: ReLU, tanh, LSTM, GRU


class Count(NamedTuple):
    """The work of one call."""

    flops: int
    output_elements: int = 0
    operand: int = 0  # the argument whose dtype the arithmetic has
    input_grad_flops: int = 0
    weight_grad_flops: int = 0
    convolution: bool = False  # runs in cuDNN, which has a TF32 switch of its own
    skipped_flops: int = 0  # the part of `flops` that a causal or windowed kernel leaves out
    upper_bound: bool = False  # tensor values, which no trace has, may leave some of the work out


Formula = Callable[[Call], Count | None]


_REFUSED = Count(0)  # torch raises on such arguments, so nothing ran


def by_name(table: dict[str, Formula]) -> dict[str, Formula]:
    """Give each operator its own key. A table's key may list several, and those with no namespace are ``aten``'s."""
    return {
        name if "::" in name else f"aten::{name}": formula for names, formula in table.items() for name in names.split()
    }


def _matmul(call: Call, at: int = 0) -> Count | None:
    """A product of matrices, batches of them, or vectors, which are the arguments `at` and `at + 1`."""
    left, right = call.shapes[at], call.shapes[at + 1]
    if not left or not right:  # nested tensors have no shape
        return None
    columns = right[-1] if len(right) > 1 else 1
    packed = 2 if call.dtypes and "_x2" in (call.dtypes[at] or "") else 1  # two 4-bit floats in each element
    return Count(2 * prod(left) * columns * packed, prod(left[:-1]) * columns, at)


def _checked_matmul(call: Call, axes: tuple[int, int], at: int = 0) -> Count | None:
    """As `_matmul`, for an operator that takes factors of one dtype with these numbers of axes."""
    left, right = call.shapes[at], call.shapes[at + 1]
    if not left or not right:
        return None
    inner = right[-2] if len(right) > 1 else right[0]
    fit = (len(left), len(right)) == axes and left[:-2] == right[:-2] and left[-1] == inner
    same_dtype = not call.dtypes or call.dtypes[at] == call.dtypes[at + 1]
    return _matmul(call, at) if fit and same_dtype else _REFUSED


def _outer_product(call: Call) -> Count:
    elements = call.shapes[1][0] * call.shapes[2][0]
    return Count(2 * elements, elements, 1)


def _grouped_matmul(call: Call) -> Count | None:
    """A matmul for each group, as in a mixture of experts.

    A row, column or inner index of a 2D operand belongs to at most one group, and no trace shows the offsets. So all of
    them count, as an upper bound. Where torch loops over the groups, the matmuls inside tell the rows in use.
    """
    left, right = call.shapes[:2]
    if len(left) == 3 and len(right) == 2:
        return Count(2 * left[1] * prod(right), left[1] * right[1], upper_bound=True)
    whole = _matmul(call)
    return whole and whole._replace(upper_bound=len(left) == 2)


def _two_matmuls(call: Call) -> Count:
    a, b, c, d = call.shapes[:4]
    return Count(2 * prod(a) * b[-1] + 2 * prod(c) * d[-1], a[0] * b[-1])


def _linear(call: Call, weight: int, axis: int = 0) -> Count:
    """A matmul with a stored weight; `axis` of the argument `weight` has the output features."""
    return _with_features(call, call.shapes[weight][axis])


def _with_features(call: Call, features: int, at: int = 0) -> Count:
    """The argument `at` times a weight that has so many output features."""
    data = call.shapes[at]
    return Count(2 * prod(data) * features, prod(data[:-1]) * features, at)


def _fused_linear(call: Call) -> Count:
    return _linear(call, 2 if len(call.shapes) == 5 else 1)  # the binary overload has the other operand second


def _four_bit_linear(call: Call) -> Count:
    """The weight is packed into one column, and a list gives its real shape. The arithmetic has the input's dtype."""
    features, _ = call.scalars[2]
    return _with_features(call, features)


def _int8_with_outliers(call: Call) -> Count:
    """The quantised input and weight follow the original input."""
    return _with_features(call, call.shapes[2][0], at=1)


def _blocked_linear(call: Call, weight: int, per_element: int = 1) -> Count:
    """The CPU's kernels keep a weight in blocks of output features."""
    shape = call.shapes[weight]
    return _with_features(call, shape[0] * shape[3] * per_element if len(shape) == 4 else shape[0])


def _per_axis(value: int | Sequence[int], axes: int) -> Sequence[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * axes if len(values) == 1 else values


def _convolution(
    call: Call, stride: int, padding: int, dilation: int, transposed: tuple[int, int] | None = None
) -> Count:
    """A convolution whose arguments are at these positions. `transposed` has those of its output padding and groups."""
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
    positions = prod(max(0, (n + 2 * p - d * (k - 1) - 1) // s + 1) for n, k, s, p, d in geometry)
    return Count(2 * batch * positions * prod(weight), batch * weight[0] * positions, convolution=True)


def _any_convolution(call: Call) -> Count:
    transposed, groups = call.scalars[6], call.scalars[8]
    data, weight = call.shapes[:2]
    if data[1] != (weight[0] if transposed else weight[1] * groups):
        return _REFUSED
    return _convolution(call, stride=3, padding=4, dilation=5, transposed=(7, 8) if transposed else None)


def _convolution_backward(call: Call, transposed: int, mask: int) -> Count:
    grad, data, weight = call.shapes[:3]
    return _gradients(grad, data, weight, transposed=call.scalars[transposed], wanted=call.scalars[mask])


def _retired_convolution_backward(call: Call, transposed: bool) -> Count:
    data, grad, weight = call.shapes[:3]
    return _gradients(grad, data, weight, transposed=transposed, wanted=call.scalars[-1])


def _gradients(grad: Shape, data: Shape, weight: Shape, *, transposed: bool, wanted: Sequence[bool]) -> Count:
    """Each of a convolution's two gradients costs as much as its forward."""
    forward = 2 * data[0] * prod((data if transposed else grad)[2:]) * prod(weight)
    of_input, of_weight = wanted[:2]
    input_flops, weight_flops = forward if of_input else 0, forward if of_weight else 0
    return Count(
        input_flops + weight_flops,
        output_elements=(prod(data) if of_input else 0) + (prod(weight) if of_weight else 0),
        input_grad_flops=input_flops,
        weight_grad_flops=weight_flops,
        convolution=True,
    )


def _rnn_layer(call: Call, passes: int) -> Count:
    data, input_weight, hidden_weight = call.shapes[:3]
    tokens = prod(data[:-1])
    return Count(passes * 2 * tokens * (prod(input_weight) + prod(hidden_weight)), tokens * hidden_weight[-1])


def _rnn(call: Call, mode: int, projects: bool, passes: int) -> Count:
    """A whole stack of recurrent layers.

    The scalars from `mode` on are the mode, the hidden size, cuDNN's projection size if it `projects`, the number of
    layers, three that do not matter, and whether it is bidirectional.
    """
    scalars = list(call.scalars[mode:])
    projection = scalars.pop(2) if projects else 0
    gates, hidden, layers, directions = _GATES[scalars[0]], scalars[1], scalars[2], 2 if scalars[6] else 1
    *tokens, features = call.shapes[0]
    state = projection or hidden
    inputs = features + (layers - 1) * directions * state
    weights = directions * (gates * hidden * (inputs + layers * state) + layers * hidden * projection)
    return Count(passes * 2 * prod(tokens) * weights, prod(tokens) * directions * state, convolution=True)


_TABLE: dict[str, Formula] = {
    "dot vdot": partial(_checked_matmul, axes=(1, 1)),
    "mv": partial(_checked_matmul, axes=(2, 1)),
    "mm": partial(_checked_matmul, axes=(2, 2)),
    "bmm": partial(_checked_matmul, axes=(3, 3)),
    "addmv addmv_": partial(_checked_matmul, axes=(2, 1), at=1),
    "addmm addmm_ _addmm_activation": partial(_checked_matmul, axes=(2, 2), at=1),
    "baddbmm baddbmm_ addbmm addbmm_": partial(_checked_matmul, axes=(3, 3), at=1),
    "_int_mm _scaled_mm _scaled_mm_v2": _matmul,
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
    "mkldnn_rnn_layer": partial(_rnn_layer, passes=1),
    "mkldnn_rnn_layer_backward": partial(_rnn_layer, passes=2),
    "_cudnn_rnn": partial(_rnn, mode=6, projects=True, passes=1),
    "_cudnn_rnn_backward": partial(_rnn, mode=10, projects=True, passes=2),
    "miopen_rnn": partial(_rnn, mode=5, projects=False, passes=1),
    "miopen_rnn_backward": partial(_rnn, mode=10, projects=False, passes=2),
}


FORMULAS = by_name(_TABLE)

# Up to torch 1.10 each back end had a backward operator of its own. Other people's traces still have them.
RETIRED_FORMULAS = by_name(
    {
        "cudnn_convolution_backward miopen_convolution_backward miopen_depthwise_convolution_backward "
        "mkldnn_convolution_backward": partial(_retired_convolution_backward, transposed=False),
        "cudnn_convolution_transpose_backward miopen_convolution_transpose_backward": partial(
            _retired_convolution_backward, transposed=True
        ),
    }
)


# The quantised matmuls of bitsandbytes and torchao.
LIBRARY_FORMULAS = by_name(
    {
        "bitsandbytes::gemm_4bit bitsandbytes::gemv_4bit": _four_bit_linear,
        "bitsandbytes::int8_linear_matmul bitsandbytes::int8_scaled_mm": partial(_linear, weight=1),
        "bitsandbytes::int8_mixed_scaled_mm": _int8_with_outliers,
        "torchao::int_matmul torchao::int_scaled_matmul torchao::scaled_int8_mm torchao::mx_fp8_bf16 "
        "torchao::swizzle_mm torchao::swizzle_scaled_mm torchao::blockwise_scaled_mm "
        "torchao::triton_fp8_gemm_1x128_128x128 torchao::triton_fp8_gemm_1x128_128x1": _matmul,
        "torchao::emulated_blockwise_scaled_grouped_mm": _grouped_matmul,
        "ao::blockwise_fp8_gemm": partial(_linear, weight=2),
        "torchao::float8_linear_cpu": partial(_blocked_linear, weight=2),
        "torchao::da8w4_linear_cpu": partial(_blocked_linear, weight=3, per_element=2),
    }
)
