"""The rank that holds the others up. ``docs/jobs.md`` has the rule.

Ranks that wait for each other all have the same step time, so they are compared by what they spend on their own.
"""

from collections.abc import Callable, Iterator
from operator import attrgetter
from statistics import fmean, median_low
from typing import NamedTuple

from lightning_gpuprof.analysis.totals.own_time import OwnTime
from lightning_gpuprof.analysis.totals.rank_run import RankTotal

_STEP_SHARE = 0.1
_LEAST_S = 1e-3
# Other processes slow the host, and profiling does. A time on its clock must stand out further.
_LEAST_ON_THE_HOST_S, _RATIO_ON_THE_HOST = 5e-3, 2.0
_MORE_WORK = 1.1


class Holdup(NamedTuple):
    """A rank's lag in one cause. Times are of a step."""

    rank: int
    cause: str
    lag_s: float
    usual_s: float  # what the usual rank spends on that cause
    flops_ratio: float | None = None  # to the usual rank's, if it is well above 1
    communication_s: float = 0.0  # exposed, on the rank that waits least


class _Spread(NamedTuple):
    """Of a figure over the recorded steps. Noise only adds time, so a lag must show in both."""

    lowest: float
    middle: float

    def above(self, other: "_Spread") -> float:
        return min(self.lowest - other.lowest, self.middle - other.middle)


class _Figure:
    """One figure of all ranks, beside that of the usual rank."""

    def __init__(self, ranks: list[RankTotal], values_of: Callable[[RankTotal], list[float]]) -> None:
        values = {rank.rank: values_of(rank) for rank in ranks}
        if not all(values.values()):
            values = {rank.rank: [0.0] for rank in ranks}
        self._spreads = {rank: _Spread(min(each), median_low(each)) for rank, each in values.items()}
        self._usual = _Spread(*map(median_low, zip(*self._spreads.values(), strict=True)))
        self.usual = self._usual.lowest

    @classmethod
    def recorded(cls, ranks: list[RankTotal], name: str) -> "_Figure":
        figure: Callable[[OwnTime], float] = attrgetter(name)
        return cls(ranks, lambda rank: list(map(figure, rank.own_times)))

    def lag(self, rank: RankTotal) -> float:
        return self._spreads[rank.rank].above(self._usual)

    def ratio(self, rank: RankTotal) -> float:
        return 1 + self.lag(rank) / self.usual if self.usual else 1.0


def holdup_of(ranks: list[RankTotal]) -> Holdup | None:
    """The largest lag of the rank that is furthest behind; None if no rank is far enough."""
    if len(ranks) < 2 or not all(rank.communicates for rank in ranks):
        return None
    lags = _Lags(ranks)
    by_rank = [list(lags.of(rank)) for rank in ranks]
    behind_s = [sum(holdup.lag_s for holdup in holdups) for holdups in by_rank]
    last = behind_s.index(max(behind_s))
    step_s = ranks[last].step_time_s or ranks[last].profiled_step_time_s
    if not step_s or behind_s[last] - median_low(behind_s) < _STEP_SHARE * step_s:
        return None
    least_wait_s = min((fmean(own.waiting_s for own in rank.own_times) for rank in ranks if rank.own_times), default=0)
    return max(by_rank[last], key=attrgetter("lag_s"))._replace(communication_s=least_wait_s)


class _Lags:
    def __init__(self, ranks: list[RankTotal]) -> None:
        if all(rank.data_wait_s is not None for rank in ranks):
            self._data = _Figure(ranks, lambda rank: [rank.data_wait_s or 0.0])
        else:
            self._data = _Figure.recorded(ranks, "data_s")
        self._compute, self._flops, self._host, self._paused, self._running = (
            _Figure.recorded(ranks, name) for name in ("compute_s", "flops", "host_s", "paused_s", "running_s")
        )
        self._luck = _Figure(ranks, lambda rank: [rank.recorded_load_ratio or 1.0])

    def of(self, rank: RankTotal) -> Iterator[Holdup]:
        """Those that stand out of the noise."""
        # A GPU that is busy all through an unprofiled step hides the wait for data, and the host's work.
        room_s = rank.step_time_s or float("inf")
        if rank.gpu and rank.own_times:
            room_s -= min(own.compute_s for own in rank.own_times) / (rank.recorded_load_ratio or 1)
        if (lag_s := min(self._data.lag(rank), room_s)) >= _LEAST_ON_THE_HOST_S:
            yield Holdup(rank.rank, "data", lag_s, self._data.usual)
        # Its recorded batches may happen to be larger than its others. Attention grows with their square.
        by_chance_s = self._compute.usual * max(0, self._luck.ratio(rank) ** 2 - 1)
        flops_ratio = self._flops.ratio(rank) if self._flops.ratio(rank) > _MORE_WORK else None
        lag_s = self._compute.lag(rank) - by_chance_s
        is_certain = rank.gpu or flops_ratio is not None
        if (is_certain and lag_s >= _LEAST_S) or _stands_out(rank, lag_s, self._compute.usual):
            yield Holdup(rank.rank, "compute", lag_s, self._compute.usual, flops_ratio)
        # While one rank's collective spins on its GPU, the gaps between its kernels are hidden. So another's idle time
        # is no evidence alone: its host must also pause, or run, for longer.
        lags_s = [
            min(figure.lag(rank), self._host.lag(rank), room_s)
            for figure in (self._paused, self._running)
            if _stands_out(rank, figure.lag(rank), figure.usual)
        ]
        if max(lags_s, default=0) >= _LEAST_ON_THE_HOST_S:
            yield Holdup(rank.rank, "host", max(lags_s), self._host.usual)


def _stands_out(rank: RankTotal, lag_s: float, usual_s: float) -> bool:
    """For a time on the host's clock. One step alone may have met a hiccup."""
    return len(rank.own_times) > 1 and lag_s >= max(_LEAST_ON_THE_HOST_S, (_RATIO_ON_THE_HOST - 1) * usual_s)
