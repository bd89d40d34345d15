"""Figures of a typical step, which several rules need."""

from lightning_gpuprof.schema.summary import Summary
from lightning_gpuprof.schema.timers import measures_of

NOISE_S = 1e-3  # of a step: less than this is not worth advice


def each_step(summary: Summary, total: float | None) -> float | None:
    return None if total is None else total / len(summary.steps)


def busy_s(summary: Summary) -> float | None:
    """The time in a step for which the device works on the model; for CUDA events, gaps included."""
    if summary.device.busy_s is not None:
        return each_step(summary, summary.device.busy_s)
    if summary.device.gpu and measures_of(summary.timer).on_host:
        return None
    return each_step(summary, sum(cost.time_s or 0 for phase, cost in summary.phases.items() if phase != "data"))
