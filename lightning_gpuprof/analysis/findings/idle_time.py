"""What the GPU's idle time costs a usual step, by cause, apart from what happened only once."""

from collections.abc import Callable, Iterator
from pathlib import PurePath
from statistics import fmean
from typing import NamedTuple

from lightning_gpuprof.analysis.attribution.pauses import PROFILER
from lightning_gpuprof.analysis.findings import evidence
from lightning_gpuprof.analysis.totals.idle import sees_gaps
from lightning_gpuprof.analysis.totals.rank_run import Run
from lightning_gpuprof.schema.diagnosis import Idle, StallSite, describe_between
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import percent, seconds

Sites = Callable[[StallSite], bool]
Amount = Callable[[Idle], float]

_OUTLIER_RATIO = 3  # of the highest of some steps' times to the next
_NOTABLE_SHARE = 0.1  # of the recorded steps, for one-off time to get a note
_FOR_A_WHOLE_CYCLE = ("data", "transfer")  # phases in which one step may fetch for all of an update


def caused_by(*causes: str) -> Sites:
    return lambda site: site.cause in causes


def idle_s(stall: Idle) -> float:
    return stall.idle_ns / 1e9


def waited_s(sync: Idle) -> float:
    return (sync.waited_ns + sync.copied_ns) / 1e9


def host_s(stall: Idle) -> float:
    return stall.host_ns / 1e9


def without_outlier(times: list[float]) -> list[float]:
    """One time that is far above all others did not recur. It counts as the next highest."""
    if len(times) < 2:
        return times
    *_, second, highest = sorted(times)
    return [min(time, second) for time in times] if highest > _OUTLIER_RATIO * second else times


class _Round(NamedTuple):
    """A recorded step, or one update of a trace that marks no steps."""

    updated: bool
    stalls: list[Idle]


