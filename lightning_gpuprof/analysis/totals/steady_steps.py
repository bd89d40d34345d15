"""Chooses the steady steps: those that show the job as it runs in the long term. ``docs/numbers.md`` has the rule.

`cycles` has applied the part of the rule that needs each step, during the run. The rest waits until the profile is
read, so a job that is killed has a step time too.
"""

from math import isclose

from msgspec import structs

from lightning_gpuprof.analysis.totals.cycles import LOADER_BOUND_SHARE
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.schema.records import WARM_UP_STEPS, Cycle, Slowdown

ENOUGH_STEPS = 20  # for a steady step time
_SHORT_WARM_UP_STEPS, _FEWEST_STEPS = 5, 3  # what must do in a shorter run
_TYPICAL_WITHIN = 0.1
_STRETCHES = 5  # under independent noise, five means of one run are all above five of an equal run once in 252 times


def steady_cycles(run: RankRun) -> list[Cycle]:
    """The update cycles that the step time and the rates are of.

    Where CUPTI slowed the steps after the window, those before it count. If these are too few to stand for the run, the
    later ones count, with CUPTI's cost taken off.
    """
    cycles = _whole_cycles(run)
    if run.progress.slowdown is None:
        return _after_warm_up(cycles, run.progress.workers)
    earlier = _after_warm_up([cycle for cycle in cycles if not cycle.with_cupti], run.progress.workers)
    later = [cycle for cycle in warm_cycles(run) if cycle.with_cupti]
    return earlier if _are_typical(earlier, later) else later


def steady_among(cycles: list[Cycle], updates: bool, workers: int) -> list[Cycle]:
    """The steady cycles of a run that has recorded no step. `updates` says whether the run updates at all."""
    return _after_warm_up(_whole_among(cycles, updates), workers)


def warm_cycles(run: RankRun) -> list[Cycle]:
    """All cycles after warm-up, in order, with CUPTI's cost taken off. They show how the job's own speed changes."""
    slowdown = run.progress.slowdown
    cycles = _after_warm_up(_whole_cycles(run), run.progress.workers)
    return [_as_without_cupti(cycle, slowdown) if slowdown and cycle.with_cupti else cycle for cycle in cycles]


def steps_in(cycles: list[Cycle]) -> int:
    """The number of steps in these cycles."""
    return sum(cycle.steps for cycle in cycles)


def sum_cycles(cycles: list[Cycle]) -> Cycle | None:
    """The cycles added up as one, or None if there are none. It leaves them as they are."""
    if not cycles:
        return None
    first = cycles[0]
    result = structs.replace(first, load=first.load and structs.replace(first.load))
    for cycle in cycles[1:]:
        result.add(cycle)
    return result


def step_time_spread_s(run: RankRun) -> tuple[float, float] | None:
    """How far the step time could move: the lowest and highest mean of a few consecutive stretches of steady steps.

    Single steps overstate that, as a loader's workers deliver in bursts.
    """
    cycles = steady_cycles(run)
    steps, done = steps_in(cycles), 0
    stretches: dict[int, list[Cycle]] = {}
    for cycle in cycles:
        stretches.setdefault(done * _STRETCHES // steps, []).append(cycle)
        done += cycle.steps
    means_s = [sum(cycle.time_ns for cycle in stretch) / steps_in(stretch) / 1e9 for stretch in stretches.values()]
    return (min(means_s), max(means_s)) if means_s else None


def _whole_cycles(run: RankRun) -> list[Cycle]:
    updates = run.progress.cycle or run.summed.updates or any(cycle.updates for cycle in run.cycles)
    return _whole_among(run.cycles, bool(updates))


def _whole_among(cycles: list[Cycle], updates: bool) -> list[Cycle]:
    """The cycles that can count, in order.

    In a run that updates, only whole update cycles do. Those whose wait for data went unseen count only if no others
    are left.
    """
    cycles = [cycle for cycle in cycles if cycle.steps and (cycle.updates or not updates)]
    cycles.sort(key=lambda cycle: cycle.first_step)
    return [cycle for cycle in cycles if cycle.data_wait_ns is not None] or cycles


def _after_warm_up(cycles: list[Cycle], workers: int) -> list[Cycle]:
    """The cycles after warm-up. Where those are too few, the later part of warm-up counts too, and then all of it."""
    for warmth, wanted_steps in ((WARM_UP_STEPS, ENOUGH_STEPS), (_SHORT_WARM_UP_STEPS, _FEWEST_STEPS)):
        warm = [cycle for cycle in cycles if cycle.warmth >= warmth]
        if steps_in(warm) >= wanted_steps:
            return _in_whole_turns(warm, workers)
    return _in_whole_turns(cycles, workers)


def _in_whole_turns(cycles: list[Cycle], workers: int) -> list[Cycle]:
    """Drops the first few cycles, so that each of the loader's workers has delivered equally many batches.

    Workers that limit the speed deliver in bursts, so only whole turns of them give the right mean.
    """
    wait_ns = sum(cycle.data_wait_ns or 0 for cycle in cycles)
    if workers > 1 and wait_ns > LOADER_BOUND_SHARE * sum(cycle.time_ns for cycle in cycles):
        for start in range(min(workers, len(cycles))):
            if steps_in(cycles[start:]) % workers == 0:
                return cycles[start:]
    return cycles


def _as_without_cupti(cycle: Cycle, slowdown: Slowdown) -> Cycle:
    wait_ns = cycle.data_wait_ns or 0
    work_ns = (cycle.time_ns - wait_ns) * slowdown.before_ns // slowdown.after_ns
    return structs.replace(cycle, time_ns=wait_ns + work_ns)


def _are_typical(earlier: list[Cycle], later: list[Cycle]) -> bool:
    """Whether the steps before the window can stand for the whole run.

    A handful of steps may hold a stall that is rare, miss one that recurs, or have batches of another size.
    """
    before, after = sum_cycles(earlier), sum_cycles(later)
    if before is None or after is None:
        return after is None
    sizes = (((cycle.load and cycle.load.size) or 0) / cycle.steps for cycle in (before, after))
    times_ns = (cycle.time_ns / cycle.steps for cycle in (before, after))
    has_like_times = before.steps >= ENOUGH_STEPS or isclose(*times_ns, rel_tol=_TYPICAL_WITHIN)
    return has_like_times and isclose(*sizes, rel_tol=_TYPICAL_WITHIN)
