"""The step time, and the figures that are taken over it: rates, MFU and the idle share.

Work and time are always of the same steps, the steady ones. Those were not recorded, so only their `Load` is known: the
sizes of their inputs. Their tokens and FLOPs are extrapolated from it, at the rate that the recorded steps show.
"""

from collections.abc import Callable, Sequence
from itertools import combinations
from math import dist, hypot, isclose
from operator import attrgetter
from statistics import fmean, linear_regression

from lightning_gpuprof.analysis.totals.costs import (
    CostCalculator,
    knows_executed_flops,
    phase_time_per_step_s,
    steps_served,
)
from lightning_gpuprof.analysis.totals.rank_run import RankRun, StepDigest, known_flops
from lightning_gpuprof.analysis.totals.steady_steps import steady_cycles, steps_in, sum_cycles
from lightning_gpuprof.schema.records import PASSES, PHASES, Cycle, Load, total

_EXACT_WITHIN = 1e-3
_STEEPEST = 2  # times the slope of a line through zero
_MOST_TERMS = 3
_SINGULAR_BELOW = 1e-10

MODEL_PHASES = ("forward", "backward")  # MFU counts these, and HFU all
ALL_PHASES = tuple(phase for phase in PHASES if phase != "unattributed")
_KNOWN_WITHIN = 0.1  # a steady step's FLOPs count as known if their bounds are this close to their middle
_ALIKE_WITHIN, _FEW_NODES = 0.25, 3  # how far two autograd graphs of the same loop may differ


