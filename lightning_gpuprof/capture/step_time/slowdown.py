"""How much slower the steps are while CUPTI stays attached, and the step time without that."""

from collections import deque
from collections.abc import Callable
from math import isclose, sqrt
from statistics import median, mode
from typing import NamedTuple

from msgspec import structs

from lightning_gpuprof.capture import attached_cupti
from lightning_gpuprof.capture.step_time.steady_state import ENOUGH_STEPS, Lap, Prefetching, steps_in
from lightning_gpuprof.schema.records import CUPTI_IN_STEP_TIME, Cycle, Note
from lightning_gpuprof.units import percent, plural, seconds

STEPS_COMPARED = 32  # on either side of the first window
_NOTABLE_SHARE = 0.02
_STANDARD_ERRORS = 3
_DEVIATIONS_PER_MAD = 1.4826  # of a normal distribution
_LOADER_BOUND_SHARE, _DEVICE_BOUND_SHARE = 0.1, 0.9
_TYPICAL_WITHIN = 0.1
# CUPTI slows the other CUDA calls around a launch too. On an H100 and an H200 that came to under 10 us a launch.
_MOST_COST_AROUND_A_LAUNCH_NS = 20_000
_REMEDY = "With TEARDOWN_CUPTI=1 it is detached after the last window, unless the job has CUDA graphs."


class _Comparison(NamedTuple):
    """The median time of a step, without its wait for data."""

    before_ns: float
    after_ns: float


class Slowdown:
    """Compares the steps just before the first window with those just after it."""

    def __init__(self, first_step: int) -> None:
        self._first_step = first_step
        self._before: deque[Lap] = deque(maxlen=STEPS_COMPARED)
        self._after: list[Lap] = []
        self._cost: attached_cupti.Cost | None = None
        self._waits_for_workers = False
        self._plain_steps = 0  # those in the cycles that ran before CUPTI came

    def add(self, laps: list[Lap], prefetching: Prefetching) -> None:
        timed = [lap for lap in laps if lap.time_ns is not None and lap.step > self._first_step]
        self._before.extend(lap for lap in timed if not lap.with_cupti)
        if later := [lap for lap in timed if lap.with_cupti]:
            self._after += later[: STEPS_COMPARED - len(self._after)]
            self._cost = attached_cupti.cost() or self._cost
            self._waits_for_workers = _workers_set_the_pace(later, prefetching.workers)

    def cycles(self, laps: list[Lap], steady: Callable[[list[Lap]], list[Cycle]]) -> list[Cycle]:
        """The steady cycles, with the slowed ones marked. Scaled copies stand in for too few earlier ones."""
        found = self._found()
        if found is None:
            cycles = steady(laps)
            plain = {lap.step for lap in laps if not lap.with_cupti}
            self._plain_steps += steps_in([cycle for cycle in cycles if cycle.first_step in plain])
            return cycles
        earlier, later = (steady([lap for lap in laps if lap.with_cupti is side]) for side in (False, True))
        scaled = [_scaled(cycle, found.before_ns / found.after_ns) for cycle in later]
        if self._plain_steps or _are_typical(earlier, scaled):
            self._plain_steps += steps_in(earlier)
        else:
            earlier = scaled
        return [*earlier, *(structs.replace(cycle, slowed_by_cupti=True) for cycle in later)]

    def _found(self) -> _Comparison | None:
        """None unless later steps are slower, and by no more than CUPTI can explain."""
        slower = self._slower()
        return slower if slower and slower.after_ns - slower.before_ns <= self._most_cost_ns() else None

    def _slower(self) -> _Comparison | None:
        """None unless CUPTI can have slowed the later steps, and they are slower by more than their noise."""
        before, after = self._like_steps()
        if not before or not after or not self._could_slow(median(after)):
            return None
        before_ns, after_ns = median(before), median(after)
        deviation_ns = _DEVIATIONS_PER_MAD * median(abs(time_ns - after_ns) for time_ns in after)
        noise_ns = _STANDARD_ERRORS * deviation_ns * sqrt(1 / len(before) + 1 / len(after))
        is_slower = after_ns - before_ns > max(noise_ns, _NOTABLE_SHARE * before_ns)
        return _Comparison(before_ns, after_ns) if is_slower else None

    def _could_slow(self, step_ns: float) -> bool:
        """CUPTI costs the host time, which is free where the loader or the device sets the pace."""
        if self._cost is None or self._waits_for_workers:
            return False
        return self._cost.busy_ns < _DEVICE_BOUND_SHARE * step_ns and self._most_cost_ns() > _NOTABLE_SHARE * step_ns

    def _most_cost_ns(self) -> float:
        """What CUPTI could add to a step, with room for a host whose speed drifts."""
        return self._cost.launches * (2 * self._cost.launch_ns + _MOST_COST_AROUND_A_LAUNCH_NS) if self._cost else 0

    def _like_steps(self) -> tuple[list[int], list[int]]:
        """The times before and after, of steps that all hold an update or all do not."""
        if not self._before:
            return [], []
        updates = mode(lap.ends_cycle for lap in self._before)
        before, after = (
            [max(1, (lap.time_ns or 0) - lap.wait_ns) for lap in laps if lap.ends_cycle is updates]
            for laps in (self._before, self._after)
        )
        return before, after

    def notes(self) -> list[Note]:
        if found := self._found():
            return [Note("cupti-attached", self._describe(found))]
        if self._cost is None or not self._after:
            return []
        if slower := self._slower():
            growth = percent(slower.after_ns / slower.before_ns - 1)
            what = f"Steps after the window were {growth} slower, which CUPTI explains only in part."
        elif not self._before and self._could_slow(median(lap.time_ns or 0 for lap in self._after)):
            what = "No step was timed before this process first attached CUPTI."
        else:
            return []
        launch = seconds(self._cost.launch_ns / 1e9)
        message = f"{what} It stays attached and adds {launch} to each launch, which is in the step time. {_REMEDY}"
        return [Note(CUPTI_IN_STEP_TIME, message)]

    def _describe(self, found: _Comparison) -> str:
        cost_ns = found.after_ns - found.before_ns
        if self._plain_steps:
            counted = f"are of {plural(self._plain_steps, 'step')} before it"
        else:
            counted = "are of later steps with that share taken off, as too few ran steadily before it"
        return (
            f"torch leaves CUPTI attached, and steps after the window were {percent(cost_ns / found.before_ns)} "
            f"({seconds(cost_ns / 1e9)}) slower. The step time and the rates {counted}. {_REMEDY}"
        )


def _workers_set_the_pace(laps: list[Lap], workers: int) -> bool:
    """Then a step waits for long in most turns of the workers, and not only as an epoch starts."""
    long_waits = sum(lap.wait_ns > _LOADER_BOUND_SHARE * (lap.time_ns or 0) for lap in laps)
    return 2 * workers * long_waits >= len(laps)


def _are_typical(earlier: list[Cycle], scaled: list[Cycle]) -> bool:
    """A handful of steps may hold a stall that is rare, or miss one that recurs."""
    if not earlier or not scaled or steps_in(earlier) >= ENOUGH_STEPS:
        return bool(earlier)
    means_ns = (sum(cycle.time_ns for cycle in cycles) / steps_in(cycles) for cycles in (earlier, scaled))
    return isclose(*means_ns, rel_tol=_TYPICAL_WITHIN)


def _scaled(cycle: Cycle, factor: float) -> Cycle:
    wait_ns = cycle.data_wait_ns or 0
    return structs.replace(cycle, time_ns=wait_ns + round(factor * (cycle.time_ns - wait_ns)))
