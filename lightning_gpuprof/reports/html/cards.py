"""The few large figures at the top of a run's page."""

from typing import NamedTuple

from lightning_gpuprof.reports.run import prediction, whole_run
from lightning_gpuprof.reports.run.headline import rates, utilization, work_in_time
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
    return list(
        filter(
            None,
            (
                _fits(summary),
                _step_time(summary),
                _throughput(summary),
                _idle(summary),
                _utilization(summary),
                *passes,
                _memory(summary),
                _run_peak(summary),
                _parameters(summary),
            ),
        )
    )


def _fits(summary: Summary) -> Card | None:
    verdict = prediction.verdict(summary)
    if verdict is None:
        return None
    return Card("Fits", verdict, f"{prediction.room(summary)}; {prediction.FITS_MARK}")


def _step_time(summary: Summary) -> Card | None:
    if summary.step_time_s:
        note = "unprofiled" if measures_of(summary.timer).ran else prediction.step_time_mark(summary.device.name)
        if summary.data_wait_s is not None:
            note += f", data wait {seconds(summary.data_wait_s)}"
        if update := whole_run.update(summary):
            note += f". Update: {update}"
        return Card("Step time", seconds(summary.step_time_s), note)
    if summary.profiled_step_time_s:
        return Card("Step time while profiled", seconds(summary.profiled_step_time_s), "unprofiled time is unknown")
    return None


def _throughput(summary: Summary) -> Card | None:
    known = rates(summary)
    mark = ["predicted"] if measures_of(summary.timer).predicts else []
    if not known:
        return None
    padding = whole_run.padding(summary)
    notes = ", ".join(known[1:] + mark), padding and f"Padding: {padding}"
    return Card("Throughput", known[0], ". ".join(filter(None, notes)))


def _idle(summary: Summary) -> Card | None:
    idle = whole_run.idle_of_job(summary)
    if idle is None:
        return None
    share, time = idle
    return Card("GPU idle", share, f"{time} of an unprofiled step")


def _utilization(summary: Summary) -> Card | None:
    shares = utilization(summary)
    if "MFU" not in shares:
        return None
    return Card("MFU", shares["MFU"], f"HFU {shares['HFU']}" if "HFU" in shares else "")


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
    saved = summary.memory.saved_bytes
    peak = summary.memory.peak_bytes if summary.memory.run_peak_bytes is None else None  # or it has its own card
    if saved is not None:
        note = "at the end of forward" if peak is None else f"peak memory {scaled(peak, 'B')}"
        return Card("Saved for backward", scaled(saved, "B"), note, kind="saved")
    if peak is not None:
        return Card("Peak memory", scaled(peak, "B"), "allocated on the device", kind="saved")
    return None


def _run_peak(summary: Summary) -> Card | None:
    peak = whole_run.peak(summary.memory)
    return peak and Card("Peak memory", *peak)


def _parameters(summary: Summary) -> Card | None:
    """An estimate with no times has room for them."""
    if measures_of(summary.timer).times or summary.trainable_params is None:
        return None
    return Card("Trainable parameters", scaled(summary.trainable_params), "", kind="param")
