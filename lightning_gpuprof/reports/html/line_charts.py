"""Charts with lines over a run's steps: one run's step time, memory and loss, and the losses of a comparison."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from math import isfinite
from typing import NamedTuple

from lightning_gpuprof.analysis.comparison.loss_curves import edges_of, stretches
from lightning_gpuprof.analysis.comparison.ratios import RunComparison
from lightning_gpuprof.reports.cell import loss_value
from lightning_gpuprof.reports.comparison.figures import mean_text
from lightning_gpuprof.reports.html.bars import Bar, of_parts
from lightning_gpuprof.reports.html.memory_chart import AxisLevel, Band
from lightning_gpuprof.reports.run.headline import run_length
from lightning_gpuprof.reports.run.step_parts import TimePart, parts_of_run
from lightning_gpuprof.schema.summary import History, Point, Summary
from lightning_gpuprof.units import scaled, seconds

_USUAL_QUANTILE = 0.9
_REACH = 3  # a value this many times above most others would flatten the plot
_LEVEL_TICKS, _STEP_TICKS = 4, 5

_HEADROOM = 1.1

_MOST_COLUMNS = 200
_LINE_STYLES = 10  # in comparison.css
_MARGIN = 0.06  # of the losses' range, above and below it
_LEAST_RANGE = 0.05  # of the largest loss; the ticks of a narrower one would read alike at three digits


class Curve(NamedTuple):
    """The values of one line, before they are placed in a plot."""

    kind: str  # a CSS class
    name: str
    values: Sequence[float | None]  # one for each column


class PlotLine(NamedTuple):
    """A curve as an SVG path."""

    kind: str
    name: str
    path: str  # in a box of 100 by 100


class Plot(NamedTuple):
    """Lines that share a vertical axis."""

    lines: list[PlotLine]
    ticks: list[AxisLevel]
    is_cut: bool  # some values lie beyond its edge


class HistoryChart(NamedTuple):
    """Where a run's wall time went, and its plots, which share one axis of steps."""

    length: str
    activities: list[TimePart]
    bar: Bar
    plots: list[Plot]
    columns: list[Band]  # one for each point, across all the plots
    ticks: list[tuple[float, str]]  # of steps


class LossChart(NamedTuple):
    """The loss of each run of a comparison, in one plot."""

    plot: Plot
    columns: list[Band]
    ticks: list[tuple[float, str]]  # of steps
    broken: list[str]  # the runs with a loss that is not finite
    missing: list[str]  # the runs with no loss


class _Series(NamedTuple):
    kind: str  # a CSS class
    name: str
    read: Callable[[Point], float | None]


class _HistoryPlot(NamedTuple):
    """What one plot of a run's history shows."""

    series: tuple[_Series, ...]  # the first sets the scale
    write: Callable[[float], str]
    starts_high: bool = False  # its first value is no outlier, however far it falls


def _bytes(size: float) -> str:
    return scaled(size, "B")


_HISTORY_PLOTS = (
    _HistoryPlot(
        (
            _Series("step", "step time", lambda point: point.step_time_s),
            _Series("data", "data wait", lambda point: point.data_wait_s),
        ),
        seconds,
    ),
    _HistoryPlot((_Series("saved", "GPU memory between steps", lambda point: point.device_bytes),), _bytes),
    _HistoryPlot((_Series("optimizer", "host memory", lambda point: point.host_bytes),), _bytes),
    _HistoryPlot((_Series("forward", "loss", lambda point: point.loss),), loss_value, starts_high=True),
)


def history_chart(summary: Summary) -> HistoryChart | None:
    """The chart of a whole run. None where the run has no history, as in a trace."""
    history = summary.history
    if history is None or not history.points or not history.wall_s:
        return None
    stretches, activities = _stretches(history), parts_of_run(history)
    columns = _columns_of(stretches, lambda place: _point_figures(history.points[place]))
    return HistoryChart(
        length=run_length(history),
        activities=activities,
        bar=of_parts({"Wall time": activities}).bars[0],
        plots=[plot for measure in _HISTORY_PLOTS if (plot := _history_plot(measure, history.points, columns))],
        columns=columns,
        ticks=_step_ticks(stretches),
    )


def _stretches(history: History) -> list[range]:
    """The steps of each point."""
    return [range(start, stop) for start, stop in pairwise(edges_of(history))]


def _point_figures(point: Point) -> Iterator[str]:
    for measure in _HISTORY_PLOTS:
        values = {series.name: series.read(point) for series in measure.series}
        yield from (f"{name}: {measure.write(value)}" for name, value in values.items() if value is not None)


def _history_plot(measure: _HistoryPlot, points: list[Point], columns: list[Band]) -> Plot | None:
    curves = [Curve(kind, name, list(map(read, points))) for kind, name, read in measure.series]
    values = [value for value in curves[0].values if value is not None]
    reach = _reach_of(values)
    if not reach:
        return None
    if measure.starts_high:
        reach = max(reach, abs(values[0]) * _HEADROOM)
    shown = [0, *(value for value in values if abs(value) <= reach)]
    return _plot_of(curves, columns, (_HEADROOM * min(shown), _HEADROOM * max(shown)), measure.write)


