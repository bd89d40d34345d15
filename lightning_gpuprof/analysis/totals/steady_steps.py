"""The steps that show the job as it runs in the long term. ``docs/step-time.md`` has the rule.

`CycleBuilder` applies the part of it that needs each step, during the run. The rest waits until the profile is read.
"""

from math import isclose
from typing import Any

from msgspec import structs

from lightning_gpuprof.analysis.totals.history import CycleLosses
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.schema.records import WARM_UP_STEPS, Cycle, Slowdown

ENOUGH_STEPS = 20
_SHORT_WARM_UP_STEPS, _FEWEST_STEPS = 5, 3
_TYPICAL_WITHIN = 0.1
_LOADER_BOUND_SHARE = 0.1
_QUEUE_TURNS = 5  # a queue drains slowly where the workers almost keep up
_REAL_WAIT_NS = 5_000_000  # handing over a batch that is ready takes less
_STEPS_FOR_EACH_IN_A_RECORD = 250


def record_length(steps_before: int) -> int:
    """The steps that share one saved record, so that a profile grows only with the logarithm of the run's length."""
    return steps_before // _STEPS_FOR_EACH_IN_A_RECORD


class CycleBuilder:
    """Joins steps into update cycles, and leaves out those that live off batches which piled up in a pause.

    While the loop stands still, a loader's workers fill their queue. It is empty again once the loop has to wait. If
    that does not happen soon, the workers keep up, and only as many steps as the queue is long are left out.

    Attributes:
        prefetched: The length of that queue.
        losses: It takes each step's loss before the step is added here.
    """

    def __init__(self, records: list[Any]) -> None:
        self.prefetched, self.has_updated = 0, False
        self.losses = CycleLosses()
        self._records = records
        self._cycle: Cycle | None = None
        self._is_spoilt = self._has_drained = False
        self._since_pause = self._record_length = 0
        self._in_doubt: list[Cycle] = []  # until it is known whether the queue drains
        self._growing: dict[tuple[object, ...], Cycle] = {}

    def pause(self) -> None:
        self._accept_those_in_doubt()
        self._since_pause, self._has_drained = 0, False

    def flush(self) -> None:
        self._records += self._growing.values()
        self._growing.clear()

    def add(self, step: Cycle | None, updated: bool, steps_before: int) -> None:
        """`step` is None for one that cannot count."""
        self._record_length = record_length(steps_before)
        self.losses.end_step(updated)
        if step is None or (updated and not self.has_updated):  # the first update makes the optimizer's state
            self._is_spoilt = True
        else:
            step.warmth = min(steps_before, WARM_UP_STEPS) if self._since_pause else 1
            self._since_pause += 1
            if not self._has_drained:
                self._follow_queue(step)
            if self._cycle is None:
                self._cycle = step
            else:
                self._cycle.add(step)
        self.has_updated |= updated
        if updated or not self.has_updated:
            if self._cycle is not None and not self._is_spoilt:
                self._accept(self._cycle) if self._has_drained else self._in_doubt.append(self._cycle)
            self._cycle, self._is_spoilt = None, False

    def _follow_queue(self, step: Cycle) -> None:
        if self._since_pause > _QUEUE_TURNS * self.prefetched:
            self._has_drained = True
            self._accept_those_in_doubt()
        elif (step.data_wait_ns or 0) > max(_REAL_WAIT_NS, _LOADER_BOUND_SHARE * step.time_ns):
            self._has_drained = self._is_spoilt = True
            self._in_doubt.clear()
        elif self._since_pause <= self.prefetched:
            self._is_spoilt = True

    def _accept_those_in_doubt(self) -> None:
        for cycle in self._in_doubt:
            self._accept(cycle)
        self._in_doubt.clear()

    def _accept(self, cycle: Cycle) -> None:
        if cycle.steps >= self._record_length:
            self._records.append(cycle)
            return
        kind = cycle.with_cupti, cycle.warmth, cycle.data_wait_ns is None, cycle.updates > 0
        growing = self._growing.setdefault(kind, cycle)
        if growing is not cycle:
            growing.add(cycle)
        if growing.steps >= self._record_length:
            self._records.append(self._growing.pop(kind))


