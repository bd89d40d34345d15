"""Why the device was idle: the cause and the place of each gap in its work. Gaps and busy time add up to the step.

A gap lasts until the host launches the next work, and then until the device starts it, so one gap may have several
causes. `GapFinder` gives each part one of these:

- "data", "copy", "communication" or "compile", while the host was in a range or a call of that kind.
- "sync", while the host was catching up after a synchronisation.
- "launch", while it was launching the next kernel, and for the microseconds between queued kernels.
- "other", if it launched nothing for over a millisecond, or queued work started late. `_LongGaps` finds the line of
  code that was running then, or else names the work on either side.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter, itemgetter

from msgspec import Struct

from lightning_gpuprof.analysis.attribution import intervals
from lightning_gpuprof.analysis.attribution.intervals import Labelled
from lightning_gpuprof.analysis.attribution.layout import Layout
from lightning_gpuprof.analysis.attribution.places import ACCUMULATION, OUTSIDE
from lightning_gpuprof.analysis.attribution.sweep_state import NO_OPERATOR, QueuedWork, StepAccumulator
from lightning_gpuprof.analysis.attribution.syncs import Sync, name_sources
from lightning_gpuprof.schema.diagnosis import OUR_WORK, PROFILER, Caller, Idle, StallSite, summed_stalls
from lightning_gpuprof.schema.trace import Kind, Span

_UNKNOWN = Caller(library=None)
_OWN_PART = 0.2  # the share of a gap that a line must take to be listed apart
# With so many calls, which take this share of a gap, the host is dispatching operators that launch nothing.
_MANY_CALLS, _OPERATORS_SHARE = 20, 0.25
_start = attrgetter("start")
_LATENCY_NS = 50_000  # queued work that starts later than this has waited for something
_LONGEST_LAUNCH_NS = 1_000_000  # a host that launches nothing for longer is doing something else
_RESTART_NS = 100_000  # what a synchronisation costs even if the queue was empty: the way back, and the next launch
_PHASE_CAUSES = {"data": "data", "transfer": "copy"}


class IdleGap(Struct, gc=False):
    """A stretch of idle time that has one cause."""

    start: int
    end: int
    site: StallSite
    before: QueuedWork | None  # the work that ended it, if its launch is known
    host_ns: int = 0  # as in `Idle`


class GapFinder:
    """Finds and explains the gaps in a trace's device work. Call `between` for each step, in order."""

    def __init__(self, steps: Sequence[StepAccumulator], layout: Layout, callers: Sequence[Labelled[Caller]]) -> None:
        self._sites, self._long_gaps = _Sites(), _LongGaps(layout, steps, callers)
        self._work = sorted(
            (work for step in steps for work in step.earlier + step.activities), key=lambda work: work.start
        )
        self._queued = {id(queued.activity): queued for step in steps for queued in step.queued}
        self._collectives = {name for step in steps for name in step.collective_kernels}
        self._blocked = intervals.innermost(span for step in steps for span in self._blocking_host(step))
        self._blocked_ends = [end for _, end, _ in self._blocked]
        self._syncs = sorted((sync for step in steps for sync in step.syncs), key=lambda sync: sync.end)
        name_sources(self._syncs, [span for step in steps for span in step.marks if span.kind is Kind.SOURCE])
        self._next_work = self._next_sync = self._busy_until = 0
        self._last_sync: StallSite | None = None
        self._lost_lead_ns = 0  # how far ahead the host would still be without the last synchronisations

    def _blocking_host(self, step: StepAccumulator) -> Iterator[Labelled[StallSite]]:
        """The times in which the host is known to be kept from launching."""
        for span in step.marks:
            if (site := self._site_of_mark(span)) is not None:
                yield span.start, span.end, site
        for queued in step.queued:
            if queued.activity.pageable is not False and queued.place.mark != "background":
                yield queued.launch.start, queued.launch.end, self._sites["copy", queued.place.phase]

    def _site_of_mark(self, span: Span) -> StallSite | None:
        if span.kind is Kind.OVERHEAD:
            return self._sites["compile", ""] if span.name == "compile" else PROFILER
        if span.kind is Kind.COMMUNICATION:
            return self._sites["communication", ""]
        if span.kind is Kind.PHASE and span.name in _PHASE_CAUSES:
            return self._sites[_PHASE_CAUSES[span.name], span.name]
        return None

    def between(self, start: int, end: int) -> list[IdleGap]:
        """The gaps between two times, in order. Each call must begin where the last one ended, or later."""
        gaps: list[IdleGap] = []
        works, index = self._work, self._next_work
        busy_until = max(start, self._busy_until) if index else start
        while index < len(works) and works[index].start < end:
            work = works[index]
            if work.start > busy_until:
                gaps += self._explain(busy_until, work.start, self._queued.get(id(work)))
            if work.end > busy_until:
                busy_until = work.end
            index += 1
        if busy_until < end:
            gaps += self._host_was_late(busy_until, end, None)
        self._next_work, self._busy_until = index, busy_until
        return gaps

    def _explain(self, start: int, end: int, before: QueuedWork | None) -> list[IdleGap]:
        """Split a gap into the time until the host launched the work `before`, and the device's delay after that."""
        launched = start if before is None else before.launch.end
        if launched > start and end - launched <= _LATENCY_NS:
            return self._host_was_late(start, end, before)
        gaps = self._host_was_late(start, launched, before) if launched > start else []
        start = max(start, launched)
        if end - start <= _LATENCY_NS:
            site = self._sites["launch", _phase_of(before)]
        elif before is not None and before.activity.name in self._collectives:
            site = self._sites["communication", _phase_of(before)]
        elif end - start <= _LONGEST_LAUNCH_NS:
            site = self._sites["other", _phase_of(before)]
        else:
            site = self._long_gaps.of_the_device(start, before)
        gaps.append(IdleGap(start, end, site, before))
        return gaps

    def _host_was_late(self, start: int, end: int, before: QueuedWork | None) -> list[IdleGap]:
        """Explain a time in which the queue was empty: the host was either blocked, or running its own code."""
        gaps: list[IdleGap] = []
        index = bisect_right(self._blocked_ends, start)
        while index < len(self._blocked) and self._blocked[index][0] < end:
            blocked_from, blocked_until, site = self._blocked[index]
            if blocked_from > start:
                gaps += self._host_was_running(start, blocked_from, before)
                start = blocked_from
            gaps.append(IdleGap(start, min(blocked_until, end), site, before))
            start, index = gaps[-1].end, index + 1
        if start < end:
            gaps += self._host_was_running(start, end, before)
        return gaps

    def _host_was_running(self, start: int, end: int, before: QueuedWork | None) -> list[IdleGap]:
        """Explain a time in which the queue was empty, and the host was not blocked.

        The latest synchronisation is to blame first, for as long as the host waited in it: without it, the host would
        have been that far ahead.
        """
        while self._next_sync < len(self._syncs) and self._syncs[self._next_sync].end <= end:
            sync = self._syncs[self._next_sync]
            self._last_sync, self._lost_lead_ns = sync.site(), max(self._lost_lead_ns, sync.waited_ns + _RESTART_NS)
            self._next_sync += 1
        gaps, unblamed = [], start
        if self._last_sync is not None and self._lost_lead_ns:
            unblamed = min(start + self._lost_lead_ns, end)
            self._lost_lead_ns -= unblamed - start
            gaps.append(IdleGap(start, unblamed, self._last_sync, before))
        if end - start > _LONGEST_LAUNCH_NS:
            for since, until, site in self._long_gaps.of_the_host(start, end):
                host_ns = until - since if site.is_host_work else 0
                gaps.append(IdleGap(max(since, unblamed), max(until, unblamed), site, before, host_ns))
        elif unblamed < end:
            cause = "other" if before is None else "launch"
            gaps.append(IdleGap(unblamed, end, self._sites[cause, _phase_of(before)], before))
        return gaps


