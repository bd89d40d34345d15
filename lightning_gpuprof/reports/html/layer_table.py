"""The data behind a page's table of layers, which ``templates/layer_table.js`` sorts, searches and folds.

A row is ``[parent's index or -1, last part of its name, type, dtype and input shapes, cells, differences]``. With no
name, it is its parent's own cost. Cells repeat, so a row has only their indices in one list of ``[text, value]``.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from lightning_gpuprof.analysis.comparison.differences import ComparedLayer
from lightning_gpuprof.analysis.comparison.ratios import RunComparison
from lightning_gpuprof.analysis.totals import rollup
from lightning_gpuprof.analysis.totals.rollup import FusedRows, label, pass_time
from lightning_gpuprof.reports.cell import BYTES, SECONDS, Cell
from lightning_gpuprof.reports.comparison.layers import (
    MEASURES,
    RANKED_DIGITS,
    UNSURE_MEANING,
    at_table_depth,
    compared_layers,
)
from lightning_gpuprof.reports.run.layers import (
    FUSED_MEANING,
    OWN_MEANING,
    LayerColumn,
    fused_rows,
    fused_subtrees,
    layer_columns,
)
from lightning_gpuprof.reports.view import OWN, View, dtype_and_shapes
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import LAYER_SIZES, LayerRow, Summary

_NO_PARENT = -1
_RUN_DIGITS = 6  # of the values that sort
_SHARE_MEANING = "A share is of all passes together, without the optimizer."
_VIEWS = {
    "tree": f"A row includes all that is below it. {OWN_MEANING}",
    "blocks": f"The rows of the charts and tables by layer, each with all that is below it. {OWN_MEANING}",
    "flat": f"No row includes another. {OWN_MEANING}",
    "types": "A row adds up the modules of one class, without their children.",
}


class _ColumnHeading(NamedTuple):
    tab: str
    group: str
    label: str
    unit: str
    bar: str = ""  # the CSS class of a bar under the value
    differences: bool = False
    verdicts: bool = False  # whether less is better; not so for noisy times, nor for another batch


class _TreeRow(NamedTuple):
    name: str
    type: str | None
    cells: list[Cell]
    differences: Sequence[Cell] = ()  # from the baseline, one for each cell
    inputs: str = ""


class _TreeRows(NamedTuple):
    """The rows that the table's views need: each module with all below it, parents' own costs, and each type."""

    subtrees: list[_TreeRow]
    own: list[_TreeRow]
    types: list[_TreeRow]


def run_tree(summary: Summary, view: View) -> dict[str, Any]:
    """The data of one run's table. The tree opens as far as the view's depth."""
    layers, own_fused = summary.layers, fused_rows(summary, View())
    columns = layer_columns(summary, own_fused)
    headings = {
        column.key: heading
        for column, heading in _run_headings(summary, columns)
        if _has_value(map(column.read, layers))
    }

    def written(rows: list[LayerRow], fused: FusedRows) -> list[_TreeRow]:
        shown = list(map(layer_columns(summary, fused).__getitem__, headings))
        return [
            _TreeRow(row.name, row.type, [column.read(row) for column in shown], inputs=dtype_and_shapes(row))
            for row in rows
        ]

    subtrees = rollup.subtrees(layers)
    parents = {row.name.rpartition(".")[0] for row in subtrees}
    rows = _TreeRows(
        subtrees=written(subtrees, fused_subtrees(summary)),
        own=written([row for row in layers if row.name in parents], own_fused),
        types=written(rollup.by_type(layers), fused_rows(summary, View(by_type=True))),
    )
    marks = [_SHARE_MEANING, FUSED_MEANING] if own_fused else [_SHARE_MEANING]
    return _tree(headings.values(), rows, view, _RUN_DIGITS, marks)


def _run_headings(summary: Summary, columns: dict[str, LayerColumn]) -> Iterator[tuple[LayerColumn, _ColumnHeading]]:
    def headed(key: str, tab: str, bar: str = "") -> tuple[LayerColumn, _ColumnHeading]:
        column = columns[key]
        return column, _ColumnHeading(tab, column.group.capitalize(), column.label, column.unit, bar)

    is_timed = any(map(pass_time, summary.layers))
    yield headed("share", "Compute", bar="share")
    for phase in PASSES:
        yield headed(f"{phase}_time_s", "Compute", bar=phase)
        yield headed(f"{phase}_flops", "Compute", bar="" if is_timed else phase)
        if phase != "recompute":
            yield headed(f"{phase}_flops_per_s", "Compute")
            yield headed(f"{phase}_bound", "Compute")
    for size in LAYER_SIZES:
        yield headed(size.key, "Memory", bar=size.key.removesuffix("_bytes") if size.unit == BYTES else "")
    for phase in ("forward", "backward"):
        yield headed(f"{phase}_net_bytes", "Memory")


def comparison_tree(comparison: RunComparison, view: View) -> dict[str, Any]:
    """The data of a comparison's table, with a tab for each measure and a column for each run."""
    own = comparison.layers()
    figures = [run.per_step for layer in own for run in layer.runs]
    measures = [measure for measure in MEASURES if any(row[key] for row in figures for key in measure.keys)]
    headings = [
        _ColumnHeading(
            measure.tab,
            "",
            f"{run.name} ({run.drawback})" if run.drawback else run.name,
            measure.unit,
            measure.bar,
            differences=index in comparison.others,
            verdicts=not (measure.unit == SECONDS or run.drawback or measure.keys[0] in run.unequal_batch),
        )
        for measure in measures
        for index, run in enumerate(comparison.runs)
    ]

    def written(layer: ComparedLayer) -> _TreeRow:
        baseline = layer.runs[comparison.baseline_index]
        cells = [measure.value(run) for measure in measures for run in layer.runs]
        differences = [measure.difference(run, baseline) for measure in measures for run in layer.runs]
        return _TreeRow(layer.name, layer.type, cells, differences)

    rows = _TreeRows(
        subtrees=list(map(written, comparison.layers(rollup.subtrees, fused_subtrees))),
        own=list(map(written, own)),
        types=list(map(written, compared_layers(comparison, View(by_type=True)))),
    )
    meanings = {
        FUSED_MEANING: any(run.fused for run in comparison.aligned),
        UNSURE_MEANING: any(run.lower_bounds for layer in own for run in layer.runs),
    }
    marks = [meaning for meaning, is_used in meanings.items() if is_used]
    return _tree(headings, rows, at_table_depth(comparison, view), RANKED_DIGITS, marks)


