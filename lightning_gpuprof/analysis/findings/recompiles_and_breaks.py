"""Findings about torch.compile: functions that it compiles again and again, and graphs that it has to break."""

from collections.abc import Iterator

from lightning_gpuprof.analysis.findings.evidence import also_at, busy_s, each_step, idle_s
from lightning_gpuprof.analysis.totals.rank_run import Run
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import Finding, Summary

_REPEATS = 2  # one recompilation is how Dynamo learns that a size varies, or meets evaluation


def recompiles(summary: Summary, run: Run) -> Iterator[Finding]:
    events = [event for event in run.tally.sum.compile_events if event.kind == "recompile"]
    repeated = [event for event in events if event.count >= _REPEATS] or [event for event in events if event.at_limit]
    if not repeated:
        return
    worst = max(repeated, key=lambda event: (event.at_limit, event.count))
    how_often = "once" if worst.count == 1 else f"{worst.count} times"
    message = (
        f"torch.compile has compiled {worst.function}() again {how_often}, because this guard failed: {worst.reason}."
    )
    if worst.at_limit:
        message += " It has reached its limit, so new cases run uncompiled."
    if "size" in worst.reason or "stride" in worst.reason:
        message += " Pad to a few fixed shapes, or compile with dynamic=True."
    else:
        message += " Keep that value constant, pass it as a tensor, or use it outside the compiled code."
    compiling = _compiling_s(summary, run)
    saves = compiling + (_fusable_s(summary) or 0) if worst.at_limit else compiling
    yield Finding("recompiles", message, layer=worst.layer, source=worst.source, saves_s=saves or None)


def _compiling_s(summary: Summary, run: Run) -> float:
    """In a recorded step. The step time leaves out the steps that compile."""
    walls = run.tally.sum.phase_wall_ns
    return walls.get("overhead", 0) / 1e9 / len(summary.steps) if run.has_note("compiling") else 0.0


def graph_breaks(summary: Summary, run: Run) -> Iterator[Finding]:
    breaks = [event for event in run.tally.sum.compile_events if event.kind == "break"]
    if not breaks:
        return
    first, *others = sorted(breaks, key=lambda event: (event.source is None, event.layer is None))
    places = f" in {len(breaks)} places, first" if others else ""
    message = (
        f"torch.compile breaks its graph{places} in {first.function}(): {first.reason.rstrip('.')}. Nothing is fused "
        "across a break. Move that call out of the compiled code; fullgraph=True shows each break with Dynamo's hints."
    )
    message += also_at([event.source for event in (first, *others)])
    yield Finding("graph-breaks", message, layer=first.layer, source=first.source, saves_s=_fusable_s(summary))


def _fusable_s(summary: Summary) -> float | None:
    """What a compiler can shorten: the passes' time outside matmuls, and the time in which the device waits."""
    passes = [summary.phases[phase] for phase in PASSES]
    if not busy_s(summary):
        return None
    outside = each_step(summary, sum((cost.time_s or 0) - (cost.counted_time_s or 0) for cost in passes)) or 0
    return outside + (idle_s(summary) or 0)
