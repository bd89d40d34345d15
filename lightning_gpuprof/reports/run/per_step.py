"""A summary's totals as the figures of one step."""

from lightning_gpuprof.analysis.totals.rollup import per_step
from lightning_gpuprof.reports.cell import SHARE, Cell, cell
from lightning_gpuprof.schema.summary import Cost, PhaseCost, Summary
from lightning_gpuprof.units import UNKNOWN, scaled, seconds


class PerStep:
    """Divides totals by a run's recorded steps, and writes them with their units."""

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
        flops = cost.flops_per_step if isinstance(cost, PhaseCost) else self.value(cost.flops)
        return cell(flops, unit, is_lower_bound=_misses_flops(cost))


def rate_cell(cost: Cost, unit: str = "") -> Cell:
    if not cost.flops_per_s:
        return Cell(cost.flops_per_s, UNKNOWN)
    return cell(cost.flops_per_s, unit, is_lower_bound=_misses_flops(cost))


def peak_share_cell(cost: Cost) -> Cell:
    return cell(cost.peak_share, SHARE, is_lower_bound=_misses_flops(cost))


def _misses_flops(cost: Cost) -> bool:
    """Whether its FLOPs, and all that follows from them, are lower bounds."""
    return bool(cost.flops) and not cost.complete
