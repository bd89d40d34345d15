"""The figures over all ranks of a job, and the straggler that holds the others up.

Only one rank is kept summed. Each rank is reduced to a `RankTotal`, and everything here is worked out from those.
"""

from collections.abc import Callable, Iterable
from math import inf
from operator import attrgetter
from statistics import fmean, median_low
from typing import NamedTuple

from lightning_gpuprof.analysis.totals.costs import CostCalculator
from lightning_gpuprof.analysis.totals.rank_run import NOT_COMPUTE, OwnTime, RankRun, RankTotal, StepDigest, known_flops
from lightning_gpuprof.analysis.totals.steady_steps import steady_cycles, sum_cycles
from lightning_gpuprof.analysis.totals.throughput import ALL_PHASES, Throughput
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.schema.records import MOST_RANKS, PHASES, Cycle, Record, total
from lightning_gpuprof.schema.summary import Job, Straggler

_STRAGGLER_SHARE = 0.1  # of a step: a rank must be this far behind the usual one
# The least lag that is no noise: in kernels, in a wait, and in any time on the host's clock.
_LEAST_S, _LEAST_WAIT_S, _LEAST_ON_THE_HOST_S = 1e-3, 5e-3, 15e-3
_MORE_WORK = 1.1  # times the usual rank's FLOPs

_STEPS_COMPARED = 8  # the latest recorded steps of each rank


def choose_rank(
    streams: Iterable[Iterable[Record]], rank: int | None, source: object
) -> tuple[RankRun, list[RankTotal]]:
    """Reads each rank's records. Returns the rank to show in detail, and the totals of all that recorded a step.

    By default the rank shown is the lowest that recorded a step. `source` names the input in errors.
    """
    chosen: RankRun | None = None
    totals: dict[int, RankTotal] = {}
    for run in map(RankRun.from_records, streams):
        number = run.header.rank
        if number in totals:
            raise InputError(f"{source} holds several files of rank {number}. Give one of them, or one for each rank.")
        if run.steps:
            totals[number] = rank_total(run)
        if rank in (None, number) and (chosen is None or _preference(run) < _preference(chosen)):
            chosen = run
    if chosen is None:
        raise InputError(f"{source} has no rank {rank}. Its ranks: {', '.join(map(str, sorted(totals)[:20]))}.")
    if not chosen.steps:
        reasons = "".join(f" {note.message}" for note in chosen.notes)
        raise InputError(f"{source} holds no finished step.{reasons}")
    return chosen, [totals[number] for number in sorted(totals)]


def _preference(run: RankRun) -> tuple[bool, int]:
    return not run.steps, run.header.rank


def rank_total(run: RankRun) -> RankTotal:
    """Reduces a rank that has recorded a step to what the job's figures need."""
    summed, throughput = run.summed, Throughput(run, CostCalculator(run))
    latest = run.steps[-_STEPS_COMPARED:]
    waited_on_the_host = any(stall.site.cause == "communication" for stall in summed.stalls)
    return RankTotal(
        rank=run.header.rank,
        steps=len(run.steps),
        flops=known_flops(total(run.phase(phase) for phase in ALL_PHASES)),
        time_ns=total(run.phase(phase) for phase in PHASES).time_ns if run.timed.steps else None,
        communication_ns=run.phase("communication").time_ns,
        gpu=run.header.gpu,
        step_time_s=throughput.step_time_s,
        profiled_step_time_s=throughput.profiled_step_time_s(),
        data_wait_s=throughput.data_wait_s,
        samples_per_s=throughput.samples_per_s,
        tokens_per_s=throughput.tokens_per_s,
        ranks_per_batch=summed.ranks_per_batch,
        communicates="communication" in summed.layers or waited_on_the_host or summed.exposed_communication_ns is None,
        own_times=[step.own for step in latest if step.own is not None and run.gives_rates],
        undisturbed_s=sum(ns for (phase, _), ns in run.recorded.fastest_ns.items() if phase not in NOT_COMPUTE) / 1e9,
        recorded_load_ratio=_load_ratio(latest, sum_cycles(steady_cycles(run))),
    )


def _load_ratio(recorded: list[StepDigest], steady: Cycle | None) -> float | None:
    """The mean size of the recorded batches, over that of the steady steps' batches."""
    sizes = [step.load.size for step in recorded if step.load and step.load.size]
    if not sizes or steady is None or steady.load is None or not steady.load.size:
        return None
    return fmean(sizes) / (steady.load.size / steady.steps)


