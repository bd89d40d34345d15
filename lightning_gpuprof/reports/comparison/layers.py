"""Each layer's cells in each run, and two tables that set one run's layers against another's.

One shows what compilation gained, and the other where a real run falls short of its prediction.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import product
from typing import NamedTuple

from lightning_gpuprof.analysis.comparison.differences import ComparedLayer, LayerInRun
from lightning_gpuprof.analysis.comparison.mismatches import is_like_for_like
from lightning_gpuprof.analysis.comparison.ratios import RunComparison
from lightning_gpuprof.analysis.totals.rollup import pass_time, shared_times
from lightning_gpuprof.reports.cell import BYTES, COUNT, SECONDS, Cell
from lightning_gpuprof.reports.comparison.figures import amount, change
from lightning_gpuprof.reports.document import Columns, Table, cells_of
from lightning_gpuprof.reports.run.layers import fused_rows
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.schema.prediction import kernel_time_error
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import Summary
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.units import percent, seconds, times

USUAL_ROWS = 12  # about so many rows, where no depth was asked for
RANKED_DIGITS = 3  # differences that are written alike rank alike, and so keep the model's order
UNSURE_MEANING = "? marks a difference between figures of which one is a lower bound."

_ROWS = 12
_FUSED_GAIN_MEANING = (
    "A fused kernel is not split, so it counts whole for each layer that it serves, and gives a range."
)


class LayerMeasure(NamedTuple):
    """A figure of a layer that a comparison shows, which may be the sum of several keys."""

    name: str
    keys: tuple[str, ...]
    unit: str
    bar: str  # the CSS class of its colour

    @property
    def tab(self) -> str:
        """Its name on a tab of the page's table."""
        return self.name[0].upper() + self.name[1:]

    def value(self, run: LayerInRun) -> Cell:
        """Its cell in one run."""
        mark = "+" if run.lower_bounds and self._is_lower_bound(run) else ""
        return _summed(amount, self.keys[0], mark, *map(run.per_step.__getitem__, self.keys))

    def difference(self, run: LayerInRun, baseline: LayerInRun) -> Cell:
        """The cell of its difference from the baseline."""
        has_bounds = run.lower_bounds or baseline.lower_bounds
        mark = "?" if has_bounds and (self._is_lower_bound(run) or self._is_lower_bound(baseline)) else ""
        return _summed(change, self.keys[0], mark, *map(run.difference.__getitem__, self.keys))

    def _is_lower_bound(self, run: LayerInRun) -> bool:
        return any(key in run.lower_bounds for key in self.keys)


@lru_cache(maxsize=4096, typed=True)  # most layers share most of their figures with others
def _summed(write: Callable[[str, float | None], str], key: str, mark: str, *parts: float | None) -> Cell:
    if None in parts:
        return Cell(None, write(key, None))
    total = sum(filter(None, parts))
    return Cell(total, write(key, total) + mark, is_lower_bound=mark == "+")


_ALL_FLOPS = LayerMeasure("all FLOPs", tuple(f"{phase}_flops" for phase in PASSES), COUNT, "share")
FLOPS = [LayerMeasure(f"{phase} FLOPs", (f"{phase}_flops",), COUNT, phase) for phase in PASSES]
TIMES = [LayerMeasure(f"{phase} time", (f"{phase}_time_s",), SECONDS, phase) for phase in PASSES]
SAVED = LayerMeasure("saved bytes", ("saved_bytes",), BYTES, "saved")
MEASURES = (_ALL_FLOPS, *FLOPS, *TIMES, SAVED, LayerMeasure("trainable", ("trainable_params",), COUNT, "param"))


def at_table_depth(comparison: RunComparison, view: View) -> View:
    """The view with the one depth that all of a comparison's tables of layers share."""
    return view.with_depth(max((run.layers for run in comparison.aligned), key=len), USUAL_ROWS)


def compared_layers(comparison: RunComparison, view: View) -> list[ComparedLayer]:
    """The comparison's layers, folded as the view asks."""
    return comparison.layers(view.rows, partial(fused_rows, view=view))


def labels(comparison: RunComparison, view: View) -> dict[str, str]:
    """What each row of `compared_layers` is called."""
    return view.labels([row for run in comparison.aligned for row in view.rows(run.layers)])


