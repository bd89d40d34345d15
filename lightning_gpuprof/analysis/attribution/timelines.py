"""The figures that depend on when things ran, and not on where: busy time, overlap, and the phases' wall time.

Each step also gets a timeline that is coarse enough to be saved with it. It has the host's phases, the device's work,
and the longest gaps.
"""

import heapq
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from lightning_gpuprof.analysis.attribution import intervals
from lightning_gpuprof.analysis.attribution.idle import GapFinder, IdleGap, stalls_by_update, stalls_of
from lightning_gpuprof.analysis.attribution.intervals import Labelled
from lightning_gpuprof.analysis.attribution.layout import Layout
from lightning_gpuprof.analysis.attribution.sweep_state import StepAccumulator
from lightning_gpuprof.schema.diagnosis import NOT_THE_PROGRAMS, PROFILER, Caller, Idle, StepTimeline, Stretch
from lightning_gpuprof.schema.records import PHASES, Copies
from lightning_gpuprof.schema.trace import Activity, Kind, Span

_LISTED_GAPS = 40
_RESOLUTION = 100  # work under a hundredth of the step is drawn as a part of its neighbour
_GAP_RESOLUTION = 1000  # a gap under a thousandth of the step is not listed
_FOREVER = 2**63
_PAUSE_NS = 15_000_000  # longer than the turns of other processes on the same core
_MANY_UPDATES = 4  # one step of a GAN, or of a model with several optimizers, has fewer
_STEPS_AHEAD = 2  # as far as a timeline follows the host


class StepTiming(NamedTuple):
    """One step's figures. `Step` explains them under the same names."""

    exposed_communication_ns: int
    copies: dict[str, Copies]
    busy_ns: int | None = None
    elapsed_ns: int | None = None
    stalls: Sequence[Idle] = ()
    stalls_by_update: Sequence[list[Idle]] = ()
    timeline: StepTimeline | None = None
    paused_ns: int = 0


def device_timings(
    steps: Sequence[StepAccumulator], layout: Layout, callers: list[Labelled[Caller]]
) -> Iterator[StepTiming]:
    """The timing of each step on the device.

    The host runs ahead of the device, so a step lasts from the end of the last step's work to the end of its own.
    """
    finder = GapFinder(steps, layout, callers)
    done = -_FOREVER  # when the work of the steps so far had ended
    if layout.marks_steps:  # else the one step is all of the trace
        done = max((work.end for work in steps[0].earlier), default=done)
    for index, step in enumerate(steps):
        span, activities = step.span, step.activities
        start = max(done, min([span.start, *(activity.start for activity in activities)]))
        done = max([done, span.end, *(activity.end for activity in activities)])
        gaps = finder.between(start, done)
        nearby = steps[max(0, index - 1) : index + _STEPS_AHEAD + 1]
        has_length = bool(activities) and span.end > span.start and done > start
        kernels = [activity for activity in activities if activity.copy is None]
        compute = intervals.union(kernel for kernel in kernels if kernel.name not in step.collective_kernels)
        collectives = intervals.union(kernel for kernel in kernels if kernel.name in step.collective_kernels)
        yield StepTiming(
            exposed_communication_ns=intervals.length(collectives) - intervals.overlap(collectives, compute),
            copies=_copies(step, compute),
            busy_ns=done - start - sum(gap.end - gap.start for gap in gaps),
            elapsed_ns=done - start if has_length else None,
            stalls=stalls_of(gaps, step.syncs) if has_length else (),
            stalls_by_update=stalls_by_update(step, gaps) if len(steps) == 1 and step.updates >= _MANY_UPDATES else (),
            timeline=_timeline_of(step, nearby, start, done, gaps) if has_length else None,
            paused_ns=_paused_ns(
                gap.end - gap.start for gap in gaps if gap.site.cause not in NOT_THE_PROGRAMS and gap.site != PROFILER
            ),
        )


def _copies(step: StepAccumulator, compute: intervals.Intervals) -> dict[str, Copies]:
    """The step's copies by direction, with the time in which `compute` hid them."""
    by_direction: dict[str, list[Activity]] = {}
    for activity in step.activities:
        if activity.copy is not None:
            by_direction.setdefault(activity.copy, []).append(activity)
    if earlier := [activity for activity in step.earlier if activity.copy is not None]:
        by_direction["unattributed"] = earlier
    return {
        direction: Copies(
            count=len(copies),
            time_ns=sum(copy.end - copy.start for copy in copies),
            bytes=sum(copy.bytes for copy in copies),
            pageable=len([copy for copy in copies if copy.pageable]),
            overlapped_ns=intervals.overlap(intervals.union(copies), compute),
            maybe_pageable=len([copy for copy in copies if copy.pageable is None]),
        )
        for direction, copies in sorted(by_direction.items())
    }


def host_timing(step: StepAccumulator) -> StepTiming:
    """The timing of a step without kernels, which tells only how much of its communication was exposed."""
    if not step.collectives:
        return StepTiming(exposed_communication_ns=0, copies={})
    collectives = intervals.union(step.collectives)
    waits = intervals.union(span for span in step.collectives if "wait" in span.name)
    compute = intervals.union(step.computing)
    hidden = intervals.overlap(collectives, compute) - intervals.overlap(waits, compute)
    not_its_own = [span for span in step.marks if span.kind is Kind.OVERHEAD or span.name == "data"]
    start, end = step.span.start, step.span.end
    occupied = [(start, start), *intervals.union([*step.computing, *step.collectives, *not_its_own]), (end, end)]
    return StepTiming(
        exposed_communication_ns=intervals.length(collectives) - hidden,
        copies={},
        paused_ns=_paused_ns(after[0] - before[1] for before, after in pairwise(occupied)),
    )


def host_communication_ns(step: StepAccumulator) -> int:
    """The time in any collective. One shows as a call, a worker thread's range and a wait, which overlap."""
    return intervals.length(intervals.union(step.collectives))


def _paused_ns(gaps_ns: Iterable[int]) -> int:
    return sum(gap_ns for gap_ns in gaps_ns if gap_ns >= _PAUSE_NS)


def phase_walls(layout: Layout) -> list[dict[str, int]]:
    """For each step, the main thread's time in each phase, without nested phases and without our own work."""
    steps: list[dict[str, int]] = [{} for _ in layout.steps]
    stack: list[Span] = []
    for span in layout.ranges.get(layout.main, ()):
        if span.kind is not Kind.PHASE and span.kind is not Kind.OVERHEAD:
            continue
        while stack and stack[-1].end < span.end:
            stack.pop()
        walls, duration = steps[layout.step_at(span.start)], span.end - span.start
        own = _wall_name(span)
        walls[own] = walls.get(own, 0) + duration
        if stack:
            outer = _wall_name(stack[-1])
            walls[outer] = walls.get(outer, 0) - duration
        stack.append(span)
    return steps


def _wall_name(span: Span) -> str:
    return "overhead" if span.kind is Kind.OVERHEAD else span.name


def _timeline_of(
    step: StepAccumulator, nearby: Sequence[StepAccumulator], start: int, end: int, gaps: list[IdleGap]
) -> StepTimeline:
    """Draw a step's timeline. As the host runs ahead, it may be in any of the `nearby` steps in that time."""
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
    """The host's phases. Neighbours are joined if they have the same name, or are too short to draw."""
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
    """The step's phases on the host. A pass that the trace does not mark lasts from its first launch to its last."""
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
