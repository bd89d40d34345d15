"""A step's timeline, coarse enough to be saved with it: the host's phases, the device's work, and the longest gaps."""

import heapq
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from lightning_gpuprof.analysis.attribution import intervals
from lightning_gpuprof.analysis.attribution.idle import IdleGap
from lightning_gpuprof.analysis.attribution.intervals import Labelled
from lightning_gpuprof.analysis.attribution.sweep_state import StepAccumulator
from lightning_gpuprof.schema.diagnosis import StepTimeline, Stretch
from lightning_gpuprof.schema.records import PHASES
from lightning_gpuprof.schema.trace import Kind

_LISTED_GAPS = 40
_RESOLUTION = 100  # what is shorter than this part of the step is drawn as a part of its neighbour
_GAP_RESOLUTION = 1000


def timeline_of(
    step: StepAccumulator, nearby: Sequence[StepAccumulator], start: int, end: int, gaps: list[IdleGap]
) -> StepTimeline:
    """`nearby` are the steps that the host may be in between `start` and `end`, as it runs ahead of the device."""
    visible = (gap for gap in gaps if (gap.end - gap.start) * _GAP_RESOLUTION >= end - start)
    listed = heapq.nlargest(_LISTED_GAPS, visible, key=lambda gap: gap.end - gap.start)
    listed.sort(key=lambda gap: gap.start)
    return StepTimeline(
        step=step.span.number,
        duration_ns=end - start,
        updated=step.updates > 0,
        host=_host_lane(nearby, start, end),
        device=_device_lane(_labelled_work(step), start, end, gaps, listed),
        gaps=[_listed_gap(gap, start) for gap in listed],
    )


def _listed_gap(gap: IdleGap, origin: int) -> Stretch:
    site = gap.site
    layer = gap.before.place.layer if site.cause == "launch" and gap.before else site.layer
    start_ns, duration_ns = gap.start - origin, gap.end - gap.start
    return Stretch(site.cause, start_ns, duration_ns, layer=layer, source=site.source, between=site.between)


def _host_lane(steps: Sequence[StepAccumulator], start: int, end: int) -> list[Stretch]:
    lane: list[Stretch] = []
    shortest_ns = (end - start) // _RESOLUTION
    for since, until, name in intervals.innermost(span for step in steps for span in _host_phases(step)):
        since, until = max(since, start) - start, min(until, end) - start
        if since >= until:
            continue
        last = lane[-1] if lane else None
        is_near = last is not None and since - last.start_ns - last.duration_ns < shortest_ns
        if last is not None and is_near and (last.name == name or until - last.start_ns < shortest_ns):
            last.duration_ns = until - last.start_ns
        else:
            lane.append(Stretch(name, since, until - since))
    return lane


def _host_phases(step: StepAccumulator) -> Iterator[Labelled[str]]:
    """A pass that the trace does not mark lasts from its first launch to its last."""
    marked = set()
    for span in step.marks:
        if span.kind is Kind.PHASE or span.kind is Kind.OVERHEAD:
            marked.add(span.name)
            yield span.start, span.end, span.name if span.kind is Kind.OVERHEAD or span.name in PHASES else "other"
    unmarked = {"forward", "backward"} - marked
    if unmarked:
        in_passes = [queued for queued in step.queued if queued.place.phase in unmarked]
        in_passes.sort(key=lambda queued: queued.launch.start)
        for phase, group in groupby(in_passes, key=lambda queued: queued.place.phase):
            run = list(group)
            yield run[0].launch.start, run[-1].launch.end, phase


def _device_lane(
    works: list[Labelled[str]], start: int, end: int, gaps: list[IdleGap], listed: list[IdleGap]
) -> list[Stretch]:
    """All that the listed gaps leave of the step. Each part is named after the phase that has most of its time."""
    shortest_ns = max(1, (end - start) // _RESOLUTION)
    parts = [
        (cut, min(cut + shortest_ns, until))
        for since, until in zip(
            [start, *(gap.end for gap in listed)], [*(gap.start for gap in listed), end], strict=True
        )
        for cut in range(since, until, shortest_ns)
    ]
    busy, idle = _time_in_parts(works, parts), _time_in_parts([(gap.start, gap.end, "") for gap in gaps], parts)
    lane: list[Stretch] = []
    for (since, until), times, idle_times in zip(parts, busy, idle, strict=True):
        name = max(times, key=times.__getitem__, default=lane[-1].name if lane else "other")
        _extend(lane, Stretch(name, since - start, until - since, sum(idle_times.values())))
    return lane


def _time_in_parts(labelled: list[Labelled[str]], parts: intervals.Intervals) -> list[dict[str, int]]:
    """For each part, the time that each label has in it."""
    times: list[dict[str, int]] = [defaultdict(int) for _ in parts]
    starts, ends = [since for since, _ in parts], [until for _, until in parts]
    for start, end, label in labelled:
        first = bisect_right(ends, start)
        if first < len(parts) and starts[first] <= start < end <= ends[first]:  # as nearly all do, it lies in one
            times[first][label] += end - start
            continue
        for index in range(first, bisect_left(starts, end)):
            times[index][label] += min(end, ends[index]) - max(start, starts[index])
    return times


def _extend(lane: list[Stretch], part: Stretch) -> None:
    if lane and lane[-1].name == part.name and lane[-1].start_ns + lane[-1].duration_ns == part.start_ns:
        lane[-1].duration_ns += part.duration_ns
        lane[-1].idle_ns += part.idle_ns
    else:
        lane.append(part)


def _labelled_work(step: StepAccumulator) -> list[Labelled[str]]:
    phases = {id(queued.activity): queued.place.phase for queued in step.queued}
    works = [(work.start, work.end, "unattributed") for work in step.earlier]
    for work in step.activities:
        if work.name in step.collective_kernels:
            name = "communication"
        elif work.copy in ("to_device", "to_host"):
            name = "copy"
        else:
            name = phases.get(id(work), "unattributed")
        works.append((work.start, work.end, name))
    return works
