"""The device's idle time in a summary: the stalls of all recorded steps, and the timeline of one."""

from lightning_gpuprof.analysis.totals.rank_run import Run
from lightning_gpuprof.schema.diagnosis import Idle, Stretch
from lightning_gpuprof.schema.summary import Gap, Interval, Stall, Timeline


def sees_gaps(run: Run) -> bool:
    return bool(run.timed.steps) and run.measures.kernels and run.measures.ran and not run.timed.sum.losses


def stall_rows(run: Run) -> list[Stall]:
    """The longest first."""
    groups: dict[tuple[str, str | None, str | None], list[Idle]] = {}
    for stall in run.tally.sum.stalls if sees_gaps(run) else ():
        groups.setdefault((stall.site.cause, stall.site.layer, stall.site.source), []).append(stall)
    rows = [
        Stall(cause, sum(stall.idle_ns for stall in group) / 1e9, sum(stall.count for stall in group), layer, source)
        for (cause, layer, source), group in groups.items()
    ]
    return sorted(rows, key=lambda row: -row.idle_s)


def timeline_of(run: Run) -> Timeline | None:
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
        gaps=[Gap(gap.name, gap.start_ns / 1e9, gap.duration_ns / 1e9, gap.layer, gap.source) for gap in saved.gaps],
    )


def _interval(stretch: Stretch) -> Interval:
    return Interval(stretch.name, stretch.start_ns / 1e9, stretch.duration_ns / 1e9, stretch.idle_ns / 1e9)
