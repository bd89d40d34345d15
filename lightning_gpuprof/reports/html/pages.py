"""The HTML reports: each is one file that asks for nothing else. The only module that imports Jinja."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jinja2

from lightning_gpuprof.analysis.side_by_side.ratios import SideBySide
from lightning_gpuprof.analysis.totals import rollup
from lightning_gpuprof.reports import compared_figures
from lightning_gpuprof.reports.html.charts import Bars, Roofline, Values, roofline, stacked
from lightning_gpuprof.reports.html.layer_tree import comparison_tree, run_tree
from lightning_gpuprof.reports.text.cells import TIMERS
from lightning_gpuprof.reports.text.comparison_report import setting
from lightning_gpuprof.reports.text.run_report import RunReport
from lightning_gpuprof.reports.view import View, fitting_depth, label
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import LayerRow, Summary
from lightning_gpuprof.units import percent, scaled, seconds

_CHART_ROWS = 14
_TABLE_ROWS = 25
_MEMORY = {"saved": "saved for backward", "param": "parameters", "grad": "gradients", "optimizer": "optimizer state"}


class Card(NamedTuple):
    title: str
    value: str
    note: str
    kind: str = ""


def run_page(summary: Summary, view: View) -> str:
    report = RunReport(summary, replace(view, top=_TABLE_ROWS if view.top is None else view.top), name_length=130)
    modules = any(row.type for row in summary.layers)
    depth = fitting_depth(summary.layers, _CHART_ROWS) if view.depth is None else view.depth
    blocks = replace(view, depth=depth).rows(summary.layers) if modules else []
    tables = (report.ranges(), *report.operators_and_kernels(), report.uncounted())
    return _render(
        "run.html",
        summary=summary,
        facts=report.facts(),
        timer=TIMERS.get(summary.timer, summary.timer),
        cards=list(_cards(summary, report)),
        breakdown=_breakdown(summary),
        phases=report.phases(),
        details=list(report.details(memory=False)),
        passes=list(_passes(blocks, len(summary.steps))),
        roofline=_roofline(summary, modules),
        memory=_memory(blocks),
        memory_totals=report.memory(),
        grouping="by type" if view.by_type else f"at depth {depth}",
        modules=modules,
        tree=run_tree(summary, view) if modules else None,
        tables=[table for table in tables if table.rows],
    )


def _cards(summary: Summary, report: RunReport) -> Iterator[Card]:
    if summary.step_time_s:
        rate = f"{scaled(summary.samples_per_s)} samples/s, " if summary.samples_per_s else ""
        yield Card("Step time", seconds(summary.step_time_s), f"{rate}unprofiled")
    elif summary.profiled_step_time_s:
        yield Card("Step time while profiled", seconds(summary.profiled_step_time_s), "unprofiled time is unknown")
    for phase in PASSES:
        cost, title = summary.phases[phase], phase.capitalize()
        if cost.flops_per_s:
            peak = f", {percent(cost.peak_share)} of peak" if cost.peak_share else ""
            yield Card(
                title, report.rate(cost, "FLOP/s"), f"{report.flops(cost, 'FLOP')} in {report.time(cost)}{peak}", phase
            )
        elif cost.flops:
            yield Card(title, report.flops(cost, "FLOP"), "per step", phase)
        elif cost.time_s:
            yield Card(title, report.time(cost), "FLOPs unknown" if cost.flops is None else "no FLOPs", phase)
    memory = summary.memory
    if memory.saved_bytes is not None:
        note = "at the end of forward" if memory.peak_bytes is None else f"peak memory {scaled(memory.peak_bytes, 'B')}"
        yield Card("Saved for backward", scaled(memory.saved_bytes, "B"), note, "saved")
    elif memory.peak_bytes is not None:
        yield Card("Peak memory", scaled(memory.peak_bytes, "B"), "allocated on the device", "saved")
    if summary.timer == "none" and summary.trainable_params is not None:
        yield Card("Trainable parameters", scaled(summary.trainable_params), "", "param")


def _breakdown(summary: Summary) -> list[tuple[str, Bars]]:
    """The step as shares of its time, and of its FLOPs."""
    phases, steps = summary.phases, len(summary.steps)
    times = {name: cost.time_per_step_s for name, cost in phases.items()}
    flops = {name: rollup.per_step(phases[name].flops, steps) for name in PASSES}
    measures = [("Time", "time_s", times), *([("FLOPs", "flops", flops)] if None not in flops.values() else [])]
    kinds = {name: name for name in phases}
    return [(it, stacked([(it, values)], kinds, unit)) for it, unit, values in measures if any(values.values())]


def _largest(rows: list[tuple[str, Values]]) -> tuple[list[tuple[str, Values]], int]:
    """The rows for a chart, still in the model's order, and how many were left out."""
    sizes = {index: size for index, (_, it) in enumerate(rows) if (size := sum(filter(None, it.values())))}
    kept = sorted(sorted(sizes, key=sizes.__getitem__, reverse=True)[:_CHART_ROWS])
    return [rows[index] for index in kept], len(sizes) - len(kept)


