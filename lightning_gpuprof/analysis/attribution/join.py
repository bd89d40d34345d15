"""Putting a step's FLOPs and its times together, where one tool counted and another timed."""

from msgspec import structs

from lightning_gpuprof.analysis.attribution.places import OUTSIDE
from lightning_gpuprof.schema.records import Step, Work, WorkTable, add_work

_NOTHING = Work()


def joined(frame: Step, *, counts: Step, times: Step) -> Step:
    """`frame` with the FLOPs of `counts` and the device times of `times`, matched by phase and row."""
    return structs.replace(
        frame,
        timed=times.timed,
        layers=_joined_table(counts.layers, times.layers),
        ranges=_joined_table(counts.ranges, times.ranges),
        # Ranges around layers do not tell which operator a kernel belongs to.
        operators=times.operators if counts is times else {} if times.timed else _joined_table(counts.operators, {}),
        uncounted_ns=times.uncounted_ns if counts is times else dict.fromkeys(counts.uncounted_ns, 0),
        compiled=counts.compiled,
        kernels=times.kernels,
        lost_kernels=times.lost_kernels,
        copies=times.copies,
        elapsed_ns=times.elapsed_ns,
        busy_ns=times.busy_ns,
        exposed_communication_ns=times.exposed_communication_ns,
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
    for phase in ("forward", "backward"):
        for row in (*step.layer_calls, OUTSIDE):
            add_work(step.layers, phase, row, Work(unknown=1))
        for name in step.range_calls:
            add_work(step.ranges, phase, name, Work(unknown=1))
    return step
