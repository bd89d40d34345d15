"""From a trace to the record of each step."""

from typing import NamedTuple

from lightning_gpuprof.analysis.attribution import collectives, timelines
from lightning_gpuprof.analysis.attribution.launches import COLLECTIVES
from lightning_gpuprof.analysis.attribution.patterns import patterns_of
from lightning_gpuprof.analysis.attribution.places import Place, Places
from lightning_gpuprof.analysis.attribution.sweep import Sweep, attribute
from lightning_gpuprof.analysis.attribution.sweep_state import StepAccumulator
from lightning_gpuprof.analysis.memory.peaks import step_memories
from lightning_gpuprof.schema.records import PASSES, Note, Step, WorkTable, add_work, total
from lightning_gpuprof.schema.trace import Trace

_NO_SCALARS = Note(
    "no-shapes",
    "Some FLOPs are unknown: the trace has shapes, but not the other arguments that formulas need, such as a "
    "convolution's stride. torch.profiler records those from torch 2.1 on, and emit_nvtx never does.",
)


class _Tables(NamedTuple):
    layers: WorkTable
    operators: WorkTable
    ranges: WorkTable


def reduce_trace(trace: Trace, *, host_time: bool) -> tuple[list[Step], list[Note]]:
    """Reduce each step of a trace, timed by its kernels or, with `host_time`, by its operators on the host.

    The trace is left as it is.
    """
    sweep = attribute(trace, host_time=host_time)
    notes = [_NO_SCALARS] if any(tally.lacks_scalars for tally in sweep.steps) else []
    return steps_of(sweep) if sweep.steps else [], [*sweep.layout.notes, *notes]


def steps_of(sweep: Sweep) -> list[Step]:
    """The records of a settled sweep's steps."""
    trace, layout, places, tallies, host_time = sweep.trace, sweep.layout, sweep.places, sweep.steps, sweep.host_time
    if host_time:
        _book_host_communication(tallies, places)
        step_timelines = [timelines.host_timeline(tally) for tally in tallies]
    else:
        step_timelines = list(timelines.device_timelines(tallies, layout, trace.callers))
    walls, memories = timelines.phase_walls(layout), step_memories(trace, layout, tallies)
    has_launches = any(tally.launched for tally in tallies)
    order = {place: position for position, place in enumerate(places.values())}
    steps = []
    for tally, timeline, wall_ns, memory in zip(tallies, step_timelines, walls, memories, strict=True):
        tables = _tables(tally, order)
        # With no launch record at all, unattributed time is all there is.
        has_kernels = tally.has_kernels if has_launches else bool(tally.kernels)
        steps.append(
            Step(
                step=tally.span.number,
                timed=host_time or has_kernels,
                updates=tally.updates,
                lost_kernels=tally.lost_kernels,
                losses=["replay"] if tally.lost_a_replay else [],
                wall_ns=tally.span.end - tally.span.start or None,
                elapsed_ns=timeline.elapsed_ns,
                phase_wall_ns=wall_ns,
                layers=tables.layers,
                layer_calls=tally.layer_calls,
                ranges=tables.ranges,
                range_calls=tally.range_calls,
                operators=tables.operators,
                kernels=tally.kernels,
                uncounted_ns=tally.uncounted_ns,
                compiled=list(tally.compiled if tally.mapped_graphs else tally.compiled_frames | tally.compiled),
                fused={phase: works for phase, works in tally.fused.items() if phase in PASSES},
                unsplit_replays=list(tally.unsplit_replays),
                copies=timeline.copies,
                busy_ns=timeline.busy_ns,
                exposed_communication_ns=timeline.exposed_communication_ns,
                peak_bytes=memory.peak_bytes,
                reserved_bytes=memory.reserved_bytes,
                peak=memory.peak,
                saved_bytes=memory.saved_bytes,
                gpus=trace.gpus,
                stalls=list(timeline.stalls),
                stalls_by_update=list(timeline.stalls_by_update),
                timeline=timeline.lanes,
                patterns=patterns_of(tally),
                paused_ns=timeline.paused_ns,
                collectives=collectives.traffic_of(tally, host_time=host_time),
                optimizers=sorted(trace.optimizers),
                ddp="dynamic" if collectives.shows_ddp(tally, layout) else None,
                ddp_passes=collectives.ddp_passes(tally, layout),
                ranks_per_batch=collectives.ranks_per_batch(tally),
            )
        )
    if not trace.marked:  # torch.profiler opens one more step as it stops
        steps = [step for step, tally in zip(steps, tallies, strict=True) if step.layers or tally.launched] or steps
    return steps


def stage_of(steps: list[Step]) -> str:
    """What to call a trace that has operators, and does not say what kind of loop it is of."""
    phases = {phase for step in steps for phase in (*step.layers, *step.phase_wall_ns)}
    trains = "backward" in phases or "optimizer" in phases
    return "fit" if trains else "inference"


def _book_host_communication(tallies: list[StepAccumulator], places: Places) -> None:
    for tally in tallies:
        if tally.collectives:
            tally.cell(places["communication", None, ()], COLLECTIVES).time_ns += timelines.host_communication_ns(tally)


def _tables(tally: StepAccumulator, order: dict[Place, int]) -> _Tables:
    """The same work three times over, with the rows in the order in which the trace first came to them."""
    tables = _Tables({}, {}, {})
    for place in sorted(tally.cells, key=order.__getitem__):
        phase, operators = place.phase, tally.cells[place]
        for operator, work in operators.items():
            add_work(tables.operators, phase, operator, work)
        whole = total(operators.values())
        for name in place.ranges:
            add_work(tables.ranges, phase, name, whole)
        rows = tables.layers.setdefault(phase, {})
        if rows.setdefault(place.row, whole) is not whole:
            rows[place.row].add(whole)
    return tables
