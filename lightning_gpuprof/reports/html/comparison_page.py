"""The page of a comparison, ``templates/comparison.html``, and its charts, which have a bar for each run."""

from collections.abc import Iterator
from itertools import combinations, starmap
from typing import NamedTuple

from lightning_gpuprof.analysis.comparison.mismatches import batches_differ
from lightning_gpuprof.analysis.comparison.ratios import OF_ONE_BATCH, ComparedRun, RunComparison
from lightning_gpuprof.reports.comparison.differences import layer_differences, operator_differences, ranking_measures
from lightning_gpuprof.reports.comparison.figures import LABELS, FigureCell, amount, figure_cells, figure_tables
from lightning_gpuprof.reports.comparison.layers import at_table_depth, compared_layers, compilation_gains, shortfalls
from lightning_gpuprof.reports.comparison.sections import leads_to_operators, shared_facts, shared_model
from lightning_gpuprof.reports.document import without_empty
from lightning_gpuprof.reports.html.bars import Bars, BarSegment, Values, of_parts, stacked
from lightning_gpuprof.reports.html.environment import render
from lightning_gpuprof.reports.html.layer_table import comparison_tree
from lightning_gpuprof.reports.html.line_charts import loss_chart
from lightning_gpuprof.reports.html.memory_chart import KIND_CLASSES
from lightning_gpuprof.reports.run.findings import of_level
from lightning_gpuprof.reports.run.step_parts import parts_of_step
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.schema.memory import KIND_LABELS
from lightning_gpuprof.schema.summary import Memory
from lightning_gpuprof.schema.timers import measures_of

_CAPACITY_REACH = 4  # times the highest peak: a line further off would leave the bars too short to compare
_FLOP_KINDS = {
    "forward": "forward",
    "input_grad": "input gradients",
    "weight_grad": "weight gradients",
    "unsplit_grad": "not told apart",
    "recompute": "recompute",
}
_TITLES = LABELS | {"unpadded_tokens_per_s": "Tokens/s without padding", "profiled_step_time_s": "Step time"}
_UNEXPLAINED = "unattributed"  # the CSS class of a peak that no recorded step shows
_PEAK_KINDS = {css: KIND_LABELS[kind] for kind, css in KIND_CLASSES.items()} | {_UNEXPLAINED: "of unknown kind"}


class RunBar(NamedTuple):
    """One run's bar in a chart. The text beside it is a cell of the tables."""

    name: str
    drawback: str
    setting: str  # what sets this run's figure apart from the others'
    cell: FigureCell
    segments: list[BarSegment]
    limit: float | None = None  # where the GPU's memory ends, as a percentage


class RunsChart(NamedTuple):
    """A chart of one figure, with a bar for each run."""

    title: str
    aside: str
    bars: list[RunBar]
    legend: dict[str, str]


def comparison_page(comparison: RunComparison, view: View) -> str:
    """The whole page as HTML."""
    runs = comparison.runs
    advice = {run.name: of_level(summary, "advice") for run, summary in zip(runs, comparison.aligned, strict=True)}
    deciding, details = figure_tables(comparison)
    return render(
        "comparison.html",
        runs=runs,
        baseline=comparison.baseline.name,
        others=[runs[index].name for index in comparison.others],
        model=shared_model(comparison),
        facts=shared_facts(comparison),
        failed=comparison.failed,
        deciding_charts=_deciding_charts(comparison),
        deciding=deciding,
        losses=loss_chart(comparison),
        warnings=comparison.warnings,
        step_charts=_step_charts(comparison),
        details=details,
        gains=without_empty([*shortfalls(comparison, view), *compilation_gains(comparison, view)]),
        differences=layer_differences(comparison, view),
        rankings=ranking_measures(comparison, compared_layers(comparison, at_table_depth(comparison, view))),
        operators=without_empty(operator_differences(comparison, view)),
        operators_open=leads_to_operators(comparison, view),
        tree=comparison_tree(comparison, view) if any(run.layers for run in comparison.aligned) else None,
        advice={name: findings for name, findings in advice.items() if findings},
    )


def _deciding_charts(comparison: RunComparison) -> list[RunsChart]:
    """The charts of memory and speed.

    Where no run knows its peak, as on a CPU, or its rate, as in a trace, the next best figure stands in.
    """
    memory = _peak_memory(comparison) or _saved_bytes(comparison)
    return list(filter(None, (memory, _rate(comparison) or _step_time(comparison))))


def _step_charts(comparison: RunComparison) -> list[RunsChart]:
    """The charts of the FLOPs, and of the step time unless that has stood in for the rate."""
    step_time = _step_time(comparison) if _rate(comparison) else None
    return list(filter(None, (step_time, _flops(comparison))))