def job_of(run: RankRun, ranks: list[RankTotal]) -> Job:
    """The job's totals and rates. Its FLOP/s are all ranks' FLOPs over the time of the busiest one."""
    if not run.measures.ran:
        return _estimated_job(run)
    known = [rank.flops for rank in ranks if rank.flops is not None]
    flops = sum(known) if len(known) == len(ranks) else None
    busiest = _busiest(ranks)
    same_steps = len({rank.steps for rank in ranks}) == 1
    rate = None
    if run.gives_rates and same_steps and flops is not None and busiest is not None and busiest.time_ns:
        rate = flops / (busiest.time_ns / 1e9)
    lag, world_size = find_straggler(ranks), max(run.header.world_size, len(ranks))
    slowest = lag or busiest
    return Job(
        world_size=world_size,
        ranks=[rank.rank for rank in ranks],
        flops=flops,
        flops_per_s=rate,
        slowest_rank=None if slowest is None else slowest.rank,
        samples_per_s=_job_rate([rank.samples_per_s for rank in ranks], ranks, world_size),
        tokens_per_s=_job_rate([rank.tokens_per_s for rank in ranks], ranks, world_size),
        straggler=lag and Straggler(lag.rank, lag.cause),
    )


def _estimated_job(run: RankRun) -> Job:
    """An estimate is of one rank, and the others are like it. All its rates are over the step time."""
    own, world_size = rank_total(run), min(run.header.world_size, MOST_RANKS)
    flops = own.flops and world_size * own.flops
    return Job(
        world_size=world_size,
        ranks=list(range(world_size)),
        flops=flops,
        flops_per_s=flops / (own.steps * own.step_time_s) if flops is not None and own.step_time_s else None,
        slowest_rank=None,
        samples_per_s=own.samples_per_s and world_size * own.samples_per_s,
        tokens_per_s=own.tokens_per_s and world_size * own.tokens_per_s,
        nodes=run.header.nodes,
    )


def _busiest(ranks: list[RankTotal]) -> RankTotal | None:
    """The rank with the most work of its own in a step. The others' collectives are long because they wait for it."""
    timed = [rank for rank in ranks if rank.time_ns is not None and rank.steps]
    return max(timed, key=lambda rank: ((rank.time_ns or 0) - rank.communication_ns) / rank.steps, default=None)


def _job_rate(rates: list[float | None], ranks: list[RankTotal], world_size: int) -> float | None:
    """The sum of the ranks' rates, in which a batch that several work on counts once."""
    if world_size == 1:
        return rates[0] if rates else None
    shares = [
        rate / rank.ranks_per_batch for rate, rank in zip(rates, ranks, strict=True) if rate and rank.ranks_per_batch
    ]
    return sum(shares) if len(shares) == world_size else None


class RankLag(NamedTuple):
    """How far a rank is behind the usual rank for one cause, in seconds of a step."""

    rank: int
    cause: str
    lag_s: float
    usual_s: float  # what the usual rank spends on that cause
    flops_ratio: float | None = None  # to the usual rank's, if it is well above 1
    communication_s: float = 0.0  # exposed, on the rank that waits least


def find_straggler(ranks: list[RankTotal]) -> RankLag | None:
    """The largest lag of the rank that is furthest behind, or None if no rank is far enough behind.

    Ranks that wait for each other all have the same step time, so they are compared by what they spend on their own.
    """
    if len(ranks) < 2 or not all(rank.communicates for rank in ranks):
        return None
    lags = _LagFinder(ranks)
    by_rank = [lags.of(rank) for rank in ranks]
    behind_s = [sum(lag.lag_s for lag in its_lags) for its_lags in by_rank]
    last = behind_s.index(max(behind_s))
    step_s = ranks[last].step_time_s or ranks[last].profiled_step_time_s
    if not step_s or behind_s[last] - median_low(behind_s) < _STRAGGLER_SHARE * step_s:
        return None
    least_wait_s = min((fmean(own.waiting_s for own in rank.own_times) for rank in ranks if rank.own_times), default=0)
    return max(by_rank[last], key=attrgetter("lag_s"))._replace(communication_s=least_wait_s)


class _Spread(NamedTuple):
    """A figure's lowest and median value over the recorded steps. Noise only adds time, so a lag must show in both."""

    lowest: float
    middle: float

    def above(self, other: "_Spread") -> float:
        return min(self.lowest - other.lowest, self.middle - other.middle)


