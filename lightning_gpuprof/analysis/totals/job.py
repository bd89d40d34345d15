"""Figures over all ranks."""

from collections.abc import Iterable
from statistics import fmean

from lightning_gpuprof.analysis.totals.costs import CostCalculator
from lightning_gpuprof.analysis.totals.rank_run import NOT_COMPUTE, RankRun, RankTotal, StepDigest, known_flops
from lightning_gpuprof.analysis.totals.steady_steps import steady_cycles, sum_cycles
from lightning_gpuprof.analysis.totals.straggler import find_straggler
from lightning_gpuprof.analysis.totals.throughput import ALL_PHASES, Throughput
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.schema.records import MOST_RANKS, PHASES, Cycle, Record, total
from lightning_gpuprof.schema.summary import Job, Straggler

_STEPS_COMPARED = 8


def rank_total(run: RankRun) -> RankTotal:
    """What the job's figures need of a rank that has recorded a step."""
    whole, pace = run.tally.sum, Throughput(run, CostCalculator(run))
    latest = run.tally.steps[-_STEPS_COMPARED:]
    waited_on_the_host = any(stall.site.cause == "communication" for stall in whole.stalls)
    return RankTotal(
        rank=run.header.rank,
        steps=len(run.tally.steps),
        flops=known_flops(total(run.phase(phase) for phase in ALL_PHASES)),
        time_ns=total(run.phase(phase) for phase in PHASES).time_ns if run.timed.steps else None,
        communication_ns=run.phase("communication").time_ns,
        gpu=run.header.gpu,
        step_time_s=pace.step_time_s,
        profiled_step_time_s=pace.profiled_step_time_s(),
        data_wait_s=pace.data_wait_s,
        samples_per_s=pace.samples_per_s,
        tokens_per_s=pace.tokens_per_s,
        ranks_per_batch=whole.ranks_per_batch,
        communicates="communication" in whole.layers or waited_on_the_host or whole.exposed_communication_ns is None,
        own_times=[step.own for step in latest if step.own is not None and run.gives_rates],
        undisturbed_s=sum(ns for (phase, _), ns in run.tally.least_ns.items() if phase not in NOT_COMPUTE) / 1e9,
        recorded_load_ratio=_load_ratio(latest, sum_cycles(steady_cycles(run))),
    )


def _load_ratio(recorded: list[StepDigest], steady: Cycle | None) -> float | None:
    sizes = [step.load.size for step in recorded if step.load and step.load.size]
    if not sizes or steady is None or steady.load is None or not steady.load.size:
        return None
    return fmean(sizes) / (steady.load.size / steady.steps)


def choose_rank(
    streams: Iterable[Iterable[Record]], rank: int | None, source: object
) -> tuple[RankRun, list[RankTotal]]:
    """Keep one rank whole, by default the lowest that recorded a step, and only the totals of the others."""
    chosen: RankRun | None = None
    totals: dict[int, RankTotal] = {}
    for run in map(RankRun.from_records, streams):
        number = run.header.rank
        if number in totals:
            raise InputError(f"{source} holds several files of rank {number}. Give one of them, or one for each rank.")
        if run.tally.steps:
            totals[number] = rank_total(run)
        if rank in (None, number) and (chosen is None or _order(run) < _order(chosen)):
            chosen = run
    if chosen is None:
        raise InputError(f"{source} has no rank {rank}. Its ranks: {', '.join(map(str, sorted(totals)[:20]))}.")
    if not chosen.tally.steps:
        reasons = "".join(f" {note.message}" for note in chosen.notes)
        raise InputError(f"{source} holds no finished step.{reasons}")
    return chosen, [totals[number] for number in sorted(totals)]


def _order(run: RankRun) -> tuple[bool, int]:
    return not run.tally.steps, run.header.rank


def slowest(ranks: list[RankTotal]) -> RankTotal | None:
    """The rank with the most work of its own in a step. The others' collectives are long because they wait for it."""
    timed = [rank for rank in ranks if rank.time_ns is not None and rank.steps]
    return max(timed, key=lambda rank: ((rank.time_ns or 0) - rank.communication_ns) / rank.steps, default=None)


def job_of(ranks: list[RankTotal], world_size: int, rates: bool = True) -> Job:
    """All ranks' FLOPs over the slowest one's time. `rates` is False where the times say nothing of the work."""
    known = [rank.flops for rank in ranks if rank.flops is not None]
    flops = sum(known) if len(known) == len(ranks) else None
    last = slowest(ranks)
    same_steps = len({rank.steps for rank in ranks}) == 1
    rate = None
    if rates and same_steps and flops is not None and last is not None and last.time_ns:
        rate = flops / (last.time_ns / 1e9)
    holdup, world_size = find_straggler(ranks), max(world_size, len(ranks))
    return Job(
        world_size=world_size,
        ranks=[rank.rank for rank in ranks],
        flops=flops,
        flops_per_s=rate,
        slowest_rank=holdup.rank if holdup else last.rank if last else None,
        samples_per_s=_job_rate([rank.samples_per_s for rank in ranks], ranks, world_size),
        tokens_per_s=_job_rate([rank.tokens_per_s for rank in ranks], ranks, world_size),
        straggler=holdup and Straggler(holdup.rank, holdup.cause),
    )


def estimated_job(run: RankRun) -> Job:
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


def _job_rate(rates: list[float | None], ranks: list[RankTotal], world_size: int) -> float | None:
    """The sum of the ranks' rates, in which a batch that several work on counts once."""
    if world_size == 1:
        return rates[0] if rates else None
    shares = [
        rate / rank.ranks_per_batch for rate, rank in zip(rates, ranks, strict=True) if rate and rank.ranks_per_batch
    ]
    return sum(shares) if len(shares) == world_size else None
