"""Matmuls that run in float32 on a GPU whose tensor cores are faster in half precision.

Half precision also halves what other kernels move, but adds casts. Savings count the matmuls' arithmetic alone.
"""

from collections.abc import Iterator
from typing import NamedTuple

from lightning_gpuprof.analysis.attribution.kernel_names import is_float32_matmul
from lightning_gpuprof.analysis.findings.achievable import SHARE_OF_PEAK, WORTHWHILE_SHARE, at_rate
from lightning_gpuprof.analysis.findings.evidence import recorded_busy_s, time_per_step_s
from lightning_gpuprof.analysis.flops.known_gpus import Peaks, peaks_of
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.rollup import around
from lightning_gpuprof.schema.records import PASSES, Work, total
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import percent, scaled, seconds

_FLOAT32_SHARE = 0.25  # of the FLOPs, or of the time where they have no dtypes
_MIXED_SHARE = 0.25  # of the FLOPs: with less in half precision, a run is not mixed
_NEARLY_ALL = 0.95  # of the matmuls' time
_HALF, _SINGLE = ("bfloat16", "float16"), ("float32", "tf32")
_FLOAT32_ID = "fp32-products"


class _Float32Matmuls(NamedTuple):
    """Those of one step that run in float32."""

    dtype: str  # "float32" or "tf32", whichever needs more time
    flops: float | None
    time_s: float | None


def float32_matmuls(summary: Summary, run: RankRun) -> Iterator[Finding]:
    peaks = peaks_of(summary.device.name)  # the table's own: an override says nothing of tensor cores
    if not summary.device.gpu or not peaks.for_dtype(_half(peaks)):
        return
    passes = total(map(run.phase, PASSES))
    if passes.unknown or passes.dtype_flops.keys() <= {"unknown"}:
        finding = _by_kernel_names(summary, passes, peaks)
    elif _flops_in(passes, _HALF) >= _MIXED_SHARE * passes.flops:
        finding = _in_a_mixed_run(run, passes, peaks)
    else:
        finding = _in_a_plain_run(run, passes, peaks)
    least_s = WORTHWHILE_SHARE * (recorded_busy_s(summary) or 0)
    if finding is not None and (finding.saves_s is None or finding.saves_s >= least_s):
        yield finding


def _half(peaks: Peaks) -> str:
    return "bfloat16" if "bfloat16" in peaks.flops_per_s else "float16"


def _flops_in(work: Work, dtypes: tuple[str, ...]) -> int:
    return sum(work.dtype_flops.get(dtype, 0) for dtype in dtypes)


def _time_at_peak_s(work: Work, dtypes: tuple[str, ...], peaks: Peaks) -> float:
    plain = peaks.flops_per_s["float32"]
    return sum(work.dtype_flops.get(dtype, 0) / (peaks.for_dtype(dtype) or plain) for dtype in dtypes)


def _by_kernel_names(summary: Summary, passes: Work, peaks: Peaks) -> Finding | None:
    """For a trace without dtypes, or without what the FLOPs need."""
    computing = [row for row in summary.kernels if row.phase != "communication"]
    time_s = sum(row.cost.time_s or 0 for row in computing if is_float32_matmul(row.name))
    if not time_s or (share := time_s / sum(row.cost.time_s or 0 for row in computing)) < _FLOAT32_SHARE:
        return None
    steps = len(summary.steps)
    have_all_flops = not passes.unknown and time_s >= _NEARLY_ALL * passes.counted_ns / 1e9
    matmuls = _Float32Matmuls("float32", passes.flops / steps if have_all_flops else None, time_s / steps)
    gain, saves = _gain(matmuls, peaks)
    message = f"{percent(share)} of the kernels' time goes to matmuls in float32. {gain} {_ways_to_switch(peaks)}"
    return Finding(_FLOAT32_ID, message, saves_s=saves)


def _in_a_plain_run(run: RankRun, passes: Work, peaks: Peaks) -> Finding | None:
    plain = ("float32",) if "tf32" in peaks.flops_per_s else _SINGLE  # TF32 may be allowed on a GPU that has none
    share = _flops_in(passes, plain) / passes.flops
    if share < _FLOAT32_SHARE:
        return None
    gain, saves = _gain(_matmuls_in(run, list(_work_by_layer(run).values()), plain, peaks), peaks)
    message = f"{percent(share)} of the FLOPs run in float32. {gain} {_ways_to_switch(peaks)}"
    return Finding(_FLOAT32_ID, message, saves_s=saves)


