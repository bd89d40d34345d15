"""Findings about the dtypes in which the matmuls run."""

from collections.abc import Iterator

from lightning_gpuprof.analysis.flops.devices import peaks_of
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.units import percent, scaled

_FLOAT32_SHARE = 0.25  # of the FLOPs
_MATMUL_SHARE = 0.1  # of the time


def float32_matmuls(summary: Summary) -> Iterator[Finding]:
    device = summary.device
    peaks = peaks_of(device.name).flops_per_s  # the table's own: an override says nothing of tensor cores
    half, precision = ("bfloat16", "bf16-mixed") if "bfloat16" in peaks else ("float16", "16-mixed")
    flops = device.dtype_flops.get("float32")
    if not device.gpu or not flops or half not in peaks:
        return
    share = flops / sum(device.dtype_flops.values())
    if share < _FLOAT32_SHARE or _matmuls_take_little_time(summary):
        return
    has_tf32 = peaks.get("tf32", 0) > peaks["float32"]
    alternative = ', or allow TF32 with torch.set_float32_matmul_precision("high")' if has_tf32 else ""
    yield Finding(
        "fp32-products",
        f"{percent(share)} of the FLOPs run in float32, where this GPU peaks at {scaled(peaks['float32'], 'FLOP/s')}; "
        f'its tensor cores reach {scaled(peaks[half], "FLOP/s")} in {half}. Try precision="{precision}"{alternative}.',
    )


def _matmuls_take_little_time(summary: Summary) -> bool:
    if measures_of(summary.timer).on_host:
        return False
    matmul_s = sum(cost.counted_time_s or 0 for cost in summary.phases.values())
    return 0 < matmul_s < _MATMUL_SHARE * sum(cost.time_s or 0 for cost in summary.phases.values())
