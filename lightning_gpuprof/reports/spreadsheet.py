"""CSV: plain numbers in base units, per step. An empty cell is unknown."""

import csv
import io
from collections.abc import Iterable, Sequence
from functools import partial

from lightning_gpuprof.analysis.side_by_side.ratios import KEYS, LAYER_KEYS, SideBySide
from lightning_gpuprof.analysis.totals.rollup import per_step
from lightning_gpuprof.reports.view import View, label
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import Summary

_SIZES = ("saved_bytes", "trainable_params", "param_bytes", "grad_bytes", "optimizer_bytes")


def to_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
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
    each = partial(per_step, steps=len(summary.steps))
    fields = ("flops", "time_s", "flops_per_s", "peak_share", "kernels")
    header = ["name", "type", "calls", *(f"{phase}_{field}" for phase in PASSES for field in fields), "other_time_s"]
    rows = []
    for row in view.rows(summary.layers):
        cells: list[object] = [label(row), row.type, each(row.calls)]
        for cost in (row.forward, row.backward, row.recompute):
            cells += [each(cost.flops), each(cost.time_s), cost.flops_per_s, cost.peak_share, each(cost.kernels)]
        rows.append([*cells, each(row.other.time_s), *(getattr(row, size) for size in _SIZES), summary.timer])
    return to_csv([*header, *_SIZES, "timer"], rows)


def comparison_csv(runs: SideBySide, view: View) -> str:
    """A row for each run, or, where the view asks for layers, for each layer in each run."""
    if view.depth is None and not view.by_type:
        header = ["name", *KEYS, *(f"{key}_ratio" for key in KEYS), "within_spread", "lower_bounds", "timer"]
        rows = [
            [
                it.name,
                *it.per_step.values(),
                *it.ratio.values(),
                " ".join(it.within_spread),
                " ".join(it.lower_bounds),
                it.timer,
            ]
            for it in runs.runs
        ]
    else:
        header = ["layer", "type", "run", *LAYER_KEYS, *(f"{key}_difference" for key in LAYER_KEYS)]
        rows = [
            [layer.name or "(root)", layer.type, run.name, *it.per_step.values(), *it.difference.values()]
            for layer in runs.layers(view.rows)
            for run, it in zip(runs.runs, layer.runs, strict=True)
        ]
    return to_csv(header, rows)
