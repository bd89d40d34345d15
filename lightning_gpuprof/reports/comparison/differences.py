"""The tables of the layers, operators and kernels that differ most from the baseline."""

from collections.abc import Iterable
from typing import NamedTuple

from lightning_gpuprof.analysis.comparison.differences import ComparedLayer, ComparedOperator, FiguresInRun
from lightning_gpuprof.analysis.comparison.mismatches import batches_differ
from lightning_gpuprof.analysis.comparison.ratios import RunComparison
from lightning_gpuprof.reports.cell import Cell
from lightning_gpuprof.reports.comparison.figures import amount, change
from lightning_gpuprof.reports.comparison.layers import (
    FLOPS,
    RANKED_DIGITS,
    SAVED,
    TIMES,
    UNSURE_MEANING,
    USUAL_ROWS,
    LayerMeasure,
    at_table_depth,
    compared_layers,
    labels,
)
from lightning_gpuprof.reports.document import Columns, Table, cells_of
from lightning_gpuprof.reports.run.layers import OWN_MEANING
from lightning_gpuprof.reports.run.operators import plain_name
from lightning_gpuprof.reports.view import OWN, View
from lightning_gpuprof.schema.timers import measures_of

_OPERATOR_ROWS = 8
_NOTABLE_SHARE = 0.02  # of a run's FLOPs or saved bytes
_SHORT_PASSES = ("fwd", "bwd", "recomp.")
_HEADINGS = {
    **{measure: f"{phase}\nFLOPs" for measure, phase in zip(FLOPS, _SHORT_PASSES, strict=True)},
    **{measure: f"{phase}\ntime" for measure, phase in zip(TIMES, _SHORT_PASSES, strict=True)},
    SAVED: "saved for\nbackward",
}


class _LayerDifference(NamedTuple):
    layer: str
    run: str
    cells: dict[LayerMeasure, Cell]


class _OperatorChange(NamedTuple):
    operator: str
    run: str
    before: FiguresInRun
    after: FiguresInRun


