"""The geometry of stacked bars. Widths are percentages, so that a chart fits any screen."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from lightning_gpuprof.reports.cell import Cell, added, cell, unit_of
from lightning_gpuprof.reports.run.step_parts import TimePart
from lightning_gpuprof.schema.summary import LAYER_SIZES

Values = Mapping[str, float | None]  # by the kind of segment
Cells = Mapping[str, Cell]  # likewise

# The segments of a bar of memory. Each kind is its size's key without the ending, and a CSS class.
MEMORY_KINDS = {size.key.removesuffix("_bytes"): size.label.lower() for size in LAYER_SIZES if size.unit == "B"}


class BarSegment(NamedTuple):
    """One part of a bar, with its width in percent and the tip that pointing at it shows."""

    kind: str  # a CSS class
    name: str
    width: float
    tip: str


class Bar(NamedTuple):
    """One stacked bar, with its label before it and its total after it."""

    label: str
    segments: list[BarSegment]
    text: str
    note: str = ""


class Bars(NamedTuple):
    """The bars of one chart, on one scale."""

    bars: list[Bar]
    legend: dict[str, str]  # of the kinds that appear
    longest: float  # the value of the full width


def of_parts(steps: Mapping[str, Sequence[TimePart]]) -> Bars:
    """A bar for each labelled step, with all work before the idle time."""
    every_part = sorted(chain(*steps.values()), key=lambda part: part.kind.startswith("idle"))
    rows = [(label, {part.kind: part.time_s for part in parts}) for label, parts in steps.items()]
    return stacked(rows, {part.kind: part.name for part in every_part}, "time_s")


def stacked(rows: Sequence[tuple[str, Values]], kinds: Mapping[str, str], key: str, *, scale: float = 0) -> Bars:
    """As `of_cells`, of plain values in the unit that `key` names, such as ``time_s``."""
    unit = unit_of(key)
    cells = [(label, {kind: cell(value, unit) for kind, value in values.items()}) for label, values in rows]
    return of_cells(cells, kinds, unit, scale=scale)


def of_cells(rows: Sequence[tuple[str, Cells]], kinds: Mapping[str, str], unit: str, *, scale: float = 0) -> Bars:
    """A bar for each (label, cells), on one scale.

    `kinds` gives the segments' order and names. The full width stands for the longest bar, or for `scale` if that is
    more.
    """
    totals = [added((cells[kind] for kind in kinds if kind in cells), unit) for _, cells in rows]
    longest = max([*(total.size for total in totals), scale])
    bars = []
    for (label, cells), total in zip(rows, totals, strict=True):
        segments = [
            BarSegment(kind, name, width=100 * part.size / longest, tip=f"{label}\n{name}: {part.text}")
            for kind, name in kinds.items()
            if (part := cells.get(kind)) and part.size
        ]
        bars.append(Bar(label, segments, total.text))
    drawn = {segment.kind for bar in bars for segment in bar.segments}
    return Bars(bars, {kind: name for kind, name in kinds.items() if kind in drawn}, longest)