class _AcrossRanks:
    """One figure of each rank, and that of the usual rank, which is their median."""

    def __init__(self, ranks: list[RankTotal], values_of: Callable[[RankTotal], list[float]]) -> None:
        values = {rank.rank: values_of(rank) for rank in ranks}
        if not all(values.values()):
            values = {rank.rank: [0.0] for rank in ranks}
        self._spreads = {rank: _Spread(min(each), median_low(each)) for rank, each in values.items()}
        self._usual = _Spread(*map(median_low, zip(*self._spreads.values(), strict=True)))
        self.usual = self._usual.lowest

    @classmethod
    def recorded(cls, ranks: list[RankTotal], name: str) -> "_AcrossRanks":
        """The figure that is this field of `OwnTime`."""
        figure: Callable[[OwnTime], float] = attrgetter(name)
        return cls(ranks, lambda rank: list(map(figure, rank.own_times)))

    def lag(self, rank: RankTotal) -> float:
        return self._spreads[rank.rank].above(self._usual)

    def ratio(self, rank: RankTotal) -> float:
        return 1 + self.lag(rank) / self.usual if self.usual else 1.0


class _LagFinder:
    """Finds where a rank lags by more than noise: in its wait for data, in its compute, or on its host."""

    def __init__(self, ranks: list[RankTotal]) -> None:
        if all(rank.data_wait_s is not None for rank in ranks):
            self._data = _AcrossRanks(ranks, lambda rank: [rank.data_wait_s or 0.0])
        else:
            self._data = _AcrossRanks.recorded(ranks, "data_s")
        if ranks[0].gpu:
            self._compute = _AcrossRanks.recorded(ranks, "compute_s")
        else:  # on a CPU, other processes disturb another layer in each step, so each counts at its fastest
            self._compute = _AcrossRanks(ranks, lambda rank: [rank.undisturbed_s] if rank.own_times else [])
        self._paused = _AcrossRanks(ranks, lambda rank: sorted(own.paused_s for own in rank.own_times)[:1])
        self._flops, self._host, self._running = (
            _AcrossRanks.recorded(ranks, name) for name in ("flops", "host_s", "running_s")
        )
        self._batch_size = _AcrossRanks(ranks, lambda rank: [rank.recorded_load_ratio or 1.0])

    def of(self, rank: RankTotal) -> list[RankLag]:
        return list(filter(None, (self._in_data(rank), self._in_compute(rank), self._on_the_host(rank))))

    def _in_data(self, rank: RankTotal) -> RankLag | None:
        lag_s = min(self._data.lag(rank), _room_s(rank))
        return RankLag(rank.rank, "data", lag_s, self._data.usual) if lag_s >= _LEAST_WAIT_S else None

    def _in_compute(self, rank: RankTotal) -> RankLag | None:
        """Discounts what larger recorded batches can explain by chance, up to the square that attention costs."""
        usual_s, flops_ratio = self._compute.usual, self._flops.ratio(rank)
        lag_s = self._compute.lag(rank) - usual_s * max(0, self._batch_size.ratio(rank) ** 2 - 1)
        has_more_work = flops_ratio > _MORE_WORK
        if ((rank.gpu or has_more_work) and lag_s >= _LEAST_S) or _stands_out(rank, lag_s, usual_s):
            return RankLag(rank.rank, "compute", lag_s, usual_s, flops_ratio if has_more_work else None)
        return None

    def _on_the_host(self, rank: RankTotal) -> RankLag | None:
        """A host lags only if it pauses for longer, or runs for longer.

        More idle time is no evidence alone: another rank's gaps are hidden while its collective spins on its GPU.
        """
        lag_s = self._paused.lag(rank) if _stands_out(rank, self._paused.lag(rank), self._paused.usual) else 0.0
        if _stands_out(rank, self._running.lag(rank), self._running.usual):
            lag_s = max(lag_s, min(self._running.lag(rank), self._host.lag(rank)))
        lag_s = min(lag_s, _room_s(rank))
        return RankLag(rank.rank, "host", lag_s, self._host.usual) if lag_s >= _LEAST_WAIT_S else None


def _room_s(rank: RankTotal) -> float:
    """The most that data and the host can cost a steady step. Kernels that are queued cover the rest."""
    if rank.step_time_s is None:
        return inf
    compute_s = min((own.compute_s for own in rank.own_times), default=0) if rank.gpu else 0
    return rank.step_time_s - compute_s / (rank.recorded_load_ratio or 1)


def _stands_out(rank: RankTotal, lag_s: float, usual_s: float) -> bool:
    """Whether a lag on the host's clock doubles the usual time, which other processes and profiling seldom do."""
    return len(rank.own_times) > 1 and lag_s >= max(_LEAST_ON_THE_HOST_S, usual_s)
