"""What the GPU's idle time costs a usual step, by cause, apart from what happened only once."""

from collections.abc import Callable, Iterator
from operator import attrgetter
from pathlib import PurePath
from statistics import fmean

from lightning_gpuprof.analysis.attribution.pauses import PROFILER
from lightning_gpuprof.analysis.findings import evidence
from lightning_gpuprof.analysis.totals.idle import sees_gaps
from lightning_gpuprof.analysis.totals.rank_run import Run
from lightning_gpuprof.schema.diagnosis import Idle, StallSite
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import percent, seconds

Sites = Callable[[StallSite], bool]
Amount = Callable[[Idle], int]

_IDLE: Amount = attrgetter("idle_ns")
_OUTLIER_RATIO = 3  # of the highest of some steps' times to the next
_NOTABLE_SHARE = 0.1  # of the recorded steps, for one-off time to get a note
_FOR_A_WHOLE_CYCLE = ("data", "transfer")  # phases in which one step may fetch for all of an update


def caused_by(*causes: str) -> Sites:
    return lambda site: site.cause in causes


def without_outlier(times: list[float]) -> list[float]:
    """One time that is far above all others did not recur. It counts as the next highest."""
    if len(times) < 2:
        return times
    *_, second, highest = sorted(times)
    return [min(time, second) for time in times] if highest > _OUTLIER_RATIO * second else times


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

    def recurring_s(self, sites: Sites, amount: Amount = _IDLE) -> float:
        """In a recorded step. Steps with an update and those without weigh as they do in the run."""
        fetched = self._run.tally.sum.fetched_batches
        ahead_s = 0.0
        if fetched:
            ahead = (stall for stall in self.stalls if sites(stall.site) and stall.site.phase in _FOR_A_WHOLE_CYCLE)
            ahead_s = sum(map(amount, ahead)) / 1e9 / fetched
        usual = {updated: self._usual(times) for updated, times in self._times_s(sites, amount).items()}
        return ahead_s + self._weighted(usual) * max((len(step.stalls) for step in self._steps), default=0)

    def between_steps_s(self, sites: Sites) -> float:
        """The host's work there. With no loader, that time is the wait for data."""
        times: dict[bool, list[float]] = {}
        for step in self._steps if self._run.progress.has_loader else ():
            if (work := self._run.interludes.get(step.step)) is not None:
                time_ns = sum(stall.host_ns for stall in work if sites(stall.site))
                times.setdefault(step.updated, []).append(time_ns / 1e9)
        return self._weighted({updated: fmean(without_outlier(each)) for updated, each in times.items()})

    def sites_between_steps(self) -> list[StallSite]:
        return list(dict.fromkeys(stall.site for work in self._run.interludes.values() for stall in work))

    def _times_s(self, sites: Sites, amount: Amount) -> dict[bool, list[list[tuple[StallSite, float]]]]:
        """For each step, or each update of a step that holds many, by whether it has an update."""
        left_out = _FOR_A_WHOLE_CYCLE if self._run.tally.sum.fetched_batches else ()
        times: dict[bool, list[list[tuple[StallSite, float]]]] = {}
        for step in self._steps:
            for stalls in step.stalls:
                counted = (
                    one for one in stalls if sites(one.site) and one.site.phase not in (PROFILER.phase, *left_out)
                )
                times.setdefault(step.updated, []).append([(one.site, amount(one) / 1e9) for one in counted])
        return times

    def _usual(self, steps: list[list[tuple[StallSite, float]]]) -> float:
        """A loader's workers deliver in bursts, so of the waits for data only the first can be a one-off.

        With one step to go by, a long call of the runtime is set-up: a context, a library's handle or a kernel's code.
        """
        is_alone = sum(len(step.stalls) for step in self._steps) == 1
        waits = [sum(time for site, time in step if site.cause == "data") for step in steps]
        waits[0] = without_outlier(waits)[0]
        others = [
            sum(time for site, time in step if site.cause != "data" and not (is_alone and in_runtime(site)))
            for step in steps
        ]
        return fmean(waits) + fmean(without_outlier(others))

    def _weighted(self, by_update: dict[bool, float]) -> float:
        cycle = self._run.steps_per_update
        if cycle > 1 and len(by_update) == 2:
            return by_update[True] / cycle + by_update[False] * (1 - 1 / cycle)
        counts = {updated: sum(step.updated == updated for step in self._steps) for updated in by_update}
        return sum(by_update[updated] * count for updated, count in counts.items()) / max(1, sum(counts.values()))

    def _one_off_of(self, sites: Sites) -> float:
        """Spread over the recorded steps."""
        by_update = self._times_s(sites, _IDLE).values()
        excess = (
            sum(time for step in steps for _, time in step) - self._usual(steps) * len(steps) for steps in by_update
        )
        return max(0.0, sum(excess)) / len(self._steps)

    def notes(self) -> Iterator[Finding]:
        one_off_s, step_s = sum(self._one_off_s.values()), self._summary.profiled_step_time_s
        total_s = one_off_s * len(self._steps)
        if not step_s or one_off_s < _NOTABLE_SHARE * step_s or total_s < evidence.NOISE_S:
            return
        cause = max(self._one_off_s, key=self._one_off_s.__getitem__)
        longest = max((stall for stall in self.stalls if stall.site.cause == cause), key=_IDLE).site
        message = (
            f"{seconds(total_s)} of the GPU's idle time, {percent(one_off_s / step_s)} of what was recorded, is "
            f'set-up or happened only once. Most of it has the cause "{cause}"{place_of(longest, ", ")}. The tables '
            "hold that time, and the findings leave it out."
        )
        yield Finding("one-off", message, level="note")


def in_runtime(site: StallSite) -> bool:
    """Whether the host spent a long gap in one call of CUDA or HIP."""
    return site.cause == "other" and site.operator != "" and not site.operator.startswith("aten::")


def place_of(site: StallSite, lead: str = " ") -> str:
    """Where a long gap or a synchronisation is, after `lead`. Empty if nothing is known."""
    parts = []
    if inside := site.function or site.operator:
        parts.append(f"in {inside}")
    if site.source:
        parts.append(f"{'under' if site.library else 'at'} {PurePath(site.source).name}")
    if site.between:
        parts.append("between {} and {}".format(*site.between))
    return lead + ", ".join(parts) if parts else ""
