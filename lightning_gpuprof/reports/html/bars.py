"""The geometry of stacked bars. Widths are percentages, so that a chart fits any screen."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from lightning_gpuprof.reports.run.step_parts import Part
from lightning_gpuprof.reports.side_by_side.figures import amount
from lightning_gpuprof.schema.layer_sizes import LAYER_SIZES
from lightning_gpuprof.units import UNKNOWN

Values = Mapping[str, float | None]  # by the kind of segment

# The segments of a bar of memory. Each kind is its size's key without the ending, and a CSS class.
MEMORY_KINDS = {size.key.removesuffix("_bytes"): size.label.lower() for size in LAYER_SIZES if size.unit == "B"}


class Segment(NamedTuple):
    kind: str  # a CSS class
    name: str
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
    longest: float  # the value of the full width


def of_parts(steps: Mapping[str, Sequence[Part]]) -> Bars:
    """A bar for each labelled step, with all work before the idle time."""
    every_part = sorted(chain(*steps.values()), key=lambda part: part.kind.startswith("idle"))
    rows = [(label, {part.kind: part.time_s for part in parts}) for label, parts in steps.items()]
    return stacked(rows, {part.kind: part.name for part in every_part}, "time_s")


def stacked(rows: Sequence[tuple[str, Values]], kinds: Mapping[str, str], unit: str, *, scale: float = 0) -> Bars:
    """A bar for each (label, values), on one scale.

    `kinds` gives the segments' order and names. `unit` is the ending of a key, such as ``time_s``. The full width
    stands for the longest bar, or for `scale` if that is more.
    """
    totals = [sum(values.get(kind) or 0 for kind in kinds) for _, values in rows]
    longest = max([*totals, scale])
    bars = []
    for (label, values), total in zip(rows, totals, strict=True):
        segments = [
            Segment(kind, name, width=round(100 * value / longest, 2), tip=f"{label}\n{name}: {amount(unit, value)}")
            for kind, name in kinds.items()
            if (value := values.get(kind))
        ]
        known = any(values.get(kind) is not None for kind in kinds)
        bars.append(Bar(label, segments, amount(unit, total) if known else UNKNOWN))
    legend = {kind: name for kind, name in kinds.items() if any(values.get(kind) for _, values in rows)}
    return Bars(bars, legend, longest)
