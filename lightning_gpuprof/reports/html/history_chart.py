"""Step time, memory and loss over the run. Positions are percentages, so that the chart fits any screen."""

import math
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

from lightning_gpuprof.reports.html.bars import Bar, of_parts
from lightning_gpuprof.reports.html.memory_chart import Band, Level
from lightning_gpuprof.reports.run import whole_run
from lightning_gpuprof.reports.run.step_parts import Part
from lightning_gpuprof.schema.summary import History, Point, Summary
from lightning_gpuprof.units import scaled, seconds

_HEADROOM = 1.1
_USUAL_QUANTILE, _REACH = 0.9, 3  # a value this many times above most others would flatten the plot
_LEVEL_TICKS, _STEP_TICKS = 4, 5


class _Series(NamedTuple):
    kind: str  # a CSS class
    name: str
    read: Callable[[Point], float | None]


class _Measure(NamedTuple):
    series: tuple[_Series, ...]  # the first sets the scale
    write: Callable[[float], str]
    starts_high: bool = False  # its first value is no outlier, however far it falls


class Line(NamedTuple):
    kind: str
    name: str
    path: str  # in a box of 100 by 100


class Plot(NamedTuple):
    lines: list[Line]
    ticks: list[Level]
    is_cut: bool  # some values lie beyond its edge


class HistoryChart(NamedTuple):
    length: str
    activities: list[Part]
    bar: Bar
    plots: list[Plot]
    columns: list[Band]  # one for each point, across all the plots
    ticks: list[tuple[float, str]]  # of steps


def _bytes(size: float) -> str:
    return scaled(size, "B")


_MEASURES = (
    _Measure(
        (
            _Series("step", "step time", lambda point: point.step_time_s),
            _Series("data", "data wait", lambda point: point.data_wait_s),
        ),
        seconds,
    ),
    _Measure((_Series("saved", "GPU memory between steps", lambda point: point.device_bytes),), _bytes),
    _Measure((_Series("optimizer", "host memory", lambda point: point.host_bytes),), _bytes),
    _Measure((_Series("forward", "loss", lambda point: point.loss),), whole_run.loss_value, starts_high=True),
)


def history_chart(summary: Summary) -> HistoryChart | None:
    history = summary.history
    if history is None or not history.points or not history.wall_s:
        return None
    columns, activities = list(_columns(history)), whole_run.activities(history)
    return HistoryChart(
        length=whole_run.length(history),
        activities=activities,
        bar=of_parts({"Wall time": activities}).bars[0],
        plots=[plot for measure in _MEASURES if (plot := _plot(measure, history.points, columns))],
        columns=columns,
        ticks=_step_ticks(history),
    )


def _span(history: History) -> tuple[int, int]:
    """The first step, and the one after the last."""
    first = history.points[0].step
    return first, max(first + history.steps, history.points[-1].step + 1)


def _columns(history: History) -> Iterator[Band]:
    first, end = _span(history)
    ends = [*(point.step for point in history.points[1:]), end]
    for point, after in zip(history.points, ends, strict=True):
        x, width = (round(100 * steps / (end - first), 3) for steps in (point.step - first, after - point.step))
        yield Band(x, width, _tip(point, after - 1))


def _tip(point: Point, last: int) -> str:
    lines = [f"steps {point.step:,} to {last:,}" if last > point.step else f"step {point.step:,}"]
    for measure in _MEASURES:
        values = {series.name: series.read(point) for series in measure.series}
        lines += [f"{name}: {measure.write(value)}" for name, value in values.items() if value is not None]
    return "\n".join(lines)


def _step_ticks(history: History) -> list[tuple[float, str]]:
    first, end = _span(history)
    steps = [step for step in _round_values(first, end, _STEP_TICKS) if step == int(step)]
    return [(round(100 * (step - first) / (end - first), 2), f"{int(step):,}") for step in steps]


def _plot(measure: _Measure, points: list[Point], columns: list[Band]) -> Plot | None:
    values = [value for value in map(measure.series[0].read, points) if value is not None]
    sizes = sorted(abs(value) for value in values if value)
    if not sizes:
        return None
    reach = _REACH * sizes[int(_USUAL_QUANTILE * (len(sizes) - 1))]
    if measure.starts_high:
        reach = max(reach, abs(values[0]) * _HEADROOM)
    shown = [0, *(value for value in values if abs(value) <= reach)]
    low, high = _HEADROOM * min(shown), _HEADROOM * max(shown)

    def height(value: float) -> float:
        return round(100 * (high - min(high, max(low, value))) / (high - low), 1)

    lines = []
    for kind, name, read in measure.series:
        heights = [None if value is None else height(value) for value in map(read, points)]
        if path := _path(heights, columns):
            lines.append(Line(kind, name, path))
    levels = _round_values(low, high, _LEVEL_TICKS)
    ticks = [Level(height(level), measure.write(level) if level else "0") for level in levels]
    return Plot(lines, ticks, is_cut=sizes[-1] > max(high, -low))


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
    """At equal distances, with at most so many spaces between `low` and `high`."""
    power = 10.0 ** math.floor(math.log10((high - low) / most))
    distance = next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) <= most)
    return [index * distance for index in range(math.ceil(low / distance), math.floor(high / distance) + 1)]
