"""Rules for kernels that have a faster alternative: in half precision, fused, in another layout, or at another size.

Each saving compares the measured time with what well-chosen kernels achieve for the same work on this GPU.
"""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

from lightning_gpuprof.analysis.attribution.kernel_names import is_float32_matmul
from lightning_gpuprof.analysis.findings.evidence import recorded_busy_s, time_per_step_s
from lightning_gpuprof.analysis.flops.known_gpus import Peaks, peaks_of
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.rollup import label, modules_around
from lightning_gpuprof.schema.diagnosis import Pattern
from lightning_gpuprof.schema.records import PASSES, Work, total
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import percent, scaled, seconds

_SHARE_OF_PEAK = 0.7  # what large kernels reach of the peak FLOP/s, or of the peak bandwidth
_WORTHWHILE_SHARE = 0.02  # of the GPU's busy time: a smaller saving gets no finding

_FLOAT32_SHARE = 0.25  # of the FLOPs, or of the time where they have no dtypes
_MIXED_SHARE = 0.25  # of the FLOPs: with less in half precision, a run is not mixed
_NEARLY_ALL = 0.95  # of the matmuls' time
_HALF, _SINGLE = ("bfloat16", "float16"), ("float32", "tf32")
_FLOAT32_ID = "fp32-products"

_SHORTEST_SEQUENCE = 16  # below it, the scores are no matrix worth avoiding
_PADDED_TO = 64
_AXES_OF_VOLUMES = 5  # the dimensions of a 3D convolution's input
_CALL_SDPA = "Call F.scaled_dot_product_attention instead"
_LOAD_WITH_SDPA = 'Load the model with attn_implementation="sdpa"'


class _Float32Matmuls(NamedTuple):
    """The matmuls of one step that run in float32."""

    dtype: str  # "float32" or "tf32", whichever needs more time
    flops: float | None
    time_s: float | None


def float32_matmuls(summary: Summary, run: RankRun) -> Iterator[Finding]:
    """``fp32-products``: matmuls run in float32 on a GPU whose tensor cores are faster in half precision.

    Half precision also halves what other kernels move, but adds casts. So the saving counts only the matmuls'
    arithmetic.
    """
    peaks = peaks_of(summary.device.name)  # the table's own: an override says nothing of tensor cores
    if not summary.device.gpu or not peaks.for_dtype(_half_dtype(peaks)):
        return
    passes = total(map(run.phase, PASSES))
    if passes.unknown or passes.dtype_flops.keys() <= {"unknown"}:
        finding = _by_kernel_names(summary, passes, peaks)
    elif _flops_in(passes, _HALF) >= _MIXED_SHARE * passes.flops:
        finding = _in_a_mixed_run(run, passes, peaks)
    else:
        finding = _in_a_plain_run(run, passes, peaks)
    least_s = _WORTHWHILE_SHARE * (recorded_busy_s(summary) or 0)
    if finding is not None and (finding.saves_s is None or finding.saves_s >= least_s):
        yield finding


def _by_kernel_names(summary: Summary, passes: Work, peaks: Peaks) -> Finding | None:
    """Finds float32 matmuls by their kernels' names, in a trace that has no dtypes or no shapes."""
    computing = [row for row in summary.kernels if row.phase != "communication"]
    time_s = sum(row.cost.time_s or 0 for row in computing if is_float32_matmul(row.name))
    if not time_s or (share := time_s / sum(row.cost.time_s or 0 for row in computing)) < _FLOAT32_SHARE:
        return None
    steps = len(summary.steps)
    have_all_flops = not passes.unknown and time_s >= _NEARLY_ALL * passes.counted_ns / 1e9
    matmuls = _Float32Matmuls("float32", passes.flops / steps if have_all_flops else None, time_s / steps)
    gain, saves = _half_precision_gain(matmuls, peaks)
    message = f"{percent(share)} of the kernels' time goes to matmuls in float32. {gain} {_ways_to_switch(peaks)}"
    return Finding(_FLOAT32_ID, message, saves_s=saves)


