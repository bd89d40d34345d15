"""Rules on the whole run: a loss that is not finite, growing memory, slowing steps, and slow work between steps."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from math import isclose
from statistics import median
from typing import NamedTuple

from lightning_gpuprof.analysis.findings.evidence import NOISE_S
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.steady_steps import steps_in, sum_cycles, warm_cycles
from lightning_gpuprof.schema.records import WARM_UP_STEPS, Cycle, Load, MemorySample, Period
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import duration, percent, scaled, seconds, times

# For slowing-down:
_FEWEST_STEPS = 30
_FEWEST_STRETCHES, _MOST_STRETCHES = 8, 24
_EARLY_SHARE, _LATE_SHARE = 1 / 6, 1 / 4  # of the stretches
_LONG_RUN_S = 30  # another process may well hold up a good part of a shorter one
_SHORT_RUN_RATIO, _LONG_RUN_RATIO = 1.5, 1.25
_NOTABLE_LOSS_S = 0.25  # lost over the whole run
_SAME_LOOP_WITHIN = 0.05

_CycleFigure = Callable[[Cycle], float | None]
_AMOUNTS_OF_WORK: tuple[_CycleFigure, ...] = (
    lambda cycle: _load(cycle).samples,
    lambda cycle: _load(cycle).size,
    lambda cycle: _load(cycle).pairs,
    lambda cycle: cycle.updates,
)
_SIGNS_OF_ANOTHER_LOOP: tuple[_CycleFigure, ...] = (
    lambda cycle: _load(cycle).nodes,
    lambda cycle: _load(cycle).weights,
)

# For slow-evaluation and slow-checkpoints:
_NOTABLE_S = 0.5
_LONG_S = 60  # worth advice even if it happens only once
_RECURRING_SHARE = 1 / 3  # it recurs if this share of its time lies between the first step and the last

# For memory-growth:
_SETTLING_SHARE = 0.25  # of the run, in which caches fill and heaps find their size
_FLAT_SHARE = 0.05  # of the rise: below this it has not begun
_FEWEST_RISING_STEPS, _SHORTEST_SHARE = 40, 0.125
_GROWTH_STRETCHES = 6
_ONE_OFF_RATIO = 1.5  # to the usual rate; what a stretch has beyond it is no part of the trend
_STEADY_SHARE = 0.4  # of the usual rate, which every stretch must reach
_LASTING_SHARE = 0.7  # of the rate at first, which the last stretches must reach
_NOTABLE_BYTES, _NOTABLE_SHARE = 50e6, 0.01
_ABOVE_NOISE = 4  # times what the level jumps from sample to sample

_KEPT_TENSORS = (
    "Look for a list, a running total or a metric that keeps each step's tensors, and keep loss.item() or a "
    "detached sum instead."
)
_CACHES = "Batches of ever new shapes also fill the kernels' caches: pad them to a few sizes."


def loss_not_finite(periods: Sequence[Period]) -> Iterator[Finding]:
    """``loss-not-finite``: some step's loss was NaN or infinite."""
    steps = [period.not_finite_step for period in periods if period.not_finite_step is not None]
    if not steps:
        return
    if any(period.losses for period in periods if period.first_step > steps[-1]):
        course = (
            "Later losses are finite again. Look at that batch: one whose labels are all ignored has a loss of NaN, "
            "and float16 can overflow."
        )
    else:
        course = (
            "Lower the learning rate, clip the gradients, use bfloat16 in place of float16, and check that batch. "
            "torch.autograd.set_detect_anomaly(True) names the operator."
        )
    yield Finding("loss-not-finite", f"The loss is NaN or infinite, first at step {steps[0]:,}. {course}")


class _MemoryLevel(NamedTuple):
    step: int
    bytes: int


def memory_growth(samples: Sequence[MemorySample]) -> Iterator[Finding]:
    """``memory-growth``: GPU or host memory rises at a steady rate up to the latest sample. Each gets its own finding.

    Capture also asks this during the run, so it must be cheap, and quiet at every point of a sound run.
    """
    device = [_MemoryLevel(sample.step, sample.device_bytes) for sample in samples if sample.device_bytes is not None]
    host = [_MemoryLevel(sample.step, sample.host_bytes) for sample in samples if sample.host_bytes is not None]
    for name, levels, advice in (
        ("GPU memory", device, _KEPT_TENSORS),
        ("Host memory", host, f"{_KEPT_TENSORS} {_CACHES}"),
    ):
        rising = _since_rise_began(levels)
        rate = _steady_rate(rising)
        if rate is not None:
            first, last = rising[0], rising[-1]
            yield Finding(
                "memory-growth",
                f"{name} grows by {scaled(rate, 'B')} a step: from {scaled(first.bytes, 'B')} at step {first.step:,} "
                f"to {scaled(last.bytes, 'B')} at step {last.step:,}. {advice}",
            )


