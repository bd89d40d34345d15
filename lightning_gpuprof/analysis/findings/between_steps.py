"""Evaluation and checkpoints that take much of a run's wall time."""

from collections.abc import Iterator
from typing import NamedTuple

from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import duration, percent

_NOTABLE_S = 0.5
_LONG_S = 60  # worth advice even if it happens only once
_RECURRING_SHARE = 1 / 3  # of its time, which lies between the first step and the last


class _SlowActivity(NamedTuple):
    id: str
    activity: str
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
    """They save no part of a step. What a short run does once, before or after training, says nothing of a long one."""
    if summary.history is None:
        return
    wall_s, spent_s = summary.history.wall_s, summary.history.spent_s
    lasting_s = wall_s - spent_s["profiler"] - spent_s["compilation"]
    for rule in _SLOW_ACTIVITIES:
        time_s = spent_s[rule.activity]
        between_s = sum(period.spent_ns.get(rule.activity, 0) for period in run.periods[1:] if period.steps) / 1e9
        recurs = between_s >= _RECURRING_SHARE * time_s
        if time_s >= max(rule.share * lasting_s, _NOTABLE_S if recurs else _LONG_S):
            yield Finding(
                rule.id,
                f"{rule.subject} {duration(time_s)}, {percent(time_s / wall_s)} of the run's {duration(wall_s)}. "
                f"{rule.advice}",
            )