class Throughput:
    """The speed of a run's steady steps. Each figure is a total over those steps, so that a stall weighs in full.

    A new rate is an attribute here, and a field of `Summary` that `summary.summarize` fills. `_per_second` gives the
    rate of anything that a recorded step's digest counts.

    Attributes:
        work_differs: The steady steps are of another loop than the recorded ones, whose FLOPs say nothing of them.
        work_is_unknown: Their inputs have several lengths, and the recorded steps are too few to give each its FLOPs.
    """

    def __init__(self, run: RankRun, costs: CostCalculator) -> None:
        self._run, self._costs, self._cycles = run, costs, steady_cycles(run)
        steady = sum_cycles(self._cycles)
        self.step_time_s: float | None = None
        self.data_wait_s: float | None = None
        if steady is not None:
            self.step_time_s = steady.time_ns / steady.steps / 1e9
            if steady.data_wait_ns is not None:
                self.data_wait_s = steady.data_wait_ns / steady.steps / 1e9
        self.steps_per_update = run.accumulation
        self.update_time_s = self.step_time_s and self.steps_per_update * self.step_time_s
        self.samples_per_s = self._samples_per_s()
        self.tokens_per_s = self._per_second(attrgetter("tokens"), "size")
        self.padding_share = None if steady is None else self._padding_share(steady)
        self.unpadded_tokens_per_s = None
        if self.tokens_per_s is not None and self.padding_share is not None:
            self.unpadded_tokens_per_s = self.tokens_per_s * (1 - self.padding_share)
        self.work_differs = steady is not None and (
            _builds_other_graphs(steady, run.steps) or _trains_other_weights(steady, run.steps)
        )
        self._flops_of_parts, self.work_is_unknown = None, False
        if steady is not None and steady.load is not None and (bounds := _flops_range(run.steps, steady.load)):
            least, most = bounds
            self._flops_of_parts = (least + most) / 2 / steady.steps
            self.work_is_unknown = most - least > _KNOWN_WITHIN * (most + least)
        self._knows_work = not (self.work_differs or self.work_is_unknown)

    def step_time_range_s(self) -> tuple[float, float] | None:
        """The step time of the fastest and the slowest cycle, or a prediction's on fast and slow links."""
        if self._run.header.step_time_range_s is not None:
            return self._run.header.step_time_range_s
        times = [cycle.time_ns / cycle.steps / 1e9 for cycle in self._cycles]
        return (min(times), max(times)) if times else None

    def tokens_per_step(self) -> float | None:
        """The mean of the steady steps, or of the recorded ones in a run that has no others."""
        if self.tokens_per_s and self.step_time_s:
            return round(self.tokens_per_s * self.step_time_s, 1)
        recorded = [step.tokens for step in self._run.steps if step.tokens]
        return fmean(recorded) if recorded else None

    def profiled_step_time_s(self) -> float | None:
        """The mean time of a recorded step, which includes what profiling costs."""
        times = [step.elapsed_ns / 1e9 for step in self._run.steps if step.elapsed_ns is not None]
        return fmean(times) if times and self._costs.timed else None

    def utilization(self, phases: tuple[str, ...]) -> float | None:
        """The time that a step's executed FLOPs in these phases take at the GPUs' peak, over the step time."""
        if not knows_executed_flops(total(map(self._run.phase, phases))):
            return None
        ideal_s = 0.0
        for phase in phases:
            work = self._run.phase(phase)
            if known_flops(work) is None and phase in MODEL_PHASES:
                return None
            if work.flops:
                phase_s = self._costs.ideal_time_s(work)
                if phase_s is None:
                    return None
                ideal_s += phase_s / steps_served(self._run, phase) * (self.work_ratio() if phase in PASSES else 1)
        ideal_s /= self._run.header.gpu_count
        return ideal_s / self.step_time_s if ideal_s and self.step_time_s and self._knows_work else None

    def idle_share(self) -> float | None:
        """The share of a steady step in which the GPU runs nothing.

        Profiling slows the host, and leaves the kernels as they are. So a steady step is busy for as long as a recorded
        one, corrected for the size of its batch and for how often it updates.
        """
        run, busy_ns = self._run, self._run.summed.busy_ns
        if not (self.step_time_s and busy_ns and run.gives_rates and run.measures.ran and self._knows_work):
            return None
        steps = len(run.steps)
        busy_s = busy_ns / steps / 1e9
        for phase in ALL_PHASES:
            recorded_s = run.phase(phase).time_ns / steps / 1e9
            usual_s = recorded_s * self.work_ratio() if phase in PASSES else phase_time_per_step_s(run, phase) or 0
            if phase == "communication" and recorded_s:  # only the part that no compute hides keeps it busy
                exposed_s = (run.summed.exposed_communication_ns or 0) / steps / 1e9
                recorded_s, usual_s = exposed_s, exposed_s * usual_s / recorded_s
            busy_s += usual_s - recorded_s
        return min(1.0, max(0.0, 1 - busy_s / self.step_time_s))

    def _samples_per_s(self) -> float | None:
        if self._cycles and self._cycles[0].load is None:  # format 1 saved no loads
            return self._per_second(attrgetter("samples"), "samples")
        known = _sum_of_those_with("samples", self._cycles)
        return known.load.samples / known.time_ns * 1e9 if known and known.load and known.load.samples else None

    def _padding_share(self, steady: Cycle) -> float | None:
        """The padding's share of all tokens. Where the ids come in several parts, a mask may cover only one."""
        load = steady.load
        if load is None or not load.masked:
            return None
        tokens = (self.tokens_per_s or 0) * steady.time_ns / 1e9 if load.parts else 0
        return load.padding / max(load.masked, round(tokens))

    def work_ratio(self) -> float:
        """A steady step's FLOPs in its passes, over a recorded step's. It is 1 where that is unknown."""
        if not self._knows_work or not self._run.steps:
            return 1
        recorded = fmean(step.flops for step in self._run.steps)
        if recorded and self._flops_of_parts is not None:
            return self._flops_of_parts / recorded
        linear = self._per_second(lambda step: step.flops - step.attention_flops, "size") or 0
        quadratic = self._per_second(attrgetter("attention_flops"), "pairs") or 0
        return (linear + quadratic) * self.step_time_s / recorded if recorded and self.step_time_s else 1

    def _per_second(self, amount_of: Callable[[StepDigest], int | None], measure: str) -> float | None:
        """The steady rate of something that only recorded steps show, and that grows with this measure of a `Load`."""
        recorded = self._run.steps
        amounts = [amount_of(step) or 0 for step in recorded]
        if not any(amounts) or not self.step_time_s:
            return None
        for name in (measure, "samples"):
            steady = _sum_of_those_with(name, self._cycles)
            loads = [step.load for step in recorded if step.load and getattr(step.load, name)]
            if steady and steady.load and len(loads) == len(recorded):
                return _extrapolated(amounts, loads, steady.load, steady.steps, name) / steady.time_ns * 1e9
        return fmean(amounts) / self.step_time_s


def _sum_of_those_with(measure: str, cycles: list[Cycle]) -> Cycle | None:
    """The sum of the cycles whose load has this measure. None unless they hold most of the steps."""
    known = [cycle for cycle in cycles if cycle.load and getattr(cycle.load, measure) is not None and cycle.time_ns]
    return sum_cycles(known) if 2 * steps_in(known) > steps_in(cycles) else None


def _builds_other_graphs(steady: Cycle, recorded: Sequence[StepDigest]) -> bool:
    """Whether the steady steps have autograd graphs of another size, as after layers are unfrozen.

    An unrolled loop's graph grows with the length of its sequences, which does not make it another loop.
    """
    loads = [step.load for step in recorded if step.load]
    if steady.load is None or not loads:
        return False
    nodes, recorded_nodes = steady.load.nodes / steady.steps, fmean(load.nodes for load in loads)
    expected = [recorded_nodes]
    if steady.load.size and all(load.size for load in loads):
        expected.append(recorded_nodes * steady.load.size / steady.steps / fmean(load.size or 0 for load in loads))
    low, high = min(expected), max(expected)
    return not (1 - _ALIKE_WITHIN) * low - _FEW_NODES <= nodes <= (1 + _ALIKE_WITHIN) * high + _FEW_NODES


