"""From saved `Work`, in nanoseconds and counts, to a summary's `Cost`, in seconds and rates.

A phase's cost also has figures for one step. Under gradient accumulation, the recorded steps need not have updates as
often as the run has. So those figures weight the steps with and without an update by how often each kind occurs.
"""

from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

from msgspec import structs

from lightning_gpuprof.analysis.flops.known_gpus import Peaks, peaks_of
from lightning_gpuprof.analysis.totals.rank_run import RankRun, known_flops
from lightning_gpuprof.schema.records import Work
from lightning_gpuprof.schema.summary import Cost, PhaseCost

_WITH_UPDATES = ("optimizer", "communication", "other")  # phases that a step with no update skips, wholly or partly
_FOR_EACH_BATCH = ("data", "transfer")  # phases that one step may do for a whole update cycle
_PARTS_OF_OTHER = ("clip", "zero_grad")  # these have ranges of their own, but count in the phase "other"
_MOST_BLOCK_MASKED = 0.03  # of some work's FLOPs, for its executed FLOPs to count as known


class CostCalculator:
    """Turns one run's work into costs. What the run's timer cannot tell stays None, and never becomes 0."""

    def __init__(self, run: RankRun) -> None:
        header, measures, summed = run.header, run.measures, run.summed
        self.peaks = peaks_of(header.device, header.peak_tflops)
        if header.peak_flops_per_s is not None and not header.peak_tflops:
            self.peaks = Peaks(header.peak_flops_per_s, header.peak_bytes_per_s)
        self.timed = bool(run.timed.steps)
        self.gives_rates = run.gives_rates
        has_operator_times = any(work.counted_ns for rows in summed.operators.values() for work in rows.values())
        self._times_operators = (self.timed and measures.operators) or has_operator_times
        self._counts_kernels = self.timed and (measures.kernels or not header.gpu)
        self._sees_allocations = bool(summed.peak_bytes)
        self._nothing = self._cost(Work())

    def of(self, work: Work | None) -> Cost:
        """The cost of some work. None stands for no work at all, as in a pass that never reached a layer."""
        return self._nothing if work is None else self._cost(work)

    def seconds(self, time_ns: int | None) -> float | None:
        """The time in seconds, or None if the run has no times."""
        return time_ns / 1e9 if time_ns is not None and self.timed else None

    def ideal_time_s(self, work: Work) -> float | None:
        """How long the executed FLOPs would take with each dtype at its peak. None where a peak is unknown."""
        return self.peaks.ideal_time_s(_executed_by_dtype(work))

    def _cost(self, work: Work) -> Cost:
        flops, time_s = known_flops(work), self.seconds(work.time_ns)
        knows_executed = knows_executed_flops(work)
        rate = share = None
        if flops is not None and time_s and self.gives_rates:
            rate = flops / time_s
            ideal_s = self.ideal_time_s(work)
            share = ideal_s / time_s if ideal_s and knows_executed else None
        knows_bytes = flops == 0 or (flops is not None and work.moved_bytes > 0)
        return Cost(
            flops=flops,
            executed_flops=None if flops is None or not knows_executed else flops - sum(work.skipped_flops.values()),
            time_s=time_s,
            flops_per_s=rate,
            counted_time_s=work.counted_ns / 1e9 if self._times_operators else None,
            kernels=work.kernels if self._counts_kernels else None,
            complete=not (work.uncounted or work.unknown),
            peak_share=share,
            moved_bytes=work.moved_bytes if knows_bytes else None,
            net_bytes=work.net_bytes if self._sees_allocations else None,
            bound=max(work.bound_ns, key=work.bound_ns.__getitem__) if work.bound_ns else None,
        )


def knows_executed_flops(work: Work) -> bool:
    """Whether so little of the work is flex attention that it does not matter which blocks its mask skips."""
    return work.block_masked_flops <= _MOST_BLOCK_MASKED * work.flops


