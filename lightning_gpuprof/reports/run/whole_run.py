"""Phrases on the run as a whole, for the headline and the page's charts. Each is None where there is nothing to say."""

from lightning_gpuprof.reports.run.step_parts import TimePart
from lightning_gpuprof.schema.summary import History, Loss, Memory, Summary
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.units import duration, percent, scaled, seconds

NOT_FINITE = "not finite"
_CLASSES = {"steps": "step", "compilation": "compile"}  # of activities whose colour has another name


def update(summary: Summary) -> tuple[str, str] | None:
    """``380 ms``, ``for 4 steps; a step is one batch``."""
    if summary.steps_per_update == 1 or not summary.update_time_s:
        return None
    return seconds(summary.update_time_s), f"for {summary.steps_per_update} steps; a step is one batch"


def padding(summary: Summary) -> tuple[str, str] | None:
    """``90%``, ``of the tokens; 26.7 k tokens/s without it``."""
    if not summary.padding_share:
        return None
    rate = summary.unpadded_tokens_per_s
    return percent(summary.padding_share), "of the tokens" + (f"; {scaled(rate)} tokens/s without it" if rate else "")


def idle_of_job(summary: Summary) -> tuple[str, str] | None:
    """The share of an unprofiled step in which the GPU runs nothing, and that time."""
    if summary.idle_share is None or not summary.step_time_s or not measures_of(summary.timer).ran:
        return None
    return percent(summary.idle_share), seconds(summary.idle_share * summary.step_time_s)


def loss_value(value: float | None) -> str:
    return NOT_FINITE if value is None else f"{value:#.3g}".removesuffix(".")


def loss(figures: Loss | None) -> str | None:
    if figures is None:
        return None
    ends = f"{loss_value(figures.first)} in the first tenth of the run, {loss_value(figures.last)} in the last"
    is_unsaid = not figures.finite and None not in (figures.first, figures.last)
    return f"{ends}; {NOT_FINITE} in between" if is_unsaid else ends


def peak(memory: Memory) -> tuple[str, str] | None:
    """The size, and the words that follow it."""
    if memory.run_peak_bytes is None:
        return None if memory.peak_bytes is None else (scaled(memory.peak_bytes, "B"), "allocated in a step")
    where = "in the whole run"
    if memory.peak_bytes and memory.peaks_outside_recording:
        where += f"; the recorded steps reach only {scaled(memory.peak_bytes, 'B')}"
    return scaled(memory.highest_bytes, "B"), where


def length(history: History) -> str:
    """``12.3 s for 400 steps``."""
    return f"{duration(history.wall_s)} for {history.steps:,} {'step' if history.steps == 1 else 'steps'}"


def activities(history: History) -> list[TimePart]:
    """Parts that add up to the wall time."""
    return [TimePart(_CLASSES.get(name, name), name, time_s) for name, time_s in history.spent_s.items() if time_s]


def wall_time(history: History | None) -> str | None:
    if history is None or not history.wall_s:
        return None
    shares = ", ".join(f"{part.name} {percent(part.time_s / history.wall_s)}" for part in activities(history))
    return f"{length(history)}: {shares}"
