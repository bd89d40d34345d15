"""Figures over all ranks."""

from collections.abc import Iterable

from lightning_gpuprof.analysis.totals.rank_run import RankTotal, Run
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.schema.records import Record
from lightning_gpuprof.schema.summary import Job


def rank_total(run: Run) -> RankTotal:
    """What the job's figures need of a rank that has recorded a step."""
    return RankTotal.of(run.header.rank, run.tally.sum, len(run.tally.steps), bool(run.timed.steps))


def choose_rank(streams: Iterable[Iterable[Record]], rank: int | None, source: object) -> tuple[Run, list[RankTotal]]:
    """Keep one rank whole, by default the lowest that recorded a step, and only the totals of the others."""
    chosen: Run | None = None
    totals: dict[int, RankTotal] = {}
    for run in map(Run.from_records, streams):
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


def _order(run: Run) -> tuple[bool, int]:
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
    return Job(
        world_size=max(world_size, len(ranks)),
        ranks=[rank.rank for rank in ranks],
        flops=flops,
        flops_per_s=rate,
        slowest_rank=last.rank if last else None,
    )