def layer_differences(comparison: RunComparison, view: View) -> Table:
    """The table of the layers in which each run differs most from the baseline."""
    fitted = at_table_depth(comparison, view)
    layers, label_of = compared_layers(comparison, fitted), labels(comparison, fitted)
    rankings = ranking_measures(comparison, layers)
    rows_asked_for = view.depth is not None or view.by_type
    rows_each = len(layers) if rows_asked_for else max(2, USUAL_ROWS // max(1, len(rankings)))
    shown: list[_LayerDifference] = []
    differing = 0
    for index, measure in rankings.items():
        ranked = _ranked(layers, index, measure)
        differing += len(ranked)
        for layer in view.first(ranked, default=rows_each):
            run, baseline = layer.runs[index], layer.runs[comparison.baseline_index]
            cells = {column: column.difference(run, baseline) for column in _HEADINGS}
            shown.append(_LayerDifference(label_of[layer.name], comparison.runs[index].name, cells))
    names: Columns[_LayerDifference] = {"type" if view.by_type else "layer": lambda row: row.layer}
    if len(comparison.others) > 1:
        names["run"] = lambda row: row.run
    columns = [column for column in _HEADINGS if any(row.cells[column].value for row in shown)]
    columns.sort(key=lambda column: column not in rankings.values())  # a narrow screen shows only the first
    figures = [[row.cells[column].text for column in columns] for row in shown]
    sentences = (
        _ranking_sentence(comparison, rankings),
        _unequal_batches(comparison, rankings),
        OWN_MEANING if any(row.layer.endswith(OWN) for row in shown) else "",
        UNSURE_MEANING if any(text.endswith("?") for row in figures for text in row) else "",
    )
    grouping = "by type" if view.by_type else f"by layer at depth {fitted.depth}"
    return Table(
        f"Largest differences from the baseline, {grouping}",
        [*names, *(_HEADINGS[column] for column in columns)],
        [[*name, *row] for name, row in zip(cells_of(names, shown), figures, strict=True)],
        text_columns=len(names),
        footer=" ".join(filter(None, sentences)),
        hidden=differing - len(shown),
        hint="The compare command takes --top 0, --depth N and --by type.",
        other_names=list(label_of.values()),
    )


def ranking_measures(comparison: RunComparison, layers: list[ComparedLayer]) -> dict[int, LayerMeasure]:
    """For each run whose layers differ, the measure in which they differ most.

    FLOPs and bytes are exact and times are noisy, so a time ranks only where the others hardly differ.
    """
    rankings = {}
    for index in comparison.others:
        exact = _changed_shares(FLOPS, layers, index) | _changed_shares([SAVED], layers, index)
        is_notable = max(exact.values()) >= _NOTABLE_SHARE
        shares = exact if is_notable else exact | _changed_shares(TIMES, layers, index)
        if any(shares.values()):
            rankings[index] = max(shares, key=shares.__getitem__)
    return rankings


def _changed_shares(measures: list[LayerMeasure], layers: list[ComparedLayer], index: int) -> dict[LayerMeasure, float]:
    """The share by which each measure changed: the sum of the layers' differences, over the larger run's total."""
    changed, own, baseline = dict.fromkeys(measures, 0.0), 0.0, 0.0
    for run in (layer.runs[index] for layer in layers):
        for measure in measures:
            value, difference = run.per_step[measure.keys[0]] or 0, run.difference[measure.keys[0]] or 0
            changed[measure] += abs(difference)
            own, baseline = own + value, baseline + value - difference
    return {measure: size / max(own, baseline) if size else 0 for measure, size in changed.items()}


def _ranked(layers: list[ComparedLayer], index: int, measure: LayerMeasure) -> list[ComparedLayer]:
    def size(layer: ComparedLayer) -> float:
        return float(f"{abs(layer.runs[index].difference[measure.keys[0]] or 0):.{RANKED_DIGITS}g}")

    return sorted(filter(size, layers), key=size, reverse=True)


def _ranking_sentence(comparison: RunComparison, rankings: dict[int, LayerMeasure]) -> str:
    runs_by_measure: dict[str, list[str]] = {}
    for index, measure in rankings.items():
        runs_by_measure.setdefault(measure.name, []).append(comparison.runs[index].name)
    listed = [f"{measure} ({', '.join(runs)})" for measure, runs in runs_by_measure.items()]
    return f"Ranked by the size of the difference in {'; '.join(listed if len(listed) > 1 else runs_by_measure)}."


def _unequal_batches(comparison: RunComparison, indices: Iterable[int]) -> str:
    unequal = [index for index in indices if batches_differ(comparison.summaries[index], comparison.baseline_summary)]
    names = ", ".join(comparison.runs[index].name for index in unequal)
    return names and f"The differences include that of the batch in: {names}."


def operator_differences(comparison: RunComparison, view: View) -> list[Table]:
    """A table of operators and one of kernels, for the runs whose times are of the baseline's kind.

    A predicted kernel has no namesake among real ones, so it would seem to be new, and they to be gone.
    """
    kinds = [(measures.ran, measures.on_host) for measures in (measures_of(run.timer) for run in comparison.runs)]
    alike = [index for index in comparison.others if kinds[index] == kinds[comparison.baseline_index]]
    return [
        _change_table("operator", comparison.operators, comparison, alike, view),
        _change_table("kernel", comparison.kernels, comparison, alike, view),
    ]


def _change_table(
    what: str, operators: list[ComparedOperator], comparison: RunComparison, others: list[int], view: View
) -> Table:
    shown: list[_OperatorChange] = []
    changed = 0
    for index in others:
        run_name = comparison.runs[index].name
        changes = [
            _OperatorChange(row.name, run_name, before=row.runs[comparison.baseline_index], after=row.runs[index])
            for row in operators
        ]
        ranked = sorted(filter(_time_change, changes), key=_time_change, reverse=True)
        changed += len(ranked)
        shown += view.first(ranked, default=max(2, _OPERATOR_ROWS // len(others)))
    names: Columns[_OperatorChange] = {what: lambda row: plain_name(row.operator)}
    if len(comparison.others) > 1:
        names["run"] = lambda row: row.run
    figures: Columns[_OperatorChange] = {
        "change": lambda row: change("time_s", row.after.difference["time_s"]),
        "baseline\ntime": lambda row: amount("time_s", row.before.per_step["time_s"]),
        "time": lambda row: amount("time_s", row.after.per_step["time_s"]),
    }
    if any(row.after.difference["kernels"] for row in shown):
        figures["change in\nkernels"] = lambda row: change("kernels", row.after.difference["kernels"])
    columns = names | figures
    return Table(
        f"The {what}s whose time changed most, per step",
        list(columns),
        cells_of(columns, shown),
        text_columns=len(names),
        footer=_unequal_batches(comparison, others),
        hidden=changed - len(shown),
        keep_start=True,
    )


def _time_change(row: _OperatorChange) -> float:
    return abs(row.after.difference["time_s"] or 0)
