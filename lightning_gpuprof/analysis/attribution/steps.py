"""The way in: `reduce_trace` turns a trace into one `Step` record for each step.

Its two halves are `sweep.attribute` and `steps_of`. A live step of torch's profiler goes through them one by one, in
`capture.timers.light_steps`, which keeps the sweep for later steps that repeat it.

Where one tool counted a step's FLOPs and another timed it, `joined` makes one record of the two.
"""

from typing import NamedTuple

from msgspec import structs

from lightning_gpuprof.analysis.attribution import collectives, timelines
from lightning_gpuprof.analysis.attribution.launches import COLLECTIVES
from lightning_gpuprof.analysis.attribution.patterns import patterns_of
from lightning_gpuprof.analysis.attribution.places import OUTSIDE, Place, Places
from lightning_gpuprof.analysis.attribution.sweep import Sweep, attribute
from lightning_gpuprof.analysis.attribution.sweep_state import StepAccumulator
from lightning_gpuprof.analysis.memory.peaks import StepMemory, step_memories
from lightning_gpuprof.schema.records import PASSES, Note, Step, Work, WorkTable, add_table, add_work, total
from lightning_gpuprof.schema.trace import Trace

_NOTHING = Work()
_NO_SCALARS = Note(
    "no-shapes",
    "Some FLOPs are unknown: the trace has shapes, but not the other arguments that formulas need, such as a "
    "convolution's stride. torch.profiler records those from torch 2.1 on, and emit_nvtx never does.",
)


class _Tables(NamedTuple):
    """A step's work summed in three ways. Each table is by phase, and then by row."""

    layers: WorkTable
    operators: WorkTable
    ranges: WorkTable


def reduce_trace(trace: Trace, *, host_time: bool) -> tuple[list[Step], list[Note]]:
    """Reduce each step of a trace, timed by its kernels or, with `host_time`, by its operators on the host.

    The trace is left as it is.
    """
    sweep = attribute(trace, host_time=host_time)
    notes = [_NO_SCALARS] if any(collected.lacks_scalars for collected in sweep.steps) else []
    steps = steps_of(sweep) if sweep.steps else []
    return steps, [*sweep.layout.notes, *notes]


def steps_of(sweep: Sweep) -> list[Step]:
    """Build the record of each step from what a finished sweep has collected."""
    trace, layout, places, host_time = sweep.trace, sweep.layout, sweep.places, sweep.host_time
    accumulators = sweep.steps
    if host_time:
        _add_host_communication(accumulators, places)
        timings = [timelines.host_timing(collected) for collected in accumulators]
    else:
        timings = list(timelines.device_timings(accumulators, layout, trace.callers))
    walls, memories = timelines.phase_walls(layout), step_memories(trace, layout, accumulators)
    order = {place: position for position, place in enumerate(places.values())}
    has_launches = any(collected.has_launches for collected in accumulators)
    steps, with_work = [], []
    for collected, timing, wall_ns, memory in zip(accumulators, timings, walls, memories, strict=True):
        step = _record_of(sweep, collected, _tables_of(collected, order), timing, memory)
        # With no launch record at all, unattributed time is all there is.
        has_kernels = collected.has_kernels if has_launches else bool(collected.kernels)
        step.timed, step.phase_wall_ns = host_time or has_kernels, wall_ns
        steps.append(step)
        if step.layers or collected.has_launches:
            with_work.append(step)
    # torch.profiler opens one more step as it stops, which is empty.
    return with_work if with_work and not trace.marked else steps


def _tables_of(collected: StepAccumulator, order: dict[Place, int]) -> _Tables:
    """Sum the work of each place by layer, by operator and by range. This is where a layer gets its row.

    `order` numbers the places as the trace first came to them, and the rows keep that order.
    """
    tables = _Tables({}, {}, {})
    for place in sorted(collected.work_by_place, key=order.__getitem__):
        phase, operators = place.phase, collected.work_by_place[place]
        for operator, work in operators.items():
            add_work(tables.operators, phase, operator, work)
        whole = total(operators.values())
        for name in place.ranges:
            add_work(tables.ranges, phase, name, whole)
        rows = tables.layers.setdefault(phase, {})
        if rows.setdefault(place.row, whole) is not whole:
            rows[place.row].add(whole)
    return tables


def _record_of(
    sweep: Sweep, collected: StepAccumulator, tables: _Tables, timing: timelines.StepTiming, memory: StepMemory
) -> Step:
    """Put one step's figures together."""
    trace, layout = sweep.trace, sweep.layout
    compiled = collected.compiled if collected.mapped_graphs else collected.compiled_frames | collected.compiled
    return Step(
        step=collected.span.number,
        updates=collected.updates,
        lost_kernels=collected.lost_kernels,
        losses=["replay"] if collected.lost_a_replay else [],
        wall_ns=collected.span.end - collected.span.start or None,
        elapsed_ns=timing.elapsed_ns,
        layers=tables.layers,
        layer_calls=collected.layer_calls,
        ranges=tables.ranges,
        range_calls=collected.range_calls,
        operators=tables.operators,
        kernels=collected.kernels,
        uncounted_ns=collected.uncounted_ns,
        compiled=list(compiled),
        fused={phase: works for phase, works in collected.fused.items() if phase in PASSES},
        unsplit_replays=list(collected.unsplit_replays),
        copies=timing.copies,
        busy_ns=timing.busy_ns,
        exposed_communication_ns=timing.exposed_communication_ns,
        peak_bytes=memory.peak_bytes,
        reserved_bytes=memory.reserved_bytes,
        peak=memory.peak,
        saved_bytes=memory.saved_bytes,
        gpus=trace.gpus,
        stalls=list(timing.stalls),
        stalls_by_update=list(timing.stalls_by_update),
        timeline=timing.timeline,
        patterns=patterns_of(collected),
        paused_ns=timing.paused_ns,
        collectives=collectives.traffic_of(collected, host_time=sweep.host_time),
        optimizers=sorted(trace.optimizers),
        ddp="dynamic" if collectives.shows_ddp(collected, layout) else None,
        ddp_passes=collectives.ddp_passes(collected, layout),
        ranks_per_batch=collectives.ranks_per_batch(collected),
    )


def _add_host_communication(accumulators: list[StepAccumulator], places: Places) -> None:
    """Without kernels, a step's communication is the time in which the host was in any collective."""
    for collected in accumulators:
        if collected.collectives:
            collected.work_at(
                places["communication", None, ()], COLLECTIVES
            ).time_ns += timelines.host_communication_ns(collected)


def stage_of(steps: list[Step]) -> str:
    """The stage of a trace that has operators but does not name its loop: "fit" if it trains, else "inference"."""
    phases = {phase for step in steps for phase in (*step.layers, *step.phase_wall_ns)}
    trains = "backward" in phases or "optimizer" in phases
    return "fit" if trains else "inference"


def joined(base: Step, *, counts: Step, times: Step) -> Step:
    """A copy of `base` with the FLOPs of `counts` and the device times of `times`, matched by phase and row."""
    if counts is times:
        operators, uncounted_ns = times.operators, times.uncounted_ns
    else:  # ranges around layers do not tell which operator a kernel belongs to
        operators = {} if times.timed else _joined_table(counts.operators, {})
        uncounted_ns = dict.fromkeys(counts.uncounted_ns, 0)
    return structs.replace(
        base,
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
        ddp=base.ddp or counts.ddp,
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
    """Mark the FLOPs of a step whose operators were not recorded as unknown, so that they do not show as 0."""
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
