"""The gaps in the device's work, and the cause of each. ``docs/idle.md`` explains the rules."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from lightning_gpuprof.analysis.attribution import intervals
from lightning_gpuprof.analysis.attribution.intervals import Labelled
from lightning_gpuprof.analysis.attribution.pauses import LongGaps
from lightning_gpuprof.analysis.attribution.sweep_state import LaunchedWork, StepAccumulator
from lightning_gpuprof.analysis.attribution.syncs import Sync, name_sources
from lightning_gpuprof.schema.diagnosis import PROFILER, Idle, StallSite, summed_stalls
from lightning_gpuprof.schema.trace import Kind, Span

_LATENCY_NS = 50_000  # queued work that starts later than this has waited for something
_LONGEST_LAUNCH_NS = 1_000_000  # a host that launches nothing for longer is doing something else
_RESTART_NS = 100_000  # what a synchronisation costs even if the queue was empty: the way back, and the next launch
_PHASE_CAUSES = {"data": "data", "transfer": "copy"}


class IdleGap(Struct, gc=False):
    """Idle time of one cause."""

    start: int
    end: int
    site: StallSite
    before: LaunchedWork | None  # the work that ended it, if its launch is known
    host_ns: int = 0  # as in `Idle`


class _Sites(dict[tuple[str, str], StallSite]):
    """One object for each cause and phase."""

    def __missing__(self, key: tuple[str, str]) -> StallSite:
        site = self[key] = StallSite(*key)
        return site


class GapFinder:
    """Goes through a trace's device work once, a step's window at a time."""

    def __init__(self, steps: Sequence[StepAccumulator], pauses: LongGaps) -> None:
        self._sites, self._pauses = _Sites(), pauses
        self._work = sorted(
            (work for step in steps for work in step.earlier + step.activities), key=lambda work: work.start
        )
        self._queued = {id(queued.activity): queued for step in steps for queued in step.queued}
        self._collectives = {name for step in steps for name in step.collective_kernels}
        self._held = intervals.innermost(span for step in steps for span in self._holding_host(step))
        self._held_ends = [end for _, end, _ in self._held]
        self._syncs = sorted((sync for step in steps for sync in step.syncs), key=lambda sync: sync.end)
        name_sources(self._syncs, [span for step in steps for span in step.marks if span.kind is Kind.SOURCE])
        self._next_work = self._next_sync = self._busy_until = 0
        self._last_sync: StallSite | None = None
        self._lost_lead_ns = 0  # how far ahead the host would still be without the last synchronisations

    def _holding_host(self, step: StepAccumulator) -> Iterator[Labelled[StallSite]]:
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
        """The gaps of the next window, in order of time."""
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

    def _explain(self, start: int, end: int, before: LaunchedWork | None) -> list[IdleGap]:
        """A gap lasts until the host launches the next work, and then until the device starts it."""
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
            site = self._pauses.of_the_device(start, before)
        gaps.append(IdleGap(start, end, site, before))
        return gaps

    def _host_was_late(self, start: int, end: int, before: LaunchedWork | None) -> list[IdleGap]:
        gaps: list[IdleGap] = []
        index = bisect_right(self._held_ends, start)
        while index < len(self._held) and self._held[index][0] < end:
            held_from, held_until, site = self._held[index]
            if held_from > start:
                gaps += self._host_was_running(start, held_from, before)
                start = held_from
            gaps.append(IdleGap(start, min(held_until, end), site, before))
            start, index = gaps[-1].end, index + 1
        if start < end:
            gaps += self._host_was_running(start, end, before)
        return gaps

    def _host_was_running(self, start: int, end: int, before: LaunchedWork | None) -> list[IdleGap]:
        """A synchronisation is to blame for as much idle time as the lead that the host gave up in it."""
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
            for since, until, site in self._pauses.of_the_host(start, end):
                host_ns = until - since if site.is_host_work else 0
                gaps.append(IdleGap(max(since, unblamed), max(until, unblamed), site, before, host_ns))
        elif unblamed < end:
            cause = "other" if before is None else "launch"
            gaps.append(IdleGap(unblamed, end, self._sites[cause, _phase_of(before)], before))
        return gaps


def _phase_of(queued: LaunchedWork | None) -> str:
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
    """For a step that is really many. What follows the last update counts with it."""
    ends = sorted(span.end for span in step.marks if span.kind is Kind.PHASE and span.name == "optimizer")[:-1]
    parts: list[tuple[list[IdleGap], list[Sync]]] = [([], []) for _ in range(len(ends) + 1)]
    for gap in gaps:
        parts[bisect_right(ends, gap.start)][0].append(gap)
    for sync in step.syncs:
        parts[bisect_right(ends, sync.start)][1].append(sync)
    return [stalls_of(*part) for part in parts]
