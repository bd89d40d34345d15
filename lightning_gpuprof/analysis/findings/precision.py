"""Findings about the dtypes in which the matmuls run."""

from collections.abc import Iterator

from lightning_gpuprof.analysis.attribution.kernel_names import is_float32_matmul
from lightning_gpuprof.analysis.findings.evidence import time_per_step_s
from lightning_gpuprof.analysis.flops.known_gpus import peaks_of
from lightning_gpuprof.analysis.totals.rank_run import Run
from lightning_gpuprof.schema.records import PASSES, Work, total
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.units import percent, scaled, seconds

_FLOAT32_SHARE = 0.25  # of the FLOPs, or of the time where they have no dtypes
_MATMUL_SHARE = 0.1  # of the time
_LAYER_SHARE = 0.05  # of the matmuls' time at peak, in a mixed run
_HALF, _SINGLE = ("bfloat16", "float16"), ("float32", "tf32")
_ID = "fp32-products"

Rates = dict[str, float]


def float32_matmuls(summary: Summary, run: Run) -> Iterator[Finding]:
    device = summary.device
    peaks = peaks_of(device.name).flops_per_s  # the table's own: an override says nothing of tensor cores
    if not device.gpu or _half(peaks) not in peaks:
        return
    flops = device.dtype_flops
    if flops.keys() <= {"unknown"} or any(run.phase(phase).unknown for phase in PASSES):
        yield from _by_kernel_names(summary, run, peaks)
    elif _matmuls_take_little_time(summary):
        return
    elif any(map(flops.get, _HALF)):
        yield from _in_a_mixed_run(summary, run, peaks)
    else:
        plain = ("float32",) if "tf32" in peaks else _SINGLE  # TF32 may be allowed on a GPU that has none
        share = sum(flops.get(dtype, 0) for dtype in plain) / max(sum(flops.values()), 1)
        if share >= _FLOAT32_SHARE:
            yield _whole_run(f"{percent(share)} of the FLOPs run in float32", run, peaks)


def _half(peaks: Rates) -> str:
    return "bfloat16" if "bfloat16" in peaks else "float16"


def _whole_run(evidence: str, run: Run, peaks: Rates) -> Finding:
    """Half precision also halves what the other kernels move, so all of the passes can gain."""
    half = _half(peaks)
    precision = "bf16-mixed" if half == "bfloat16" else "16-mixed"
    has_tf32 = peaks.get("tf32", 0) > peaks["float32"]
    alternative = ', or allow TF32 with torch.set_float32_matmul_precision("high")' if has_tf32 else ""
    message = (
        f"{evidence}, where this GPU peaks at {scaled(peaks['float32'], 'FLOP/s')}; its tensor cores reach "
        f'{scaled(peaks[half], "FLOP/s")} in {half}. Try precision="{precision}" or torch.autocast{alternative}.'
    )
    return Finding(_ID, message, saves_s=_beyond_peak_s(run, total(map(run.phase, PASSES)), peaks))


def _beyond_peak_s(run: Run, work: Work, peaks: Rates) -> float | None:
    ideal_ns = round(work.flops / peaks[_half(peaks)] * 1e9)
    return time_per_step_s(run, work.time_ns - ideal_ns if ideal_ns < work.time_ns else work.time_ns)


def _by_kernel_names(summary: Summary, run: Run, peaks: Rates) -> Iterator[Finding]:
    """For a trace without dtypes, or without what the FLOPs need."""
    computing = [row for row in summary.kernels if row.phase != "communication"]
    time_s = sum(row.cost.time_s or 0 for row in computing if is_float32_matmul(row.name))
    if time_s and (share := time_s / sum(row.cost.time_s or 0 for row in computing)) >= _FLOAT32_SHARE:
        each = seconds(time_s / len(summary.steps))
        yield _whole_run(f"Kernels that take {each}, {percent(share)} of all, multiply in float32", run, peaks)


def _in_a_mixed_run(summary: Summary, run: Run, peaks: Rates) -> Iterator[Finding]:
    """A few FLOPs in float32 can take most of the time, so each dtype weighs by its peak."""

    def ideal_s(dtype_flops: dict[str, int], dtypes: tuple[str, ...]) -> float:
        return sum(dtype_flops.get(dtype, 0) / peaks.get(dtype, peaks["float32"]) for dtype in dtypes)

    layers: dict[str, Work] = {}
    for phase in PASSES:
        for name, work in run.tally.sum.layers.get(phase, {}).items():
            if any(map(work.dtype_flops.get, _SINGLE)):
                layers.setdefault(name, Work()).add(work)
    single, everything = total(layers.values()), summary.device.dtype_flops
    if ideal_s(single.dtype_flops, _SINGLE) < _LAYER_SHARE * ideal_s(everything, _SINGLE + _HALF):
        return
    worst = max(layers, key=lambda name: ideal_s(layers[name].dtype_flops, _SINGLE))
    flops = sum(single.dtype_flops.get(dtype, 0) for dtype in _SINGLE)
    dtype = max(_SINGLE, key=lambda dtype: single.dtype_flops.get(dtype, 0))
    peak = peaks.get(dtype, peaks["float32"])
    half, others = _half(peaks), f" and {len(layers) - 1} more" if len(layers) > 1 else ""
    message = (
        f"In this mixed-precision run, {percent(flops / sum(everything.values()))} of the FLOPs still run in float32, "
        f"in {worst or '(root)'}{others}. There this GPU peaks at {scaled(peak, 'FLOP/s')}, "
        f"against {scaled(peaks[half], 'FLOP/s')} in {half}. Unless the precision is needed, run it under autocast."
    )
    layer = worst if worst in run.model.layers else None
    yield Finding(_ID, message, layer=layer, saves_s=_beyond_peak_s(run, single, peaks))


def _matmuls_take_little_time(summary: Summary) -> bool:
    if measures_of(summary.timer).on_host:
        return False
    matmul_s = sum(cost.counted_time_s or 0 for cost in summary.phases.values())
    return 0 < matmul_s < _MATMUL_SHARE * sum(cost.time_s or 0 for cost in summary.phases.values())
