"""The place of a long gap: the line that the host was running, or else the work on either side."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import attrgetter, itemgetter

from lightning_gpuprof.analysis.attribution import intervals
from lightning_gpuprof.analysis.attribution.intervals import Labelled
from lightning_gpuprof.analysis.attribution.layout import Layout
from lightning_gpuprof.analysis.attribution.places import ACCUMULATION, OUTSIDE
from lightning_gpuprof.analysis.attribution.sweep_state import NO_OPERATOR, LaunchedWork, StepAccumulator
from lightning_gpuprof.schema.diagnosis import OUR_WORK, PROFILER, Caller, StallSite
from lightning_gpuprof.schema.trace import Kind, Span

_UNKNOWN = Caller(library=None)
_OWN_PART = 0.2  # of a gap, for a line to be told from the others in it
_MANY_CALLS, _OPERATORS_SHARE = 20, 0.25  # of a gap in which the host dispatches operators that launch nothing
_start = attrgetter("start")


class LongGaps:
    """Long gaps are few, so nothing is prepared until the first one is asked about."""

    def __init__(self, layout: Layout, steps: Sequence[StepAccumulator], callers: Sequence[Labelled[Caller]]) -> None:
        self._layout, self._steps, self._callers = layout, steps, callers

    def of_the_device(self, start: int, following: LaunchedWork | None) -> StallSite:
        """The work was queued, and yet it started late."""
        started = bisect_right(self._by_start, start, key=lambda queued: queued.activity.start)
        return _site_between(self._by_start[started - 1] if started else None, following)

    def of_the_host(self, start: int, end: int) -> Iterator[Labelled[StallSite]]:
        """The host launched nothing in this time. Each line that took much of it gets a part."""
        launched = bisect_right(self._by_launch, start, key=lambda queued: queued.launch.end)
        previous = self._by_launch[launched - 1] if launched else None
        following = self._by_launch[launched] if launched < len(self._by_launch) else None
        around = _site_between(previous, following)
        calls = self._calls_between(start if previous is None else previous.launch.end, end)
        longest = _holding_most(calls, start, end)
        in_operators = intervals.overlap([(start, end)], intervals.union(calls))
        is_dispatching = len(calls) >= _MANY_CALLS and in_operators > _OPERATORS_SHARE * (end - start)
        phases = {queued and queued.place.phase for queued in (previous, following)}
        is_inside_torch = phases in ({"backward"}, {"optimizer"})  # as far as one can tell with no stack
        for since, until, caller in self._lines(start, end):
            if caller == OUR_WORK:
                yield since, until, PROFILER
                continue
            is_users_own = caller.source is not None and caller.library == ""
            is_torchs = is_inside_torch if caller.library is None else caller.function.startswith("torch.")
            layer = intervals.label_at(self._layers, (since + until) // 2)
            site = StallSite(
                "other",
                around.phase,
                layer=layer if layer or is_users_own else around.layer,
                source=caller.source,
                library=caller.library or "",
                function=caller.function,
                operator=longest.name if longest else "",
                is_host_work=is_users_own or not (is_torchs or is_dispatching),
                between=None if is_users_own else around.between,
            )
            yield since, until, site

    def _lines(self, start: int, end: int) -> Iterator[Labelled[Caller]]:
        times: Counter[Caller] = Counter()
        index = bisect_right(self._callers, start, key=itemgetter(1))
        while index < len(self._callers) and self._callers[index][0] < end:
            since, until, caller = self._callers[index]
            is_sampled_too_late = caller.library is not None and until > end
            if not is_sampled_too_late:
                times[caller] += min(end, until) - max(start, since)
            index += 1
        main = {caller: time for caller, time in times.items() if time >= _OWN_PART * (end - start)}
        main = main or dict(times.most_common(1)) or {_UNKNOWN: 1}
        since, whole, done = start, sum(main.values()), 0
        for caller, time in main.items():
            done += time
            until = start + (end - start) * done // whole
            yield since, until, caller
            since = until

    def _calls_between(self, start: int, end: int) -> list[Span]:
        """The operators and the calls of the runtime that the loop began in this time."""
        layout = self._layout
        return [
            span
            for thread, spans in layout.threads.items()
            if thread == layout.main or layout.outlines[thread].nodes
            for span in spans[bisect_left(spans, start, key=_start) : bisect_left(spans, end, key=_start)]
            if span.kind is Kind.LAUNCH or (span.kind is Kind.OPERATOR and span.name.startswith("aten::"))
        ]

    @cached_property
    def _by_launch(self) -> list[LaunchedWork]:
        of_the_loop = (queued for step in self._steps for queued in step.queued if queued.place.mark != "background")
        return sorted(of_the_loop, key=lambda queued: queued.launch.end)

    @cached_property
    def _by_start(self) -> list[LaunchedWork]:
        return sorted(self._by_launch, key=lambda queued: queued.activity.start)

    @cached_property
    def _layers(self) -> list[Labelled[str]]:
        ranges = self._layout.ranges.get(self._layout.main, ())
        return intervals.innermost((span.start, span.end, span.name) for span in ranges if span.kind is Kind.LAYER)


def _holding_most(calls: list[Span], start: int, end: int) -> Span | None:
    """The call that takes most of this time. The runtime's says more than the operator around it."""

    def time_in(some: list[Span]) -> int:
        return intervals.overlap([(start, end)], intervals.union(some))

    of_runtime = [call for call in calls if call.kind is Kind.LAUNCH]
    longest = max(calls, key=lambda call: call.end - call.start, default=None)
    if 2 * time_in(of_runtime) > end - start:
        return max(of_runtime, key=lambda call: call.end - call.start)
    return longest if longest is not None and 2 * time_in([longest]) > end - start else None


def _site_between(previous: LaunchedWork | None, following: LaunchedWork | None) -> StallSite:
    layers = (_layer(queued) for queued in (following, previous) if queued is not None)
    return StallSite(
        "other",
        "" if following is None else following.place.phase,
        layer=next(filter(None, layers), None),
        between=(_name(previous) if previous else "the start", _name(following) if following else "the end"),
    )


def _layer(queued: LaunchedWork) -> str | None:
    return None if queued.place.layer in (ACCUMULATION, OUTSIDE) else queued.place.layer


def _name(queued: LaunchedWork) -> str:
    """The most telling name that the trace has for some work."""
    place = queued.place
    if _layer(queued):
        return place.row if place.phase == "forward" else f"{place.phase} of {place.row}"
    if place.phase == "optimizer":
        return "the optimizer"
    if queued.operator != NO_OPERATOR:
        return queued.operator
    return place.ranges[-1] if place.ranges else place.phase
