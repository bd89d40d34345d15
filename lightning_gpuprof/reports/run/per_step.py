"""A summary's totals as the text of one step's figures."""

from lightning_gpuprof.schema.summary import Cost, PhaseCost, Summary
from lightning_gpuprof.units import UNKNOWN, scaled, seconds


class PerStep:
    """Divides totals by a run's recorded steps, and writes them with their units. ``+`` marks a lower bound."""

    def __init__(self, summary: Summary) -> None:
        self._steps = len(summary.steps)

    def value(self, total: float | None) -> float | None:
        return None if total is None else total / self._steps

    def count(self, total: float | None) -> str:
        return scaled(self.value(total))

    def seconds(self, total: float | None) -> str:
        return seconds(self.value(total))

    def time(self, cost: Cost) -> str:
        return self.seconds(cost.time_s)

    def flops(self, cost: Cost, unit: str = "") -> str:
        flops = cost.flops_per_step if isinstance(cost, PhaseCost) else self.value(cost.flops)
        return scaled(flops, unit) + _lower_bound_mark(cost)

    def rate(self, cost: Cost, unit: str = "") -> str:
        return scaled(cost.flops_per_s, unit) + _lower_bound_mark(cost) if cost.flops_per_s else UNKNOWN


def _lower_bound_mark(cost: Cost) -> str:
    return "+" if cost.flops and not cost.complete else ""
