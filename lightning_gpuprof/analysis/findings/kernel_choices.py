"""Kernels that have a faster alternative: in attention, for a layout, or for a size."""

from collections.abc import Iterator
from typing import NamedTuple

from lightning_gpuprof.analysis.findings.evidence import recorded_busy_s, time_per_step_s
from lightning_gpuprof.analysis.flops.known_gpus import peaks_of
from lightning_gpuprof.analysis.totals.rank_run import Run
from lightning_gpuprof.schema.diagnosis import Pattern
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import percent, seconds

_PATTERN_SHARE = 0.02  # of the GPU's busy time
_SHORTEST_SEQUENCE = 16  # below it, the scores are no matrix worth avoiding
_PADDED_TO = 64


class _Found(NamedTuple):
    """All of a kind of pattern, in one step."""

    worst: Pattern
    layers: int
    kernels: float
    time_s: float
    share: float  # of the busy time
    saves_s: float  # the time beyond what its FLOPs take at the GPU's peak


def _found(summary: Summary, run: Run, patterns: list[Pattern]) -> _Found | None:
    """None unless they take enough time."""
    time_s, busy = time_per_step_s(run, sum(pattern.time_ns for pattern in patterns)), recorded_busy_s(summary)
    if not time_s or not busy or time_s < _PATTERN_SHARE * busy:
        return None
    steps, peak = len(summary.steps), peaks_of(summary.device.name).for_dtype("float16")
    ideal_s = sum(pattern.flops for pattern in patterns) / steps / peak if peak else 0
    return _Found(
        worst=max(patterns, key=lambda pattern: pattern.time_ns),
        layers=len(patterns),
        kernels=sum(pattern.count for pattern in patterns) / steps,
        time_s=time_s,
        share=min(1.0, time_s / busy),
        saves_s=time_s - ideal_s if ideal_s < time_s else time_s,
    )


def _of_kind(run: Run, kind: str) -> list[Pattern]:
    return [pattern for pattern in run.tally.sum.patterns if pattern.kind == kind]


def _cost(found: _Found) -> str:
    return f"{seconds(found.time_s)}, {percent(found.share)} of the GPU's work"


def unfused_attention(summary: Summary, run: Run) -> Iterator[Finding]:
    patterns = [pattern for pattern in _of_kind(run, "attention") if not 0 < pattern.size < _SHORTEST_SEQUENCE]
    if found := _found(summary, run, patterns):
        over = f" over {found.worst.size:,} positions" if found.worst.size else ""
        message = (
            f"Attention{over} runs as matmul, softmax and matmul, and writes out every score: {_cost(found)}. Use "
            'F.scaled_dot_product_attention in half precision (attn_implementation="sdpa" in transformers, '
            "need_weights=False in nn.MultiheadAttention)."
        )
        layer = found.worst.layer
        source = run.model.layers[layer].definition if layer in run.model.layers else None
        yield Finding("unfused-attention", message, layer=layer, source=source, saves_s=found.time_s)


def layout_conversions(summary: Summary, run: Run) -> Iterator[Finding]:
    if found := _found(summary, run, _of_kind(run, "layout")):
        message = (
            f"{found.kernels:,.0f} kernels a step only convert tensors between NCHW and NHWC around convolutions: "
            f"{_cost(found)}. Give the model and its inputs memory_format=torch.channels_last."
        )
        yield Finding("layout-conversions", message, layer=found.worst.layer, saves_s=found.saves_s)


def unaligned_shapes(summary: Summary, run: Run) -> Iterator[Finding]:
    found = _found(summary, run, _of_kind(run, "unaligned"))
    if found is None:
        return
    size, layer = found.worst.size, found.worst.layer
    who = "Matmuls" if layer is None else f"The matmuls of {layer or '(root)'}"
    if found.layers > 1:
        who += f" and {found.layers - 1} more"
    if size:
        cause = f"have a size of {size:,}, which misses the tensor cores' alignment of 16 bytes"
        advice = f"Pad it to a multiple of {_PADDED_TO}: {-(-size // _PADDED_TO) * _PADDED_TO:,}."
    else:
        cause = "run in kernels for sizes that miss the tensor cores' alignment of 16 bytes"
        advice = f"Pad sizes such as the vocabulary to a multiple of {_PADDED_TO}."
    yield Finding("unaligned-shapes", f"{who} {cause}: {_cost(found)}. {advice}", layer=layer, saves_s=found.saves_s)