def steady_cycles(run: RankRun) -> list[Cycle]:
    """Those that the step time and the rates are of."""
    cycles = _whole(run)
    if run.progress.slowdown is None:
        return _warm(cycles, run.progress.workers)
    earlier = _warm([cycle for cycle in cycles if not cycle.with_cupti], run.progress.workers)
    later = [cycle for cycle in warm_cycles(run) if cycle.with_cupti]
    return earlier if _are_typical(earlier, later) else later


def steady_among(cycles: list[Cycle], updates: bool, workers: int) -> list[Cycle]:
    """The same for a run that has recorded no step."""
    return _warm(_whole_among(cycles, updates), workers)


def warm_cycles(run: RankRun) -> list[Cycle]:
    """All after warm-up, in order, with what CUPTI costs taken off. They show how the job's own pace changes."""
    slowdown = run.progress.slowdown
    cycles = _warm(_whole(run), run.progress.workers)
    return [_as_without_cupti(cycle, slowdown) if slowdown and cycle.with_cupti else cycle for cycle in cycles]


def steps_in(cycles: list[Cycle]) -> int:
    return sum(cycle.steps for cycle in cycles)


def sum_cycles(cycles: list[Cycle]) -> Cycle | None:
    """None if there are none."""
    if not cycles:
        return None
    first = cycles[0]
    result = structs.replace(first, load=first.load and structs.replace(first.load))
    for cycle in cycles[1:]:
        result.add(cycle)
    return result


def _whole(run: RankRun) -> list[Cycle]:
    updates = run.progress.cycle or run.tally.sum.updates or any(cycle.updates for cycle in run.cycles)
    return _whole_among(run.cycles, bool(updates))


def _whole_among(cycles: list[Cycle], updates: bool) -> list[Cycle]:
    """A run that updates counts in update cycles. One whose wait for data went unseen counts only if all are so."""
    cycles = [cycle for cycle in cycles if cycle.steps and (cycle.updates or not updates)]
    cycles.sort(key=lambda cycle: cycle.first_step)
    return [cycle for cycle in cycles if cycle.data_wait_ns is not None] or cycles


def _warm(cycles: list[Cycle], workers: int) -> list[Cycle]:
    """In a short run, the end of the warm-up must do too."""
    for warmth, wanted_steps in ((WARM_UP_STEPS, ENOUGH_STEPS), (_SHORT_WARM_UP_STEPS, _FEWEST_STEPS)):
        warm = [cycle for cycle in cycles if cycle.warmth >= warmth]
        if steps_in(warm) >= wanted_steps:
            return _in_whole_turns(warm, workers)
    return _in_whole_turns(cycles, workers)


def _in_whole_turns(cycles: list[Cycle], workers: int) -> list[Cycle]:
    """Workers that set the pace deliver in bursts, so only whole turns of them give the right mean."""
    wait_ns = sum(cycle.data_wait_ns or 0 for cycle in cycles)
    if workers > 1 and wait_ns > _LOADER_BOUND_SHARE * sum(cycle.time_ns for cycle in cycles):
        for start in range(min(workers, len(cycles))):
            if steps_in(cycles[start:]) % workers == 0:
                return cycles[start:]
    return cycles


def _as_without_cupti(cycle: Cycle, slowdown: Slowdown) -> Cycle:
    wait_ns = cycle.data_wait_ns or 0
    work_ns = (cycle.time_ns - wait_ns) * slowdown.before_ns // slowdown.after_ns
    return structs.replace(cycle, time_ns=wait_ns + work_ns)


def _are_typical(earlier: list[Cycle], later: list[Cycle]) -> bool:
    """A handful of steps may hold a stall that is rare, miss one that recurs, or have batches of another size."""
    before, after = sum_cycles(earlier), sum_cycles(later)
    if before is None or after is None:
        return after is None
    sizes = (((cycle.load and cycle.load.size) or 0) / cycle.steps for cycle in (before, after))
    times_ns = (cycle.time_ns / cycle.steps for cycle in (before, after))
    has_like_times = before.steps >= ENOUGH_STEPS or isclose(*times_ns, rel_tol=_TYPICAL_WITHIN)
    return has_like_times and isclose(*sizes, rel_tol=_TYPICAL_WITHIN)
