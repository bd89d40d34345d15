"""The geometry of the roofline: FLOP/s against FLOPs per byte. Positions are percentages, to fit any screen."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lightning_gpuprof.reports.view import View, has_modules
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import Summary
from lightning_gpuprof.units import scaled, seconds

_MAX_POINTS = 400


class RooflinePoint(NamedTuple):
    """One pass of a layer or an operator. Its radius grows with its time."""

    kind: str  # a CSS class
    x: float
    y: float
    radius: float
    tip: str


class Roof(NamedTuple):
    """A line that no point can pass: a dtype's peak rate, or the memory's bandwidth."""

    start: tuple[float, float]
    end: tuple[float, float]
    label: str = ""


class Roofline(NamedTuple):
    """What ``templates/roofline.html`` draws."""

    points: list[RooflinePoint]  # the largest first
    roofs: list[Roof]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    hidden: int  # points left out


class _LayerMatmuls(NamedTuple):
    """The operators with FLOPs in one pass of a layer."""

    name: str
    phase: str
    time_s: float  # per step
    flops_per_s: float
    flops_per_byte: float


class _Axis:
    """A logarithmic axis, with a margin around the values."""

    def __init__(self, values: Sequence[float], *, upwards: bool = False) -> None:
        self.start, self.end = min(values) / 2, max(values) * 2
        self._upwards = upwards

    def at(self, value: float) -> float:
        share = math.log(value / self.start) / math.log(self.end / self.start)
        return round(100 * (1 - share if self._upwards else share), 2)

    def ticks(self) -> list[tuple[float, str]]:
        decades = math.log10(self.end / self.start)
        stride = 1 + int(decades / 8)
        powers = range(math.floor(math.log10(self.start)), math.ceil(math.log10(self.end)), stride)
        digits = (1, 2, 5) if decades < 2.5 else (1,)
        values = [digit * 10.0**power for power in powers for digit in digits]
        return [(self.at(value), _round_number(value)) for value in values if self.start <= value <= self.end]


def _round_number(value: float) -> str:
    """Writes a tick's value without trailing zeros."""
    number, _, prefix = scaled(value).partition(" ")
    return f"{float(number):g} {prefix}" if prefix else f"{value:g}"


def roofline(summary: Summary) -> Roofline | None:
    """A point for each layer and pass; in a trace that names no modules, for each operator."""
    ranked = sorted(_matmuls(summary), key=lambda work: work.time_s, reverse=True)
    if not ranked:
        return None
    shown = ranked[:_MAX_POINTS]
    peaks: dict[float, list[str]] = {}  # the dtypes that have each
    for dtype, peak in summary.device.peak_flops_per_s.items():
        peaks.setdefault(peak, []).append(dtype)
    bandwidth = summary.device.peak_bytes_per_s
    ridges = [peak / bandwidth for peak in peaks] if bandwidth else []
    x = _Axis([work.flops_per_byte for work in shown] + ridges)
    y = _Axis([work.flops_per_s for work in shown] + list(peaks), upwards=True)
    points = [
        RooflinePoint(
            kind=work.phase,
            x=x.at(work.flops_per_byte),
            y=y.at(work.flops_per_s),
            radius=round(3 + 8 * math.sqrt(work.time_s / shown[0].time_s), 1),
            tip=f"{work.name}\n{work.phase}: {scaled(work.flops_per_s, 'FLOP/s')}, "
            f"{scaled(work.flops_per_byte)} FLOP/B, {seconds(work.time_s)} in matmuls",
        )
        for work in shown
    ]
    roofs = list(_roofs(peaks, bandwidth, x, y))
    return Roofline(points, roofs, x_ticks=x.ticks(), y_ticks=y.ticks(), hidden=len(ranked) - len(shown))


def why_missing(summary: Summary) -> str:
    """The reason why a run has no roofline, to end a sentence with."""
    passes = [summary.phases[phase] for phase in PASSES]
    if not any(cost.time_s for cost in passes):
        return "no pass was timed"
    if not any(cost.flops for cost in passes):
        return "FLOPs are unknown" if any(cost.flops is None for cost in passes) else "no work with FLOPs ran"
    if not any(cost.flops_per_s for cost in passes):
        return "the device's rates are unknown"
    if "unknown" in summary.device.dtype_flops:
        return "the trace has no dtypes, so the bytes that its matmuls move are unknown"
    return "no row has both a time for its matmuls and the bytes that they move"


def _matmuls(summary: Summary) -> Iterator[_LayerMatmuls]:
    """The work of each point. Only operators with FLOPs have their bytes counted, so their time is used if known."""
    if has_modules(summary.layers):
        labels = View().labels(summary.layers)
        costs = [(labels[row.name], phase, getattr(row, phase)) for row in summary.layers for phase in PASSES]
    else:
        costs = [(row.name, row.phase, row.cost) for row in summary.operators if row.phase in PASSES]
    for name, phase, cost in costs:
        if (flops := cost.executed_flops) and cost.moved_bytes and cost.time_s and cost.flops_per_s:
            time_s = cost.counted_time_s or cost.time_s
            yield _LayerMatmuls(
                name,
                phase,
                time_s=time_s / len(summary.steps),
                flops_per_s=flops / time_s,
                flops_per_byte=flops / cost.moved_bytes,
            )


def _roofs(peaks: dict[float, list[str]], bandwidth: float | None, x: _Axis, y: _Axis) -> Iterator[Roof]:
    """A level line for each peak, and the slope of memory bandwidth up to the highest."""
    for peak, dtypes in peaks.items():
        left = x.at(peak / bandwidth) if bandwidth else 0
        yield Roof((left, y.at(peak)), (100, y.at(peak)), f"{', '.join(dtypes)} {scaled(peak, 'FLOP/s')}")
    if peaks and bandwidth:
        first, highest = max(x.start, y.start / bandwidth), max(peaks)
        yield Roof((x.at(first), y.at(first * bandwidth)), (x.at(highest / bandwidth), y.at(highest)))
