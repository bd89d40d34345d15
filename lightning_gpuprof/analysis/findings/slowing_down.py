"""Steps that take longer at the end of a run than at its start, for the same work."""

from collections.abc import Callable, Iterator
from math import isclose
from statistics import median

from lightning_gpuprof.analysis.findings.evidence import NOISE_S
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.steady_steps import steps_in, sum_cycles, warm_cycles
from lightning_gpuprof.schema.records import Cycle, Load
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import seconds, times

_FEWEST_STEPS = 30
_FEWEST_STRETCHES, _MOST_STRETCHES = 8, 24
_EARLY_SHARE, _LATE_SHARE = 1 / 6, 1 / 4  # of the stretches
_LONG_RUN_S = 30  # another process may well hold up a good part of a shorter one
_SHORT_RUN_RATIO, _LONG_RUN_RATIO = 1.5, 1.25
_NOTABLE_LOSS_S = 0.25  # lost over the whole run
_SAME_LOOP_WITHIN = 0.05

_CycleFigure = Callable[[Cycle], float | None]
_AMOUNTS_OF_WORK: tuple[_CycleFigure, ...] = (
    lambda cycle: _load(cycle).samples,
    lambda cycle: _load(cycle).size,
    lambda cycle: _load(cycle).pairs,
    lambda cycle: cycle.updates,
)
_SIGNS_OF_ANOTHER_LOOP: tuple[_CycleFigure, ...] = (
    lambda cycle: _load(cycle).nodes,
    lambda cycle: _load(cycle).weights,
)


def slowing_down(summary: Summary, run: RankRun) -> Iterator[Finding]:
    """Noise only adds time, so even the fastest stretch of the last quarter must be slow."""
    cycles = warm_cycles(run) if run.periods else []
    stretches = _stretches(cycles)
    if steps_in(cycles) < _FEWEST_STEPS or len(stretches) < _FEWEST_STRETCHES:
        return
    early, late = stretches[: round(_EARLY_SHARE * len(stretches))], stretches[-round(_LATE_SHARE * len(stretches)) :]
    for measure in _SIGNS_OF_ANOTHER_LOOP:
        if not isclose(_typical(early, measure), _typical(late, measure), rel_tol=_SAME_LOOP_WITHIN):
            return
    before_s, after_s = _typical(early, _time_s), _typical(late, _time_s)
    due_s = before_s * _growth_of_work(early, late)
    fastest_s = min(_time_s(stretch) / stretch.steps for stretch in late)
    total_s = sum(map(_time_s, cycles))
    ratio = _LONG_RUN_RATIO if total_s >= _LONG_RUN_S else _SHORT_RUN_RATIO
    lost_s = sum(max(0.0, _time_s(stretch) - due_s * stretch.steps) for stretch in stretches)
    if not due_s or fastest_s < max(ratio * due_s, due_s + NOISE_S) or lost_s < _NOTABLE_LOSS_S:
        return
    waits_s = _typical(early, _wait_s), _typical(late, _wait_s)
    message = (
        f"The run slows down: a step takes {seconds(before_s)} at first and {seconds(after_s)} from step "
        f"{late[0].first_step:,} on ({times(after_s / before_s)}), which the size of its batches does not explain. "
        f"{_cause(after_s - before_s, *waits_s, on_gpu=summary.device.gpu)}"
    )
    saves_s = (summary.step_time_s or 0) - before_s
    yield Finding("slowing-down", message, saves_s=saves_s if saves_s > 0 else None)


def _cause(added_s: float, early_wait_s: float, late_wait_s: float, *, on_gpu: bool) -> str:
    if 2 * (late_wait_s - early_wait_s) > added_s:
        return (
            f"The wait for data grew from {seconds(early_wait_s)} to {seconds(late_wait_s)}. Look at what the dataset "
            "reads later in the run, and at whether its files still fit in the page cache."
        )
    machine = "the GPU throttles or is shared" if on_gpu else "other processes took the cores"
    return (
        "Look for work that grows with the run, such as a list, a metric or a graph that each step extends, and check "
        f"whether {machine}. To see which layers slowed, record a late step and compare it with an early one."
    )


def _stretches(cycles: list[Cycle]) -> list[Cycle]:
    """Of about equal numbers of steps."""
    groups: dict[int, list[Cycle]] = {}
    steps, done = steps_in(cycles), 0
    for cycle in cycles:
        groups.setdefault(done * _MOST_STRETCHES // steps, []).append(cycle)
        done += cycle.steps
    return [stretch for group in groups.values() if (stretch := sum_cycles(group))]


def _growth_of_work(early: list[Cycle], late: list[Cycle]) -> float:
    """The most that larger batches, or more updates for each, can explain."""
    amounts = [(_typical(early, measure), _typical(late, measure)) for measure in _AMOUNTS_OF_WORK]
    return max([1.0, *(after / before for before, after in amounts if before)])


def _typical(stretches: list[Cycle], measure: _CycleFigure) -> float:
    """For each step. 0 where it is unknown."""
    return median((measure(stretch) or 0) / stretch.steps for stretch in stretches)


def _load(cycle: Cycle) -> Load:
    return cycle.load or Load()


def _time_s(cycle: Cycle) -> float:
    return cycle.time_ns / 1e9


def _wait_s(cycle: Cycle) -> float:
    return (cycle.data_wait_ns or 0) / 1e9
