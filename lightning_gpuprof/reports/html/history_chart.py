"""Step time, memory and loss over the run."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

from lightning_gpuprof.analysis.comparison.loss_curves import edges_of
from lightning_gpuprof.reports.html.bars import Bar, of_parts
from lightning_gpuprof.reports.html.lines import Curve, Plot, columns_of, plot_of, reach_of, step_ticks
from lightning_gpuprof.reports.html.memory_chart import Band
from lightning_gpuprof.reports.run import whole_run
from lightning_gpuprof.reports.run.step_parts import TimePart
from lightning_gpuprof.schema.summary import History, Point, Summary
from lightning_gpuprof.units import scaled, seconds

_HEADROOM = 1.1


class _Series(NamedTuple):
    kind: str  # a CSS class
    name: str
    read: Callable[[Point], float | None]


class _HistoryPlot(NamedTuple):
    series: tuple[_Series, ...]  # the first sets the scale
    write: Callable[[float], str]
    starts_high: bool = False  # its first value is no outlier, however far it falls


class HistoryChart(NamedTuple):
    length: str
    activities: list[TimePart]
    bar: Bar
    plots: list[Plot]
    columns: list[Band]  # one for each point, across all the plots
    ticks: list[tuple[float, str]]  # of steps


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
    _HistoryPlot((_Series("forward", "loss", lambda point: point.loss),), whole_run.loss_value, starts_high=True),
)


def history_chart(summary: Summary) -> HistoryChart | None:
    history = summary.history
    if history is None or not history.points or not history.wall_s:
        return None
    stretches, activities = _stretches(history), whole_run.activities(history)
    columns = columns_of(stretches, lambda place: _figures(history.points[place]))
    return HistoryChart(
        length=whole_run.length(history),
        activities=activities,
        bar=of_parts({"Wall time": activities}).bars[0],
        plots=[plot for measure in _HISTORY_PLOTS if (plot := _plot(measure, history.points, columns))],
        columns=columns,
        ticks=step_ticks(stretches),
    )


def _stretches(history: History) -> list[range]:
    """The steps of each point."""
    return [range(start, stop) for start, stop in pairwise(edges_of(history))]


def _figures(point: Point) -> Iterator[str]:
    for measure in _HISTORY_PLOTS:
        values = {series.name: series.read(point) for series in measure.series}
        yield from (f"{name}: {measure.write(value)}" for name, value in values.items() if value is not None)


def _plot(measure: _HistoryPlot, points: list[Point], columns: list[Band]) -> Plot | None:
    curves = [Curve(kind, name, list(map(read, points))) for kind, name, read in measure.series]
    values = [value for value in curves[0].values if value is not None]
    reach = reach_of(values)
    if not reach:
        return None
    if measure.starts_high:
        reach = max(reach, abs(values[0]) * _HEADROOM)
    shown = [0, *(value for value in values if abs(value) <= reach)]
    return plot_of(curves, columns, (_HEADROOM * min(shown), _HEADROOM * max(shown)), measure.write)
