"""CSV: plain numbers in base units, per step. An empty cell is unknown."""

import csv
import io
from collections.abc import Iterable, Sequence

from lightning_gpuprof.analysis.side_by_side.ratios import KEYS, LAYER_KEYS, SideBySide
from lightning_gpuprof.analysis.totals.rollup import per_step
from lightning_gpuprof.reports.view import View, label, shapes
from lightning_gpuprof.schema.layer_sizes import LAYER_SIZES
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import LayerRow, Summary


def _to_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    for row in (header, *rows):
        writer.writerow([_as_text(cell) if isinstance(cell, str) else cell for cell in row])
    return output.getvalue()


def _as_text(cell: str) -> str:
    """A leading quote keeps a spreadsheet from running a name as a formula."""
    cell = cell.replace("\r", "\\r").replace("\0", "\\0")
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith("\t") else cell


def run_csv(summary: Summary, view: View) -> str:
    """A row for each layer."""
    rows = [_layer_cells(row, summary) for row in view.rows(summary.layers)]
    return _to_csv(list(rows[0]) if rows else ["name"], [list(row.values()) for row in rows])


def _layer_cells(row: LayerRow, summary: Summary) -> dict[str, object]:
    steps = len(summary.steps)
    cells: dict[str, object] = {"name": label(row.name), "type": row.type, "calls": per_step(row.calls, steps)}
    for phase in PASSES:
        cost = getattr(row, phase)
        cells[f"{phase}_flops"] = per_step(cost.flops, steps)
        cells[f"{phase}_time_s"] = per_step(cost.time_s, steps)
        cells[f"{phase}_flops_per_s"] = cost.flops_per_s
        cells[f"{phase}_peak_share"] = cost.peak_share
        cells[f"{phase}_kernels"] = per_step(cost.kernels, steps)
    cells["other_time_s"] = per_step(row.other.time_s, steps)
    cells |= {size.key: getattr(row, size.key) for size in LAYER_SIZES}
    cells |= {"timer": summary.timer, "dtype": row.dtype, "input_shapes": shapes(row)}
    cells |= {f"{phase}_executed_flops": per_step(getattr(row, phase).executed_flops, steps) for phase in PASSES}
    cells |= {f"{phase}_bound": getattr(row, phase).bound for phase in PASSES}
    return cells


def comparison_csv(comparison: SideBySide, view: View) -> str:
    """A row for each run, or, where the view asks for layers, for each layer in each run."""
    if view.depth is None and not view.by_type:
        return _runs_csv(comparison)
    header = ["layer", "type", "run", *LAYER_KEYS, *(f"{key}_difference" for key in LAYER_KEYS)]
    rows = [
        [label(layer.name), layer.type, run.name, *figures.per_step.values(), *figures.difference.values()]
        for layer in comparison.layers(view.rows)
        for run, figures in zip(comparison.runs, layer.runs, strict=True)
    ]
    return _to_csv(header, rows)


def _runs_csv(comparison: SideBySide) -> str:
    header = ["name", *KEYS, *(f"{key}_ratio" for key in KEYS), "within_spread", "lower_bounds", "timer", "fits"]
    header += ["loss_first", "loss_last", "loss_finite"]
    rows = []
    for run in comparison.runs:
        marks = [" ".join(run.within_spread), " ".join(run.lower_bounds)]
        loss = [run.loss.first, run.loss.last, run.loss.finite] if run.loss else [None] * 3
        rows.append([run.name, *run.per_step.values(), *run.ratio.values(), *marks, run.timer, run.fits, *loss])
    return _to_csv(header, rows)
