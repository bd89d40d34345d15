"""CUPTI stays attached to the process after a session that records kernels, and slows every later launch.

The functions here detach it where that is safe, and otherwise measure what it costs. `SlowdownWatch` then decides
whether the steps after the first window are too slow to count in the step time.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from math import sqrt
from statistics import median, mode
from typing import NamedTuple, TypeVar

from lightning_gpuprof.capture.device import DeviceInterface
from lightning_gpuprof.schema.records import CUPTI_IN_STEP_TIME, CUPTI_REMEDY, Note, Slowdown
from lightning_gpuprof.schema.trace import Kind, Trace
from lightning_gpuprof.torch_internals import kineto
from lightning_gpuprof.units import percent, seconds

_T = TypeVar("_T")
_FEWEST_ROUNDS, _MOST_ROUNDS, _LAUNCHES, _PROBE_NS = 3, 48, 16, 4_000_000  # of a probe; see `_probe`
_REFERENCE_SUMS = 500
_NOISE_NS = 300  # a launch that is slower by less than this is not counted as slower
_STEPS_KEPT = 32
STEPS_COMPARED = 32  # on either side of the first window
_NOTABLE_SHARE = 0.02
_STANDARD_ERRORS = 3
_DEVIATIONS_PER_MAD = 1.4826  # of a normal distribution
_LOADER_BOUND_SHARE, _DEVICE_BOUND_SHARE = 0.1, 0.9
# CUPTI slows the other CUDA calls around a launch too. On an H100 and an H200 that came to under 10 us a launch.
_MOST_COST_AROUND_A_LAUNCH_NS = 20_000


class CuptiCost(NamedTuple):
    """What CUPTI costs, as the last window showed."""

    launch_ns: float  # how much longer the host takes to launch an empty kernel
    launches: int  # how many a step has
    busy_ns: int  # the least time for which a step keeps the device busy


class _Probe(NamedTuple):
    launch_ns: float  # the host's time for an empty kernel
    reference_ns: int  # its time for work without CUDA, as a shared host's speed can swing by as much as CUPTI costs


@dataclass
class _Attachment:
    """What is known since CUPTI was attached."""

    before: _Probe  # taken just before that
    steps: deque[tuple[int, int]] = field(default_factory=lambda: deque(maxlen=_STEPS_KEPT))  # launches, busy time
    cost: CuptiCost | None = None
    saw_a_graph: bool = False


_attachment: _Attachment | None = None  # of the process, so it outlasts a run


def is_attached() -> bool:
    return _attachment is not None


def before_session(device: DeviceInterface) -> None:
    """Time a launch before the first session attaches CUPTI. The device must be idle."""
    global _attachment
    if _attachment is None:
        _attachment = _Attachment(_probe(device))


def note_step(trace: Trace, busy_ns: int) -> None:
    """Learn from a recorded step how many launches a step has, and whether it replays a CUDA graph."""
    if _attachment is not None:
        launch = Kind.LAUNCH
        calls = [span.name for spans in trace.threads.values() for span in spans if span.kind is launch]
        _attachment.steps.append((sum("Launch" in name for name in calls), busy_ns))
        _attachment.saw_a_graph |= any("GraphLaunch" in name for name in calls)


def after_window(device: DeviceInterface, *, is_last: bool) -> None:
    """Detach CUPTI if no window follows and that is safe, or else measure what it costs."""
    global _attachment
    if _attachment is None or device.profiler_type is None:
        return
    device.synchronize()
    if is_last and not _attachment.saw_a_graph and kineto.may_detach_cupti(device.torch_device):
        _attachment = None
        kineto.detach_cupti(device.torch_device)
    elif _attachment.steps:
        launches, busy_ns = zip(*_attachment.steps, strict=True)
        _attachment.steps.clear()
        before, now = _attachment.before, _probe(device)
        launch_ns = now.launch_ns - before.launch_ns * now.reference_ns / before.reference_ns
        _attachment.cost = CuptiCost(launch_ns, max(launches), min(busy_ns)) if launch_ns > _NOISE_NS else None


def cost() -> CuptiCost | None:
    """What CUPTI costs; None unless it is attached, and measurably slows a launch."""
    return _attachment.cost if _attachment else None


def _probe(device: DeviceInterface) -> _Probe:
    """Time rounds of empty launches for a few milliseconds, and take the least disturbed round."""
    launches_ns: list[int] = []
    references_ns = []
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and sum(launches_ns[1:]) >= _PROBE_NS:  # the first round loads the kernel
            break
        launches_ns.append(_time_ns(device.launch_empty_kernels, _LAUNCHES))
        references_ns.append(_time_ns(sum, range(_REFERENCE_SUMS)))
        device.synchronize()
    return _Probe(min(launches_ns) / _LAUNCHES, min(references_ns))


def _time_ns(work: Callable[[_T], object], argument: _T) -> int:
    start = time.perf_counter_ns()
    work(argument)
    return time.perf_counter_ns() - start


class SlowdownWatch:
    """Compares the ordinary steps just before the first window with those just after it."""

    def __init__(self) -> None:
        self._before: deque[tuple[int, bool]] = deque(maxlen=STEPS_COMPARED)  # the time without the wait, an update
        self._after: list[tuple[int, bool]] = []
        self._long_waits = 0  # how many of the later steps waited long for their batch
        self._cost: CuptiCost | None = None

    def add(self, time_ns: int, wait_ns: int, updated: bool, with_cupti: bool) -> None:
        if not with_cupti:
            self._before.append((time_ns - wait_ns, updated))
        elif len(self._after) < STEPS_COMPARED:
            self._after.append((time_ns - wait_ns, updated))
            self._long_waits += wait_ns > _LOADER_BOUND_SHARE * time_ns
            self._cost = cost() or self._cost

    @property
    def usual_step_ns(self) -> float | None:
        steps = self._before or self._after
        return median(time_ns for time_ns, _ in steps) if steps else None

    def found(self, workers: int) -> Slowdown | None:
        """The slowdown; None unless later steps are slower, and by no more than CUPTI can explain."""
        slower = self._slower(workers)
        return slower if slower and slower.after_ns - slower.before_ns <= self._most_cost_ns() else None

    def notes(self, workers: int) -> list[Note]:
        """A note if CUPTI's cost could not be kept out of the step time."""
        if self._cost is None or not self._after or self.found(workers):
            return []
        if slower := self._slower(workers):
            growth = percent(slower.after_ns / slower.before_ns - 1)
            what = f"Steps after the window were {growth} slower, which CUPTI explains only in part."
        elif not self._before and self._could_slow(self.usual_step_ns or 0, workers):
            what = "No step was timed before this process first attached CUPTI."
        else:
            return []
        effect = f"It stays attached and adds {seconds(self._cost.launch_ns / 1e9)} to each launch"
        return [Note(CUPTI_IN_STEP_TIME, f"{what} {effect}, which is in the step time. {CUPTI_REMEDY}")]

    def _slower(self, workers: int) -> Slowdown | None:
        """The two step times, if CUPTI can have slowed the later steps and they are slower by more than their noise."""
        if self._cost is None or not self._before:
            return None
        kind = mode(updated for _, updated in self._before)
        before, after = (
            [max(1, time_ns) for time_ns, updated in steps if updated is kind] for steps in (self._before, self._after)
        )
        if not after or not self._could_slow(median(after), workers):
            return None
        before_ns, after_ns = median(before), median(after)
        deviation_ns = _DEVIATIONS_PER_MAD * median(abs(time_ns - after_ns) for time_ns in after)
        noise_ns = _STANDARD_ERRORS * deviation_ns * sqrt(1 / len(before) + 1 / len(after))
        is_slower = after_ns - before_ns > max(noise_ns, _NOTABLE_SHARE * before_ns)
        return Slowdown(round(before_ns), round(after_ns)) if is_slower else None

    def _could_slow(self, step_ns: float, workers: int) -> bool:
        """Whether CUPTI can matter. It costs the host time, which is free if the device or the loader sets the pace."""
        waits_in_most_turns = 2 * workers * self._long_waits >= len(self._after)
        if self._cost is None or waits_in_most_turns:
            return False
        return self._cost.busy_ns < _DEVICE_BOUND_SHARE * step_ns and self._most_cost_ns() > _NOTABLE_SHARE * step_ns

    def _most_cost_ns(self) -> float:
        """What CUPTI could add to a step, with room for a host whose speed drifts."""
        return self._cost.launches * (2 * self._cost.launch_ns + _MOST_COST_AROUND_A_LAUNCH_NS) if self._cost else 0
