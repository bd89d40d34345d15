"""The hardware counters that we ask ncu for, and the FLOPs and bytes that they stand for."""

from collections.abc import Mapping

_TENSOR = "sm__ops_path_tensor_src_{}.sum"
_SCALAR = "sm__sass_thread_inst_executed_op_{}_pred_on.sum"
_DRAM = "dram__bytes.sum"

# Each chip has some of these. Their sparsity, realtime and per-instruction variants count the same work again.
_TENSOR_KINDS = (  # noqa: SIM905
    "fp64 tf32_dst_fp32 bf16_dst_fp32 fp16 fp16_dst_fp16 fp16_dst_fp32 fp16_bf16_tf32_dst_fp32 fp8 fp8_dst_fp16 "
    "fp8_dst_fp32 fp4_dst_fp32 fp4_fp6_dst_fp16 fp4_fp6_dst_fp32 fp4_fp6_fp8_dst_fp16 fp4_fp6_fp8_dst_fp32 int8 int4"
).split()
_TOTALS = {  # should a release list a total beside its parts
    "fp16": ("fp16_dst_fp16", "fp16_dst_fp32"),
    "fp8": ("fp8_dst_fp16", "fp8_dst_fp32"),
    "fp16_bf16_tf32_dst_fp32": ("fp16_dst_fp32", "bf16_dst_fp32", "tf32_dst_fp32"),
}
# FLOPs per instruction. Half-precision instructions, and those ending in 2, work on pairs.
_EVERYWHERE = {"fadd": 1, "fmul": 1, "ffma": 2, "dadd": 1, "dmul": 1, "dfma": 2, "hadd": 2, "hmul": 2, "hfma": 4}
_INSTRUCTIONS = _EVERYWHERE | {"fadd2": 2, "fmul2": 2, "ffma2": 4}


def metrics_argument() -> str:
    """One expression, which ncu expands on the GPU itself: naming a counter that the chip lacks is an error."""
    tensor, scalar = (f"({'|'.join(names)})" for names in (_TENSOR_KINDS, _INSTRUCTIONS))
    names = "|".join(name.removesuffix(".sum") for name in (_DRAM, _TENSOR.format(tensor), _SCALAR.format(scalar)))
    return rf"regex:^({names})\.sum$"


def tensor_flops(counters: Mapping[str, float]) -> int | None:
    present = [kind for kind in _TENSOR_KINDS if _TENSOR.format(kind) in counters]
    parts = {part for kind in present for part in _TOTALS.get(kind, ())}
    return round(sum(counters[_TENSOR.format(kind)] for kind in present if kind not in parts)) if present else None


def scalar_flops(counters: Mapping[str, float]) -> int | None:
    if any(_SCALAR.format(name) not in counters for name in _EVERYWHERE):
        return None
    return round(sum(flops * counters.get(_SCALAR.format(name), 0) for name, flops in _INSTRUCTIONS.items()))


def dram_bytes(counters: Mapping[str, float]) -> int | None:
    for names in ((_DRAM,), ("dram__bytes_read.sum", "dram__bytes_write.sum")):  # ncu's own sections have the latter
        if all(name in counters for name in names):
            return round(sum(counters[name] for name in names))
    return None
