"""Choosing the timed steps that show the job as it runs in the long term.

Whenever the loop stands still, for warm-up, a compilation or our own work, the loader's workers go on and fill their
queue. The next steps live off those batches, and are faster than the job can ever be. Workers also deliver in bursts,
so only whole turns of them give the right mean.
"""

from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from lightning_gpuprof.schema.records import Cycle

ENOUGH_STEPS = 20
_WARM_UP_STEPS, _SHORT_WARM_UP_STEPS, _FEWEST_STEPS = 10, 5, 3
_QUEUE_TURNS = 3  # a queue drains slowly where the workers almost keep up
_REAL_WAIT_NS = 5_000_000  # handing over a batch that is ready takes less
_RARE_WAIT_STEPS = 4  # waits that are further apart are stalls, not an empty queue
_STALL_RATIO = 1.5


class Lap(NamedTuple):
    """One step, from the end of the step before it to its own."""

    step: int
    time_ns: int | None  # None if something else ran in it
    wait_ns: int
    starts_cycle: bool
    ends_cycle: bool
    after_pause: bool  # the loop stood still just before it, for a reason that does not recur
    after_break: bool  # an epoch began with it, or an evaluation came before it
    with_cupti: bool = False  # CUPTI was attached


class Prefetching(NamedTuple):
    """What the loaders keep ready."""

    workers: int = 0
    batches: int = 0

    @property
    def steady_steps(self) -> int:
        """How many steps it takes to trust their mean."""
        return max(ENOUGH_STEPS, 2 * self.batches)


def steady_cycles(laps: list[Lap], prefetching: Prefetching, first_step: int) -> list[Cycle]:
    """The whole update cycles in steady state. In a short run, the end of the warm-up must do too."""
    settled = [stretch[_piled_up(stretch, prefetching) :] for stretch in _stretches(laps)]

    def after(warm_up: int) -> list[Cycle]:
        warm = ([lap for lap in stretch if lap.step >= first_step + warm_up] for stretch in settled)
        return [cycle for stretch in warm for cycle in _whole_periods(list(_cycles(stretch)), prefetching.workers)]

    cycles = after(_WARM_UP_STEPS)
    if steps_in(cycles) < ENOUGH_STEPS:
        cycles = after(_SHORT_WARM_UP_STEPS)
    return cycles if steps_in(cycles) >= _FEWEST_STEPS else after(1)


def steps_in(cycles: list[Cycle]) -> int:
    return sum(cycle.steps for cycle in cycles)


def _stretches(laps: list[Lap]) -> list[list[Lap]]:
    """Split the laps at each pause. Breaks that come again and again are part of the job."""
    breaks_recur = sum(lap.after_break for lap in laps) > 1
    stretches: list[list[Lap]] = []
    for lap in laps:
        if not stretches or lap.after_pause or (lap.after_break and not breaks_recur):
            stretches.append([])
        stretches[-1].append(lap)
    return stretches


def _piled_up(stretch: list[Lap], prefetching: Prefetching) -> int:
    """How many laps at the start of a stretch may have lived off batches from the pause before it."""
    waits = _real_waits(stretch)
    until_empty = waits[0] + 1 if waits else 0
    if len(stretch) < prefetching.batches + prefetching.workers:
        return until_empty or len(stretch)
    queue = prefetching.batches
    at_least = max(queue, min(_QUEUE_TURNS * queue, len(stretch) // 3))
    if len(stretch) > 2:
        at_least = max(at_least, 1)  # caches are cold, and the device's own queue is empty
    waits_often = len(waits) * max(_RARE_WAIT_STEPS, 2 * prefetching.workers) >= len(stretch) - until_empty
    return max(at_least, until_empty) if waits_often and until_empty <= len(stretch) // 2 else at_least


def _real_waits(stretch: list[Lap]) -> list[int]:
    """The laps that found nothing left in the queue."""
    usual_wait = fmean(lap.wait_ns for lap in stretch[len(stretch) // 2 :])
    real_wait = max(_REAL_WAIT_NS, usual_wait / 2)
    return [index for index, lap in enumerate(stretch) if lap.wait_ns >= real_wait]


def _cycles(laps: list[Lap]) -> Iterator[Cycle]:
    running: list[Lap] = []
    for lap in laps:
        if lap.time_ns is None:
            running = []
        elif running or lap.starts_cycle:
            running.append(lap)
        if running and lap.ends_cycle:
            time_ns = sum(lap.time_ns or 0 for lap in running)
            wait_ns = min(sum(lap.wait_ns for lap in running), time_ns)
            yield Cycle(running[0].step, len(running), time_ns, data_wait_ns=wait_ns)
            running = []


def _whole_periods(cycles: list[Cycle], workers: int) -> list[Cycle]:
    """From after the first stall through the last one, or else whole turns of the workers."""
    if not cycles:
        return cycles
    times = [cycle.time_ns / cycle.steps for cycle in cycles]
    stall = max(_STALL_RATIO * fmean(times), max(times) / 2)
    stalls = [index for index, time in enumerate(times) if time > stall]
    if stalls and stalls[-1] - stalls[0] >= len(cycles) / 3:
        return cycles[stalls[0] + 1 : stalls[-1] + 1]
    if workers > 1:
        for start in range(min(workers, len(cycles))):
            if steps_in(cycles[start:]) % workers == 0:
                return cycles[start:]
        if steps_in(cycles) < workers:
            return []
    return cycles
