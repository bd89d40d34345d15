"""Judges whether a trial is faster than the baselines, which are trials of the unchanged script, and trains alike."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import TypeVar

from lightning_gpuprof.analysis.totals.steady_steps import steps_in
from lightning_gpuprof.launcher.run_status import SHARDS_ITS_STREAM
from lightning_gpuprof.schema.records import Cycle
from lightning_gpuprof.schema.trial import Measurement
from lightning_gpuprof.tuning.trials import TrialOutcome
from lightning_gpuprof.units import percent

_T = TypeVar("_T")
_PARTS = 3  # trials are compared third by third
_LEAST_NOISE, _LEAST_NOISE_ON_A_CPU = 0.03, 0.05
_NOISE_MARGIN = 1.5  # times the spread between the baselines
_LOSS_SHARE, _WHOLE_LOSS_SHARE, _STANDARD_ERRORS = 0.05, 0.01, 4  # see `_loss_differences`
_MORE_REPEATS = 0.1  # the share of samples that may come twice, beyond those that do in the baseline
_FEWEST_STEPS = 0.8  # of the baseline's; the workers of a stream may each drop a last short batch
_SHARD_IT = "Split the stream by torch.utils.data.get_worker_info() first."


def _parts_of(values: Sequence[_T], count: int) -> list[Sequence[_T]]:
    return [values[len(values) * index // count : len(values) * (index + 1) // count] for index in range(count)]


# Speed


def step_time_s(trial: TrialOutcome) -> float | None:
    """The slowest rank's step time, or None if a rank had no steady step."""
    if not all(rank.cycles for rank in trial.ranks):
        return None
    return max(_mean_s(rank.cycles) + _restarts_s(rank) for rank in trial.ranks)


def _restarts_s(rank: Measurement) -> float:
    """Correct a step time for restarting workers: add a step's share of an epoch's, and take out what was sampled."""
    if (restart := rank.restart) is None:
        return 0
    return restart.time_s / restart.epoch_steps - restart.in_cycles_s / steps_in(rank.cycles)


def _mean_s(cycles: Sequence[Cycle]) -> float:
    return sum(cycle.time_ns for cycle in cycles) / steps_in(list(cycles)) / 1e9


def noise_of(baselines: Sequence[TrialOutcome], gpu: bool) -> float:
    """The share by which baselines differ in speed: their range in each part, averaged, with a margin.

    Each part is compared with the same part of the others, since it has the same batches in all.
    """
    runs = [baseline.ranks[0].cycles for baseline in baselines]
    count = min(_PARTS, *map(len, runs))
    times = zip(*(map(_mean_s, _parts_of(cycles, count)) for cycles in runs), strict=True)
    spread = fmean(max(part) / min(part) - 1 for part in times)
    return max(_LEAST_NOISE if gpu else _LEAST_NOISE_ON_A_CPU, _NOISE_MARGIN * spread)


def one_off_s(trial: TrialOutcome, baselines: Sequence[TrialOutcome]) -> float | None:
    """What a change costs once, such as compiling: the extra time outside steady steps. None if noise explains it."""

    def beside_steps_s(outcome: TrialOutcome) -> float:
        steps, restart = outcome.ranks[0].steps, outcome.ranks[0].restart
        # The epoch in which it was stopped has had its whole start, and only a part of its steps to share that.
        unshared_s = restart.time_s * (-steps % restart.epoch_steps) / restart.epoch_steps if restart else 0
        return outcome.wall_s - steps * (step_time_s(outcome) or 0) - unshared_s

    usual = list(map(beside_steps_s, baselines))
    extra_s = beside_steps_s(trial) - median(usual)
    return extra_s if extra_s > max(1.0, 0.2 * median(usual), 2 * (max(usual) - min(usual))) else None


# Training


