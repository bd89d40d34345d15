"""Where the time goes: the parts of a recorded step and of the whole run, and the table of why the GPU is idle."""

import os
from typing import NamedTuple

from lightning_gpuprof.analysis.totals.rollup import own_phases
from lightning_gpuprof.reports.cell import PerStep
from lightning_gpuprof.reports.document import Columns, Table, cells_of, known_columns
from lightning_gpuprof.reports.view import View, layer_name
from lightning_gpuprof.schema.diagnosis import describe_between
from lightning_gpuprof.schema.summary import History, Stall, Summary
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.units import UNKNOWN, percent

_ROWS = 6
_ROUNDING = 1e-3  # of a step
_NANOSECOND = 1e-9
_ACTIVITY_CLASSES = {"steps": "step", "compilation": "compile"}  # where the CSS class has another name
_CAUSES = {
    "data": "waiting for data",
    "sync": "after a host sync",
    "launch": "waiting for launches",
    "copy": "waiting for a copy",
    "communication": "waiting for other ranks",
    "compile": "compiling",
    "other": "for other reasons",
}


class TimePart(NamedTuple):
    """A part of a step's or a run's time, as a bar shows it."""

    kind: str  # a phase, or "idle" and a cause: the CSS classes of its colour
    name: str
    time_s: float


def parts_of_step(summary: Summary) -> list[TimePart]:
    """Parts that add up to the profiled step time. Empty where it cannot be divided."""
    step_s, steps = summary.profiled_step_time_s, len(summary.steps)
    if not step_s:
        return []
    if summary.device.busy_s is None:
        parts = _with_untimed_rest(summary, step_s)
    else:
        busy_s = summary.device.busy_s / steps
        idle = [idle_part(cause, time_s) for cause, time_s in idle_by_cause(summary).items()]
        parts = _busy_parts(summary, busy_s) + (idle or [TimePart("idle other", "idle", step_s - busy_s)])
    return [part for part in parts if part.time_s >= _NANOSECOND]


def _phases(summary: Summary) -> list[TimePart]:
    return [TimePart(name, name, (cost.time_s or 0) / len(summary.steps)) for name, cost in own_phases(summary).items()]


def _busy_parts(summary: Summary, busy_s: float) -> list[TimePart]:
    """Communication counts only where no compute hides it, and copies only where nothing else runs."""
    exposed_s = (summary.exposed_communication_s or 0) / len(summary.steps)
    communication = TimePart("communication", "exposed communication", exposed_s)
    compute = [part for part in _phases(summary) if part.kind != "communication"]
    rest_s = busy_s - exposed_s - sum(part.time_s for part in compute)
    if rest_s < -_ROUNDING * busy_s:  # the phases' times add up to more than passed
        return [TimePart("step", "kernels, on several streams at once", busy_s - exposed_s), communication]
    return [*compute, communication, TimePart("copy", "exposed copies" if summary.copies else "other work", rest_s)]


def _with_untimed_rest(summary: Summary, step_s: float) -> list[TimePart]:
    """For timers that see no idle device: the phases, the wait for data, and what is left of the step."""
    parts, data = _phases(summary), summary.phases["data"]
    rest_s = step_s - sum(part.time_s for part in parts)
    if rest_s < -_ROUNDING * step_s or not any(part.time_s for part in parts):
        return []
    untimed_wait_s = ((data.wall_s or 0) - (data.time_s or 0)) / len(summary.steps)
    wait_s = max(0, min(untimed_wait_s, rest_s))
    rest = "between operators" if measures_of(summary.timer).operators else "outside the timed phases"
    return [*parts, TimePart("idle data", _CAUSES["data"], wait_s), TimePart("idle other", rest, rest_s - wait_s)]


def idle_part(cause: str, time_s: float) -> TimePart:
    """The part for the GPU's idle time of one cause."""
    return TimePart(f"idle {cause}", f"idle {_CAUSES.get(cause, cause)}", time_s)


def idle_by_cause(summary: Summary) -> dict[str, float]:
    """The GPU's idle seconds in a recorded step by cause, the largest first."""
    idle: dict[str, float] = {}
    for stall in summary.stalls:
        if stall.idle_s:
            idle[stall.cause] = idle.get(stall.cause, 0) + stall.idle_s / len(summary.steps)
    return dict(sorted(idle.items(), key=lambda item: item[1], reverse=True))


def parts_of_run(history: History) -> list[TimePart]:
    """Parts that add up to the run's wall time."""
    spent_s = history.spent_s
    return [TimePart(_ACTIVITY_CLASSES.get(name, name), name, time_s) for name, time_s in spent_s.items() if time_s]


def stall_table(summary: Summary, view: View) -> Table:
    """The table of the GPU's idle time, by cause and place."""
    per_step, shown = PerStep(summary), view.first(summary.stalls, default=_ROWS)
    steps_s = (summary.profiled_step_time_s or 0) * len(summary.steps)
    labels = View().labels(summary.layers)
    places: Columns[Stall] = {
        "cause": lambda stall: stall.cause,
        "layer": lambda stall: layer_name(stall.layer, labels),
        "line": lambda stall: os.path.basename(stall.source) if stall.source else UNKNOWN,
    }
    places = known_columns(places, shown)
    figures: Columns[Stall] = {
        "idle": lambda stall: per_step.seconds(stall.idle_s),
        "share\nof step": lambda stall: percent(stall.idle_s / steps_s if steps_s else None),
        "count": lambda stall: per_step.count(stall.count),
    }
    columns = places | figures
    whose = ""
    if summary.idle_share is not None and measures_of(summary.timer).ran:
        whose = f"These are the profiled steps. The job itself idles for {percent(summary.idle_share)} of a step."
    return Table(
        "Why the GPU is idle, per step",
        list(columns),
        cells_of(columns, shown),
        text_columns=len(places),
        follow_ups=[describe_between(stall.between) if stall.between else "" for stall in shown],
        footer=whose,
        hidden=len(summary.stalls) - len(shown),
    )
