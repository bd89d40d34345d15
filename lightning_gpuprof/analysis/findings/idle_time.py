"""What the GPU's idle time costs a usual step, by cause.

The recorded steps are few, and hold set-up and chance events that a long run does not repeat. `IdleTime` keeps those
apart from what recurs. Slow steps that come at an interval, as when a job logs, are found in the unprofiled steps.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise, takewhile
from pathlib import PurePath
from statistics import fmean, median, mode, quantiles
from typing import NamedTuple

from lightning_gpuprof.analysis.findings import evidence
from lightning_gpuprof.analysis.totals.costs import over_a_cycle
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.steady_steps import steps_in, warm_cycles
from lightning_gpuprof.schema.diagnosis import PROFILER, Idle, StallSite, describe_between, summed_stalls
from lightning_gpuprof.schema.records import Cycle
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import percent, seconds

_SLOW_RATIO = 1.5  # a slow update cycle takes this many times the lower quartile of all
_FEWEST_CYCLES = 3
_REGULAR_SHARE = 0.75  # of the cycles at that interval that must be slow, and of the slow ones that must be at it

SiteFilter = Callable[[StallSite], bool]
StallAmount = Callable[[Idle], float]  # what to add up of each stall, such as its idle time

_OUTLIER_RATIO = 3  # an outlier is this many times the next highest value
_NOTABLE_SHARE = 0.1  # of the recorded steps, for one-off time to get a note
_FOR_A_WHOLE_CYCLE = ("data", "transfer")  # phases in which one step may fetch for all of an update


def caused_by(*causes: str) -> SiteFilter:
    """A filter for the stalls that have one of these causes."""
    return lambda site: site.cause in causes


def anywhere(_site: StallSite) -> bool:
    """The filter that takes every stall."""
    return True


def _gaps_s(stall: Idle) -> float:
    return stall.idle_ns / 1e9


def waited_s(sync: Idle) -> float:
    """How long the host was blocked in a synchronisation or a blocking copy."""
    return (sync.waited_ns + sync.copied_ns) / 1e9


def host_s(stall: Idle) -> float:
    """How long the host's own work at that site took."""
    return stall.host_ns / 1e9


class _Iteration(NamedTuple):
    """The stalls of a recorded step, of the time after one, or of one update in a trace that marks no steps."""

    updated: bool
    stalls: list[Idle]


