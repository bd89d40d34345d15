"""What can end a run or waste it: memory that keeps growing, and a loss that is not finite.

Capture asks during the run too, so these rules must be cheap, and quiet at every point of a sound run.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from lightning_gpuprof.schema.records import WARM_UP_STEPS, MemorySample, Period
from lightning_gpuprof.schema.summary import Finding
from lightning_gpuprof.units import scaled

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


class _MemoryLevel(NamedTuple):
    step: int
    bytes: int


def loss_not_finite(periods: Sequence[Period]) -> Iterator[Finding]:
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


def memory_growth(samples: Sequence[MemorySample]) -> Iterator[Finding]:
    """One finding for each of GPU and host memory that rises at a steady rate up to the latest sample."""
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
    """Empty if that is too short a part of the run to tell."""
    if not levels:
        return []
    start, end = levels[0].step, levels[-1].step
    warm = [level for level in dict(levels).items() if level[0] >= start + WARM_UP_STEPS]
    unsettled = sum(step <= start + _SETTLING_SHARE * (end - start) for step, _ in warm)
    settled = [_MemoryLevel(*level) for level in warm[max(0, unsettled - 1) :]]
    if not settled:
        return []
    base = settled[0].bytes
    flat = base + _FLAT_SHARE * max(0, settled[-1].bytes - base)
    rising = settled[max(index for index, level in enumerate(settled) if level.bytes <= flat) :]
    return rising if end - rising[0].step >= max(_FEWEST_RISING_STEPS, _SHORTEST_SHARE * (end - start)) else []


def _steady_rate(levels: list[_MemoryLevel]) -> float | None:
    """Bytes a step. A leak lifts the floor of every stretch alike; a cache levels off, and a one-off rise lifts one."""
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