def _in_a_plain_run(run: RankRun, passes: Work, peaks: Peaks) -> Finding | None:
    """The finding for a run that has little or no half precision."""
    plain = ("float32",) if "tf32" in peaks.flops_per_s else _SINGLE  # TF32 may be allowed on a GPU that has none
    share = _flops_in(passes, plain) / passes.flops
    if share < _FLOAT32_SHARE:
        return None
    gain, saves = _half_precision_gain(_matmuls_in(run, list(_work_by_layer(run).values()), plain, peaks), peaks)
    message = f"{percent(share)} of the FLOPs run in float32. {gain} {_ways_to_switch(peaks)}"
    return Finding(_FLOAT32_ID, message, saves_s=saves)


def _in_a_mixed_run(run: RankRun, passes: Work, peaks: Peaks) -> Finding | None:
    """The finding for the layers that a mixed-precision run has left in float32."""
    layers = {
        name: work for name, work in _work_by_layer(run).items() if _flops_in(work, _SINGLE) and _can_switch(run, name)
    }
    single = total(layers.values())
    at_peak_s = _time_at_peak_s(single, _SINGLE, peaks)
    if at_peak_s < _WORTHWHILE_SHARE * _time_at_peak_s(passes, _SINGLE + _HALF, peaks):
        return None
    worst = max(layers, key=lambda name: _time_at_peak_s(layers[name], _SINGLE, peaks))
    others = f" and {len(layers) - 1} more" if len(layers) > 1 else ""
    gain, saves = _half_precision_gain(_matmuls_in(run, list(layers.values()), _SINGLE, peaks), peaks)
    message = (
        f"In this mixed-precision run, {percent(_flops_in(single, _SINGLE) / passes.flops)} of the FLOPs still run in "
        f"float32, in {label(worst)}{others}. {gain} Unless the precision is needed, run them under autocast."
    )
    return Finding(_FLOAT32_ID, message, layer=worst if worst in run.model.layers else None, saves_s=saves)


def _ways_to_switch(peaks: Peaks) -> str:
    if _half_dtype(peaks) == "bfloat16":
        ways = 'Try torch.autocast with bfloat16 (precision="bf16-mixed" in Lightning, bf16=True in transformers)'
    else:
        ways = 'Try torch.autocast with a GradScaler (precision="16-mixed" in Lightning, fp16=True in transformers)'
    if peaks.flops_per_s.get("tf32", 0) > peaks.flops_per_s["float32"]:
        ways += ', or allow TF32 with torch.set_float32_matmul_precision("high"), which gains less'
    return f"{ways}. This rounds more, so check the loss."


def _can_switch(run: RankRun, name: str) -> bool:
    """Whether the user can put this layer into half precision.

    A library's own float32 is deliberate, as in a router. peft's adapters are float32 only where autocast is off.
    """
    layer = run.model.layers.get(name)
    if layer is None or layer.source or not layer.library:
        return True
    callers = (outer.library for outer in modules_around(run.model.layers, name) if outer.library or outer.definition)
    return next(callers, "") in ("", "peft")


def _work_by_layer(run: RankRun) -> dict[str, Work]:
    layers: dict[str, Work] = {}
    for phase in PASSES:
        for name, work in run.summed.layers.get(phase, {}).items():
            layers.setdefault(name, Work()).add(work)
    return layers


def _matmuls_in(run: RankRun, layers: list[Work], dtypes: tuple[str, ...], peaks: Peaks) -> _Float32Matmuls:
    """These layers' matmuls in the given dtypes.

    A layer's several dtypes share its time as they would at their peaks.
    """
    time_ns = 0.0
    for work in layers:
        if own_s := _time_at_peak_s(work, dtypes, peaks):
            time_ns += (work.counted_ns or work.time_ns) * own_s / _time_at_peak_s(work, tuple(work.dtype_flops), peaks)
    summed = total(layers)
    dtype = max(dtypes, key=lambda dtype: _time_at_peak_s(summed, (dtype,), peaks))
    return _Float32Matmuls(dtype, _flops_in(summed, dtypes) / len(run.steps), time_per_step_s(run, round(time_ns)))


