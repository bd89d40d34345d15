"""The few large figures at the top of a run's page."""

from typing import NamedTuple

from lightning_gpuprof.reports.run.headline import work_in_time
from lightning_gpuprof.reports.run.per_step import PerStep
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import Summary
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.units import scaled, seconds


class Card(NamedTuple):
    title: str
    value: str  # a number, and after a space its unit
    note: str
    kind: str = ""  # the CSS class of its colour


def cards(summary: Summary) -> list[Card]:
    passes = [_pass(summary, phase) for phase in PASSES]
    return list(filter(None, (_step_time(summary), *passes, _memory(summary), _parameters(summary))))


def _step_time(summary: Summary) -> Card | None:
    if summary.step_time_s:
        rate = f"{scaled(summary.samples_per_s)} samples/s, " if summary.samples_per_s else ""
        return Card("Step time", seconds(summary.step_time_s), f"{rate}unprofiled")
    if summary.profiled_step_time_s:
        return Card("Step time while profiled", seconds(summary.profiled_step_time_s), "unprofiled time is unknown")
    return None


def _pass(summary: Summary, phase: str) -> Card | None:
    per_step, cost = PerStep(summary), summary.phases[phase]
    if cost.flops_per_s:
        value, note = per_step.rate(cost, "FLOP/s"), work_in_time(cost, per_step)
    elif cost.flops:
        value, note = per_step.flops(cost, "FLOP"), "per step"
    elif cost.time_s:
        value, note = per_step.time(cost), "FLOPs unknown" if cost.flops is None else "no FLOPs"
    else:
        return None
    return Card(phase.capitalize(), value, note, kind=phase)


def _memory(summary: Summary) -> Card | None:
    saved, peak = summary.memory.saved_bytes, summary.memory.peak_bytes
    if saved is not None:
        note = "at the end of forward" if peak is None else f"peak memory {scaled(peak, 'B')}"
        return Card("Saved for backward", scaled(saved, "B"), note, kind="saved")
    if peak is not None:
        return Card("Peak memory", scaled(peak, "B"), "allocated on the device", kind="saved")
    return None


def _parameters(summary: Summary) -> Card | None:
    """An estimate with no times has room for them."""
    if measures_of(summary.timer).times or summary.trainable_params is None:
        return None
    return Card("Trainable parameters", scaled(summary.trainable_params), "", kind="param")
