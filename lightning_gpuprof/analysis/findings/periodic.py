"""A job's slow steps, and whether they come at a fixed interval, as when it logs every so many steps."""

from itertools import pairwise
from statistics import fmean, median, mode, quantiles
from typing import NamedTuple

from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.steady_steps import steps_in, warm_cycles
from lightning_gpuprof.schema.records import Cycle

_SLOW_RATIO = 1.5  # to the lower quartile of the update cycles
_FEWEST = 3
_REGULAR_SHARE = 0.75  # of the cycles at that interval that must be slow, and of the slow ones that must be at it


class PeriodicSlowness(NamedTuple):
    interval: int  # in steps
    extra_s: float  # that the slow cycle takes
    example: tuple[int, int]  # the first and last step of one

    @property
    def each_step_s(self) -> float:
        return self.extra_s / self.interval

    def is_among(self, steps: list[int]) -> bool:
        """Whether one of these steps ends a slow cycle."""
        return any((step - self.example[1]) % self.interval == 0 for step in steps)


class SlowSteps(NamedTuple):
    each_step_s: float = 0.0  # what they add to the mean
    periodic: PeriodicSlowness | None = None


def slow_steps(run: RankRun) -> SlowSteps:
    """By the unprofiled steps that have a record of their own. Waits for data and larger batches are left out."""
    cycles = [cycle for cycle in warm_cycles(run) if cycle.steps == run.accumulation]
    if len(cycles) < _FEWEST:
        return SlowSteps()
    usual_s, usual_size = (quantiles(map(measure, cycles), method="inclusive")[0] for measure in (_time_s, _size))
    # Attention grows with the square of a batch's length.
    slow = [one for one in cycles if _time_s(one) > _SLOW_RATIO * usual_s * max(1, _size(one) / usual_size) ** 2]
    extra_s = sum(_time_s(cycle) - usual_s for cycle in slow)
    return SlowSteps(extra_s / steps_in(cycles), _at_an_interval(slow, cycles))


def _at_an_interval(slow: list[Cycle], cycles: list[Cycle]) -> PeriodicSlowness | None:
    if len(slow) < _FEWEST:
        return None
    interval = mode(later.first_step - earlier.first_step for earlier, later in pairwise(slow))
    if interval <= slow[0].steps:
        return None
    phase = mode(cycle.first_step % interval for cycle in slow)
    regular = [cycle for cycle in slow if cycle.first_step % interval == phase]
    others = [cycle for cycle in cycles if cycle.first_step % interval != phase]
    if not others or len(regular) < max(_FEWEST, _REGULAR_SHARE * max(len(slow), len(cycles) - len(others))):
        return None
    first = regular[0]
    extra_s = fmean(map(_time_s, regular)) - median(map(_time_s, others))
    return PeriodicSlowness(interval, extra_s, (first.first_step, first.first_step + first.steps - 1))


def _time_s(cycle: Cycle) -> float:
    return (cycle.time_ns - (cycle.data_wait_ns or 0)) / 1e9


def _size(cycle: Cycle) -> int:
    return (cycle.load and cycle.load.size) or 1
