"""The page of one run: what ``templates/run.html`` is filled with."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from lightning_gpuprof.analysis.totals.rollup import per_step
from lightning_gpuprof.reports.document import without_empty
from lightning_gpuprof.reports.html.bars import MEMORY_KINDS, Bars, Values, of_parts, stacked
from lightning_gpuprof.reports.html.cards import cards
from lightning_gpuprof.reports.html.environment import render
from lightning_gpuprof.reports.html.history_chart import history_chart
from lightning_gpuprof.reports.html.layer_tree import run_tree
from lightning_gpuprof.reports.html.memory_chart import memory_chart
from lightning_gpuprof.reports.html.roofline import roofline
from lightning_gpuprof.reports.html.timeline import lanes_of
from lightning_gpuprof.reports.run import findings, headline, phases, prediction, step_parts
from lightning_gpuprof.reports.run.sections import DETAIL_TABLES
from lightning_gpuprof.reports.view import View, has_modules, label
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import LayerRow, Summary
from lightning_gpuprof.schema.timers import measures_of

_CHART_ROWS = 14
_TABLE_ROWS = 500
_Rows = list[tuple[str, Values]]


class _Facing(NamedTuple):
    """Forward's bars, back to back with those of backward and recompute."""

    measure: str
    left: Bars
    right: Bars
    hidden: int


def run_page(summary: Summary, view: View) -> str:
    modules = has_modules(summary.layers)
    chart_view = view.with_depth(summary.layers, _CHART_ROWS)
    table_view = replace(view, top=_TABLE_ROWS) if view.top is None else view
    blocks = chart_view.rows(summary.layers) if modules else []
    parts = step_parts.parts_of_step(summary)
    return render(
        "run.html",
        summary=summary,
        measures=measures_of(summary.timer),
        errors=prediction.errors(summary.device.name) if measures_of(summary.timer).predicts else None,
        modules=modules,
        facts=headline.facts(summary),
        job=headline.job(summary),
        cards=cards(summary),
        step_parts=parts,
        step_bar=of_parts({"Profiled step" if measures_of(summary.timer).ran else "Predicted step": parts}).bars[0],
        history=history_chart(summary),
        timeline=lanes_of(summary.timeline),
        stalls=step_parts.stalls(summary, table_view),
        advice=findings.of_level(summary, "advice"),
        notes=findings.of_level(summary, "note"),
        breakdown=list(_breakdown(summary)),
        phases=phases.phases(summary, view),
        details=phases.time_details(summary),
        grouping="by type" if view.by_type else f"at depth {chart_view.depth}",
        passes=list(_passes(blocks, len(summary.steps))),
        roofline=roofline(summary),
        peak=memory_chart(summary.memory),
        memory=_memory(blocks),
        memory_totals=phases.memory_totals(summary),
        tree=run_tree(summary, view) if modules else None,
        tables=without_empty(table(summary, table_view) for table in DETAIL_TABLES),
    )


def _breakdown(summary: Summary) -> Iterator[Bars]:
    """The step as shares of its time, and of its FLOPs."""
    kinds = {name: name for name in summary.phases}
    times = {name: cost.time_per_step_s for name, cost in summary.phases.items()}
    if any(times.values()):
        yield stacked([("Time", times)], kinds, "time_s")
    flops = {name: per_step(summary.phases[name].flops, len(summary.steps)) for name in PASSES}
    if any(flops.values()) and None not in flops.values():
        yield stacked([("FLOPs", flops)], kinds, "flops")


def _passes(blocks: list[LayerRow], steps: int) -> Iterator[_Facing]:
    def by_pass(row: LayerRow, field: str) -> Values:
        return {phase: per_step(getattr(getattr(row, phase), field), steps) for phase in PASSES}

    for measure, field in (("Time", "time_s"), ("FLOPs", "flops")):
        rows, hidden = _largest([(label(row.name), by_pass(row, field)) for row in blocks])
        if rows:
            left = stacked(rows, {"forward": "forward"}, field)
            right = stacked(rows, {"backward": "backward", "recompute": "recompute"}, field)
            yield _Facing(measure, left, right, hidden)


def _memory(blocks: list[LayerRow]) -> tuple[Bars, int]:
    def sizes(row: LayerRow) -> Values:
        return {kind: getattr(row, f"{kind}_bytes") for kind in MEMORY_KINDS}

    rows, hidden = _largest([(label(row.name), sizes(row)) for row in blocks])
    return stacked(rows, MEMORY_KINDS, "bytes"), hidden


def _largest(rows: _Rows) -> tuple[_Rows, int]:
    """The rows for a chart, still in the model's order, and how many were left out."""
    totals = [sum(filter(None, values.values())) for _, values in rows]
    ranked = sorted((index for index, total in enumerate(totals) if total), key=totals.__getitem__, reverse=True)
    kept = sorted(ranked[:_CHART_ROWS])
    return [rows[index] for index in kept], len(ranked) - len(kept)
