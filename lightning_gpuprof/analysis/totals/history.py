"""The whole run, from its periods: where its wall time went, its loss, and the points of its chart."""

from collections import Counter
from collections.abc import Iterable, Iterator
from math import ceil
from statistics import multimode

from msgspec import structs

from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.steady_steps import step_time_spread_s
from lightning_gpuprof.schema.records import ACTIVITIES, WARM_UP_STEPS, MemorySample, Period
from lightning_gpuprof.schema.summary import History, Loss, Point

_MOST_POINTS = 500
_PARTS_OF_A_STEP = ("steps", "data")


def history_of(run: RankRun) -> History | None:
    """The run's wall time and its course. None where the run was not followed step by step, as in a trace."""
    if not run.periods:
        return None
    spent_s = {activity: time_ns / 1e9 for activity, time_ns in _spent_ns(run.periods).items()}
    steps = sum(period.steps for period in run.periods)
    return History(
        steps=steps,
        wall_s=sum(spent_s.values()),
        spent_s=spent_s,
        points=list(_points(run, steps)),
        step_time_spread_s=step_time_spread_s(run),
    )


def loss_of(run: RankRun) -> Loss | None:
    """The mean loss of the first and the last tenth of the steps. None where no loss was seen."""
    periods = [period for period in run.periods if _steps_with_loss(period)]
    if not periods:
        return None
    tenth = max(1, sum(map(_steps_with_loss, periods)) // 10)
    is_divided = _divides_for_accumulation(run)
    return Loss(
        first=_mean_of_first(tenth, periods, is_divided),
        last=_mean_of_first(tenth, reversed(periods), is_divided),
        finite=all(period.not_finite_step is None for period in periods),
    )


def _spent_ns(periods: list[Period]) -> dict[str, float]:
    """The wall time by activity.

    A step that was recorded or compiled has also trained. So it counts as a usual step, and only the time that it took
    beyond that goes to the profiler or to compilation.
    """
    warm = [period for period in periods if period.first_step >= periods[0].first_step + WARM_UP_STEPS]
    usual_ns = _usual_step_ns(warm) or _usual_step_ns(periods) or {}
    whole_step_ns = sum(usual_ns.values())
    spent_ns = dict.fromkeys(ACTIVITIES, 0.0)
    for period in periods:
        for activity, time_ns in period.spent_ns.items():
            steps = (period.unusual_steps or {}).get(activity, 0)
            training_ns = min(time_ns, steps * whole_step_ns)
            spent_ns[activity if activity in spent_ns else "other"] += time_ns - training_ns
            if training_ns:
                for part, part_ns in usual_ns.items():
                    spent_ns[part] += training_ns * part_ns / whole_step_ns
    return spent_ns


def _usual_step_ns(periods: list[Period]) -> dict[str, float] | None:
    """The mean time of a step and of its wait for data, over those that were not recorded, compiled or broken."""
    usual = [(period, steps) for period in periods if (steps := period.steps - Counter(period.unusual_steps).total())]
    if not usual:
        return None
    count = sum(steps for _, steps in usual)
    return {part: sum(period.spent_ns.get(part, 0) for period, _ in usual) / count for part in _PARTS_OF_A_STEP}


def _points(run: RankRun, steps: int) -> Iterator[Point]:
    knows_wait = not run.cycles or any(cycle.data_wait_ns is not None for cycle in run.cycles)
    is_divided, memory = _divides_for_accumulation(run), MemorySample(0)
    for stretch in _stretches(_with_losses_of_updates(run), length=ceil(steps / _MOST_POINTS)):
        memory = next((period.memory for period in reversed(stretch) if period.memory), memory)
        usual_ns = _usual_step_ns(stretch)
        losses = sum(period.losses for period in stretch)
        yield Point(
            step=stretch[0].first_step,
            step_time_s=sum(usual_ns.values()) / 1e9 if usual_ns else None,
            data_wait_s=usual_ns["data"] / 1e9 if usual_ns and knows_wait else None,
            loss=sum(_loss(period, is_divided) * period.losses for period in stretch) / losses if losses else None,
            device_bytes=memory.device_bytes,
            host_bytes=memory.host_bytes,
        )


def _with_losses_of_updates(run: RankRun) -> list[Period]:
    """Where only an update has a loss, the steps that lead up to it show that one."""
    periods, accumulation = list(run.periods), run.accumulation
    update = None
    for index, period in reversed(list(enumerate(periods))):
        if period.not_finite_step is not None:
            update = None
        elif period.losses:
            update = period
        elif update is not None and update.first_step - period.first_step < accumulation:
            periods[index] = structs.replace(period, loss=update.loss, losses=1, loss_divisor=update.loss_divisor)
    return periods


def _stretches(periods: list[Period], length: int) -> Iterable[list[Period]]:
    """Groups the periods into stretches of about `length` steps. A longer period is a stretch by itself."""
    stretches: dict[int, list[Period]] = {}
    done = 0
    for period in periods:
        if period.steps:
            stretches.setdefault(done // length, []).append(period)
            done += period.steps
    return stretches.values()


def _steps_with_loss(period: Period) -> int:
    """The steps of a period that had a loss, finite or not."""
    return period.losses if period.not_finite_step is None else max(1, period.steps)


def _divides_for_accumulation(run: RankRun) -> bool:
    """Whether the loop divides its loss by the steps of an update, which we then undo.

    It does if its most common or its largest divisor is that number. Any other division is part of its own loss.
    """
    divisors = [period.loss_divisor for period in run.periods if period.losses]
    accumulation = run.accumulation
    return accumulation > 1 and accumulation in (*multimode(divisors), max(divisors, default=1))


def _loss(period: Period, is_divided: bool) -> float:
    """The period's mean loss of one batch."""
    return (period.loss or 0) * (period.loss_divisor if is_divided else 1)


def _mean_of_first(steps: int, periods: Iterable[Period], is_divided: bool) -> float | None:
    """The mean loss of the first `steps` steps of these periods. None if one of those losses is not finite."""
    total, missing = 0.0, steps
    for period in periods:
        if period.not_finite_step is not None:
            return None
        taken = min(missing, period.losses)
        total += taken * _loss(period, is_divided)
        missing -= taken
        if not missing:
            break
    return total / steps
