"""CUPTI stays attached to the process after a session that records kernels. What that costs, and ending it."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from lightning_gpuprof.capture.device import Device
from lightning_gpuprof.schema.trace import Kind, Trace
from lightning_gpuprof.torch_internals import cupti

_T = TypeVar("_T")
_FEWEST_ROUNDS, _LAUNCHES, _PROBE_NS = 3, 16, 4_000_000
_REFERENCE_SUMS = 500
_NOISE_NS = 300
_STEPS_KEPT = 32


class Cost(NamedTuple):
    """What the last window showed."""

    launch_ns: float  # how much longer the host takes to launch an empty kernel
    launches: int  # of a step
    busy_ns: int  # the least time for which a step keeps the device busy


class _Probe(NamedTuple):
    launch_ns: float  # the host's time for an empty kernel
    reference_ns: int  # its time for work without CUDA, as a shared host's speed can swing by as much as CUPTI costs


@dataclass
class _Attachment:
    before: _Probe
    steps: deque[tuple[int, int]] = field(default_factory=lambda: deque(maxlen=_STEPS_KEPT))  # launches, busy time
    cost: Cost | None = None
    saw_a_graph: bool = False


_attachment: _Attachment | None = None  # it outlasts a run


def is_attached() -> bool:
    return _attachment is not None


def before_session(device: Device) -> None:
    """The device must be idle."""
    global _attachment
    if _attachment is None:
        _attachment = _Attachment(_probe(device))


def note_step(trace: Trace, busy_ns: int) -> None:
    """Of a recorded step."""
    if _attachment is not None:
        launch = Kind.LAUNCH
        calls = [span.name for spans in trace.threads.values() for span in spans if span.kind is launch]
        _attachment.steps.append((sum("Launch" in name for name in calls), busy_ns))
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
    elif _attachment.steps:
        launches, busy_ns = zip(*_attachment.steps, strict=True)
        _attachment.steps.clear()
        before, now = _attachment.before, _probe(device)
        launch_ns = now.launch_ns - before.launch_ns * now.reference_ns / before.reference_ns
        _attachment.cost = Cost(launch_ns, max(launches), min(busy_ns)) if launch_ns > _NOISE_NS else None


def cost() -> Cost | None:
    """None unless CUPTI is attached, and measurably slows a launch."""
    return _attachment.cost if _attachment else None


def _probe(device: Device) -> _Probe:
    """The least disturbed round's times."""
    launches_ns: list[int] = []
    references_ns = []
    while len(launches_ns) < _FEWEST_ROUNDS or sum(launches_ns[1:]) < _PROBE_NS:  # the first round loads the kernel
        launches_ns.append(_time_ns(device.launch_empty_kernels, _LAUNCHES))
        references_ns.append(_time_ns(sum, range(_REFERENCE_SUMS)))
        device.synchronize()
    return _Probe(min(launches_ns) / _LAUNCHES, min(references_ns))


def _time_ns(work: Callable[[_T], object], argument: _T) -> int:
    start = time.perf_counter_ns()
    work(argument)
    return time.perf_counter_ns() - start