def _trains_other_weights(steady: Cycle, recorded: Sequence[StepDigest]) -> bool:
    """Whether the steady steps update another number of weights, as the later models of a sweep do.

    A GAN's updates take turns, so any mean between the recorded numbers is of the same loop.
    """
    weights = [step.load.weights for step in recorded if step.load and step.load.weights]
    if steady.load is None or not (weights and steady.load.weights and steady.updates):
        return False
    usual = steady.load.weights / steady.updates
    return not (1 - _ALIKE_WITHIN) * min(weights) <= usual <= (1 + _ALIKE_WITHIN) * max(weights)


def _extrapolated(amounts: Sequence[int], loads: Sequence[Load], steady: Load, steps: int, measure: str) -> float:
    """The amount in all `steps` steady steps, from the amount and the load of each recorded one.

    It grows in proportion to that measure of the load. The exception is where the recorded steps lie exactly on a line
    that has a fixed part for each sample. A model that resizes its input needs recorded steps of two sizes to show
    that.
    """
    has_samples = steady.samples and all(load.samples for load in loads)
    samples = [(load.samples or 1) if has_samples else 1 for load in loads]
    steady_samples = (steady.samples or 0) if has_samples else steps
    sizes, steady_size = [getattr(load, measure) for load in loads], getattr(steady, measure)
    proportion = sum(amounts) / sum(sizes)
    xs = [size / count for size, count in zip(sizes, samples, strict=True)]
    ys = [amount / count for amount, count in zip(amounts, samples, strict=True)]
    if not isclose(min(xs), max(xs), rel_tol=_EXACT_WITHIN):
        slope, fixed = linear_regression(xs, ys)
        is_exact = all(isclose(slope * x + fixed, y, rel_tol=_EXACT_WITHIN) for x, y in zip(xs, ys, strict=True))
        if is_exact and 0 <= slope <= _STEEPEST * proportion:
            return float(slope * steady_size + fixed * steady_samples)
    return float(proportion * steady_size)


def _flops_range(recorded: Sequence[StepDigest], steady: Load) -> tuple[float, float] | None:
    """The least and the most FLOPs that the recorded steps allow for a load of several parts; None for any other.

    A token of the source and one of the target cost unlike amounts, and a few steps may not tell them apart.
    """
    loads = [step.load for step in recorded if step.load and len(step.load.parts or ()) == len(steady.parts or ())]
    if not (steady.parts and steady.part_pairs and loads) or len(loads) < len(recorded):
        return None
    linear = _fitting_predictions(
        [step.flops - step.attention_flops for step in recorded], [load.parts or [] for load in loads], steady.parts
    )
    attention = _fitting_predictions(
        [step.attention_flops for step in recorded], [load.part_pairs or [] for load in loads], steady.part_pairs
    )
    return min(linear) + min(attention), max(linear) + max(attention)


def _fitting_predictions(amounts: list[int], sizes: list[list[int]], steady: list[int]) -> list[float]:
    """Fits the amounts as a sum of a few terms, each a size times a cost that is not negative.

    Returns the steady amount that each choice of terms predicts, for all choices that fit about as well as the best.
    """
    columns, fits = list(zip(*sizes, strict=True)), [(hypot(*amounts), 0.0)]
    for count in range(1, min(len(amounts), _MOST_TERMS) + 1):
        for terms in combinations(range(len(columns)), count):
            costs = _least_squares([columns[term] for term in terms], amounts)
            if costs is not None and min(costs) >= 0:
                *fitted, predicted = (_dot(costs, [row[term] for term in terms]) for row in (*sizes, steady))
                fits.append((dist(fitted, amounts), predicted))
    tolerance = min(fits)[0] + _EXACT_WITHIN * hypot(*amounts)
    return [predicted for error, predicted in fits if error <= tolerance]


def _least_squares(columns: Sequence[Sequence[float]], values: Sequence[float]) -> list[float] | None:
    """Solves the normal equations by elimination. Returns None where one column follows from the others."""
    rows = [[_dot(column, other) for other in (*columns, values)] for column in columns]
    for index, column in enumerate(columns):
        pivot = rows[index][index]
        if pivot <= _SINGULAR_BELOW * _dot(column, column):
            return None
        unit = [value / pivot for value in rows[index]]
        rows = [[value - row[index] * other for value, other in zip(row, unit, strict=True)] for row in rows]
        rows[index] = unit
    return [row[-1] for row in rows]


def _dot(left: Sequence[float], right: Sequence[float]) -> float:
    return sum(one * other for one, other in zip(left, right, strict=True))