def _ways_to_switch(peaks: Peaks) -> str:
    if _half(peaks) == "bfloat16":
        ways = 'Try torch.autocast with bfloat16 (precision="bf16-mixed" in Lightning, bf16=True in transformers)'
    else:
        ways = 'Try torch.autocast with a GradScaler (precision="16-mixed" in Lightning, fp16=True in transformers)'
    if peaks.flops_per_s.get("tf32", 0) > peaks.flops_per_s["float32"]:
        ways += ', or allow TF32 with torch.set_float32_matmul_precision("high"), which gains less'
    return f"{ways}. This rounds more, so check the loss."


def _in_a_mixed_run(run: RankRun, passes: Work, peaks: Peaks) -> Finding | None:
    layers = {
        name: work for name, work in _work_by_layer(run).items() if _flops_in(work, _SINGLE) and _can_switch(run, name)
    }
    single = total(layers.values())
    at_peak_s = _time_at_peak_s(single, _SINGLE, peaks)
    if at_peak_s < WORTHWHILE_SHARE * _time_at_peak_s(passes, _SINGLE + _HALF, peaks):
        return None
    worst = max(layers, key=lambda name: _time_at_peak_s(layers[name], _SINGLE, peaks))
    others = f" and {len(layers) - 1} more" if len(layers) > 1 else ""
    gain, saves = _gain(_matmuls_in(run, list(layers.values()), _SINGLE, peaks), peaks)
    message = (
        f"In this mixed-precision run, {percent(_flops_in(single, _SINGLE) / passes.flops)} of the FLOPs still run in "
        f"float32, in {worst or '(root)'}{others}. {gain} Unless the precision is needed, run them under autocast."
    )
    return Finding(_FLOAT32_ID, message, layer=worst if worst in run.model.layers else None, saves_s=saves)


def _can_switch(run: RankRun, name: str) -> bool:
    """A library's own float32 is meant, as in a router. peft's adapters are float32 only where autocast is off."""
    layer = run.model.layers.get(name)
    if layer is None or layer.source or not layer.library:
        return True
    callers = (outer.library for outer in around(run.model.layers, name) if outer.library or outer.definition)
    return next(callers, "") in ("", "peft")


def _work_by_layer(run: RankRun) -> dict[str, Work]:
    layers: dict[str, Work] = {}
    for phase in PASSES:
        for name, work in run.tally.sum.layers.get(phase, {}).items():
            layers.setdefault(name, Work()).add(work)
    return layers


def _matmuls_in(run: RankRun, layers: list[Work], dtypes: tuple[str, ...], peaks: Peaks) -> _Float32Matmuls:
    """A layer's matmuls of several dtypes share its time as they would at their peaks."""
    time_ns = 0.0
    for work in layers:
        if own_s := _time_at_peak_s(work, dtypes, peaks):
            time_ns += (work.counted_ns or work.time_ns) * own_s / _time_at_peak_s(work, tuple(work.dtype_flops), peaks)
    summed = total(layers)
    dtype = max(dtypes, key=lambda dtype: _time_at_peak_s(summed, (dtype,), peaks))
    return _Float32Matmuls(
        dtype, _flops_in(summed, dtypes) / len(run.tally.steps), time_per_step_s(run, round(time_ns))
    )


def _gain(matmuls: _Float32Matmuls, peaks: Peaks) -> tuple[str, float | None]:
    """The sum in words, and the time that half precision takes off a step."""
    half, flops, time_s = _half(peaks), matmuls.flops, matmuls.time_s
    slow, fast = peaks.for_dtype(matmuls.dtype) or peaks.flops_per_s["float32"], peaks.flops_per_s[half]
    both_peaks = f"This GPU peaks at {scaled(slow, 'FLOP/s')} there, and at {scaled(fast, 'FLOP/s')} in {half}"
    if time_s is None:
        return f"{both_peaks}.", None
    if flops is None:
        after_s = time_s * slow / fast
        return f"{both_peaks}, so their {seconds(time_s)} would fall to about {seconds(after_s)}.", time_s - after_s
    # Small and thin matmuls wait for memory or for their launch, and tensor cores shorten neither.
    arithmetic_s, after = min(time_s, flops / (SHARE_OF_PEAK * slow)), at_rate(flops, "FLOP", fast)
    part = f", of which about {seconds(arithmetic_s)} is arithmetic" if arithmetic_s < time_s else ""
    return f"They take {seconds(time_s)}{part}. In {half}, their {after.sum}.", arithmetic_s - after.time_s