def _half_precision_gain(matmuls: _Float32Matmuls, peaks: Peaks) -> tuple[str, float | None]:
    """The reasoning in words, and the time that half precision takes off a step.

    Without FLOPs, the matmuls' time is taken to fall by the ratio of the two peaks.
    """
    half, flops, time_s = _half_dtype(peaks), matmuls.flops, matmuls.time_s
    slow, fast = peaks.for_dtype(matmuls.dtype) or peaks.flops_per_s["float32"], peaks.flops_per_s[half]
    both_peaks = f"This GPU peaks at {scaled(slow, 'FLOP/s')} there, and at {scaled(fast, 'FLOP/s')} in {half}"
    if time_s is None:
        return f"{both_peaks}.", None
    if flops is None:
        after_s = time_s * slow / fast
        return f"{both_peaks}, so their {seconds(time_s)} would fall to about {seconds(after_s)}.", time_s - after_s
    # Small and thin matmuls wait for memory or for their launch, and tensor cores shorten neither.
    arithmetic_s, after = min(time_s, flops / (_SHARE_OF_PEAK * slow)), _at_rate(flops, "FLOP", fast)
    part = f", of which about {seconds(arithmetic_s)} is arithmetic" if arithmetic_s < time_s else ""
    return f"They take {seconds(time_s)}{part}. In {half}, their {after.reasoning}.", arithmetic_s - after.time_s


def _half_dtype(peaks: Peaks) -> str:
    """The half precision that this GPU should use."""
    return "bfloat16" if "bfloat16" in peaks.flops_per_s else "float16"


def _flops_in(work: Work, dtypes: tuple[str, ...]) -> int:
    return sum(work.dtype_flops.get(dtype, 0) for dtype in dtypes)


def _time_at_peak_s(work: Work, dtypes: tuple[str, ...], peaks: Peaks) -> float:
    plain = peaks.flops_per_s["float32"]
    return sum(work.dtype_flops.get(dtype, 0) / (peaks.for_dtype(dtype) or plain) for dtype in dtypes)


def unfused_attention(summary: Summary, run: RankRun) -> Iterator[Finding]:
    """``unfused-attention``: attention is written out as matmul, softmax and matmul."""
    patterns = [
        pattern
        for pattern in _of_kind(run, "attention")
        if not 0 < pattern.size < _SHORTEST_SEQUENCE and _way_to_fuse(run, pattern.layer)
    ]
    found = _pattern_total(summary, run, patterns)
    if found is None:
        return
    layer, over = found.worst.layer, f" over {found.worst.size:,} positions" if found.worst.size else ""
    sentences = [f"Attention{over} runs as matmul, softmax and matmul, and writes out every score: {found.cost}."]
    saves = None
    fused = _achievable(peaks_of(summary.device.name), found.worst.dtype, found.flops)
    if fused is not None and fused.time_s < found.time_s:
        sentences.append(f"Fused, its {fused.reasoning}.")
        saves = found.time_s - fused.time_s
    sentences.append(f"{_way_to_fuse(run, layer)}, unless you need the scores.")
    source = run.model.layers[layer].definition if layer in run.model.layers else None
    yield Finding("unfused-attention", " ".join(sentences), layer=layer, source=source, saves_s=saves)


def _way_to_fuse(run: RankRun, name: str | None) -> str | None:
    """How to fuse this layer's attention. None for a library's attention that has no switch."""
    layer = None if name is None else run.model.layers.get(name)
    if name is None or layer is None:
        return f'{_CALL_SDPA} (in transformers, attn_implementation="sdpa")'
    if layer.type == "MultiheadAttention" and (layer.source or not layer.library):
        return "Call it with need_weights=False"
    if not layer.library:
        return _CALL_SDPA if layer.definition else _way_to_fuse(run, None)
    models = (outer for outer in modules_around(run.model.layers, name) if outer.supports_sdpa is not None)
    return _LOAD_WITH_SDPA if next((model.supports_sdpa for model in models), False) else None


def layout_conversions(summary: Summary, run: RankRun) -> Iterator[Finding]:
    """``layout-conversions``: kernels convert tensors between NCHW and NHWC around convolutions.

    Group normalisation has no kernel for channels last, so a model that has it would get slower, and gets no advice.
    """
    found = _pattern_total(summary, run, _of_kind(run, "layout"))
    if found is None or any("group_norm" in row.name for row in summary.operators):
        return
    layout = "channels_last_3d" if found.worst.size == _AXES_OF_VOLUMES else "channels_last"
    message = (
        f"{found.kernels:,.0f} kernels a step only convert tensors between NCHW and NHWC around convolutions: "
        f"{found.cost}. Give the model and its inputs memory_format=torch.{layout}, and use .reshape() where "
        ".view() then raises."
    )
    yield Finding("layout-conversions", message, layer=found.worst.layer, saves_s=found.time_s)


