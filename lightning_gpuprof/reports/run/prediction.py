"""What only the report of a prediction has: whether it fits, its errors, and what bounds its time."""

from lightning_gpuprof.analysis.totals.rollup import by_type
from lightning_gpuprof.reports.document import Columns, Table, cells_of, more_rows
from lightning_gpuprof.reports.run.per_step import PerStep
from lightning_gpuprof.reports.view import View, pass_time
from lightning_gpuprof.schema.prediction import MEAN_ERRORS
from lightning_gpuprof.schema.summary import LayerRow, Summary
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.units import UNKNOWN, percent, scaled

_ROWS = 6


def marked(kind: str) -> str:
    """``predicted, mean error 10%``."""
    return f"predicted, mean error {percent(MEAN_ERRORS[kind])}"


def errors() -> str:
    listed = ", ".join(f"{kind} {percent(error)}" for kind, error in MEAN_ERRORS.items())
    return f"Mean errors against real GPUs: {listed}."


def verdict(summary: Summary) -> str | None:
    """Whether a predicted step fits its GPU."""
    if summary.memory.fits is None or not measures_of(summary.timer).predicts:
        return None
    return "yes" if summary.memory.fits else "no"


def room(summary: Summary) -> str:
    memory = summary.memory
    return f"{scaled(memory.reserved_bytes, 'B')} reserved of {scaled(memory.capacity_bytes, 'B')} usable"


def bounds(summary: Summary, view: View) -> Table | None:
    if not measures_of(summary.timer).predicts:
        return None
    per_step = PerStep(summary)
    ranked = sorted(filter(pass_time, by_type(summary.layers)), key=pass_time, reverse=True)
    shown = view.first(ranked, default=_ROWS)
    columns: Columns[LayerRow] = {
        "type": lambda row: row.name,
        "fwd\ntime": lambda row: per_step.time(row.forward),
        "fwd\nbound": lambda row: row.forward.bound or UNKNOWN,
        "bwd\ntime": lambda row: per_step.time(row.backward),
        "bwd\nbound": lambda row: row.backward.bound or UNKNOWN,
    }
    footer = more_rows(len(ranked) - len(shown))
    return Table("What bounds the predicted time, by type", list(columns), cells_of(columns, shown), footer=footer)