def _since_rise_began(levels: list[_MemoryLevel]) -> list[_MemoryLevel]:
    """The levels from where the latest rise began. Empty if that is too short a part of the run to tell."""
    if not levels:
        return []
    start, end = levels[0].step, levels[-1].step
    latest_of_each_step = {level.step: level for level in levels}.values()
    warm = [level for level in latest_of_each_step if level.step >= start + WARM_UP_STEPS]
    unsettled = sum(level.step <= start + _SETTLING_SHARE * (end - start) for level in warm)
    settled = warm[max(0, unsettled - 1) :]
    if not settled:
        return []
    base = settled[0].bytes
    flat = base + _FLAT_SHARE * max(0, settled[-1].bytes - base)
    rising = settled[max(index for index, level in enumerate(settled) if level.bytes <= flat) :]
    return rising if end - rising[0].step >= max(_FEWEST_RISING_STEPS, _SHORTEST_SHARE * (end - start)) else []


def _steady_rate(levels: list[_MemoryLevel]) -> float | None:
    """The bytes that a leak adds in each step, or None if this is no leak.

    A leak lifts the floor of every stretch alike, whereas a cache levels off and a one-off rise lifts only one.
    """
    if len(levels) < _GROWTH_STRETCHES:
        return None
    edges = [len(levels) * index // _GROWTH_STRETCHES for index in range(_GROWTH_STRETCHES + 1)]
    floors = [min(levels[start:end], key=lambda level: level.bytes) for start, end in pairwise(edges)]
    rates = [(after.bytes - before.bytes) / (after.step - before.step) for before, after in pairwise(floors)]
    rate = median(rates)
    noise = median(
        abs(after.bytes - before.bytes - rate * (after.step - before.step)) for before, after in pairwise(levels)
    )
    least_rise = max(_NOTABLE_BYTES, _NOTABLE_SHARE * levels[0].bytes, _ABOVE_NOISE * noise)
    is_notable = rate * (levels[-1].step - levels[0].step) >= least_rise
    is_steady = min(rates) >= _STEADY_SHARE * rate
    early, late = (sum(min(each, _ONE_OFF_RATIO * rate) for each in some) for some in (rates[:2], rates[-2:]))
    is_lasting = late >= _LASTING_SHARE * early
    return rate if is_notable and is_steady and is_lasting else None


def slowing_down(summary: Summary, run: RankRun) -> Iterator[Finding]:
    """``slowing-down``: steps take longer at the end of the run than at its start, for the same work.

    Noise only adds time, so even the fastest stretch of the last quarter must be slow. Steps whose autograd graph has
    changed, as with gradual unfreezing, are no slowdown. The saving is the step time less that of the early steps.
    """
    cycles = warm_cycles(run) if run.periods else []
    stretches = _stretches(cycles)
    if steps_in(cycles) < _FEWEST_STEPS or len(stretches) < _FEWEST_STRETCHES:
        return
    early = stretches[: round(_EARLY_SHARE * len(stretches))]
    late = stretches[-round(_LATE_SHARE * len(stretches)) :]
    for figure in _SIGNS_OF_ANOTHER_LOOP:
        if not isclose(_median_per_step(early, figure), _median_per_step(late, figure), rel_tol=_SAME_LOOP_WITHIN):
            return
    before_s, after_s = _median_per_step(early, _time_s), _median_per_step(late, _time_s)
    due_s = before_s * _growth_of_work(early, late)
    fastest_s = min(_time_s(stretch) / stretch.steps for stretch in late)
    total_s = sum(map(_time_s, cycles))
    ratio = _LONG_RUN_RATIO if total_s >= _LONG_RUN_S else _SHORT_RUN_RATIO
    lost_s = sum(max(0.0, _time_s(stretch) - due_s * stretch.steps) for stretch in stretches)
    if not due_s or fastest_s < max(ratio * due_s, due_s + NOISE_S) or lost_s < _NOTABLE_LOSS_S:
        return
    waits_s = _median_per_step(early, _wait_s), _median_per_step(late, _wait_s)
    message = (
        f"The run slows down: a step takes {seconds(before_s)} at first and {seconds(after_s)} from step "
        f"{late[0].first_step:,} on ({times(after_s / before_s)}), which the size of its batches does not explain. "
        f"{_slowdown_cause(after_s - before_s, *waits_s, on_gpu=summary.device.gpu)}"
    )
    saves_s = (summary.step_time_s or 0) - before_s
    yield Finding("slowing-down", message, saves_s=saves_s if saves_s > 0 else None)


def _slowdown_cause(added_s: float, early_wait_s: float, late_wait_s: float, *, on_gpu: bool) -> str:
    if 2 * (late_wait_s - early_wait_s) > added_s:
        return (
            f"The wait for data grew from {seconds(early_wait_s)} to {seconds(late_wait_s)}. Look at what the dataset "
            "reads later in the run, and at whether its files still fit in the page cache."
        )
    machine = "the GPU throttles or is shared" if on_gpu else "other processes took the cores"
    return (
        "Look for work that grows with the run, such as a list, a metric or a graph that each step extends, and check "
        f"whether {machine}. To see which layers slowed, record a late step and compare it with an early one."
    )


def _stretches(cycles: list[Cycle]) -> list[Cycle]:
    """Adds the cycles up into stretches of about equally many steps."""
    groups: dict[int, list[Cycle]] = {}
    steps, done = steps_in(cycles), 0
    for cycle in cycles:
        groups.setdefault(done * _MOST_STRETCHES // steps, []).append(cycle)
        done += cycle.steps
    return [stretch for group in groups.values() if (stretch := sum_cycles(group))]


def _growth_of_work(early: list[Cycle], late: list[Cycle]) -> float:
    """How many times longer a late step may take for its larger batches, or for its more frequent updates."""
    amounts = [(_median_per_step(early, figure), _median_per_step(late, figure)) for figure in _AMOUNTS_OF_WORK]
    return max([1.0, *(after / before for before, after in amounts if before)])


def _median_per_step(stretches: list[Cycle], figure: _CycleFigure) -> float:
    """The median over the stretches of this figure for one step. An unknown figure counts as 0."""
    return median((figure(stretch) or 0) / stretch.steps for stretch in stretches)


def _load(cycle: Cycle) -> Load:
    return cycle.load or Load()


def _time_s(cycle: Cycle) -> float:
    return cycle.time_ns / 1e9


def _wait_s(cycle: Cycle) -> float:
    return (cycle.data_wait_ns or 0) / 1e9


class _SlowActivity(NamedTuple):
    id: str
    name: str  # one of `ACTIVITIES`
    share: float  # of the wall time, less our own cost and compilation, which fade in a longer run
    subject: str
    advice: str


_SLOW_ACTIVITIES = (
    _SlowActivity(
        "slow-evaluation",
        "evaluation",
        0.2,
        "Evaluation takes",
        "Evaluate less often (Lightning's val_check_interval, the Hugging Face Trainer's eval_steps), on fewer "
        "samples, or in larger batches.",
    ),
    _SlowActivity(
        "slow-checkpoints",
        "checkpoints",
        0.1,
        "Saving checkpoints takes",
        "Save less often, save only what trains, write to a faster disk, or save in the background (Lightning's "
        "AsyncCheckpointIO, torch.distributed.checkpoint.async_save).",
    ),
)


def slow_between_steps(summary: Summary, run: RankRun) -> Iterator[Finding]:
    """``slow-evaluation`` and ``slow-checkpoints``: these take much of the run's wall time.

    They have no saving, as they are no part of a step. What a short run does only once, before or after training, says
    nothing of a long run, so it must take a minute to count.
    """
    if summary.history is None:
        return
    wall_s, spent_s = summary.history.wall_s, summary.history.spent_s
    lasting_s = wall_s - spent_s["profiler"] - spent_s["compilation"]
    for activity in _SLOW_ACTIVITIES:
        time_s = spent_s[activity.name]
        between_s = sum(period.spent_ns.get(activity.name, 0) for period in run.periods[1:] if period.steps) / 1e9
        recurs = between_s >= _RECURRING_SHARE * time_s
        if time_s >= max(activity.share * lasting_s, _NOTABLE_S if recurs else _LONG_S):
            yield Finding(
                activity.id,
                f"{activity.subject} {duration(time_s)}, {percent(time_s / wall_s)} of the run's {duration(wall_s)}. "
                f"{activity.advice}",
            )