class IdleTime:
    """A run's stalls, and what they cost. All times are seconds of one step.

    Attributes:
        stalls: Those of all recorded steps, without the profiler's own work.
        between: The stalls and the host's work between the recorded steps, and after them.
        has_steady_steps: Whether the run has unprofiled steps. If not, the times below are of the recorded ones.
        step_s: The time of a usual step.
        total_s: The part of it in which the device does not work on the model.
        with_slow_steps_s: The same for the mean step, to which a few slow ones may add much.
        periodic: The job's slow steps, if they come at a fixed interval.
    """

    def __init__(self, summary: Summary, run: RankRun) -> None:
        self._summary, self._run = summary, run
        self._steps = run.steps if run.sees_gaps else []
        self.stalls = [stall for stall in run.summed.stalls if stall.site != PROFILER] if self._steps else []
        ahead = _FOR_A_WHOLE_CYCLE if run.summed.fetched_batches else ()
        self._fetching_ahead = [stall for stall in self.stalls if stall.site.phase in ahead]
        self._iterations = [
            _Iteration(step.updated, [stall for stall in stalls if stall.site.phase not in (PROFILER.phase, *ahead)])
            for step in self._steps
            for stalls in step.stalls
        ]
        self._between_iterations = [
            # With no loader, the host's work there is the wait for data.
            _Iteration(step.updated, [one for one in stalls if run.progress.has_loader or not one.host_ns])
            for step in self._steps
            if (stalls := run.between_steps.get(step.step)) is not None
        ]
        self.between = summed_stalls(stall for _, stalls in self._between_iterations for stall in stalls)
        self.has_steady_steps = summary.step_time_s is not None
        causes = {stall.site.cause for stall in self.stalls} - ({"data"} if self.has_steady_steps else set())
        self._one_off_s = {cause: self._one_off_of(caused_by(cause)) for cause in sorted(causes)}
        self._left_out_s = 0.0 if self.has_steady_steps else sum(self._one_off_s.values())
        self.step_s = (evidence.step_s(summary) or 0) - self._left_out_s
        slow_s, self.periodic = _slow_steps(run) if self._steps else _SlowSteps()
        self.with_slow_steps_s = max(0.0, (evidence.idle_s(summary) or 0) - self._left_out_s)
        self.total_s = max(0.0, self.with_slow_steps_s - slow_s)

    def describe_step(self) -> str:
        """`step_s` in words, such as ``a 95.0 ms step``."""
        if self.has_steady_steps:
            return f"a {seconds(self.step_s)} step"
        is_shorter = seconds(self.step_s) != seconds(self.step_s + self._left_out_s)
        return f"a {seconds(self.step_s)} profiled step" + (" without its one-off time" if is_shorter else "")

    def recurring(self, sites: SiteFilter, amount: StallAmount = _gaps_s) -> float:
        """What the chosen stalls amount to in a recorded step, without what happened only once.

        Steps with an update and those without weigh as they do in the run.
        """
        if not self._steps:
            return 0.0
        batches = self._run.summed.fetched_batches or 1
        for_each_batch = sum(amount(stall) for stall in self._fetching_ahead if sites(stall.site)) / batches
        usual = {
            updated: self._usual(iterations, sites, amount)
            for updated, iterations in _by_update(self._iterations).items()
        }
        return for_each_batch + self._weighted(usual) * len(self._iterations) / len(self._steps)

    def between_steps(self, sites: SiteFilter, amount: StallAmount) -> float:
        """What the chosen stalls amount to from one step's end to the next one's start."""
        groups = _by_update(self._between_iterations)
        return self._weighted(
            {updated: self._usual(iterations, sites, amount) for updated, iterations in groups.items()}
        )

    def host_work(self) -> list[Idle]:
        """The stalls in which the host worked, for each recorded step and the time after it."""
        return [
            stall for _, stalls in (*self._iterations, *self._between_iterations) for stall in stalls if stall.host_ns
        ]

    def _usual(self, iterations: list[list[Idle]], sites: SiteFilter, amount: StallAmount) -> float:
        """The mean over these iterations, without warm-up and without an outlier.

        A loader's workers deliver in bursts, so a long wait for data is a one-off only at the start. With a single
        iteration to go by, a long call of the runtime is set-up: a context, a library's handle or a kernel's code.
        """
        waits, others = [], []
        for stalls in iterations:
            chosen = [stall for stall in stalls if sites(stall.site)]
            if len(self._iterations) == 1:
                chosen = [stall for stall in chosen if not in_runtime(stall.site)]
            waits.append(sum(amount(stall) for stall in chosen if stall.site.cause == "data"))
            others.append(sum(amount(stall) for stall in chosen if stall.site.cause != "data"))
        return fmean(_without_warm_up(waits)) + fmean(_without_warm_up(without_outlier(others)))

    def _weighted(self, by_update: dict[bool, float]) -> float:
        """The mean step's amount, from that of a step with an update and that of one without."""
        cycle = self._run.steps_per_update
        if cycle > 1 and len(by_update) == 2:
            return over_a_cycle(by_update[True], by_update[False], cycle)
        counts = {updated: sum(step.updated == updated for step in self._steps) for updated in by_update}
        return sum(by_update[updated] * count for updated, count in counts.items()) / max(1, sum(counts.values()))

    def _one_off_of(self, sites: SiteFilter) -> float:
        """The idle time of these stalls that does not recur, spread over the recorded steps."""
        whole_s = sum(_gaps_s(stall) for _, stalls in self._iterations for stall in stalls if sites(stall.site))
        usual_s = sum(
            self._usual(iterations, sites, _gaps_s) * len(iterations)
            for iterations in _by_update(self._iterations).values()
        )
        return max(0.0, whole_s - usual_s) / len(self._steps)

    def notes(self) -> Iterator[Finding]:
        """``one-off``: a note that much of the recorded idle time does not recur."""
        one_off_s, step_s = sum(self._one_off_s.values()), self._summary.profiled_step_time_s
        total_s = one_off_s * len(self._steps)
        if self.periodic or not step_s or one_off_s < _NOTABLE_SHARE * step_s or total_s < evidence.NOISE_S:
            return
        cause = max(self._one_off_s, key=self._one_off_s.__getitem__)
        of_that_cause = (stall for _, stalls in self._iterations for stall in stalls if stall.site.cause == cause)
        longest = max(of_that_cause, key=_gaps_s).site
        message = (
            f"{seconds(total_s)} of the GPU's idle time, {percent(one_off_s / step_s)} of what was recorded, is "
            f'set-up or happened only once. Most of it has the cause "{cause}"{place_of(longest)}. The tables '
            "hold that time, and the findings leave it out."
        )
        yield Finding("one-off", message, level="note")