def how_training_differs(trial: TrialOutcome, baselines: Sequence[TrialOutcome], adds_workers: bool) -> str:
    """A sentence on how the trial's data or loss differs from the baselines', or an empty text if neither does."""
    if adds_workers and trial.ranks[0].reads_a_stream and SHARDS_ITS_STREAM not in trial.flags:
        return f"The dataset is a stream that is not sharded, so each worker would run all of it. {_SHARD_IT}"
    for rank, *others in zip(trial.ranks, *(baseline.ranks for baseline in baselines), strict=False):
        if difference := next(_differences(rank, others), ""):
            return difference
    return ""


def _differences(trial: Measurement, baselines: list[Measurement]) -> Iterator[str]:
    baseline = baselines[0]
    samples = min(len(trial.sample_keys), len(baseline.sample_keys))
    repeats, usual = (_repeated_share(run.sample_keys[:samples]) for run in (trial, baseline))
    if repeats > usual + _MORE_REPEATS:
        remedy = _SHARD_IT if trial.reads_a_stream else "Each worker has a copy of the dataset, and of its state."
        yield f"{percent(repeats)} of the samples came more than once, against {percent(usual)}. {remedy}"
    if trial.samples_per_update != baseline.samples_per_update:
        yield f"An update has {trial.samples_per_update} samples, against {baseline.samples_per_update}."
    yield from _loss_differences(trial.losses, [run.losses for run in baselines])
    if trial.steps < _FEWEST_STEPS * baseline.steps:
        yield f"Training ended after {trial.steps} steps, against {baseline.steps}."


def _repeated_share(keys: list[int]) -> float:
    return 1 - len(set(keys)) / len(keys) if keys else 0


def _loss_differences(trial: list[float | None], baselines: list[list[float | None]]) -> Iterator[str]:
    """Yield a sentence for each part of the trial whose mean loss is further from the baselines' than is allowed.

    Three allowances are added up. A share of the loss, in that part and in the whole trial, covers rounding. The range
    of the baselines covers a script that no seed makes repeatable. Some standard errors of the difference cover another
    stream of augmentation or dropout; with the same batches they are next to nothing.
    """
    rows = {}  # by step: the trial's loss, and the baselines'
    for step, (own, *others) in enumerate(zip(trial, *baselines, strict=False)):
        usual = [loss for loss in others if loss is not None and math.isfinite(loss)]
        if own is not None and len(usual) == len(others):
            if not math.isfinite(own):
                yield f"The loss is {own} at step {step}, where the script's own is {usual[0]:.4g}."
                return
            rows[step] = [own, *usual]
    whole = fmean(abs(row[1]) for row in rows.values()) if rows else 0
    for steps in _parts_of(list(rows), min(_PARTS, len(rows))):
        own_losses, *usual_losses = zip(*(rows[step] for step in steps), strict=True)
        means = list(map(fmean, usual_losses))
        tolerance = _LOSS_SHARE * abs(fmean(means)) + _WHOLE_LOSS_SHARE * whole + max(means) - min(means)
        tolerance += _STANDARD_ERRORS * _standard_error(own_losses, usual_losses[0])
        if abs(fmean(own_losses) - fmean(means)) > tolerance:
            yield (
                f"Over steps {steps[0]} to {steps[-1]} the loss is {fmean(own_losses):.4g}, against "
                f"{fmean(means):.4g}. Rounding and other batches explain a difference of {tolerance:.2g}."
            )


def _standard_error(own: Sequence[float], usual: Sequence[float]) -> float:
    """The standard error of the difference between two mean losses.

    With the same batches the noise cancels. The baseline's scatter is the limit, or a wild loss would excuse itself.
    """
    differences = [one - other for one, other in zip(own, usual, strict=True)]
    return min(_scatter(differences), math.sqrt(2) * _scatter(usual)) / math.sqrt(len(own))


def _scatter(values: Sequence[float]) -> float:
    """The standard deviation about a slow trend, from the changes between neighbours."""
    return math.dist(values[:-1], values[1:]) / math.sqrt(2 * max(1, len(values) - 1))
