"""Which operators have FLOPs, which have none, and which do work that we cannot count."""

import numbers
import re
from collections.abc import Callable
from math import prod

from lightning_gpuprof.analysis.flops import attention, formulas
from lightning_gpuprof.analysis.flops.formulas import Count, Formula
from lightning_gpuprof.errors import InputError, warn
from lightning_gpuprof.schema.trace import Call

_BUILT_IN = formulas.FORMULAS | formulas.RETIRED_FORMULAS | formulas.LIBRARY_FORMULAS | attention.FORMULAS
_formulas: dict[str, Formula] = dict(_BUILT_IN)

# Operators of torch that do the arithmetic of matmuls in a way that shapes do not reveal.
_UNCOUNTED_ATEN = re.compile(
    r"aten::_?(fft_|linalg_(?!(\w*norm|vecdot|cross|matmul|multi_dot|diagonal|check_errors)$)|[cp]dist_|cholesky"
    r"|triangular_solve|lu_solve|lu_with_info|ormqr|geqrf|cslt_|sparse_(\w*mm|\w*matmul|\w*linear)|sspaddmm|hspmm|smm"
    r"|mixed_dtypes_linear|dyn_quant_matmul|weight_int4pack_mm_with|foreach_mm|lstm_mps|mps_conv|triton_"
    r"|(linear|matmul|mkldnn_linear)_backward|scaled_dot_product_attention_math_for_mps"
    r"|flash_attention_forward_|quantized_(lstm|gru|rnn)|slow_conv|thnn_conv|nnpack_spatial|spsolve)"
)
# Other libraries' operators and autograd functions whose own kernels only convert, look up, normalise or move data.
# Any matmul that one of them needs goes through an operator that we count.
_NO_MATMUL_NAMES = (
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
_NO_MATMUL = re.compile("|".join(_NO_MATMUL_NAMES))
_PLUMBING = ("aten::", "autograd::", "torch::", "torch.", "prim::", "prims::", "profiler::", "fsdp::", "inductor::")
_MOST_FLOPS = 10**30  # of one call: more comes from a damaged trace, and may not fit a float
ITEM_BYTES = {"float64": 8, "int64": 8, "complex64": 8, "complex128": 16, "float32": 4, "int32": 4}
ITEM_BYTES |= {"float16": 2, "bfloat16": 2, "int16": 2, "complex32": 4}


def register_flops(op: object, formula: Callable[[Call], int | None]) -> None:
    """Count a custom operator, or replace one of our formulas.

    Args:
        op: The operator's name in a trace, such as ``"mylib::fused_mm"``, the operator itself
            (``torch.ops.mylib.fused_mm``), or an ``autograd.Function`` or its name. Register a backward operator
            on its own; that of a function ``F`` is named ``"FBackward"``.
        formula: Gets a call's ``shapes``, ``dtypes`` and ``scalars``, each in the order of the arguments, and returns
            its FLOPs: two per multiply-add. ``None`` lists the call as uncounted, and 0 says that it holds no matmul.
    """
    name = _name_in_traces(op)
    if not name:
        raise InputError(f"register_flops: {op!r} is no operator. Give a name such as 'mylib::fused_mm'.")
    if not callable(formula):
        raise InputError(f"register_flops: the formula {formula!r} is not callable. Give a function of one call.")
    warned = False

    def guarded(call: Call) -> Count | None:
        nonlocal warned
        try:
            flops = formula(call)
            if flops is None:
                return None
            if not isinstance(flops, numbers.Real) or flops < 0:
                raise ValueError(f"it returned {flops!r}, not a number of FLOPs")
            return Count(int(flops))
        except Exception as error:
            if not warned:
                warned = True
                warn(f"the formula for {name} failed on shapes {call.shapes} ({error!r}); it is listed as uncounted.")
            return None

    _formulas[name] = guarded


def _name_in_traces(op: object) -> str | None:
    """The name under which traces show an operator or an ``autograd.Function``; None for anything else."""
    if isinstance(op, str):  # a trace shows no overload
        match = re.fullmatch(r"(?:torch\.ops\.)?(\w+)(?:::|\.)(\w+)(?:\.\w+)?", op)
        return f"{match[1]}::{match[2]}" if match else op
    if isinstance(op, type):
        return op.__name__ if hasattr(op, "_backward_cls") else None  # an autograd.Function
    packet = getattr(op, "overloadpacket", op)
    return getattr(packet, "_qualified_op_name", None) or getattr(op, "_qualname", None)  # of a custom_op


def has_formula(name: str) -> bool:
    """Whether the operator's FLOPs can be counted. Readers keep the shapes of only these."""
    return name in _formulas


def is_attention(call: Call) -> bool:
    """Whether a call is attention: a fused one, or a batched matmul in which two of the three sizes are equal."""
    if call.name in ("aten::bmm", "aten::baddbmm"):
        left, right = call.shapes[:2] if call.name == "aten::bmm" else call.shapes[1:3]
        return len({*left[-2:], *right[-1:]}) < 3
    return call.name in attention.FORMULAS


def is_users_formula(name: str) -> bool:
    """Whether the operator's formula came from `register_flops`."""
    return _formulas.get(name) is not _BUILT_IN.get(name)


def holds_no_matmul(name: str) -> bool:
    """Whether an operator that launches kernels of its own is known to do no matmul in them."""
    return _NO_MATMUL.match(name) is not None


def hides_work(name: str) -> bool:
    """Whether an operator with no formula may do matmuls that no operator inside it shows."""
    if name.startswith("aten::"):
        return _UNCOUNTED_ATEN.match(name) is not None
    is_custom = name.startswith("triton_") or ("::" in name and not name.startswith(_PLUMBING))
    return is_custom and not holds_no_matmul(name)


class MissingInputsError(Exception):
    """The trace lacks shapes or scalars that a formula needs."""


def count(call: Call) -> Count | None:
    """The work of a call that has a formula; None if its inputs do not reveal it."""
    try:
        work = _formulas[call.name](call)
    except (IndexError, TypeError, ValueError, ZeroDivisionError):
        if not call.scalars:
            raise MissingInputsError from None
        return None
    if work is None or abs(work.flops) > _MOST_FLOPS:
        return None
    if dtype_of(call, work).startswith("complex") and not is_users_formula(call.name):
        return _as_real(work)
    return work


def dtype_of(call: Call, work: Count) -> str:
    """The dtype of a call's arithmetic."""
    return (call.dtypes[work.operand] if call.dtypes else None) or "unknown"


def _as_real(work: Count) -> Count:
    """A complex multiply-add takes four real ones."""
    return work._replace(
        flops=4 * work.flops, input_grad_flops=4 * work.input_grad_flops, weight_grad_flops=4 * work.weight_grad_flops
    )


def moved_bytes(call: Call, work: Count) -> int:
    """The least traffic that a call needs: each input read once and each output written once."""
    if not call.dtypes or not call.dtypes[work.operand]:
        return 0
    inputs = sum(
        prod(shape) * ITEM_BYTES.get(dtype, 1) for shape, dtype in zip(call.shapes, call.dtypes, strict=False) if dtype
    )
    return inputs + work.output_elements * ITEM_BYTES.get(call.dtypes[work.operand] or "", 1)
