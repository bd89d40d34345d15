"""Layers that take much of the time for few of the FLOPs."""

from collections.abc import Iterator

from lightning_gpuprof.analysis.findings.evidence import NOISE_S
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import Cost, Finding, LayerRow, Summary
from lightning_gpuprof.units import percent

_SLOW_RATIO = 4  # of a layer's share of the time to its share of the FLOPs
_SLOW_SHARE = 0.15  # of the model's time


def slow_layers(summary: Summary) -> Iterator[Finding]:
    passes = [summary.phases[phase] for phase in PASSES]
    time_s, flops = sum(cost.time_s or 0 for cost in passes), sum(cost.flops or 0 for cost in passes)
    knows_rates = passes[0].flops_per_s and all(cost.flops is not None for cost in passes)
    if not knows_rates or time_s < NOISE_S * len(summary.steps):
        return
    by_type: dict[str, list[LayerRow]] = {}
    for row in summary.layers:
        counted = all(cost.complete for cost in _passes(row))
        if row.type and counted and _time(row) / time_s > _SLOW_RATIO * _flops(row) / flops:
            by_type.setdefault(row.type, []).append(row)
    rows = max(by_type.values(), key=lambda rows: sum(map(_time, rows)), default=[])
    time_share, flops_share = sum(map(_time, rows)) / time_s, sum(map(_flops, rows)) / flops
    if time_share < _SLOW_SHARE:
        return
    worst = max(rows, key=_time)
    name = worst.name or "(root)"
    who = f"{len(rows)} {worst.type} layers, led by {name}, take" if len(rows) > 1 else f"{name} ({worst.type}) takes"
    work = percent(flops_share) if flops_share else "none"
    matmul_s = sum(cost.counted_time_s or 0 for row in rows for cost in _passes(row))
    if flops_share and (worst.forward.counted_time_s is None or matmul_s > time_share * time_s / 2):
        advice = "Small, thin and grouped matmuls use the hardware poorly: try larger batches"
        advice += " or channels_last." if "Conv2d" in str(worst.type) else " or torch.compile."
    else:
        advice = "Work outside matmuls mostly moves memory: torch.compile can fuse it."
    yield Finding("slow-layers", f"{who} {percent(time_share)} of the model's time for {work} of its FLOPs. {advice}")


def _passes(row: LayerRow) -> tuple[Cost, Cost, Cost]:
    return row.forward, row.backward, row.recompute


def _time(row: LayerRow) -> float:
    return sum(cost.time_s or 0 for cost in _passes(row))


def _flops(row: LayerRow) -> int:
    return sum(cost.flops or 0 for cost in _passes(row))
