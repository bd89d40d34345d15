"""What a rank itself spends in a recorded step, without its waits for other ranks and without our own work."""

from msgspec import Struct

from lightning_gpuprof.schema.diagnosis import NOT_THE_PROGRAMS, PROFILER
from lightning_gpuprof.schema.records import Step, Work

NOT_COMPUTE = ("data", "communication")  # phases


class OwnTime(Struct, array_like=True, gc=False):
    """The first three add up to the rank's own part of the step."""

    data_s: float
    compute_s: float  # in kernels and copies, or on a CPU in operators
    host_s: float  # in which the device, or on a CPU the operators, waited for the rest of the program
    paused_s: float  # the part of it in long gaps
    running_s: float  # how long the host ran, whether the device waited for it or not
    waiting_s: float  # in communication that no compute hid
    flops: int


def own_time(step: Step, phases: dict[str, Work]) -> OwnTime | None:
    """`phases` has the step's total for each. None where the timer cannot tell waits from work."""
    if step.exposed_communication_ns is None or not step.wall_ns or step.losses:
        return None
    flops = sum(work.flops for work in phases.values())
    data_ns = step.phase_wall_ns.get("data", 0)
    running_ns = step.wall_ns - data_ns - step.phase_wall_ns.get("overhead", 0)
    if step.busy_ns is None:
        compute_ns = sum(work.time_ns for phase, work in phases.items() if phase not in NOT_COMPUTE)
        host_ns = running_ns = max(0, running_ns - compute_ns - step.exposed_communication_ns)
    else:
        stalls = [stall for stall in step.stalls if stall.site.phase != PROFILER.phase]
        data_ns = sum(stall.idle_ns for stall in stalls if stall.site.cause == "data")
        compute_ns = step.busy_ns - step.exposed_communication_ns
        host_ns = sum(stall.idle_ns for stall in stalls if stall.site.cause not in NOT_THE_PROGRAMS)
        running_ns -= sum(stall.waited_ns for stall in stalls)
    return OwnTime(
        data_s=data_ns / 1e9,
        compute_s=compute_ns / 1e9,
        host_s=host_ns / 1e9,
        paused_s=step.paused_ns / 1e9,
        running_s=running_ns / 1e9,
        waiting_s=step.exposed_communication_ns / 1e9,
        flops=flops,
    )