class _Sites(dict[tuple[str, str], StallSite]):
    """One object for each cause and phase."""

    def __missing__(self, key: tuple[str, str]) -> StallSite:
        site = self[key] = StallSite(*key)
        return site


def _phase_of(queued: QueuedWork | None) -> str:
    return "" if queued is None else queued.place.phase


def stalls_of(gaps: Iterable[IdleGap], syncs: Iterable[Sync]) -> list[Idle]:
    """The idle time by site. A synchronisation is listed even if no gap followed it."""
    by_site: dict[int, Idle] = {}
    for gap in gaps:
        site = gap.site
        stall = by_site.get(id(site)) or by_site.setdefault(id(site), Idle(site))
        stall.idle_ns += gap.end - gap.start
        stall.host_ns += gap.host_ns
        if site.cause != "sync" and gap.end > gap.start:
            stall.count += 1
    calls = (Idle(sync.site(), count=1, waited_ns=sync.waited_ns, copied_ns=sync.copied_ns) for sync in syncs)
    return summed_stalls([*by_site.values(), *calls])


def stalls_by_update(step: StepAccumulator, gaps: list[IdleGap]) -> list[list[Idle]]:
    """The idle time of each update, for a step that is really many. What follows the last update counts with it."""
    ends = sorted(span.end for span in step.marks if span.kind is Kind.PHASE and span.name == "optimizer")[:-1]
    parts: list[tuple[list[IdleGap], list[Sync]]] = [([], []) for _ in range(len(ends) + 1)]
    for gap in gaps:
        parts[bisect_right(ends, gap.start)][0].append(gap)
    for sync in step.syncs:
        parts[bisect_right(ends, sync.start)][1].append(sync)
    return [stalls_of(*part) for part in parts]