class _CompileGain(NamedTuple):
    """A layer's seconds in all passes of a step, without compilation and with it."""

    layer: str
    eager: float
    alone: float  # in kernels that work for no other row
    fused: float


def compilation_gains(comparison: RunComparison, view: View) -> list[Table]:
    """A table for each run that has fused kernels, if the baseline has none and ran the same step in the same way."""
    baseline = comparison.aligned[comparison.baseline_index]
    if baseline.fused or not any(map(pass_time, baseline.layers)):
        return []
    return [
        _gains_table(run.name, baseline, summary, at_table_depth(comparison, view))
        for run, summary in zip(comparison.runs, comparison.aligned, strict=True)
        if summary.timer == baseline.timer and is_like_for_like(summary, baseline)
        if any(entry.time_s for entry in summary.fused)
    ]


def _gains_table(name: str, baseline: Summary, compiled: Summary, view: View) -> Table:
    ranked = sorted(_gains(baseline, compiled, view), key=lambda gain: abs(gain.eager - gain.alone), reverse=True)
    shown = view.first(ranked, default=_ROWS)
    columns: Columns[_CompileGain] = {
        "type" if view.by_type else "layer": lambda gain: gain.layer,
        "baseline\ntime": lambda gain: amount("time_s", gain.eager),
        "in its own\nkernels": lambda gain: amount("time_s", gain.alone),
        "in fused\nkernels": lambda gain: amount("time_s", gain.fused),
        "change": _gain_text,
    }
    grouping = "by type" if view.by_type else f"by layer at depth {view.depth}"
    return Table(
        f"What compilation gained, {grouping}, per step: {name}",
        list(columns),
        cells_of(columns, shown),
        footer=_FUSED_GAIN_MEANING,
        hidden=len(ranked) - len(shown),
        other_names=[gain.layer for gain in ranked[len(shown) :]],
    )


def _gains(baseline: Summary, compiled: Summary, view: View) -> list[_CompileGain]:
    eager = {row.name: pass_time(row) / len(baseline.steps) for row in view.rows(baseline.layers)}
    shared, steps = shared_times(compiled, view.row_of(compiled.layers)), len(compiled.steps)
    rows = view.rows(compiled.layers)
    label_of = view.labels(rows)
    gains = []
    for row in rows:
        held, served = (sum(times[row.name, phase] for phase in PASSES) for times in (shared.held, shared.served))
        alone = round(pass_time(row) - held, 9)  # times are whole nanoseconds
        if row.name in eager and (eager[row.name] or alone or served):
            gains.append(_CompileGain(label_of[row.name], eager[row.name], alone / steps, served / steps))
    return gains


def _gain_text(gain: _CompileGain) -> str:
    least = change("time_s", gain.alone - gain.eager)
    return f"{least} to {change('time_s', gain.alone + gain.fused - gain.eager)}" if gain.fused else least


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
    return [_shortfall_table(comparison, pair, at_table_depth(comparison, view)) for pair in pairs]


def _shortfall_table(comparison: RunComparison, pair: tuple[int, int], view: View) -> Table:
    """`pair` has the indices of the measured run and of the predicted one."""
    tolerance = 2 * kernel_time_error(comparison.runs[pair[1]].device)
    label_of = labels(comparison, view)
    slow = []
    for layer in compared_layers(comparison, view):
        for phase in PASSES:
            measured_s, predicted_s = (layer.runs[index].per_step[f"{phase}_time_s"] for index in pair)
            if measured_s and predicted_s and measured_s > predicted_s * (1 + tolerance):
                slow.append(_Shortfall(label_of[layer.name], phase, measured_s, predicted_s))
    slow.sort(key=lambda row: row.predicted_s - row.measured_s)
    measured, predicted = (comparison.runs[index].name for index in pair)
    title = f"Layers of {measured} that are slower than {predicted} predicts"
    margin = f"more than {percent(tolerance)} slower, twice the mean error to expect of a kernel on this GPU"
    if not slow:
        return Table(title, ["layer"], [["none"]], footer=f"No layer is {margin}.")
    shown = view.first(slow, default=_ROWS)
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