def loss_chart(comparison: RunComparison) -> LossChart | None:
    """The chart of a comparison's losses. None where no run has a loss to draw."""
    spans = stretches(comparison.loss_curves, _MOST_COLUMNS)
    means = {
        run.name: [curve.mean(steps) for steps in spans]
        for run, curve in zip(comparison.runs, comparison.loss_curves, strict=True)
    }
    curves = [
        Curve(f"line-{place % _LINE_STYLES}", name, [_drawn(mean) for mean in values])
        for place, (name, values) in enumerate(means.items())
    ]
    known = [values for curve in curves if (values := [value for value in curve.values if value is not None])]
    if not known:
        return None

    def figures(place: int) -> list[str]:
        return [f"{name}: {mean_text(values[place])}" for name, values in means.items() if values[place] is not None]

    columns = _columns_of(spans, figures)
    return LossChart(
        plot=_plot_of(curves, columns, _loss_limits(known), loss_value),
        columns=columns,
        ticks=_step_ticks(spans),
        broken=[run.name for run in comparison.runs if run.diverged],
        missing=[run.name for run in comparison.runs if not run.loss_curve],
    )


def _drawn(mean: float | None) -> float | None:
    return mean if mean is not None and isfinite(mean) else None


def _loss_limits(runs: list[list[float]]) -> tuple[float, float]:
    """The losses at the plot's lower and upper edge.

    They need not hold 0, as the differences matter. A run that explodes is cut off, so that it flattens no other.
    """
    calmest = min(filter(None, map(_reach_of, runs)), default=0)
    reach = max(calmest, *(_REACH * abs(losses[0]) for losses in runs))
    shown = [loss for losses in runs for loss in losses if abs(loss) <= reach]
    low, high = min(shown), max(shown)
    least = _LEAST_RANGE * (max(high, -low) or 1)
    margin = max(_MARGIN * (high - low), (least - (high - low)) / 2)
    return (max(0, low - margin) if low >= 0 else low - margin), high + margin


def _columns_of(stretches: Sequence[range], figures: Callable[[int], Iterable[str]]) -> list[Band]:
    """A column for each stretch of steps. Its tip names them, above the lines that `figures` has for its place."""
    first, length = stretches[0].start, stretches[-1].stop - stretches[0].start
    columns = []
    for place, steps in enumerate(stretches):
        x, width = (round(100 * count / length, 3) for count in (steps.start - first, len(steps)))
        heading = f"steps {steps.start:,} to {steps[-1]:,}" if len(steps) > 1 else f"step {steps.start:,}"
        columns.append(Band(x, width, "\n".join([heading, *figures(place)])))
    return columns


def _step_ticks(stretches: Sequence[range]) -> list[tuple[float, str]]:
    first, end = stretches[0].start, stretches[-1].stop
    steps = [step for step in _round_values(first, end, _STEP_TICKS) if step == int(step)]
    return [(round(100 * (step - first) / (end - first), 2), f"{int(step):,}") for step in steps]


def _reach_of(values: Iterable[float]) -> float:
    """The size above which one of these is an outlier. It is 0 if they all are 0."""
    sizes = sorted(abs(value) for value in values if value)
    return _REACH * sizes[int(_USUAL_QUANTILE * (len(sizes) - 1))] if sizes else 0


def _plot_of(
    curves: Sequence[Curve], columns: list[Band], limits: tuple[float, float], write: Callable[[float], str]
) -> Plot:
    """`limits` are the values at the lower and the upper edge. A curve with no values has no line."""
    low, high = limits

    def height(value: float) -> float:
        return round(100 * (high - min(high, max(low, value))) / (high - low), 1)

    lines = []
    for kind, name, values in curves:
        if path := _path([None if value is None else height(value) for value in values], columns):
            lines.append(PlotLine(kind, name, path))
    ticks = [
        AxisLevel(height(level), write(level) if level else "0") for level in _round_values(low, high, _LEVEL_TICKS)
    ]
    is_cut = any(not low <= value <= high for curve in curves for value in curve.values if value is not None)
    return Plot(lines, ticks, is_cut)


def _path(heights: list[float | None], columns: list[Band]) -> str:
    """A line through the middle of each column, broken where a value is unknown."""
    path = ""
    for is_known, run in groupby(zip(heights, columns, strict=True), key=lambda pair: pair[0] is not None):
        if is_known:
            known = list(run)
            middles = "".join(f"L{column.x + column.width / 2:.2f} {y:g}" for y, column in known)
            (first_y, first), (_, last) = known[0], known[-1]
            path += f"M{first.x:g} {first_y:g}{middles}H{last.x + last.width:.2f}"
    return path


def _round_values(low: float, high: float, most: int) -> list[float]:
    """Round numbers for the ticks between `low` and `high`, with at most `most` equal spaces."""
    power = 10.0 ** math.floor(math.log10((high - low) / most))
    distance = next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) <= most)
    return [index * distance for index in range(math.ceil(low / distance), math.floor(high / distance) + 1)]
