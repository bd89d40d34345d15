"""The page of a comparison: what ``templates/comparison.html`` is filled with."""

from typing import NamedTuple

from lightning_gpuprof.analysis.side_by_side.ratios import ComparedRun, SideBySide
from lightning_gpuprof.reports.document import without_empty
from lightning_gpuprof.reports.html.bars import MEMORY_KINDS, Bars, of_parts, stacked
from lightning_gpuprof.reports.html.environment import render
from lightning_gpuprof.reports.html.layer_tree import comparison_tree
from lightning_gpuprof.reports.run.findings import of_level
from lightning_gpuprof.reports.run.operators import shows_operators
from lightning_gpuprof.reports.run.step_parts import parts_of_step
from lightning_gpuprof.reports.run.whole_run import NOT_FINITE
from lightning_gpuprof.reports.side_by_side import figures
from lightning_gpuprof.reports.side_by_side.compilation import compilation_gains
from lightning_gpuprof.reports.side_by_side.differences import layer_differences, operator_differences
from lightning_gpuprof.reports.side_by_side.sections import shared_facts
from lightning_gpuprof.reports.side_by_side.shortfalls import shortfalls
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.timers import measures_of

_FLOP_KINDS = {
    "forward": "forward",
    "input_grad": "input gradients",
    "weight_grad": "weight gradients",
    "unsplit_grad": "other backward",
    "recompute": "recompute",
}


class _Chart(NamedTuple):
    title: str
    aside: str
    content: Bars


def comparison_page(comparison: SideBySide, view: View) -> str:
    runs = comparison.runs
    advice = {run.name: of_level(summary, "advice") for run, summary in zip(runs, comparison.summaries, strict=True)}
    charts = (
        _Chart("FLOPs", "per step", _with_total(_bars(runs, _FLOP_KINDS, "flops"), runs, "total_flops")),
        _time_chart(comparison),
        _Chart("Memory", "a sum, not the peak", _sum_of(runs, MEMORY_KINDS, "bytes")),
    )
    return render(
        "comparison.html",
        runs=runs,
        facts=shared_facts(comparison),
        warnings=comparison.warnings,
        charts=[chart for chart in charts if chart.content.legend],
        figures=figures,
        differences=without_empty(
            [*shortfalls(comparison, view), *compilation_gains(comparison, view), layer_differences(comparison, view)]
        ),
        operators=without_empty(operator_differences(comparison, view)),
        operators_open=any(shows_operators(summary, view) for summary in comparison.summaries),
        tree=comparison_tree(comparison, view) if any(comparison.aligned) else None,
        advice={name: findings for name, findings in advice.items() if findings},
    )


def _time_chart(comparison: SideBySide) -> _Chart:
    runs = comparison.runs
    if any(run.per_step["step_time_s"] for run in runs):
        bars = _bars(runs, {"step": "step time"}, "time_s")
        kinds_of_time = dict.fromkeys("predicted" if measures_of(run.timer).predicts else "unprofiled" for run in runs)
        return _Chart("Step time", " or ".join(kinds_of_time), _with_total(bars, runs, "step_time_s"))
    steps = {run.name: parts_of_step(summary) for run, summary in zip(runs, comparison.summaries, strict=True)}
    if all(steps.values()):
        return _Chart("Step time", "while profiled", _with_total(of_parts(steps), runs, "profiled_step_time_s"))
    kinds = {phase: phase for phase in (*PASSES, "optimizer")}
    return _Chart("Time", "in passes and optimizer", _sum_of(runs, kinds, "time_s"))


def _bars(runs: list[ComparedRun], kinds: dict[str, str], unit: str) -> Bars:
    rows = [(run.name, {kind: run.per_step.get(f"{kind}_{unit}") for kind in kinds}) for run in runs]
    return stacked(rows, kinds, unit)


def _with_total(chart: Bars, runs: list[ComparedRun], total: str) -> Bars:
    """Write the figure `total`, to which a bar's segments add up, beside each bar with its ratio."""
    for index, run in enumerate(runs):
        ratio = "" if run is runs[0] else figures.ratio_of(run, total)
        note = f"loss {NOT_FINITE}" if run.diverged else ratio
        chart.bars[index] = chart.bars[index]._replace(text=figures.value_of(run, total), note=note)
    return chart


def _sum_of(runs: list[ComparedRun], kinds: dict[str, str], unit: str) -> Bars:
    """Bars that show the sum of their segments, as a lower bound where one is unknown."""
    chart = _bars(runs, kinds, unit)
    for index, (run, bar) in enumerate(zip(runs, chart.bars, strict=True)):
        if bar.segments and any(run.per_step.get(f"{kind}_{unit}", 0) is None for kind in kinds):
            chart.bars[index] = bar._replace(text=f"{bar.text}+")
    return chart
