"""A real run beside its prediction: the layers that are slower than they need be."""

from itertools import product
from typing import NamedTuple

from lightning_gpuprof.analysis.comparison.mismatches import is_like_for_like
from lightning_gpuprof.analysis.comparison.ratios import RunComparison
from lightning_gpuprof.reports.comparison.layer_cells import compared_layers, in_blocks, labels
from lightning_gpuprof.reports.document import Columns, Table, cells_of
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.schema.prediction import kernel_time_error
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.units import percent, seconds, times

_SHORTFALL_ROWS = 12


class _Shortfall(NamedTuple):
    layer: str
    phase: str
    measured_s: float
    predicted_s: float


def shortfalls(comparison: RunComparison, view: View) -> list[Table]:
    """One table for each run on a GPU whose baseline is a prediction of the same step, or the other way round."""
    kinds = [(measures_of(summary.timer), summary.device.gpu) for summary in comparison.summaries]
    predictions = [index for index, (measures, _) in enumerate(kinds) if measures.predicts]
    real = [index for index, (measures, gpu) in enumerate(kinds) if gpu and measures.ran and not measures.on_host]
    pairs = [
        (measured, predicted)
        for measured, predicted in product(real, predictions)
        if comparison.baseline_index in (measured, predicted)
        and is_like_for_like(comparison.summaries[measured], comparison.summaries[predicted])
    ]
    return [_shortfall_table(comparison, pair, in_blocks(comparison, view)) for pair in pairs]


def _shortfall_table(comparison: RunComparison, pair: tuple[int, int], view: View) -> Table:
    tolerance = 2 * kernel_time_error(comparison.runs[pair[1]].device)
    label_of = labels(comparison, view)
    slow = []
    for layer in compared_layers(comparison, view):
        for phase in PASSES:
            measured_s, predicted_s = (layer.runs[index].per_step[f"{phase}_time_s"] for index in pair)
            if measured_s and predicted_s and measured_s > predicted_s * (1 + tolerance):
                slow.append(_Shortfall(label_of[layer.name], phase, measured_s, predicted_s))
    slow.sort(key=lambda row: row.predicted_s - row.measured_s)
    title = "Layers of {} that are slower than {} predicts".format(*(comparison.runs[index].name for index in pair))
    margin = f"more than {percent(tolerance)} slower, twice the mean error to expect of a kernel on this GPU"
    if not slow:
        return Table(title, ["layer"], [["none"]], footer=f"No layer is {margin}.")
    shown = view.first(slow, default=_SHORTFALL_ROWS)
    columns: Columns[_Shortfall] = {
        "layer": lambda row: row.layer,
        "pass": lambda row: row.phase,
        "measured": lambda row: seconds(row.measured_s),
        "predicted": lambda row: seconds(row.predicted_s),
        "ratio": lambda row: times(row.measured_s / row.predicted_s),
        "excess": lambda row: seconds(row.measured_s - row.predicted_s),
    }
    footer = f"Those that are {margin}."
    return Table(
        title, list(columns), cells_of(columns, shown), text_columns=2, footer=footer, hidden=len(slow) - len(shown)
    )
