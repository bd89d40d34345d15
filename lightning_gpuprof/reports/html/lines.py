"""The geometry of lines over a run's steps. Positions are percentages, so that a chart fits any screen."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from lightning_gpuprof.reports.html.memory_chart import AxisLevel, Band

_USUAL_QUANTILE = 0.9
REACH = 3  # a value this many times above most others would flatten the plot
_LEVEL_TICKS, _STEP_TICKS = 4, 5


class Curve(NamedTuple):
    kind: str  # a CSS class
    name: str
    values: Sequence[float | None]  # one for each column


class PlotLine(NamedTuple):
    kind: str
    name: str
    path: str  # in a box of 100 by 100


class Plot(NamedTuple):
    lines: list[PlotLine]
    ticks: list[AxisLevel]
    is_cut: bool  # some values lie beyond its edge


def columns_of(stretches: Sequence[range], figures: Callable[[int], Iterable[str]]) -> list[Band]:
    """A column for each stretch of steps. Its tip names them, above the lines that `figures` has for its place."""
    first, length = stretches[0].start, stretches[-1].stop - stretches[0].start
    columns = []
    for place, steps in enumerate(stretches):
        x, width = (round(100 * count / length, 3) for count in (steps.start - first, len(steps)))
        heading = f"steps {steps.start:,} to {steps[-1]:,}" if len(steps) > 1 else f"step {steps.start:,}"
        columns.append(Band(x, width, "\n".join([heading, *figures(place)])))
    return columns


def step_ticks(stretches: Sequence[range]) -> list[tuple[float, str]]:
    first, end = stretches[0].start, stretches[-1].stop
    steps = [step for step in _round_values(first, end, _STEP_TICKS) if step == int(step)]
    return [(round(100 * (step - first) / (end - first), 2), f"{int(step):,}") for step in steps]


def reach_of(values: Iterable[float]) -> float:
    """The size above which one of these is an outlier. It is 0 if they all are 0."""
    sizes = sorted(abs(value) for value in values if value)
    return REACH * sizes[int(_USUAL_QUANTILE * (len(sizes) - 1))] if sizes else 0


def plot_of(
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
    """At equal distances, with at most so many spaces between `low` and `high`."""
    power = 10.0 ** math.floor(math.log10((high - low) / most))
    distance = next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) <= most)
    return [index * distance for index in range(math.ceil(low / distance), math.floor(high / distance) + 1)]