class IdleTime:
    """Times are seconds of one step.

    Attributes:
        stalls: Those of all recorded steps, without our own work.
        is_of_the_job: Whether the run has unprofiled steps. If not, the next two are of the recorded ones.
        step_s: A usual step.
        total_s: The time in it for which the device does not work on the model.
    """

    def __init__(self, summary: Summary, run: Run) -> None:
        self._summary, self._run = summary, run
        self._steps = run.tally.steps if sees_gaps(run) else []
        self.stalls = [stall for stall in run.tally.sum.stalls if stall.site != PROFILER] if self._steps else []
        ahead = _FOR_A_WHOLE_CYCLE if run.tally.sum.fetched_batches else ()
        self._fetching_ahead = [stall for stall in self.stalls if stall.site.phase in ahead]
        self._rounds = [
            _Round(step.updated, [stall for stall in stalls if stall.site.phase not in (PROFILER.phase, *ahead)])
            for step in self._steps
            for stalls in step.stalls
        ]
        self.is_of_the_job = summary.step_time_s is not None
        causes = {stall.site.cause for stall in self.stalls} - ({"data"} if self.is_of_the_job else set())
        self._one_off_s = {cause: self._one_off_of(caused_by(cause)) for cause in sorted(causes)}
        self._left_out_s = 0.0 if self.is_of_the_job else sum(self._one_off_s.values())
        self.step_s = (evidence.step_s(summary) or 0) - self._left_out_s
        self.total_s = max(0.0, (evidence.idle_s(summary) or 0) - self._left_out_s)

    def the_step(self) -> str:
        """`step_s` in words."""
        if self.is_of_the_job:
            return f"a {seconds(self.step_s)} step"
        is_shorter = seconds(self.step_s) != seconds(self.step_s + self._left_out_s)
        return f"a {seconds(self.step_s)} profiled step" + (" without its one-off time" if is_shorter else "")

    def recurring(self, sites: Sites, amount: Amount = idle_s) -> float:
        """The amount in a recorded step. Steps with an update and those without weigh as they do in the run."""
        if not self._steps:
            return 0.0
        batches = self._run.tally.sum.fetched_batches or 1
        for_each_batch = sum(amount(stall) for stall in self._fetching_ahead if sites(stall.site)) / batches
        usual = {updated: self._usual(rounds, sites, amount) for updated, rounds in self._by_update().items()}
        return for_each_batch + self._weighted(usual) * len(self._rounds) / len(self._steps)

    def between_steps_s(self, sites: Sites) -> float:
        """The host's work there. With no loader, that time is the wait for data."""
        times: dict[bool, list[float]] = {}
        for step in self._steps if self._run.progress.has_loader else ():
            if (work := self._run.interludes.get(step.step)) is not None:
                times.setdefault(step.updated, []).append(sum(host_s(stall) for stall in work if sites(stall.site)))
        return self._weighted({updated: fmean(without_outlier(each)) for updated, each in times.items()})

    def sites_between_steps(self) -> list[StallSite]:
        return list(dict.fromkeys(stall.site for work in self._run.interludes.values() for stall in work))

    def _by_update(self) -> dict[bool, list[list[Idle]]]:
        groups: dict[bool, list[list[Idle]]] = {}
        for updated, stalls in self._rounds:
            groups.setdefault(updated, []).append(stalls)
        return groups

    def _usual(self, rounds: list[list[Idle]], sites: Sites, amount: Amount) -> float:
        """A loader's workers deliver in bursts, so of the waits for data only the first can be a one-off.

        With one round to go by, a long call of the runtime is set-up: a context, a library's handle or a kernel's code.
        """
        waits, others = [], []
        for stalls in rounds:
            chosen = [stall for stall in stalls if sites(stall.site)]
            if len(self._rounds) == 1:
                chosen = [stall for stall in chosen if not in_runtime(stall.site)]
            waits.append(sum(amount(stall) for stall in chosen if stall.site.cause == "data"))
            others.append(sum(amount(stall) for stall in chosen if stall.site.cause != "data"))
        waits[0] = without_outlier(waits)[0]
        return fmean(waits) + fmean(without_outlier(others))

    def _weighted(self, by_update: dict[bool, float]) -> float:
        cycle = self._run.steps_per_update
        if cycle > 1 and len(by_update) == 2:
            return by_update[True] / cycle + by_update[False] * (1 - 1 / cycle)
        counts = {updated: sum(step.updated == updated for step in self._steps) for updated in by_update}
        return sum(by_update[updated] * count for updated, count in counts.items()) / max(1, sum(counts.values()))

    def _one_off_of(self, sites: Sites) -> float:
        """Spread over the recorded steps."""
        whole_s = sum(idle_s(stall) for _, stalls in self._rounds for stall in stalls if sites(stall.site))
        usual_s = sum(self._usual(rounds, sites, idle_s) * len(rounds) for rounds in self._by_update().values())
        return max(0.0, whole_s - usual_s) / len(self._steps)

    def notes(self) -> Iterator[Finding]:
        one_off_s, step_s = sum(self._one_off_s.values()), self._summary.profiled_step_time_s
        total_s = one_off_s * len(self._steps)
        if not step_s or one_off_s < _NOTABLE_SHARE * step_s or total_s < evidence.NOISE_S:
            return
        cause = max(self._one_off_s, key=self._one_off_s.__getitem__)
        of_that_cause = (stall for _, stalls in self._rounds for stall in stalls if stall.site.cause == cause)
        longest = max(of_that_cause, key=idle_s).site
        message = (
            f"{seconds(total_s)} of the GPU's idle time, {percent(one_off_s / step_s)} of what was recorded, is "
            f'set-up or happened only once. Most of it has the cause "{cause}"{place_of(longest)}. The tables '
            "hold that time, and the findings leave it out."
        )
        yield Finding("one-off", message, level="note")


def in_runtime(site: StallSite) -> bool:
    """Whether the host spent a long gap in one call of CUDA or HIP."""
    return site.cause == "other" and site.operator != "" and not site.operator.startswith("aten::")


def place_of(site: StallSite) -> str:
    """Where a long gap or a synchronisation is, to end a sentence with: ``, in numpy.sort, at train.py:12``."""
    parts = []
    if inside := site.function or site.operator:
        parts.append(f"in {inside}")
    if site.source:
        parts.append(f"{'under' if site.library else 'at'} {PurePath(site.source).name}")
    if site.between:
        parts.append(describe_between(site.between))
    return "".join(f", {part}" for part in parts)
