"""Layers that take much of the time for few of the FLOPs."""

from collections.abc import Iterator

from lightning_gpuprof.analysis.findings.evidence import NOISE_S
from lightning_gpuprof.schema.compiled import common_ancestor
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import Cost, Finding, LayerRow, Summary
from lightning_gpuprof.units import percent

_SLOW_RATIO = 4  # of a layer's share of the time to its share of the FLOPs
_SLOW_SHARE = 0.15  # of the model's time
_ADVICE_IF_COMPILED = 'Try larger batches, or torch.compile(mode="max-autotune").'


def slow_layers(summary: Summary) -> Iterator[Finding]:
    passes = [summary.phases[phase] for phase in PASSES]
    time_s, flops = sum(cost.time_s or 0 for cost in passes), sum(cost.flops or 0 for cost in passes)
    knows_rates = passes[0].flops_per_s and all(cost.flops is not None for cost in passes)
    if not knows_rates or time_s < NOISE_S * len(summary.steps):
        return
    by_type: dict[str | None, list[LayerRow]] = {}
    holders = {common_ancestor(entry.layers) for entry in summary.fused}  # their time is other layers' too
    for equals in _equal_leaves(summary.layers, holders):
        if _steady_time(equals) / time_s > _SLOW_RATIO * sum(map(_flops, equals)) / flops:
            by_type.setdefault(equals[0].type, []).extend(equals)
    rows = max(by_type.values(), key=_steady_time, default=[])
    if _steady_time(rows) < _SLOW_SHARE * time_s:
        return
    time_share, flops_share = sum(map(_time, rows)) / time_s, sum(map(_flops, rows)) / flops
    work = percent(flops_share) if flops_share else "none"
    advice = _ADVICE_IF_COMPILED if summary.fused else _advice(rows)
    message = f"{_subject(rows)} {percent(time_share)} of the model's time for {work} of its FLOPs. {advice}"
    saves = sum(map(_time, rows)) / len(summary.steps)
    yield Finding("slow-layers", message, layer=_example(rows).name, saves_s=saves)


def _equal_leaves(rows: list[LayerRow], left_out: set[str]) -> list[list[LayerRow]]:
    """Fully counted modules with no working child, so that every table has their own figures. Equal ones together."""
    working = [row for row in rows if row.type and (_time(row) or _flops(row))]
    parents: set[str] = set()
    for row in working:
        name = row.name
        while name and (name := name.rpartition(".")[0]) not in parents:
            parents.add(name)
    groups: dict[object, list[LayerRow]] = {}
    for row in working:
        if row.name not in parents and row.name not in left_out and all(cost.complete for cost in _passes(row)):
            groups.setdefault(_likeness(row), []).append(row)
    return list(groups.values())


def _likeness(row: LayerRow) -> object:
    return row.type, row.calls, _flops(row), row.param_bytes, row.saved_bytes


def _steady_time(rows: list[LayerRow]) -> float:
    """The rows' time, with the slowest of several taken as the next slowest: one outlier among them is noise."""
    times = sorted(map(_time, rows))
    return sum(times[:-1]) + times[-2] if len(times) > 2 else sum(times)


def _like_the_slowest(rows: list[LayerRow]) -> list[LayerRow]:
    likeness = _likeness(max(rows, key=_time))
    return [row for row in rows if _likeness(row) == likeness]


def _example(rows: list[LayerRow]) -> LayerRow:
    equals = _like_the_slowest(rows)
    return equals[0] if len(equals) > 2 else max(rows, key=_time)


def _subject(rows: list[LayerRow]) -> str:
    slowest = max(rows, key=_time)
    if len(rows) == 1:
        return f"{slowest.name or '(root)'} ({slowest.type}) takes"
    equals = _like_the_slowest(rows)
    example = f"such as {equals[0].name}" if len(equals) > 2 else f"led by {slowest.name}"
    return f"{len(rows)} {slowest.type} layers, {example}, take"


def _advice(rows: list[LayerRow]) -> str:
    matmul_s = sum(cost.counted_time_s or 0 for row in rows for cost in _passes(row))
    mostly_matmuls = rows[0].forward.counted_time_s is None or matmul_s > sum(map(_time, rows)) / 2
    if not any(map(_flops, rows)) or not mostly_matmuls:
        return "Work outside matmuls mostly moves memory: torch.compile can fuse it."
    remedy = "channels_last" if "Conv2d" in str(rows[0].type) else "torch.compile"
    return f"Small, thin and grouped matmuls use the hardware poorly: try larger batches or {remedy}."


def _passes(row: LayerRow) -> tuple[Cost, Cost, Cost]:
    return row.forward, row.backward, row.recompute


def _time(row: LayerRow) -> float:
    return sum(cost.time_s or 0 for cost in _passes(row))


def _flops(row: LayerRow) -> int:
    return sum(cost.flops or 0 for cost in _passes(row))
