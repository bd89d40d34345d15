"""The tables of the layers, operators and kernels that differ most from the baseline."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_gpuprof.analysis.side_by_side.operators import ComparedOperator, Figures, InRun
from lightning_gpuprof.analysis.side_by_side.ratios import ComparedLayer, SideBySide
from lightning_gpuprof.reports.document import Columns, Table, cells_of
from lightning_gpuprof.reports.run.operators import plain_name
from lightning_gpuprof.reports.side_by_side.figures import amount, change
from lightning_gpuprof.reports.view import View, label
from lightning_gpuprof.schema.records import PASSES

_ROWS = 12
_OPERATOR_ROWS = 8
_HEADINGS = {
    "forward_flops": "fwd\nFLOPs",
    "backward_flops": "bwd\nFLOPs",
    "recompute_flops": "recomp.\nFLOPs",
    "forward_time_s": "fwd\ntime",
    "backward_time_s": "bwd\ntime",
    "saved_bytes": "saved for\nbackward",
}


class _Difference(NamedTuple):
    layer: str
    run: str
    figures: Figures


class _Change(NamedTuple):
    operator: str
    run: str
    before: InRun
    after: InRun


def layer_differences(comparison: SideBySide, view: View) -> Table:
    fitted = view.with_depth(max(comparison.aligned, key=len), _ROWS)
    layers = comparison.layers(fitted.rows)
    others = comparison.others
    rows_asked_for = view.depth is not None or view.by_type
    rows_each = len(layers) if rows_asked_for else max(2, _ROWS // len(others))
    shown: list[_Difference] = []
    differing = 0
    for index in others:
        run = comparison.runs[index]
        ranked = _ranked(layers, comparison, index)
        differing += len(ranked)
        for layer in view.first(ranked, default=rows_each):
            shown.append(_Difference(label(layer.name), run.name, layer.runs[index].difference))
    names: Columns[_Difference] = {"type" if view.by_type else "layer": lambda row: row.layer}
    if len(others) > 1:
        names["run"] = lambda row: row.run
    keys = [key for key in _HEADINGS if any(row.figures[key] for row in shown)]
    grouping = "by type" if view.by_type else f"by layer at depth {fitted.depth}"
    return Table(
        f"Largest differences from the baseline, {grouping}",
        [*names, *(_HEADINGS[key] for key in keys)],
        [
            [*cells, *(change(key, row.figures[key]) for key in keys)]
            for row, cells in zip(shown, cells_of(names, shown), strict=True)
        ],
        text_columns=len(names),
        hidden=differing - len(shown),
        hint="The compare command takes --top 0, --depth N and --by type.",
        other_names=[layer.name for layer in layers],
    )


def _ranked(layers: list[ComparedLayer], comparison: SideBySide, index: int) -> list[ComparedLayer]:
    """The layers in which run `index` differs. Counts and bytes are exact, so they rank; noisy times break ties."""
    baseline, run = comparison.baseline, comparison.runs[index]

    def share(layer: ComparedLayer, keys: Sequence[str]) -> float:
        whole = max(sum(either.per_step[key] or 0 for key in keys) for either in (baseline, run))
        return sum(abs(layer.runs[index].difference[key] or 0) for key in keys) / whole if whole else 0

    def weight(layer: ComparedLayer) -> tuple[float, float]:
        exact = share(layer, [f"{phase}_flops" for phase in PASSES]) + share(layer, ["saved_bytes"])
        return exact, share(layer, ["forward_time_s", "backward_time_s"])

    return sorted((layer for layer in layers if any(weight(layer))), key=weight, reverse=True)


def operator_differences(comparison: SideBySide, view: View) -> list[Table]:
    """A table of operators and one of kernels."""
    return [
        _changes("operator", comparison.operators, comparison, view),
        _changes("kernel", comparison.kernels, comparison, view),
    ]


def _changes(what: str, operators: list[ComparedOperator], comparison: SideBySide, view: View) -> Table:
    others = comparison.others
    shown: list[_Change] = []
    changed = 0
    for index in others:
        run_name = comparison.runs[index].name
        changes = [
            _Change(row.name, run_name, before=row.runs[comparison.baseline_index], after=row.runs[index])
            for row in operators
        ]
        ranked = sorted(filter(_size, changes), key=_size, reverse=True)
        changed += len(ranked)
        shown += view.first(ranked, default=max(2, _OPERATOR_ROWS // len(others)))
    names: Columns[_Change] = {what: lambda row: plain_name(row.operator)}
    if len(others) > 1:
        names["run"] = lambda row: row.run
    figures: Columns[_Change] = {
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
        hidden=changed - len(shown),
        keep_start=True,
    )


def _size(row: _Change) -> float:
    return abs(row.after.difference["time_s"] or 0)
