"""The device's idle time in a summary: the stalls of all recorded steps, and the timeline of one."""

from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.schema.diagnosis import Stretch
from lightning_gpuprof.schema.summary import Gap, Interval, Stall, Timeline


def sees_gaps(run: RankRun) -> bool:
    return bool(run.timed.steps) and run.measures.kernels and run.measures.ran and not run.timed.sum.losses


def stall_rows(run: RankRun) -> list[Stall]:
    """The longest first."""
    rows: dict[object, Stall] = {}
    for stall in run.tally.sum.stalls if sees_gaps(run) else ():
        site = stall.site
        place = (site.layer, site.source, site.between)
        row = rows.setdefault((site.cause, place), Stall(site.cause, 0, 0, *place))
        row.idle_s += stall.idle_ns / 1e9
        row.count += stall.count
    return sorted((row for row in rows.values() if row.count or row.idle_s), key=lambda row: -row.idle_s)


def timeline_of(run: RankRun) -> Timeline | None:
    """That of the median step, among those with an update if there are any."""
    timelines = list(run.tally.timelines)
    if not timelines or not sees_gaps(run):
        return None
    with_host = [timeline for timeline in timelines if timeline.host] or timelines  # it may have finished long before
    whole = [timeline for timeline in with_host if timeline.updated] or with_host
    saved = sorted(whole, key=lambda timeline: timeline.duration_ns)[(len(whole) - 1) // 2]
    return Timeline(
        step=saved.step,
        duration_s=saved.duration_ns / 1e9,
        host=list(map(_interval, saved.host)),
        device=list(map(_interval, saved.device)),
        gaps=list(map(_gap, saved.gaps)),
    )


def _interval(stretch: Stretch) -> Interval:
    return Interval(stretch.name, stretch.start_ns / 1e9, stretch.duration_ns / 1e9, stretch.idle_ns / 1e9)


def _gap(gap: Stretch) -> Gap:
    return Gap(gap.name, gap.start_ns / 1e9, gap.duration_ns / 1e9, gap.layer, gap.source, gap.between)