def _passes(blocks: list[LayerRow], steps: int) -> Iterator[dict[str, Any]]:
    for name, field in (("Time", "time_s"), ("FLOPs", "flops")):
        rows, hidden = _largest(
            [
                (label(row), {it: rollup.per_step(getattr(getattr(row, it), field), steps) for it in PASSES})
                for row in blocks
            ]
        )
        if rows:
            left, right = (stacked(rows, {it: it for it in side}, field) for side in (PASSES[:1], PASSES[1:]))
            yield {"name": name, "left": left, "right": right, "hidden": hidden}


def _memory(blocks: list[LayerRow]) -> tuple[Bars, int]:
    rows, hidden = _largest([(label(row), {it: getattr(row, f"{it}_bytes") for it in _MEMORY}) for row in blocks])
    return stacked(rows, _MEMORY, "bytes"), hidden


def _roofline(summary: Summary, modules: bool) -> Roofline | None:
    if modules:
        costs = [(label(row), phase, getattr(row, phase)) for row in summary.layers for phase in PASSES]
    else:
        costs = [(it.name, it.phase, it.cost) for it in summary.operators if it.phase in PASSES]
    return roofline(costs, summary.device, len(summary.steps))


def comparison_page(runs: SideBySide, view: View) -> str:
    findings = [
        (run.name, advice)
        for run, summary in zip(runs.runs, runs.summaries, strict=True)
        if (advice := [it for it in summary.findings if it.level == "advice"])
    ]
    return _render(
        "comparison.html",
        runs=runs.runs,
        setting=setting(runs),
        warnings=runs.warnings,
        charts=[chart for chart in _method_charts(runs) if chart[2].legend],
        figures=compared_figures,
        findings=findings,
        tree=comparison_tree(runs, view) if any(runs.aligned) else None,
    )


def _method_charts(runs: SideBySide) -> Iterator[tuple[str, str, Bars]]:
    def chart(kinds: dict[str, str], unit: str, key: str | None) -> Bars:
        """With `key`, the figure that the segments add up to, and its ratio."""
        rows = [(run.name, {kind: run.per_step[f"{kind}_{unit}"] for kind in kinds}) for run in runs.runs]
        bars, legend, full = stacked(rows, kinds, unit)
        for index, run in enumerate(runs.runs):
            if key:
                note = compared_figures.ratio_of(run, key) if index else ""
                bars[index] = bars[index]._replace(text=compared_figures.value_of(run, key), note=note)
            elif None in rows[index][1].values() and bars[index].segments:
                bars[index] = bars[index]._replace(text=f"{bars[index].text}+")
        return Bars(bars, legend, full)

    gradients = {"input_grad": "input gradients", "weight_grad": "weight gradients", "unsplit_grad": "other backward"}
    yield (
        "FLOPs",
        "per step",
        chart({"forward": "forward", **gradients, "recompute": "recompute"}, "flops", "total_flops"),
    )
    if any(run.per_step["step_time_s"] for run in runs.runs):
        yield "Step time", "unprofiled", chart({"step": "step time"}, "time_s", "step_time_s")
    else:
        yield "Time", "in passes and optimizer", chart({it: it for it in (*PASSES, "optimizer")}, "time_s", None)
    yield "Memory", "a sum, not the peak", chart(_MEMORY, "bytes", None)


def _render(template: str, **context: object) -> str:
    return _environment().get_template(template).render(context)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lightning_gpuprof.reports.html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["scaled"] = scaled
    return environment
