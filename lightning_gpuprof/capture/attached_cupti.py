"""CUPTI stays attached to the process after a session that records kernels. What that costs, and ending it."""

import time
from dataclasses import dataclass

from lightning_gpuprof.capture.device import Device
from lightning_gpuprof.schema.trace import Kind, Trace
from lightning_gpuprof.torch_internals import cupti

_FEWEST_ROUNDS, _LAUNCHES, _PROBE_NS = 3, 16, 4_000_000
_NOISE_NS = 300


@dataclass
class _Attachment:
    plain_launch_ns: float  # the host's time for an empty kernel, before CUPTI came
    launch_cost_ns: float = 0
    launches_per_step: int = 0
    saw_a_graph: bool = False


_attachment: _Attachment | None = None  # it outlasts a run


def is_attached() -> bool:
    return _attachment is not None


def before_session(device: Device) -> None:
    """The device must be idle."""
    global _attachment
    if _attachment is None:
        _attachment = _Attachment(_launch_ns(device))


def note_step(trace: Trace) -> None:
    """Of a recorded step."""
    if _attachment is not None:
        launch = Kind.LAUNCH
        calls = [span.name for spans in trace.threads.values() for span in spans if span.kind is launch]
        _attachment.launches_per_step = sum("Launch" in name for name in calls)
        _attachment.saw_a_graph |= any("GraphLaunch" in name for name in calls)


def after_window(device: Device, *, is_last: bool) -> None:
    """Detach CUPTI if no window follows and that is safe, or else measure what it costs."""
    global _attachment
    if _attachment is None or device.profiler_type is None:
        return
    device.synchronize()
    if is_last and not _attachment.saw_a_graph and cupti.may_tear_down(device.torch_device):
        _attachment = None
        cupti.tear_down(device.torch_device)
    else:
        cost_ns = _launch_ns(device) - _attachment.plain_launch_ns
        _attachment.launch_cost_ns = cost_ns if cost_ns > _NOISE_NS else 0


def launch_cost_ns() -> float:
    """How much longer the host takes to launch an empty kernel."""
    return _attachment.launch_cost_ns if _attachment else 0


def launches_per_step() -> int:
    return _attachment.launches_per_step if _attachment else 0


def _launch_ns(device: Device) -> float:
    """That of the least disturbed round."""
    times_ns: list[int] = []
    while len(times_ns) < _FEWEST_ROUNDS or sum(times_ns[1:]) < _PROBE_NS:  # the first round loads the kernel
        start = time.perf_counter_ns()
        device.launch_empty_kernels(_LAUNCHES)
        times_ns.append(time.perf_counter_ns() - start)
        device.synchronize()
    return min(times_ns) / _LAUNCHES
