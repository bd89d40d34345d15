"""From a trace to the record of each step."""

from typing import NamedTuple

from msgspec import structs

from lightning_gpuprof.analysis.attribution import collectives, timelines
from lightning_gpuprof.analysis.attribution.launches import COLLECTIVES
from lightning_gpuprof.analysis.attribution.patterns import patterns_of
from lightning_gpuprof.analysis.attribution.places import OUTSIDE, Place, Places
from lightning_gpuprof.analysis.attribution.sweep import Sweep, attribute
from lightning_gpuprof.analysis.attribution.sweep_state import StepAccumulator
from lightning_gpuprof.analysis.memory.peaks import step_memories
from lightning_gpuprof.schema.records import PASSES, Note, Step, Work, WorkTable, add_table, add_work, total
from lightning_gpuprof.schema.trace import Trace

# MERGED
# Putting a step's FLOPs and its times together, where one tool counted and another timed.


_NOTHING = Work()


def joined(frame: Step, *, counts: Step, times: Step) -> Step:
    """`frame` with the FLOPs of `counts` and the device times of `times`, matched by phase and row."""
    if counts is times:
        operators, uncounted_ns = times.operators, times.uncounted_ns
    else:  # ranges around layers do not tell which operator a kernel belongs to
        operators = {} if times.timed else _joined_table(counts.operators, {})
        uncounted_ns = dict.fromkeys(counts.uncounted_ns, 0)
    return structs.replace(
        frame,
        timed=times.timed,
        layers=_joined_table(counts.layers, times.layers),
        ranges=_joined_table(counts.ranges, times.ranges),
        operators=operators,
        uncounted_ns=uncounted_ns,
        compiled=counts.compiled,
        fused=times.fused,
        unsplit_replays=counts.unsplit_replays,
        kernels=times.kernels,
        lost_kernels=times.lost_kernels,
        losses=times.losses,
        copies=times.copies,
        elapsed_ns=times.elapsed_ns,
        busy_ns=times.busy_ns,
        stalls=times.stalls,
        stalls_by_update=times.stalls_by_update,
        timeline=times.timeline,
        patterns=times.patterns,
        exposed_communication_ns=times.exposed_communication_ns,
        paused_ns=times.paused_ns,
        collectives=times.collectives,
        ddp=frame.ddp or counts.ddp,
        ddp_passes=counts.ddp_passes,
        ranks_per_batch=counts.ranks_per_batch,
    )


def _joined_table(counts: WorkTable, times: WorkTable) -> WorkTable:
    table: WorkTable = {}
    for phase, rows in counts.items():
        for row, work in rows.items():
            counted = structs.replace(work, time_ns=0, counted_ns=0, kernels=0)
            if counted != _NOTHING and phase != "unattributed":
                add_work(table, phase, row, counted)
    for phase, rows in times.items():
        for row, work in rows.items():
            timed = Work(time_ns=work.time_ns, counted_ns=work.counted_ns, kernels=work.kernels)
            add_work(table, phase, row, work if phase == "unattributed" else timed)
    return table


def with_unknown_flops(step: Step) -> Step:
    """For a step in which nobody saw the operators: its passes have unknown FLOPs, not none."""
    return structs.replace(
        step,
        layers=_with_unknown_rows(step.layers, [*step.layer_calls, OUTSIDE]),
        ranges=_with_unknown_rows(step.ranges, list(step.range_calls)),
    )


def _with_unknown_rows(known: WorkTable, rows: list[str]) -> WorkTable:
    table: WorkTable = {}
    add_table(table, known)
    for phase in ("forward", "backward"):
        for row in rows:
            add_work(table, phase, row, Work(unknown=1))
    return table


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
