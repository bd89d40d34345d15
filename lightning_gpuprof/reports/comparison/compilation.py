"""The table of what compilation gained in each layer."""

from typing import NamedTuple

from lightning_gpuprof.analysis.comparison.mismatches import is_like_for_like
from lightning_gpuprof.analysis.comparison.ratios import RunComparison
from lightning_gpuprof.analysis.totals.rollup import shared_times
from lightning_gpuprof.reports.comparison.figures import amount, change
from lightning_gpuprof.reports.comparison.layer_cells import in_blocks
from lightning_gpuprof.reports.document import Columns, Table, cells_of
from lightning_gpuprof.reports.view import View, pass_time
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import Summary

_GAIN_ROWS = 12
_HOW_TO_READ = "A fused kernel is not split, so it counts whole for each layer that it serves, and gives a range."


class _CompileGain(NamedTuple):
    """Seconds per step, of all passes."""

    layer: str
    eager: float
    alone: float  # in kernels that work for no other row
    fused: float


def compilation_gains(comparison: RunComparison, view: View) -> list[Table]:
    """A table for each run that has fused kernels, if the baseline has none and ran the same step in the same way."""
    baseline = comparison.aligned[comparison.baseline_index]
    if baseline.fused or not any(map(pass_time, baseline.layers)):
        return []
    return [
        _gains_table(run.name, baseline, summary, in_blocks(comparison, view))
        for run, summary in zip(comparison.runs, comparison.aligned, strict=True)
        if summary.timer == baseline.timer and is_like_for_like(summary, baseline)
        if any(entry.time_s for entry in summary.fused)
    ]


def _gains_table(name: str, baseline: Summary, compiled: Summary, view: View) -> Table:
    ranked = sorted(_gains(baseline, compiled, view), key=lambda gain: abs(gain.eager - gain.alone), reverse=True)
    shown = view.first(ranked, default=_GAIN_ROWS)
    columns: Columns[_CompileGain] = {
        "type" if view.by_type else "layer": lambda gain: gain.layer,
        "baseline\ntime": lambda gain: amount("time_s", gain.eager),
        "in its own\nkernels": lambda gain: amount("time_s", gain.alone),
        "in fused\nkernels": lambda gain: amount("time_s", gain.fused),
        "change": _gain_text,
    }
    grouping = "by type" if view.by_type else f"by layer at depth {view.depth}"
    return Table(
        f"What compilation gained, {grouping}, per step: {name}",
        list(columns),
        cells_of(columns, shown),
        footer=_HOW_TO_READ,
        hidden=len(ranked) - len(shown),
        other_names=[gain.layer for gain in ranked[len(shown) :]],
    )


def _gains(baseline: Summary, compiled: Summary, view: View) -> list[_CompileGain]:
    eager = {row.name: pass_time(row) / len(baseline.steps) for row in view.rows(baseline.layers)}
    shared, steps = shared_times(compiled, view.row_of(compiled.layers)), len(compiled.steps)
    rows = view.rows(compiled.layers)
    label_of = view.labels(rows)
    gains = []
    for row in rows:
        held, served = (sum(times[row.name, phase] for phase in PASSES) for times in (shared.held, shared.served))
        alone = round(pass_time(row) - held, 9)  # times are whole nanoseconds
        if row.name in eager and (eager[row.name] or alone or served):
            gains.append(_CompileGain(label_of[row.name], eager[row.name], alone / steps, served / steps))
    return gains


def _gain_text(gain: _CompileGain) -> str:
    least = change("time_s", gain.alone - gain.eager)
    return f"{least} to {change('time_s', gain.alone + gain.fused - gain.eager)}" if gain.fused else least
