"""The records of a whole run, with figures that a test chooses."""

import math

from lightning_gpuprof import Profile
from lightning_gpuprof.analysis.totals.job import rank_total
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.summary import summarize
from lightning_gpuprof.schema.records import Cycle, Header, Load, Period, Step, Work
from tests.support.profiles import MS

HEADER = Header(2, "run", "kernels", gpu=True)


def recorded(**fields):
    """A step of 10 ms whose kernels take 8."""
    layers = {"forward": {"net": Work(10**9, 3 * MS)}, "backward": {"net": Work(2 * 10**9, 5 * MS)}}
    return Step(10, updates=1, samples=4, elapsed_ns=10 * MS, busy_ns=8 * MS, layers=layers, **fields)


def steps(count, *, ms=lambda step: 10, wait_ms=lambda step: 0, loss=None, load=None, memory=None, between_ms=None):
    """A period and a cycle for each step. Every option is a function of the step's number; `ms` includes the wait."""
    records = []
    for step in range(count):
        time_ns, wait_ns = round(ms(step) * MS), round(wait_ms(step) * MS)
        spent_ns = {"steps": time_ns - wait_ns, "data": wait_ns}
        spent_ns |= {activity: time * MS for activity, time in ((between_ms and between_ms(step)) or {}).items()}
        period = Period(step, 1, spent_ns, memory=memory and memory(step))
        if loss and math.isfinite(loss(step)):
            period.loss, period.losses = loss(step), 1
        elif loss:
            period.not_finite_step = step
        work = load(step) if load else Load(4, 512, 512 * 128, nodes=100)
        records += [period, Cycle(step, 1, time_ns, wait_ns, warmth=min(step, 10), load=work)]
    return records


def run_of(*records, step=None):
    return RankRun.from_records([HEADER, step or recorded(), *records])


def summary_of(*records, step=None, **figures):
    """`figures` replace those of the summary."""
    run = run_of(*records, step=step)
    summary = summarize(run, [rank_total(run)])
    for key, value in figures.items():
        setattr(summary, key, value)
    return summary


def profile_of(*records, **options):
    return Profile(summary_of(*records, **options))


def advice(*records, **options):
    return {finding.id: finding for finding in summary_of(*records, **options).findings if finding.level == "advice"}
