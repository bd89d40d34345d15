"""The figures of a typical step that several rules need. All times are seconds of one step."""

from pathlib import PurePath

from lightning_gpuprof.analysis.attribution.places import INDUCTOR
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.schema.summary import Summary
from lightning_gpuprof.schema.timers import measures_of

NOISE_S = 1e-3  # of a step: less than this is not worth advice
_OTHER_LINES = 3


def per_recorded_step(summary: Summary, total: float | None) -> float | None:
    """A total over the recorded steps, divided by their number."""
    return None if total is None else total / len(summary.steps)


def busy_s(summary: Summary) -> float | None:
    """How long the device works on the model in a usual step. Under the events timer, that includes its gaps."""
    if summary.idle_share is not None and summary.step_time_s:
        return summary.step_time_s * (1 - summary.idle_share)
    return recorded_busy_s(summary)


def recorded_busy_s(summary: Summary) -> float | None:
    """How long the device works in a recorded step, whose batch may be larger or smaller than usual."""
    if summary.device.busy_s is not None:
        return per_recorded_step(summary, summary.device.busy_s)
    if summary.device.gpu and measures_of(summary.timer).on_host:
        return None
    return per_recorded_step(
        summary, sum(cost.time_s or 0 for phase, cost in summary.phases.items() if phase != "data")
    )


def step_s(summary: Summary) -> float | None:
    """The unprofiled step time where it is known, and else the profiled one."""
    return summary.step_time_s or summary.profiled_step_time_s


def idle_s(summary: Summary) -> float | None:
    """The part of `step_s` in which the device does not work on the model."""
    step, busy = step_s(summary), busy_s(summary)
    return None if step is None or busy is None else max(0.0, step - busy)


def time_per_step_s(run: RankRun, time_ns: int) -> float | None:
    """A time over all recorded steps, as that of one. None where the run's times say nothing of its work."""
    return time_ns / 1e9 / len(run.steps) if run.gives_rates else None


def also_at(sources: list[str | None]) -> str:
    """A sentence that names a few more source lines. The first of `sources` is the finding's own, and is left out."""
    others = dict.fromkeys(PurePath(source).name for source in sources if source and source != sources[0])
    return f" Also at {', '.join(list(others)[:_OTHER_LINES])}." if others else ""


def has_compiled_code(run: RankRun) -> bool:
    """Whether a compiled graph or a CUDA graph ran in the recorded steps."""
    summed = run.summed
    operators = (name for rows in summed.operators.values() for name in rows)
    has_generated_kernels = any(name.startswith((INDUCTOR, "triton_")) for name in operators)
    return has_generated_kernels or bool(summed.fused or summed.compiled or summed.unsplit_replays)
