"""The geometry of the pages' charts. Every position is a percentage, so that a chart fits any width."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from lightning_gpuprof.reports.compared_figures import amount
from lightning_gpuprof.schema.summary import Cost, Device
from lightning_gpuprof.units import UNKNOWN, scaled, seconds

_MAX_POINTS = 400


class Segment(NamedTuple):
    kind: str  # a CSS class
    width: float
    tip: str


class Bar(NamedTuple):
    label: str
    segments: list[Segment]
    text: str
    note: str = ""


class Bars(NamedTuple):
    bars: list[Bar]
    legend: dict[str, str]  # of the kinds that appear
    full: float  # the value of the longest bar


Values = Mapping[str, float | None]


def stacked(rows: Sequence[tuple[str, Values]], kinds: Mapping[str, str], unit: str) -> Bars:
    """A bar for each row, on one scale. `kinds` gives the segments' order and labels; `unit` is a key's ending."""
    sums = [sum(values.get(kind) or 0 for kind in kinds) for _, values in rows]
    full = max(sums, default=0)
    bars = []
    for (label, values), total in zip(rows, sums, strict=True):
        segments = [
            Segment(kind, round(100 * value / full, 2), f"{label}\n{name}: {amount(unit, value)}")
            for kind, name in kinds.items()
            if (value := values.get(kind))
        ]
        known = any(values.get(kind) is not None for kind in kinds)
        bars.append(Bar(label, segments, amount(unit, total) if known else UNKNOWN))
    return Bars(bars, {kind: name for kind, name in kinds.items() if any(values.get(kind) for _, values in rows)}, full)


class Point(NamedTuple):
    kind: str
    x: float
    y: float
    radius: float
    tip: str


class Roof(NamedTuple):
    line: tuple[float, float, float, float]
    label: str = ""


class Roofline(NamedTuple):
    points: list[Point]
    roofs: list[Roof]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    hidden: int


class _Axis:
    """Logarithmic, with a margin around the values."""

    def __init__(self, values: Sequence[float], upwards: bool = False) -> None:
        self.start, self.end, self._upwards = min(values) / 2, max(values) * 2, upwards

    def at(self, value: float) -> float:
        share = math.log(value / self.start) / math.log(self.end / self.start)
        return round(100 * (1 - share if self._upwards else share), 2)

    def ticks(self) -> list[tuple[float, str]]:
        decades = math.log10(self.end / self.start)
        powers = range(math.floor(math.log10(self.start)), math.ceil(math.log10(self.end)), 1 + int(decades / 8))
        values = [digit * 10.0**power for power in powers for digit in ((1, 2, 5) if decades < 2.5 else (1,))]
        return [(self.at(it), _plain(it)) for it in values if self.start <= it <= self.end]


def _plain(value: float) -> str:
    """A round number without trailing zeros."""
    number, space, prefix = scaled(value).partition(" ")
    return f"{float(number) if prefix else value:g}{space}{prefix}"


def roofline(costs: Iterable[tuple[str, str, Cost]], device: Device, steps: int) -> Roofline | None:
    """Takes (name, phase, cost). Bytes are those of the products, so their time is used where the timer tells it."""
    work = [
        (cost.counted_time_s or cost.time_s, cost.flops / cost.moved_bytes, cost.flops, name, phase)
        for name, phase, cost in costs
        if cost.flops and cost.moved_bytes and cost.time_s and cost.flops_per_s
    ]
    if not work:
        return None
    hidden = max(0, len(work) - _MAX_POINTS)
    work = sorted(work, reverse=True)[:_MAX_POINTS]
    dtypes: dict[float, list[str]] = {}
    for dtype, peak in device.peak_flops_per_s.items():
        dtypes.setdefault(peak, []).append(dtype)
    bandwidth = device.peak_bytes_per_s if dtypes else None
    ridges = [peak / bandwidth for peak in dtypes] if bandwidth else []
    x = _Axis([intensity for _, intensity, *_ in work] + ridges)
    y = _Axis([flops / time for time, _, flops, *_ in work] + list(dtypes), upwards=True)
    roofs = [
        Roof(
            (x.at(peak / bandwidth) if bandwidth else 0, y.at(peak), 100, y.at(peak)),
            f"{', '.join(names)} {scaled(peak, 'FLOP/s')}",
        )
        for peak, names in dtypes.items()
    ]
    if bandwidth:
        start = max(x.start, y.start / bandwidth)
        roofs.append(Roof((x.at(start), y.at(start * bandwidth), x.at(max(ridges)), y.at(max(dtypes)))))
    points = [
        Point(
            phase,
            x.at(intensity),
            y.at(flops / time),
            round(3 + 8 * math.sqrt(time / work[0][0]), 1),
            f"{name}\n{phase}: {scaled(flops / time, 'FLOP/s')}, {scaled(intensity)} FLOP/B, {seconds(time / steps)}",
        )
        for time, intensity, flops, name, phase in work
    ]
    return Roofline(points, roofs, x.ticks(), y.ticks(), hidden)
