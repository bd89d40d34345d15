"""What only the report of a prediction has: whether it fits, its errors, and what bounds its time."""

from lightning_gpuprof.analysis.totals.rollup import by_type, pass_time
from lightning_gpuprof.reports.document import Columns, Table, cells_of
from lightning_gpuprof.reports.run.layers import as_text, layer_columns
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.schema.prediction import (
    PEAK_MEMORY_ERROR,
    RESERVED_MEMORY_ERROR,
    kernel_time_error,
    step_time_error,
)
from lightning_gpuprof.schema.summary import LayerRow, Summary
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.units import gibibytes, percent, scaled, seconds

_ROWS = 6
FITS_MARK = f"predicted, mean error {percent(RESERVED_MEMORY_ERROR)}"


def step_time_mark(device: str | None, gpus: int = 1, nodes: int = 1) -> str:
    """The words that mark a step time as predicted, with the error to expect."""
    return f"predicted, mean error {step_time_error(device, gpus, nodes).text}"


def step_time_words(summary: Summary) -> str:
    """What follows the step time: its range where a link is a guess, and its error."""
    mark = step_time_mark(summary.device.name, *size_of_job(summary))
    if summary.step_time_range_s is None or len(set(summary.step_time_range_s)) == 1:
        return f" ({mark})"
    fastest, slowest = map(seconds, summary.step_time_range_s)
    spread = f"{fastest} to {slowest} on fast to slow ones" if fastest != slowest else "the same on slow ones"
    return f" on the usual links, {spread} ({mark})"


def size_of_job(summary: Summary) -> tuple[int, int]:
    """The job's numbers of GPUs and of nodes."""
    return summary.job.world_size, summary.job.nodes or 1


def errors(device: str | None, gpus: int = 1, nodes: int = 1) -> str:
    """A sentence with the mean errors that a prediction for this GPU and job has."""
    step = step_time_error(device, gpus, nodes)
    return (
        f"Mean errors to expect on the {device}: step time {step.text} ({step.basis}), "
        f"kernel time {percent(kernel_time_error(device))}, peak memory {percent(PEAK_MEMORY_ERROR)}, "
        f"reserved memory {percent(RESERVED_MEMORY_ERROR)}."
    )


def verdict(summary: Summary) -> str | None:
    """Whether a predicted step fits its GPU, as "yes" or "no". None for any other run."""
    if summary.memory.fits is None or not measures_of(summary.timer).predicts:
        return None
    return "yes" if summary.memory.fits else "no"


def room(summary: Summary) -> str:
    """The reserved memory beside the GPU's capacity, in words."""
    memory = summary.memory
    capacity = f"{scaled(memory.capacity_bytes, 'B')} ({gibibytes(memory.capacity_bytes)})"
    return f"{scaled(memory.reserved_bytes, 'B')} reserved of {capacity} usable"


def bound_table(summary: Summary, view: View) -> Table | None:
    """The table of what bounds the predicted time of each type of layer."""
    if not measures_of(summary.timer).predicts:
        return None
    ranked = sorted(filter(pass_time, by_type(summary.layers)), key=pass_time, reverse=True)
    shown = view.first(ranked, default=_ROWS)
    figures = layer_columns(summary, fused=set())
    columns: Columns[LayerRow] = {"type": lambda row: row.name}
    columns |= as_text(figures[f"{phase}_{key}"] for phase in ("forward", "backward") for key in ("time_s", "bound"))
    hidden = len(ranked) - len(shown)
    return Table("What bounds the predicted time, by type", list(columns), cells_of(columns, shown), hidden=hidden)