def _tree(
    headings: Iterable[_ColumnHeading], rows: _TreeRows, view: View, digits: int, marks: list[str]
) -> dict[str, Any]:
    """Packs the rows as the module's docstring says. Values keep `digits` significant digits, as they only sort."""
    index_of: dict[tuple[str, float | str | None], int] = {}

    @functools.cache
    def index(cell: Cell) -> int:
        return index_of.setdefault((cell.text, _rounded(cell, digits)), len(index_of))

    def packed(row: _TreeRow, parent: int, last_part: str | None) -> list[object]:
        return [parent, last_part, row.type, row.inputs, list(map(index, row.cells)), list(map(index, row.differences))]

    return {
        "columns": [heading._asdict() for heading in headings],
        "layers": [packed(*placed) for placed in _nested(rows)],
        "types": [
            packed(row._replace(type=None), _NO_PARENT, label(row.name)) for row in rows.types if _has_value(row.cells)
        ],
        "cells": list(index_of),
        "depth": view.depth,
        "view": "types" if view.by_type else "tree",
        "own": OWN,
        "meanings": _VIEWS,
        "marks": " ".join(marks),
    }


def _nested(rows: _TreeRows) -> Iterator[tuple[_TreeRow, int, str | None]]:
    """Each module with all that is below it, and then the own cost of those that have children.

    With each row come its parent's index and the last part of its name.
    """
    index_of: dict[str, int] = {}
    parents = set()
    for index, row in enumerate(row for row in rows.subtrees if row.name):
        is_module = row.type is not None  # the dots in any other row's name are only text
        parent, _, last_part = row.name.rpartition(".") if is_module else ("", "", row.name)
        parents.add(parent)
        index_of[row.name] = index
        yield row, index_of.get(parent, _NO_PARENT), last_part
    for row in rows.own:
        if not _has_value(row.cells):
            continue
        if not row.name:
            yield row, _NO_PARENT, label(row.name)
        elif row.name in parents:
            yield row, index_of[row.name], None


def _rounded(cell: Cell, digits: int) -> float | str | None:
    if not cell.size:
        return cell.value
    rounded = float(f"{cell.size:.{digits}g}")
    return int(rounded) if rounded.is_integer() else rounded


def _has_value(cells: Iterable[Cell]) -> bool:
    return any(cell.value or cell.is_lower_bound for cell in cells)
