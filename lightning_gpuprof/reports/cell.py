"""Figures written with their units and marks. Every format takes its text from here, so all show the same."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from lightning_gpuprof.analysis.totals.rollup import per_step
from lightning_gpuprof.schema.summary import Cost, PhaseCost, Summary
from lightning_gpuprof.units import UNKNOWN, percent, scaled, seconds

SECONDS, BYTES, SHARE, COUNT = "s", "B", "%", ""  # the units of a cell
NOT_FINITE = "not finite"


class Cell(NamedTuple):
    """A figure with its text."""

    value: float | str | None  # for CSV, and to sort by; None is unknown
    text: str
    is_lower_bound: bool = False

    @property
    def size(self) -> float:
        """The value as a number for the length of a bar, which is 0 where there is none."""
        return self.value if isinstance(self.value, int | float) else 0


@functools.lru_cache(maxsize=4096, typed=True)  # most layers share most of their figures with others
def cell(value: float | None, unit: str = COUNT, *, is_lower_bound: bool = False) -> Cell:
    """Writes a value in its unit. A ``+`` after it marks a lower bound."""
    if value is None:
        return Cell(None, UNKNOWN)
    if unit == SECONDS:
        text = seconds(value)
    elif unit == SHARE:
        text = percent(value)
    else:
        text = scaled(value, unit)
    return Cell(value, f"{text}+" if is_lower_bound else text, is_lower_bound)


def unit_of(key: str) -> str:
    """The unit of a figure, by the ending of its key."""
    if key.endswith("time_s"):
        return SECONDS
    return BYTES if key.endswith("bytes") else COUNT


def added(cells: Iterable[Cell], unit: str) -> Cell:
    """The sum of some cells. It is a lower bound if one of them is a lower bound, or is unknown."""
    parts = list(cells)
    if all(part.value is None for part in parts):
        return cell(None)
    is_lower_bound = any(part.is_lower_bound or part.value is None for part in parts)
    return cell(sum(part.size for part in parts), unit, is_lower_bound=is_lower_bound)


class PerStep:
    """Divides a summary's totals by the number of its recorded steps, and writes them with their units."""

    def __init__(self, summary: Summary) -> None:
        self._steps = len(summary.steps)

    def value(self, total: float | None) -> float | None:
        return per_step(total, self._steps)

    def count(self, total: float | None) -> str:
        return scaled(self.value(total))

    def seconds(self, total: float | None) -> str:
        return seconds(self.value(total))

    def time(self, cost: Cost) -> str:
        return self.seconds(cost.time_s)

    def flops(self, cost: Cost, unit: str = "") -> str:
        return self.flops_cell(cost, unit).text

    def rate(self, cost: Cost, unit: str = "") -> str:
        return rate_cell(cost, unit).text

    def flops_cell(self, cost: Cost, unit: str = "") -> Cell:
        """A phase brings its own FLOPs for a step, in which an update is spread over its cycle."""
        flops = cost.flops_per_step if isinstance(cost, PhaseCost) else self.value(cost.flops)
        return cell(flops, unit, is_lower_bound=_misses_flops(cost))


def rate_cell(cost: Cost, unit: str = "") -> Cell:
    """A cost's FLOP/s. Work with no FLOPs shows a dash rather than a rate of 0."""
    if not cost.flops_per_s:
        return Cell(cost.flops_per_s, UNKNOWN)
    return cell(cost.flops_per_s, unit, is_lower_bound=_misses_flops(cost))


def peak_share_cell(cost: Cost) -> Cell:
    """A cost's share of the device's peak rate."""
    return cell(cost.peak_share, SHARE, is_lower_bound=_misses_flops(cost))


def _misses_flops(cost: Cost) -> bool:
    """Whether its FLOPs, and all that follows from them, are lower bounds."""
    return bool(cost.flops) and not cost.complete


def loss_value(value: float | None) -> str:
    """A loss with three digits. A summary has None for one that is not finite."""
    return NOT_FINITE if value is None else f"{value:#.3g}".removesuffix(".")
