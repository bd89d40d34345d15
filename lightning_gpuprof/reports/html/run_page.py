"""The page of one run, ``templates/run.html``, with its cards and its bar charts."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from lightning_gpuprof.analysis.totals.rollup import own_phases
from lightning_gpuprof.reports.cell import BYTES, COUNT, SECONDS, PerStep, cell, unit_of
from lightning_gpuprof.reports.document import without_empty
from lightning_gpuprof.reports.html.bars import MEMORY_KINDS, Bars, Cells, of_cells, of_parts
from lightning_gpuprof.reports.html.environment import render
from lightning_gpuprof.reports.html.layer_table import run_tree
from lightning_gpuprof.reports.html.line_charts import history_chart
from lightning_gpuprof.reports.html.memory_chart import memory_chart
from lightning_gpuprof.reports.html.roofline import roofline, why_missing
from lightning_gpuprof.reports.html.timeline import lanes_of
from lightning_gpuprof.reports.run import findings, headline, layers, memory, phases, step_parts
from lightning_gpuprof.reports.run.headline import HeadlineFigure, model_name
from lightning_gpuprof.reports.run.layers import fused_rows, layer_columns
from lightning_gpuprof.reports.run.sections import DETAIL_TABLES
from lightning_gpuprof.reports.view import View, has_modules
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import Summary
from lightning_gpuprof.schema.timers import measures_of

_SAVED = "saved for backward"

_CHART_ROWS = 14
_TABLE_ROWS = 500


class Card(NamedTuple):
    """One of the few large figures at the top of the page."""

    title: str
    value: str  # a number, and after a space its unit
    note: str
    kind: str  # the CSS class of its colour


class _PassChart(NamedTuple):
    """Forward's bars, back to back with those of backward and recompute."""

    measure: str
    left: Bars
    right: Bars
    hidden: int


def run_page(summary: Summary, view: View) -> str:
    """The whole page as HTML."""
    modules = has_modules(summary.layers)
    chart_view = layers.at_table_depth(summary, view)
    table_view = replace(view, top=_TABLE_ROWS) if view.top is None else view
    chart_rows = _ChartRows(summary, chart_view)
    parts, figures = step_parts.parts_of_step(summary), headline.figures(summary)
    return render(
        "run.html",
        summary=summary,
        measures=measures_of(summary.timer),
        modules=modules,
        facts=headline.facts(summary),
        model=model_name(summary),
        headline=figures,
        cards=_cards(figures, summary),
        step_parts=parts,
        step_bar=of_parts({"Profiled step" if measures_of(summary.timer).ran else "Predicted step": parts}).bars[0],
        history=history_chart(summary),
        timeline=lanes_of(summary.timeline),
        stalls=step_parts.stall_table(summary, table_view),
        advice=findings.of_level(summary, "advice"),
        notes=findings.of_level(summary, "note"),
        breakdown=list(_breakdown(summary)),
        phases=phases.phase_table(summary, view),
        details=phases.time_details(summary),
        grouping="by type" if view.by_type else f"at depth {chart_view.depth}",
        passes=list(_passes(chart_rows)),
        roofline=roofline(summary),
        why_no_roofline=why_missing(summary),
        peak=memory_chart(summary.memory),
        ways_down_title=memory.WAYS_DOWN,
        memory=_memory(chart_rows),
        memory_line=phases.memory_line(summary),
        memory_totals=phases.memory_totals(summary),
        tree=run_tree(summary, chart_view) if modules else None,
        tables=without_empty(table(summary, table_view) for table in DETAIL_TABLES),
    )


def _cards(figures: list[HeadlineFigure], summary: Summary) -> list[Card]:
    """A card for each figure of the headline that has a value, and one for what is saved for backward."""
    shown = [
        Card(title, value, rest.lstrip(",: "), kind=title.lower() if title.lower() in PASSES else "")
        for title, value, rest in figures
        if value
    ]
    if saved := phases.memory_totals(summary).get(_SAVED):
        shown.append(Card(_SAVED.capitalize(), saved, "", kind="saved"))
    return shown


def _breakdown(summary: Summary) -> Iterator[Bars]:
    """The step as shares of its time, and of its FLOPs."""
    own = own_phases(summary)
    kinds = {name: name for name in own}
    times = {name: cell(cost.time_per_step_s, SECONDS) for name, cost in own.items()}
    if any(time.value for time in times.values()):
        yield of_cells([("Time", times)], kinds, SECONDS)
    flops = {name: PerStep(summary).flops_cell(cost) for name, cost in own.items()}
    if any(count.value for count in flops.values()) and all(flops[name].value is not None for name in PASSES):
        yield of_cells([("FLOPs", flops)], kinds, COUNT)


class _ChartRows:
    """The rows of the charts by layer, with the labels and cells that the tables have for them."""

    def __init__(self, summary: Summary, view: View) -> None:
        self._rows = view.rows(summary.layers) if has_modules(summary.layers) else []
        self._labels = view.labels(self._rows)
        self._columns = layer_columns(summary, fused_rows(summary, view))

    def largest(self, kinds: Iterable[str], figure: str) -> tuple[list[tuple[str, Cells]], int]:
        """The rows for a chart, still in the model's order, and how many were left out."""
        columns = {kind: self._columns[f"{kind}_{figure}"] for kind in kinds}
        rows = [{kind: column.read(row) for kind, column in columns.items()} for row in self._rows]
        totals = [sum(part.size for part in cells.values()) for cells in rows]
        costly = [
            index
            for index, cells in enumerate(rows)
            if any(part.size or part.is_lower_bound for part in cells.values())
        ]
        kept = sorted(heapq.nlargest(_CHART_ROWS, costly, key=totals.__getitem__))
        return [(self._labels[self._rows[index].name], rows[index]) for index in kept], len(costly) - len(kept)


def _passes(chart_rows: _ChartRows) -> Iterator[_PassChart]:
    for measure, figure in (("Time", "time_s"), ("FLOPs", "flops")):
        rows, hidden = chart_rows.largest(PASSES, figure)
        left = of_cells(rows, {"forward": "forward"}, unit_of(figure))
        right = of_cells(rows, {"backward": "backward", "recompute": "recompute"}, unit_of(figure))
        if left.longest or right.longest:
            yield _PassChart(measure, left, right, hidden)


def _memory(chart_rows: _ChartRows) -> tuple[Bars, int]:
    rows, hidden = chart_rows.largest(MEMORY_KINDS, "bytes")
    return of_cells(rows, MEMORY_KINDS, BYTES), hidden
