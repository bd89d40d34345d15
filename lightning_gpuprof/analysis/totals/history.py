"""The whole run, from its periods: where its wall time went, its loss, and its course for a chart."""

from collections import Counter
from collections.abc import Iterable, Iterator
from math import ceil
from statistics import multimode

from msgspec import structs

from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.schema.records import ACTIVITIES, WARM_UP_STEPS, MemorySample, Period
from lightning_gpuprof.schema.summary import History, Loss, Point

_MOST_POINTS = 500
_PARTS_OF_A_STEP = ("steps", "data")


class CycleLosses:
    """Adds the steps' losses to their periods during the run, with what only their update cycles tell of them."""

    def __init__(self) -> None:
        self._steps = self._last_cycle = 0  # the former since the last update
        self._cycle_lengths: set[int] = set()
        self._shares, self._sum_of_shares = 0, 0.0
        self._feed: object = None
        self._steps_in_epoch = 0
        self._epoch_cycle = 0  # the steps of the last epoch, if it was a single cycle

    def note_feed(self, feed: object) -> None:
        """The running step has its batch from this iterator. Each epoch has a new one."""
        if feed is not self._feed:
            is_one_cycle = not self._steps and self._last_cycle == self._steps_in_epoch
            self._epoch_cycle = self._last_cycle if is_one_cycle else 0
            self._feed, self._steps_in_epoch = feed, 0

    def add(self, period: Period, loss: float, divisor: int) -> None:
        """The finite loss of the running step, which the loop has divided by `divisor`."""
        if 1 < self._epoch_cycle < divisor:  # it divides for a longer cycle than an epoch can hold
            loss, divisor = loss * divisor / self._epoch_cycle, self._epoch_cycle
        if period.loss is not None and divisor != period.loss_divisor:
            larger = max(divisor, period.loss_divisor)
            if larger in self._cycle_lengths:  # it divides a short cycle by that cycle's own length
                period.loss *= period.loss_divisor / larger
                loss, divisor = loss * divisor / larger, larger
        period.losses += 1
        period.loss = loss if period.loss is None else period.loss + (loss - period.loss) / period.losses
        period.loss_divisor = divisor

    def add_share(self, period: Period, share: float, updated: bool) -> None:
        """The step that updates gets the sum, unless a share is missing."""
        self._shares += 1
        self._sum_of_shares += share
        if updated and self._shares == self._steps + 1:
            self.add(period, self._sum_of_shares, divisor=1)

    def end_step(self, updated: bool) -> None:
        self._steps += 1
        self._steps_in_epoch += 1
        if updated:
            self._cycle_lengths.add(self._steps)
            self._last_cycle, self._steps = self._steps, 0
            self._shares, self._sum_of_shares = 0, 0.0


def history_of(run: RankRun) -> History | None:
    """None where the run was not followed, as in a trace."""
    if not run.periods:
        return None
    spent_s = {activity: time_ns / 1e9 for activity, time_ns in _spent_ns(run.periods).items()}
    steps = sum(period.steps for period in run.periods)
    return History(steps=steps, wall_s=sum(spent_s.values()), spent_s=spent_s, points=list(_points(run, steps)))


def loss_of(run: RankRun) -> Loss | None:
    """None where no loss was seen."""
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


def memory_samples(run: RankRun) -> list[MemorySample]:
    return [period.memory for period in run.periods if period.memory is not None]


def _spent_ns(periods: list[Period]) -> dict[str, float]:
    """A step that was recorded or compiled trained too. Only what it took beyond a usual step is that cost."""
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
    """The mean of the steps that were not recorded, did not compile and did not break."""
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
    """Of about `length` steps each, or of one period where that is longer."""
    stretches: dict[int, list[Period]] = {}
    done = 0
    for period in periods:
        if period.steps:
            stretches.setdefault(done // length, []).append(period)
            done += period.steps
    return stretches.values()


def _steps_with_loss(period: Period) -> int:
    return period.losses if period.not_finite_step is None else max(1, period.steps)


def _divides_for_accumulation(run: RankRun) -> bool:
    """Its usual or largest divisor is then the steps of an update. Any other division is part of its own loss."""
    divisors = [period.loss_divisor for period in run.periods if period.losses]
    accumulation = run.accumulation
    return accumulation > 1 and accumulation in (*multimode(divisors), max(divisors, default=1))


def _loss(period: Period, is_divided: bool) -> float:
    """That of a batch."""
    return (period.loss or 0) * (period.loss_divisor if is_divided else 1)


def _mean_of_first(steps: int, periods: Iterable[Period], is_divided: bool) -> float | None:
    """None if one of those losses is not finite."""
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
