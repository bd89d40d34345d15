"""From saved work to the costs of a summary."""

from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

from msgspec import structs

from lightning_gpuprof.analysis.flops.known_gpus import Peaks, peaks_of
from lightning_gpuprof.analysis.totals.rank_run import RankRun, known_flops
from lightning_gpuprof.schema.records import Work
from lightning_gpuprof.schema.summary import Cost, PhaseCost


def executed_by_dtype(work: Work) -> dict[str, int]:
    return {dtype: flops - work.skipped_flops.get(dtype, 0) for dtype, flops in work.dtype_flops.items()}


class CostCalculator:
    """Turns one run's work into costs, and leaves unknown what its timer cannot tell."""

    def __init__(self, run: RankRun) -> None:
        header, measures, summed = run.header, run.measures, run.tally.sum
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

    def cost(self, work: Work | None) -> Cost:
        return self._nothing if work is None else self._cost(work)

    def seconds(self, time_ns: int | None) -> float | None:
        return time_ns / 1e9 if time_ns is not None and self.timed else None

    def ideal_time_s(self, work: Work) -> float | None:
        """How long the executed FLOPs take with each dtype at its peak."""
        return self.peaks.ideal_time_s(executed_by_dtype(work))

    def _cost(self, work: Work) -> Cost:
        flops, time_s = known_flops(work), self.seconds(work.time_ns)
        rate = share = None
        if flops is not None and time_s and self.gives_rates:
            rate = flops / time_s
            ideal_s = self.ideal_time_s(work)
            share = ideal_s / time_s if ideal_s else None
        knows_bytes = flops == 0 or (flops is not None and work.moved_bytes > 0)
        return Cost(
            flops=flops,
            executed_flops=None if flops is None else flops - sum(work.skipped_flops.values()),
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


# MERGED
# Each phase's cost, and its share of a typical step.
#
# Under gradient accumulation the recorded steps need not have updates as often as the run has. Per-step figures weight
# the steps with and without an update by how often each kind really occurs.


_WITH_UPDATES = ("optimizer", "communication", "other")  # phases that accumulating steps skip, wholly or in part
_FOR_EACH_BATCH = ("data", "transfer")  # one step may do these for a whole update cycle
_PARTS_OF_OTHER = ("clip", "zero_grad")


class _TimePerStep(NamedTuple):
    mean: float
    lowest: float
    highest: float

    @classmethod
    def of(cls, times: list[float]) -> "_TimePerStep":
        return cls(fmean(times), min(times), max(times))


def phase_cost(run: RankRun, meter: CostCalculator, phase: str) -> PhaseCost:
    cost = meter.cost(run.phase(phase))
    if _is_lost_in_other(run, phase):
        cost = structs.replace(cost, time_s=None)
    times = None if cost.time_s is None else _time_per_step(run, phase)
    return PhaseCost(
        **structs.asdict(cost),
        wall_s=_wall_s(run, phase),
        time_per_step_s=times.mean if times else None,
        time_range_s=(times.lowest, times.highest) if times else None,
        flops_per_step=None if cost.flops is None else cost.flops / steps_served(run, phase),
        peak_bytes=run.tally.sum.peak_bytes.get(phase),
        dtype_flops=executed_by_dtype(run.phase(phase)),
    )


def _is_lost_in_other(run: RankRun, phase: str) -> bool:
    """Whether a trace has neither a range for a pass, nor the operators that would tell its kernels from the rest."""
    is_unmarked = phase in ("forward", "backward") and phase not in run.tally.sum.phase_wall_ns
    return is_unmarked and not run.model.measured and not run.phase(phase).time_ns and run.phase("other").unknown > 0


def over_a_cycle(updating: float, accumulating: float, cycle: float) -> float:
    """The mean of an update cycle's steps, of which one updates."""
    return updating / cycle + accumulating * (1 - 1 / cycle)


def steps_served(run: RankRun, phase: str) -> float:
    """How many steps the phase's recorded work is for. An update serves its whole cycle."""
    updating = [step for step in run.tally.steps if step.updated]
    if phase == "optimizer" and updating and run.steps_per_update > 1:
        return len(updating) * run.steps_per_update
    return len(run.tally.steps)


def phase_time_per_step_s(run: RankRun, phase: str) -> float | None:
    times = _time_per_step(run, phase)
    return None if times is None else times.mean


def _time_per_step(run: RankRun, phase: str) -> _TimePerStep | None:
    if phase in _FOR_EACH_BATCH and (fetched := run.tally.sum.fetched_batches) is not None:
        return _TimePerStep.of([run.phase(phase).time_ns / 1e9 / fetched]) if fetched else None
    updating = [step.time_ns.get(phase, 0) / 1e9 for step in run.tally.steps if step.updated]
    accumulating = [step.time_ns.get(phase, 0) / 1e9 for step in run.tally.steps if not step.updated]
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


def _wall_s(run: RankRun, phase: str) -> float | None:
    """The host's time in a phase. That of "other" is what the marked phases leave of the step."""
    walls, whole_ns = run.tally.sum.phase_wall_ns, run.tally.sum.wall_ns
    if not run.measures.ran:
        return None
    if phase in walls:
        return walls[phase] / 1e9
    if phase == "other" and whole_ns is not None and {"forward", "backward"} <= walls.keys():
        marked_ns = sum(time_ns for name, time_ns in walls.items() if name not in _PARTS_OF_OTHER)
        return (whole_ns - marked_ns) / 1e9
    return None
