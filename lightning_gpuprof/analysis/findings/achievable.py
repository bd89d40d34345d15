"""How fast well-chosen kernels do some work on a GPU, which is what a fix of slow ones can reach."""

from typing import NamedTuple

from lightning_gpuprof.analysis.flops.known_gpus import Peaks
from lightning_gpuprof.units import percent, scaled, seconds

SHARE_OF_PEAK = 0.7  # that large kernels reach, of the FLOP/s or of the bandwidth
WORTHWHILE_SHARE = 0.02  # of the GPU's busy time


class Achievable(NamedTuple):
    time_s: float
    sum: str  # how that follows: "5.06 TFLOP take 7.31 ms at 70% of the peak of 989 TFLOP/s"


def at_rate(amount: float, unit: str, peak_per_s: float) -> Achievable:
    time_s = amount / (SHARE_OF_PEAK * peak_per_s)
    rate = f"{percent(SHARE_OF_PEAK)} of the peak of {scaled(peak_per_s, f'{unit}/s')}"
    return Achievable(time_s, f"{scaled(amount, unit)} take {seconds(time_s)} at {rate}")


def achievable(peaks: Peaks, dtype: str, flops: float, moved_bytes: float = 0) -> Achievable | None:
    """By the arithmetic or by the memory traffic, whichever takes longer. None where the work or a peak is unknown."""
    flops_per_s = peaks.for_dtype(dtype)
    if not flops or not flops_per_s:
        return None
    limits = [at_rate(flops, "FLOP", flops_per_s)]
    if peaks.bytes_per_s:
        limits.append(at_rate(moved_bytes, "B", peaks.bytes_per_s))
    return max(limits)