class _LongGaps:
    """Finds the place of a long gap. Such gaps are few, so nothing is prepared until the first is asked about."""

    def __init__(self, layout: Layout, steps: Sequence[StepAccumulator], callers: Sequence[Labelled[Caller]]) -> None:
        self._layout, self._steps, self._callers = layout, steps, callers

    def of_the_device(self, start: int, following: QueuedWork | None) -> StallSite:
        """The site of a gap in which the work `following` was queued, and yet started late."""
        started = bisect_right(self._by_start, start, key=lambda queued: queued.activity.start)
        return _site_between(self._by_start[started - 1] if started else None, following)

    def of_the_host(self, start: int, end: int) -> Iterator[Labelled[StallSite]]:
        """The sites of a gap in which the host launched nothing. Each line that took much of it gets a part."""
        launched = bisect_right(self._by_launch, start, key=lambda queued: queued.launch.end)
        previous = self._by_launch[launched - 1] if launched else None
        following = self._by_launch[launched] if launched < len(self._by_launch) else None
        around = _site_between(previous, following)
        calls = self._calls_between(start if previous is None else previous.launch.end, end)
        longest = _longest_call(calls, start, end)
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
        """Divide the time among the callers that took much of it, in proportion to their samples."""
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
            if thread == layout.main or layout.autograd[thread].nodes
            for span in spans[bisect_left(spans, start, key=_start) : bisect_left(spans, end, key=_start)]
            if span.kind is Kind.LAUNCH or (span.kind is Kind.OPERATOR and span.name.startswith("aten::"))
        ]

    @cached_property
    def _by_launch(self) -> list[QueuedWork]:
        of_the_loop = (queued for step in self._steps for queued in step.queued if queued.place.mark != "background")
        return sorted(of_the_loop, key=lambda queued: queued.launch.end)

    @cached_property
    def _by_start(self) -> list[QueuedWork]:
        return sorted(self._by_launch, key=lambda queued: queued.activity.start)

    @cached_property
    def _layers(self) -> list[Labelled[str]]:
        ranges = self._layout.ranges.get(self._layout.main, ())
        return intervals.innermost((span.start, span.end, span.name) for span in ranges if span.kind is Kind.LAYER)


def _longest_call(calls: list[Span], start: int, end: int) -> Span | None:
    """The call that takes most of this time. The runtime's says more than the operator around it."""

    def time_in(some: list[Span]) -> int:
        return intervals.overlap([(start, end)], intervals.union(some))

    of_runtime = [call for call in calls if call.kind is Kind.LAUNCH]
    longest = max(calls, key=lambda call: call.end - call.start, default=None)
    if 2 * time_in(of_runtime) > end - start:
        return max(of_runtime, key=lambda call: call.end - call.start)
    return longest if longest is not None and 2 * time_in([longest]) > end - start else None


def _site_between(previous: QueuedWork | None, following: QueuedWork | None) -> StallSite:
    """A site that is known only by the work before and after it."""
    layers = (_layer(queued) for queued in (following, previous) if queued is not None)
    return StallSite(
        "other",
        "" if following is None else following.place.phase,
        layer=next(filter(None, layers), None),
        between=(_name(previous) if previous else "the start", _name(following) if following else "the end"),
    )


def _layer(queued: QueuedWork) -> str | None:
    return None if queued.place.layer in (ACCUMULATION, OUTSIDE) else queued.place.layer


def _name(queued: QueuedWork) -> str:
    """The most telling name that the trace has for some work."""
    place = queued.place
    if _layer(queued):
        return place.row if place.phase == "forward" else f"{place.phase} of {place.row}"
    if place.phase == "optimizer":
        return "the optimizer"
    if queued.operator != NO_OPERATOR:
        return queued.operator
    return place.ranges[-1] if place.ranges else place.phase