class _PatternTotal(NamedTuple):
    """All the occurrences of one kind of `Pattern`, which attribution found, in one step."""

    worst: Pattern
    layers: int
    kernels: float
    flops: float
    moved_bytes: float
    time_s: float
    busy_s: float

    @property
    def cost(self) -> str:
        return f"{seconds(self.time_s)}, {percent(min(1.0, self.time_s / self.busy_s))} of the GPU's work"


class _Achievable(NamedTuple):
    """The time that well-chosen kernels need for some work."""

    time_s: float
    reasoning: str  # how that follows: "5.06 TFLOP take 7.31 ms at 70% of the peak of 989 TFLOP/s"


def unaligned_shapes(summary: Summary, run: RankRun) -> Iterator[Finding]:
    """``unaligned-shapes``: matmuls have a size that tensor cores cannot load in aligned pieces."""
    found = _pattern_total(summary, run, _of_kind(run, "unaligned"))
    if found is None:
        return
    aligned = _achievable(peaks_of(summary.device.name), found.worst.dtype, found.flops, found.moved_bytes)
    saves = None if aligned is None else found.time_s - aligned.time_s
    if saves is None or saves >= _WORTHWHILE_SHARE * found.busy_s:
        yield Finding("unaligned-shapes", _unaligned_message(found, aligned), layer=found.worst.layer, saves_s=saves)


def _unaligned_message(found: _PatternTotal, aligned: _Achievable | None) -> str:
    size, layer = found.worst.size, found.worst.layer
    who = "Matmuls" if layer is None else f"The matmuls of {label(layer)}"
    if found.layers > 1:
        who += f" and {found.layers - 1} more"
    if size:
        cause = f"have a size of {size:,}, which misses"
        advice = f"Pad it to {ceil(size / _PADDED_TO) * _PADDED_TO:,}, and leave the extra entries unused"
    else:
        cause = "run in kernels for sizes that miss"
        advice = f"Pad such sizes to a multiple of {_PADDED_TO}, and leave the extra entries unused"
    gain = "" if aligned is None else f" Aligned, their {aligned.reasoning}."
    return (
        f"{who} {cause} the tensor cores' alignment of 16 bytes: {found.cost}.{gain} {advice}. For a vocabulary in "
        f"transformers, call resize_token_embeddings(pad_to_multiple_of={_PADDED_TO})."
    )


def _of_kind(run: RankRun, kind: str) -> list[Pattern]:
    return [pattern for pattern in run.summed.patterns if pattern.kind == kind]


def _pattern_total(summary: Summary, run: RankRun, patterns: list[Pattern]) -> _PatternTotal | None:
    """Adds the patterns up. Returns None unless they take enough time to be worth advice."""
    time_s, busy = time_per_step_s(run, sum(pattern.time_ns for pattern in patterns)), recorded_busy_s(summary)
    if not time_s or not busy or time_s < _WORTHWHILE_SHARE * busy:
        return None
    steps = len(summary.steps)
    return _PatternTotal(
        worst=max(patterns, key=lambda pattern: pattern.time_ns),
        layers=len(patterns),
        kernels=sum(pattern.count for pattern in patterns) / steps,
        flops=sum(pattern.flops for pattern in patterns) / steps,
        moved_bytes=sum(pattern.moved_bytes for pattern in patterns) / steps,
        time_s=time_s,
        busy_s=busy,
    )


def _at_rate(amount: float, unit: str, peak_per_s: float) -> _Achievable:
    time_s = amount / (_SHARE_OF_PEAK * peak_per_s)
    rate = f"{percent(_SHARE_OF_PEAK)} of the peak of {scaled(peak_per_s, f'{unit}/s')}"
    return _Achievable(time_s, f"{scaled(amount, unit)} take {seconds(time_s)} at {rate}")


def _achievable(peaks: Peaks, dtype: str, flops: float, moved_bytes: float = 0) -> _Achievable | None:
    """The time by the arithmetic or by the memory traffic, whichever is longer. None where a figure is unknown."""
    flops_per_s = peaks.for_dtype(dtype)
    if not flops or not flops_per_s:
        return None
    limits = [_at_rate(flops, "FLOP", flops_per_s)]
    if peaks.bytes_per_s:
        limits.append(_at_rate(moved_bytes, "B", peaks.bytes_per_s))
    return max(limits)
