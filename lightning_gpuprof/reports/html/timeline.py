"""The geometry of one step's timeline. Positions are percentages of the step."""

from typing import NamedTuple

from lightning_gpuprof.analysis.totals.rollup import label
from lightning_gpuprof.reports.run.findings import short_source
from lightning_gpuprof.reports.run.step_parts import idle_part
from lightning_gpuprof.schema.diagnosis import PROFILER, describe_between
from lightning_gpuprof.schema.summary import Gap, Interval, Timeline
from lightning_gpuprof.units import seconds

_TICKS = 4  # spaces between the labels that are in view
_ZOOMS = (1, 4, 16)


class TimelineMark(NamedTuple):
    """A stretch of work, or a gap, in one lane."""

    kind: str  # CSS classes
    name: str
    left: float
    width: float
    height: int  # the share of the time in which there was work
    tip: str


class Lanes(NamedTuple):
    """What ``templates/timeline.html`` draws."""

    lanes: dict[str, list[TimelineMark]]
    ticks: dict[int, list[str]]  # for each zoom, at equal distances from the step's start to its end
    longest_gap: TimelineMark | None  # of the job's own, and not of those that profiling causes
    legend: dict[str, str]


def lanes_of(timeline: Timeline | None) -> Lanes | None:
    """The lanes of the host, the GPU and its idle time. None where the run has no timeline."""
    if timeline is None or timeline.duration_s <= 0:
        return None
    step_s = timeline.duration_s
    lanes = {
        "Host": [_work("Host", interval, step_s) for interval in timeline.host],
        "GPU": [_work("GPU", interval, step_s) for interval in timeline.device],
        "Idle": [_gap(gap, step_s) for gap in timeline.gaps],
    }
    of_job = [mark for gap, mark in zip(timeline.gaps, lanes["Idle"], strict=True) if gap.layer != PROFILER.layer]
    return Lanes(
        lanes={name: sorted(marks, key=lambda mark: mark.left) for name, marks in lanes.items() if marks},
        ticks={zoom: _ticks(step_s, zoom * _TICKS) for zoom in _ZOOMS},
        longest_gap=max(of_job, key=lambda mark: mark.width, default=None),
        legend={mark.kind: mark.name for marks in lanes.values() for mark in marks},
    )


def _ticks(step_s: float, spaces: int) -> list[str]:
    return [seconds(step_s * tick / spaces) for tick in range(spaces + 1)]


def _work(lane: str, interval: Interval, step_s: float) -> TimelineMark:
    lines = [f"{lane}: {interval.name}", _when(interval)]
    height = 100
    if interval.idle_s and interval.duration_s:
        lines.append(f"of which {seconds(interval.idle_s)} idle in short gaps")
        height = round(100 * (1 - interval.idle_s / interval.duration_s))
    left, width = _position(interval, step_s)
    return TimelineMark(interval.name, interval.name, left=left, width=width, height=height, tip="\n".join(lines))


def _gap(gap: Gap, step_s: float) -> TimelineMark:
    kind, name, _ = idle_part(gap.cause, gap.duration_s)
    lines = [f"GPU {name}", _when(gap)]
    if gap.layer is not None:
        lines.append(f"in {label(gap.layer)}")
    if gap.between:
        lines.append(describe_between(gap.between))
    if gap.source:
        lines.append(short_source(gap.source))
    left, width = _position(gap, step_s)
    return TimelineMark(kind, name, left=left, width=width, height=100, tip="\n".join(lines))


def _when(span: Interval | Gap) -> str:
    return f"{seconds(span.duration_s)}, from {seconds(span.start_s)}"


def _position(span: Interval | Gap, step_s: float) -> tuple[float, float]:
    return round(100 * span.start_s / step_s, 3), round(100 * span.duration_s / step_s, 3)
