"""Figures that depend on when things ran, not on where: busy time, overlap and wall time."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from lightning_gpuprof.analysis.attribution import intervals
from lightning_gpuprof.analysis.attribution.idle import GapFinder, LongGaps, stalls_by_update, stalls_of
from lightning_gpuprof.analysis.attribution.intervals import Labelled
from lightning_gpuprof.analysis.attribution.layout import Layout
from lightning_gpuprof.analysis.attribution.step_timeline import timeline_of
from lightning_gpuprof.analysis.attribution.sweep_state import StepAccumulator
from lightning_gpuprof.schema.diagnosis import NOT_THE_PROGRAMS, PROFILER, Caller, Idle, StepTimeline
from lightning_gpuprof.schema.records import Copies
from lightning_gpuprof.schema.trace import Activity, Kind, Span

_FOREVER = 2**63
_PAUSE_NS = 15_000_000  # longer than the turns of other processes on the same core
_MANY_UPDATES = 4  # one step of a GAN, or of a model with several optimizers, has fewer
_STEPS_AHEAD = 2  # as far as a timeline follows the host


class StepTiming(NamedTuple):
    """One step's figures, as `records.Step` has them."""

    exposed_communication_ns: int
    copies: dict[str, Copies]
    busy_ns: int | None = None
    elapsed_ns: int | None = None
    stalls: Sequence[Idle] = ()
    stalls_by_update: Sequence[list[Idle]] = ()
    lanes: StepTimeline | None = None
    paused_ns: int = 0


def device_timelines(
    steps: Sequence[StepAccumulator], layout: Layout, callers: list[Labelled[Caller]]
) -> Iterator[StepTiming]:
    """The host runs ahead of the device, so a step lasts from the end of the last one's work to the end of its own."""
    finder, done = GapFinder(steps, LongGaps(layout, steps, callers)), -_FOREVER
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
            lanes=timeline_of(step, nearby, start, done, gaps) if has_length else None,
            paused_ns=_paused_ns(
                gap.end - gap.start for gap in gaps if gap.site.cause not in NOT_THE_PROGRAMS and gap.site != PROFILER
            ),
        )


def _copies(step: StepAccumulator, compute: intervals.Intervals) -> dict[str, Copies]:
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


def host_communication_ns(step: StepAccumulator) -> int:
    """A collective shows as a call, a worker thread's range and a wait, so its time is their union."""
    return intervals.length(intervals.union(step.collectives))


def host_timeline(step: StepAccumulator) -> StepTiming:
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
