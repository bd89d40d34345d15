"""Memory over the step, as stacked areas. Positions are percentages, so that the chart fits any screen."""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from lightning_gpuprof.reports.run import memory as wording
from lightning_gpuprof.schema.memory import KIND_LABELS, Moment, describe_place
from lightning_gpuprof.schema.summary import Memory
from lightning_gpuprof.units import scaled

# From the bottom up, what lasts longest first, each with its CSS class.
KIND_CLASSES = {
    "parameters": "param",
    "optimizer": "optimizer",
    "graphs": "pools",
    "gradients": "grad",
    "saved": "saved",
    "other": "rest",
}
_HEADROOM = 1.08
_REACH = 1.5  # times the peak: a line further above would flatten the chart
_MOST_TICKS = 5
_NAMED_PHASES = {"forward": "forward", "backward": "backward", "recompute": "backward", "optimizer": "optimizer"}


class Area(NamedTuple):
    """The memory of one kind over the step."""

    kind: str  # a CSS class
    name: str
    path: str
    at_peak: str


class Band(NamedTuple):
    """A stretch of the horizontal axis."""

    x: float
    width: float
    text: str


class AxisLevel(NamedTuple):
    """A labelled height on the vertical axis."""

    y: float
    text: str


class MemoryChart(NamedTuple):
    """What ``templates/peak.html`` draws, and the sentences around it."""

    areas: list[Area]  # the topmost first, as each covers those behind it
    columns: list[Band]
    phases: list[Band]
    ticks: list[AxisLevel]
    limits: list[AxisLevel]  # the highest first
    peak: tuple[float, float]
    level: str
    layer: str | None  # whose own code reaches the peak
    asides: str
    ways_down: list[str]


def memory_chart(memory: Memory) -> MemoryChart | None:
    """The chart of one step's memory. None where the run has no timeline of it."""
    timeline, at_peak = memory.timeline, memory.at_peak
    if not timeline or at_peak is None or not at_peak.total_bytes:
        return None
    levels = {"reserved": memory.reserved_bytes, "usable": memory.capacity_bytes}
    limits = {name: size for name, size in levels.items() if size and size <= _REACH * at_peak.total_bytes}
    top = _HEADROOM * max([at_peak.total_bytes, *limits.values()])
    width = 100 / len(timeline)
    totals = [moment.total_bytes for moment in timeline]
    return MemoryChart(
        areas=list(_areas(timeline, at_peak, top))[::-1],
        columns=[Band(round(index * width, 2), round(width, 2), _tip(moment)) for index, moment in enumerate(timeline)],
        phases=list(_phases(timeline)),
        ticks=[AxisLevel(_height(size, top), scaled(size, "B") if size else "0") for size in _ticks(top)],
        limits=sorted(AxisLevel(_height(size, top), f"{name} {scaled(size, 'B')}") for name, size in limits.items()),
        peak=(round((totals.index(max(totals)) + 0.5) * width, 2), _height(max(totals), top)),
        level=wording.level(memory),
        layer=at_peak.layer,
        asides=" ".join(wording.asides(memory)),
        ways_down=wording.ways_down(memory),
    )


def _height(size: float, top: float) -> float:
    return round(100 * (1 - size / top), 1)


def _areas(timeline: list[Moment], at_peak: Moment, top: float) -> Iterator[Area]:
    """The paths are in a box as wide as there are points, and 100 high."""
    stacked = [0] * len(timeline)
    for kind, css_class in KIND_CLASSES.items():
        sizes = [moment.bytes.get(kind) or 0 for moment in timeline]
        if any(sizes):
            stacked = [below + size for below, size in zip(stacked, sizes, strict=True)]
            outline = "".join(f"V{_height(size, top):g}h{len(list(run))}" for size, run in groupby(stacked))
            yield Area(css_class, KIND_LABELS[kind], f"M0 100{outline}V100z", scaled(at_peak.bytes.get(kind), "B"))


def _tip(moment: Moment) -> str:
    parts = [f"{name}: {scaled(size, 'B')}" for kind, name in KIND_LABELS.items() if (size := moment.bytes.get(kind))]
    return "\n".join([f"{scaled(moment.total_bytes, 'B')} {describe_place(moment)}", *parts])


def _phases(timeline: list[Moment]) -> Iterator[Band]:
    """The bands that name the phases. What falls between the passes and the update goes with the phase before it."""
    names, name = [], ""
    for moment in timeline:
        name = _NAMED_PHASES.get(moment.phase, name)
        names.append(name)
    x = 0.0
    for name, run in groupby(names):
        width = 100 * len(list(run)) / len(timeline)
        if name:
            yield Band(round(x, 2), round(width, 2), name)
        x += width


def _ticks(top: float) -> range:
    power = 10 ** max(0, math.floor(math.log10(top / _MOST_TICKS)))
    step = next(power * factor for factor in (1, 2, 5, 10) if top / (power * factor) <= _MOST_TICKS)
    return range(0, int(top), step)
