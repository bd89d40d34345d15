"""Kernels that have a faster alternative: in attention, for a layout, or for a size."""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

from lightning_gpuprof.analysis.findings.achievable import WORTHWHILE_SHARE, Achievable, achievable
from lightning_gpuprof.analysis.findings.evidence import recorded_busy_s, time_per_step_s
from lightning_gpuprof.analysis.flops.known_gpus import peaks_of
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.rollup import around
from lightning_gpuprof.schema.diagnosis import Pattern
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import percent, seconds

_SHORTEST_SEQUENCE = 16  # below it, the scores are no matrix worth avoiding
_PADDED_TO = 64
_AXES_OF_VOLUMES = 5
_CALL_SDPA = "Call F.scaled_dot_product_attention instead"
_LOAD_WITH_SDPA = 'Load the model with attn_implementation="sdpa"'


class _PatternTotal(NamedTuple):
    """All of a kind of pattern, in one step."""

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


def _pattern_total(summary: Summary, run: RankRun, patterns: list[Pattern]) -> _PatternTotal | None:
    """None unless they take enough time."""
    time_s, busy = time_per_step_s(run, sum(pattern.time_ns for pattern in patterns)), recorded_busy_s(summary)
    if not time_s or not busy or time_s < WORTHWHILE_SHARE * busy:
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


def _of_kind(run: RankRun, kind: str) -> list[Pattern]:
    return [pattern for pattern in run.tally.sum.patterns if pattern.kind == kind]


def unfused_attention(summary: Summary, run: RankRun) -> Iterator[Finding]:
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
    fused = achievable(peaks_of(summary.device.name), found.worst.dtype, found.flops)
    if fused is not None and fused.time_s < found.time_s:
        sentences.append(f"Fused, its {fused.sum}.")
        saves = found.time_s - fused.time_s
    sentences.append(f"{_way_to_fuse(run, layer)}, unless you need the scores.")
    source = run.model.layers[layer].definition if layer in run.model.layers else None
    yield Finding("unfused-attention", " ".join(sentences), layer=layer, source=source, saves_s=saves)


def _way_to_fuse(run: RankRun, name: str | None) -> str | None:
    """None for a library's attention that has no switch."""
    layer = None if name is None else run.model.layers.get(name)
    if name is None or layer is None:
        return f'{_CALL_SDPA} (in transformers, attn_implementation="sdpa")'
    if layer.type == "MultiheadAttention" and (layer.source or not layer.library):
        return "Call it with need_weights=False"
    if not layer.library:
        return _CALL_SDPA if layer.definition else _way_to_fuse(run, None)
    models = (outer for outer in around(run.model.layers, name) if outer.supports_sdpa is not None)
    return _LOAD_WITH_SDPA if next((model.supports_sdpa for model in models), False) else None


def layout_conversions(summary: Summary, run: RankRun) -> Iterator[Finding]:
    """Group normalisation has no kernel for channels last, so a model that has it gets slower."""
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


def unaligned_shapes(summary: Summary, run: RankRun) -> Iterator[Finding]:
    found = _pattern_total(summary, run, _of_kind(run, "unaligned"))
    if found is None:
        return
    aligned = achievable(peaks_of(summary.device.name), found.worst.dtype, found.flops, found.moved_bytes)
    saves = None if aligned is None else found.time_s - aligned.time_s
    if saves is None or saves >= WORTHWHILE_SHARE * found.busy_s:
        yield Finding("unaligned-shapes", _unaligned_message(found, aligned), layer=found.worst.layer, saves_s=saves)


def _unaligned_message(found: _PatternTotal, aligned: Achievable | None) -> str:
    size, layer = found.worst.size, found.worst.layer
    who = "Matmuls" if layer is None else f"The matmuls of {layer or '(root)'}"
    if found.layers > 1:
        who += f" and {found.layers - 1} more"
    if size:
        cause = f"have a size of {size:,}, which misses"
        advice = f"Pad it to {ceil(size / _PADDED_TO) * _PADDED_TO:,}, and leave the extra entries unused"
    else:
        cause = "run in kernels for sizes that miss"
        advice = f"Pad such sizes to a multiple of {_PADDED_TO}, and leave the extra entries unused"
    gain = "" if aligned is None else f" Aligned, their {aligned.sum}."
    return (
        f"{who} {cause} the tensor cores' alignment of 16 bytes: {found.cost}.{gain} {advice}. For a vocabulary in "
        f"transformers, call resize_token_embeddings(pad_to_multiple_of={_PADDED_TO})."
    )