def _by_update(iterations: list[_Iteration]) -> dict[bool, list[list[Idle]]]:
    groups: dict[bool, list[list[Idle]]] = {}
    for updated, stalls in iterations:
        groups.setdefault(updated, []).append(stalls)
    return groups


def _without_warm_up(times: list[float]) -> list[float]:
    """Lowers the first times to the highest of the later half, for as long as they are far above it."""
    settled = max(times[len(times) // 2 :])
    warming = len(list(takewhile(lambda time: time > _OUTLIER_RATIO * settled, times)))
    return [settled] * warming + times[warming:]


def without_outlier(times: list[float]) -> list[float]:
    """Lowers one time that is far above all others to the next highest, as it did not recur."""
    if len(times) < 2:
        return times
    *_, second, highest = sorted(times)
    return [min(time, second) for time in times] if highest > _OUTLIER_RATIO * second else times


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


class PeriodicSlowness(NamedTuple):
    """Slow update cycles that come at a fixed interval."""

    interval: int  # in steps
    extra_s: float  # how much longer the slow cycle takes
    example: tuple[int, int]  # the first and last step of one

    @property
    def per_step_s(self) -> float:
        """What they add to the mean step."""
        return self.extra_s / self.interval

    def is_among(self, steps: list[int]) -> bool:
        """Whether one of these steps ends a slow cycle."""
        return any((step - self.example[1]) % self.interval == 0 for step in steps)


class _SlowSteps(NamedTuple):
    per_step_s: float = 0.0  # what the slow steps add to the mean step
    periodic: PeriodicSlowness | None = None


def _slow_steps(run: RankRun) -> _SlowSteps:
    """Finds the slow ones among the unprofiled cycles that have a record of their own.

    A cycle does not count as slow for its wait for data, or for a larger batch.
    """
    cycles = [cycle for cycle in warm_cycles(run) if cycle.steps == run.accumulation]
    if len(cycles) < _FEWEST_CYCLES:
        return _SlowSteps()
    usual_s = quantiles(map(_time_s, cycles), method="inclusive")[0]
    usual_size = quantiles(map(_size, cycles), method="inclusive")[0]
    # Attention grows with the square of a batch's length.
    slow = [one for one in cycles if _time_s(one) > _SLOW_RATIO * usual_s * max(1, _size(one) / usual_size) ** 2]
    extra_s = sum(_time_s(cycle) - usual_s for cycle in slow)
    return _SlowSteps(extra_s / steps_in(cycles), _at_an_interval(slow, cycles))


def _at_an_interval(slow: list[Cycle], cycles: list[Cycle]) -> PeriodicSlowness | None:
    if len(slow) < _FEWEST_CYCLES:
        return None
    interval = mode(later.first_step - earlier.first_step for earlier, later in pairwise(slow))
    if interval <= slow[0].steps:
        return None
    phase = mode(cycle.first_step % interval for cycle in slow)
    regular = [cycle for cycle in slow if cycle.first_step % interval == phase]
    others = [cycle for cycle in cycles if cycle.first_step % interval != phase]
    if not others or len(regular) < max(_FEWEST_CYCLES, _REGULAR_SHARE * max(len(slow), len(cycles) - len(others))):
        return None
    first = regular[0]
    extra_s = fmean(map(_time_s, regular)) - median(map(_time_s, others))
    return PeriodicSlowness(interval, extra_s, (first.first_step, first.first_step + first.steps - 1))


def _time_s(cycle: Cycle) -> float:
    return (cycle.time_ns - (cycle.data_wait_ns or 0)) / 1e9


def _size(cycle: Cycle) -> int:
    return (cycle.load and cycle.load.size) or 1