def phase_cost(run: RankRun, costs: CostCalculator, phase: str) -> PhaseCost:
    """A phase's total over the recorded steps, with its time and FLOPs in a typical step."""
    work = run.phase(phase)
    cost = costs.of(work)
    if _is_lost_in_other(run, phase):
        cost = structs.replace(cost, time_s=None)
    times = None if cost.time_s is None else _time_per_step(run, phase)
    return PhaseCost(
        **structs.asdict(cost),
        wall_s=_wall_s(run, phase),
        time_per_step_s=times.mean if times else None,
        time_range_s=(times.lowest, times.highest) if times else None,
        flops_per_step=None if cost.flops is None else cost.flops / steps_served(run, phase),
        peak_bytes=run.summed.peak_bytes.get(phase),
        dtype_flops=_executed_by_dtype(work) if knows_executed_flops(work) else {},
    )


def phase_time_per_step_s(run: RankRun, phase: str) -> float | None:
    """A phase's mean time in a step of the run. None where no recorded step shows it."""
    times = _time_per_step(run, phase)
    return None if times is None else times.mean


def steps_served(run: RankRun, phase: str) -> float:
    """The number of steps that a phase's recorded work is for. An optimizer's update serves its whole cycle."""
    updating = [step for step in run.steps if step.updated]
    if phase == "optimizer" and updating and run.steps_per_update > 1:
        return len(updating) * run.steps_per_update
    return len(run.steps)


def over_a_cycle(updating: float, accumulating: float, cycle: float) -> float:
    """The mean over an update cycle of `cycle` steps, of which one updates and the others only accumulate."""
    return updating / cycle + accumulating * (1 - 1 / cycle)


class _TimePerStep(NamedTuple):
    mean: float
    lowest: float
    highest: float

    @classmethod
    def of(cls, times: list[float]) -> "_TimePerStep":
        return cls(fmean(times), min(times), max(times))


def _time_per_step(run: RankRun, phase: str) -> _TimePerStep | None:
    if phase in _FOR_EACH_BATCH and (fetched := run.summed.fetched_batches) is not None:
        return _TimePerStep.of([run.phase(phase).time_ns / 1e9 / fetched]) if fetched else None
    updating = [step.time_ns.get(phase, 0) / 1e9 for step in run.steps if step.updated]
    accumulating = [step.time_ns.get(phase, 0) / 1e9 for step in run.steps if not step.updated]
    cycle = run.steps_per_update
    needs_weights = cycle > 1 and phase in _WITH_UPDATES
    if needs_weights and phase == "optimizer":
        if not updating:
            return None
        accumulating = accumulating or [0.0]  # known without a recorded step: the optimizer does not run in one
    if not (needs_weights and updating and accumulating):
        return _TimePerStep.of(updating + accumulating)

    def weighted(pick: Callable[[list[float]], float]) -> float:
        return over_a_cycle(pick(updating), pick(accumulating), cycle)

    return _TimePerStep(mean=weighted(fmean), lowest=weighted(min), highest=weighted(max))


def _executed_by_dtype(work: Work) -> dict[str, int]:
    return {dtype: flops - work.skipped_flops.get(dtype, 0) for dtype, flops in work.dtype_flops.items()}


def _is_lost_in_other(run: RankRun, phase: str) -> bool:
    """Whether a trace has no way to tell a pass's kernels from the rest: neither a range for it, nor operators."""
    is_unmarked = phase in ("forward", "backward") and phase not in run.summed.phase_wall_ns
    return is_unmarked and not run.model.measured and not run.phase(phase).time_ns and run.phase("other").unknown > 0


def _wall_s(run: RankRun, phase: str) -> float | None:
    """The host's time in a phase. That of "other" is what the marked phases leave of the step."""
    walls, whole_ns = run.summed.phase_wall_ns, run.summed.wall_ns
    if not run.measures.ran:
        return None
    if phase in walls:
        return walls[phase] / 1e9
    if phase == "other" and whole_ns is not None and {"forward", "backward"} <= walls.keys():
        marked_ns = sum(time_ns for name, time_ns in walls.items() if name not in _PARTS_OF_OTHER)
        return (whole_ns - marked_ns) / 1e9
    return None