def _chart(comparison: RunComparison, key: str, aside: str, drawn: Bars) -> RunsChart | None:
    """Returns None where there is nothing to draw, or where the longest bar would only be that of the largest batch."""
    has_several_batches = any(starmap(batches_differ, combinations(comparison.summaries, 2)))
    if not drawn.legend or (has_several_batches and key in OF_ONE_BATCH):
        return None
    bars = [
        RunBar(run.name, run.drawback, ", ".join(_settings(run, comparison.runs)), cell, bar.segments)
        for run, cell, bar in zip(comparison.runs, figure_cells(comparison, key), drawn.bars, strict=True)
    ]
    return RunsChart(_TITLES[key], aside, bars, drawn.legend)


def _settings(run: ComparedRun, runs: list[ComparedRun]) -> Iterator[str]:
    batch = run.per_step["batch_size"]
    if batch and any(other.per_step["batch_size"] != batch for other in runs):
        yield f"batch {amount('batch_size', batch)}"
    if not measures_of(run.timer).ran and any(other.timer != run.timer for other in runs):
        yield "estimate"


def _simple_chart(comparison: RunComparison, key: str, css_class: str, aside: str) -> RunsChart | None:
    """A chart whose bars have one segment each."""
    rows = [(run.name, {css_class: run.per_step[key]}) for run in comparison.runs]
    return _chart(comparison, key, aside, stacked(rows, {css_class: _TITLES[key].lower()}, key))


def _saved_bytes(comparison: RunComparison) -> RunsChart | None:
    return _simple_chart(comparison, "saved_bytes", "saved", "at the end of forward")


def _peak_memory(comparison: RunComparison) -> RunsChart | None:
    memories = [summary.memory for summary in comparison.summaries]
    reach = _CAPACITY_REACH * max(memory.highest_bytes or 0 for memory in memories)
    capacities = [size if (size := memory.capacity_bytes) and size <= reach else 0 for memory in memories]
    rows = [(run.name, _alive_at_peak(memory)) for run, memory in zip(comparison.runs, memories, strict=True)]
    drawn = stacked(rows, _PEAK_KINDS, "bytes", scale=max(capacities))
    chart = _chart(comparison, "highest_bytes", _against_capacity(memories, any(capacities)), drawn)
    for index, capacity in enumerate(capacities):
        if chart and capacity:
            chart.bars[index] = chart.bars[index]._replace(limit=round(100 * capacity / drawn.longest, 2))
    return chart


def _alive_at_peak(memory: Memory) -> Values:
    if memory.at_peak is None or memory.peaks_outside_recording:
        return {_UNEXPLAINED: memory.highest_bytes}
    sizes = {KIND_CLASSES.get(kind, _UNEXPLAINED): size for kind, size in memory.at_peak.bytes.items()}
    return sizes | {_UNEXPLAINED: (memory.highest_bytes or 0) - memory.at_peak.total_bytes}


def _against_capacity(memories: list[Memory], has_line: bool) -> str:
    sizes = {amount("bytes", memory.capacity_bytes) for memory in memories if memory.capacity_bytes}
    if len(sizes) == 1:
        return f"the line is at {sizes.pop()} usable" if has_line else f"of {sizes.pop()} usable"
    return "a line is at what a GPU has usable" if has_line else ""


def _rate(comparison: RunComparison) -> RunsChart | None:
    """The most telling rate that most runs have: of the whole job, of tokens, and without padding."""
    differences = {warning.id for warning in comparison.warnings}
    keys = ["unpadded_tokens_per_s", "tokens_per_s", "samples_per_s"]
    if "number-of-ranks" in differences:
        keys = ["job_tokens_per_s", "job_samples_per_s", *keys]
    if "padding" in differences:
        keys = [key for key in keys if key not in ("job_tokens_per_s", "tokens_per_s")]
    return _simple_chart(comparison, _best_known(comparison.runs, keys), "step", "more is better")


def _step_time(comparison: RunComparison) -> RunsChart | None:
    key = _best_known(comparison.runs, ["step_time_s", "profiled_step_time_s"])
    if key == "step_time_s":
        return _simple_chart(comparison, key, "step", "less is better")
    steps = {
        run.name: parts_of_step(summary) for run, summary in zip(comparison.runs, comparison.summaries, strict=True)
    }
    if all(steps.values()):
        return _chart(comparison, key, "while profiled", of_parts(steps))
    return _simple_chart(comparison, key, "step", "while profiled")


def _flops(comparison: RunComparison) -> RunsChart | None:
    rows = [
        (run.name, {kind: run.per_step[f"{kind}_flops"] for kind in _FLOP_KINDS if run.per_step["total_flops"]})
        for run in comparison.runs
    ]
    return _chart(comparison, "total_flops", "per step", stacked(rows, _FLOP_KINDS, "flops"))


def _best_known(runs: list[ComparedRun], keys: list[str]) -> str:
    """The first of the keys that the most runs have."""
    return max(keys, key=lambda key: sum(bool(run.per_step[key]) for run in runs))
