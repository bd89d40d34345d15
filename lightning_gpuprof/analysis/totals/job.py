"""Figures over all ranks."""

from lightning_gpuprof.analysis.totals.rank_run import RankTotal
from lightning_gpuprof.schema.summary import Job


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
