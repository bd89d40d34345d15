"""Reports as CSV. They have plain numbers in base units, for one step, and an empty cell is unknown."""

import csv
import io
from collections.abc import Iterable, Sequence

from lightning_gpuprof.analysis.comparison.differences import LAYER_KEYS
from lightning_gpuprof.analysis.comparison.mismatches import short_run
from lightning_gpuprof.analysis.comparison.ratios import ComparedRun, RunComparison
from lightning_gpuprof.analysis.totals.rollup import label
from lightning_gpuprof.reports.cell import PerStep
from lightning_gpuprof.reports.comparison.figures import DECIDING_KEYS
from lightning_gpuprof.reports.comparison.layers import compared_layers
from lightning_gpuprof.reports.run.layers import fused_rows, layer_columns
from lightning_gpuprof.reports.text.cells import printable
from lightning_gpuprof.reports.view import View, shapes
from lightning_gpuprof.schema.plan import Plan
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import LAYER_SIZES, Summary
from lightning_gpuprof.schema.trial import TriedChange

_LAYER_HEADER = (
    *("name", "type", "calls"),
    *(f"{phase}_{key}" for phase in PASSES for key in ("flops", "time_s", "flops_per_s", "peak_share", "kernels")),
    "other_time_s",
    *(size.key for size in LAYER_SIZES),
    *("timer", "dtype", "input_shapes"),
    *(f"{phase}_{key}" for key in ("executed_flops", "bound") for phase in PASSES),
    *("share", "forward_net_bytes", "backward_net_bytes", "lower_bounds"),
)


def run_csv(summary: Summary, view: View) -> str:
    """A row for each layer."""
    columns, per_step = layer_columns(summary, fused_rows(summary, view)), PerStep(summary)
    rows = []
    for row in view.rows(summary.layers):
        cells = {key: column.read(row) for key, column in columns.items()}
        values: dict[str, object] = {key: cell.value for key, cell in cells.items()}
        values |= {"name": label(row.name), "type": row.type, "timer": summary.timer}
        values |= {"calls": per_step.value(row.calls), "other_time_s": per_step.value(row.other.time_s)}
        values |= {"dtype": row.dtype, "input_shapes": shapes(row)}
        values["lower_bounds"] = " ".join(key for key, cell in cells.items() if cell.is_lower_bound)
        rows.append([values[key] for key in _LAYER_HEADER])
    return _to_csv(_LAYER_HEADER, rows)


def comparison_csv(comparison: RunComparison, view: View) -> str:
    """A row for each run, or, where the view asks for layers, for each layer in each run."""
    if view.depth is None and not view.by_type:
        return _runs_csv(comparison)
    header = ["layer", "type", "run", *LAYER_KEYS, *(f"{key}_difference" for key in LAYER_KEYS), "lower_bounds"]
    rows = []
    for layer in compared_layers(comparison, view):
        for run, figures in zip(comparison.runs, layer.runs, strict=True):
            numbers = [*figures.per_step.values(), *figures.difference.values()]
            rows.append([label(layer.name), layer.type, run.name, *numbers, " ".join(figures.lower_bounds)])
    return _with_trials(comparison, header, rows, name_key="run")


def _runs_csv(comparison: RunComparison) -> str:
    rows = [_run_cells(run, comparison.baseline) for run in comparison.runs]
    return _with_trials(comparison, list(rows[0]), [list(row.values()) for row in rows], name_key="name")


def _run_cells(run: ComparedRun, baseline: ComparedRun) -> dict[str, object]:
    """What decides between runs comes first, as in the other reports."""
    cells: dict[str, object] = {"name": run.name, "fits": run.fits}
    cells |= {key: run.per_step[key] for key in DECIDING_KEYS}
    cells |= {f"loss_{key}": run.loss and getattr(run.loss, key) for key in ("first", "last", "finite")}
    cells |= run.per_step
    cells |= {"baseline": baseline.name} | {f"{key}_ratio": ratio for key, ratio in run.ratio.items()}
    cells |= {mark: " ".join(getattr(run, mark)) for mark in ("within_spread", "lower_bounds", "unequal_batch")}
    return cells | {"timer": run.timer}


def _with_trials(comparison: RunComparison, header: list[str], rows: Sequence[Sequence[object]], name_key: str) -> str:
    """Trials of methods add a row for each that failed, and columns for its reason and for the trials' caveat."""
    if comparison.trials is None:
        return _to_csv(header, rows)
    caveat = short_run(comparison.trials).message
    failed = [
        [*(failure.name if key == name_key else None for key in header), failure.reason, caveat]
        for failure in comparison.failed
    ]
    return _to_csv([*header, "failure", "warning"], [*([*row, None, caveat] for row in rows), *failed])


def plans_csv(plans: list[Plan]) -> str:
    """A row for each plan."""
    keys = [key for key in Plan.__struct_fields__ if key != "step_time_range_s"]
    rows = [
        [number, *(getattr(plan, key) for key in keys), *(plan.step_time_range_s or (None, None))]
        for number, plan in enumerate(plans, start=1)
    ]
    return _to_csv(["number", *keys, "fast_link_step_time_s", "slow_link_step_time_s"], rows)


def tuning_csv(changes: list[TriedChange]) -> str:
    """A row for each change that was tried."""
    keys = TriedChange.__struct_fields__
    return _to_csv(keys, [[getattr(change, key) for key in keys] for change in changes])


def _to_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    for row in (header, *rows):
        writer.writerow([_as_text(cell) if isinstance(cell, str) else cell for cell in row])
    return output.getvalue()


def _as_text(cell: str) -> str:
    """A leading quote keeps a spreadsheet from running a name as a formula."""
    cell = printable(cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
