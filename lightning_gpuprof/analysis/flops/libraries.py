"""Other libraries' operators: formulas for their quantised matmuls, and those that are known to hold none.

Positions refer to each operator's schema, in ``bitsandbytes/_ops.py`` and in torchao's ``ops.py`` and kernels.
"""

import re
from functools import partial

from lightning_gpuprof.analysis.flops.formulas import (
    Count,
    by_name,
    grouped_matmul,
    linear,
    matmul,
    with_features,
)
from lightning_gpuprof.schema.trace import Call


def _four_bit_linear(call: Call) -> Count:
    """The weight is packed into one column, and a list gives its real shape. The arithmetic has the input's dtype."""
    features, _ = call.scalars[2]
    return with_features(call, features)


def _int8_with_outliers(call: Call) -> Count:
    """The quantised input and weight follow the original input."""
    return with_features(call, call.shapes[2][0], at=1)


def _blocked_linear(call: Call, weight: int, per_element: int = 1) -> Count:
    """The CPU's kernels keep a weight in blocks of output features."""
    shape = call.shapes[weight]
    return with_features(call, shape[0] * shape[3] * per_element if len(shape) == 4 else shape[0])


LIBRARY_FORMULAS = by_name(
    {
        "bitsandbytes::gemm_4bit bitsandbytes::gemv_4bit": _four_bit_linear,
        "bitsandbytes::int8_linear_matmul bitsandbytes::int8_scaled_mm": partial(linear, weight=1),
        "bitsandbytes::int8_mixed_scaled_mm": _int8_with_outliers,
        "torchao::int_matmul torchao::int_scaled_matmul torchao::scaled_int8_mm torchao::mx_fp8_bf16 "
        "torchao::swizzle_mm torchao::swizzle_scaled_mm torchao::blockwise_scaled_mm "
        "torchao::triton_fp8_gemm_1x128_128x128 torchao::triton_fp8_gemm_1x128_128x1": matmul,
        "torchao::emulated_blockwise_scaled_grouped_mm": grouped_matmul,
        "ao::blockwise_fp8_gemm": partial(linear, weight=2),
        "torchao::float8_linear_cpu": partial(_blocked_linear, weight=2),
        "torchao::da8w4_linear_cpu": partial(_blocked_linear, weight=3, per_element=2),
    }
)

# Operators and autograd functions whose own kernels only convert, look up, normalise or move data.
# Any matmul that one of them needs goes through an operator that we count.
_NO_MATMUL = (
    r"triton_(poi|for)_|triton_(red|per)_(?!\w*(mm|mv|dot)_)",  # Inductor's, but for matmuls that it made sums of
    r"bitsandbytes::((de)?quantize_|int8_(vectorwise_|mm_dequant|double_quant)|optimizer_update_)",
    r"MatMul4Bit(Backward)?$",
    r"(torch)?ao::(?!\w*(rht_|linear$|_gemm|_mm$|matmul))"  # but for these, which multiply too
    r"\w*(quant|qparams|_scales|scale_and_cast|rearrange|to_mxfp8|prepack|permute|embedding_bag)",
    r"quantized_decomposed::(de)?quantize_",
    r"flash_attn::layer_norm_|flash_attn_3::(fwd_combine|get_scheduler_metadata)|ApplyRotaryEmb",
    r"Liger(FusedAdd)?(RMS|Layer|Group)NormFunction|Liger\w*RopeFunction|Liger(SiLU|GELU)MulFunction",
    r"Liger(FusedLinear)?(CrossEntropy|JSD)Function|Liger(KLDivLoss|Softmax)Function",
    r"Fused(RMS|Layer)Norm(Affine)?Function",  # apex
    r"torchvision::_?(nms|(ps_)?roi_(align|pool))",
    r"fbgemm::(\w+_embedding_codegen_|bounds_check_|permute_|asynchronous_\w+_cumsum|recat_embedding_)",
    r"torch::autograd::CppNode<(SplitLookupFunction|fbgemm_gpu::PermutePooledEmbs)",
)
NO_MATMUL = re.compile("|".join(_NO_MATMUL))
