"""Putting a step's FLOPs and its times together, where one tool counted and another timed."""

from msgspec import structs

from lightning_gpuprof.analysis.attribution.places import OUTSIDE
from lightning_gpuprof.schema.records import Step, Work, WorkTable, add_table, add_work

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
