"""The whole run: a small record of each step, added up into periods and cycles in bounded memory.

Time is the device's where it has a clock. Its timestamps, and the losses with them, are read once they have passed.
"""

import contextlib
import math
import mmap
import time
from collections import deque
from pathlib import Path
from typing import Any

from msgspec import Struct

from lightning_gpuprof.analysis.findings.whole_run import memory_growth
from lightning_gpuprof.capture import attached_cupti
from lightning_gpuprof.capture.device import Device, Reading
from lightning_gpuprof.errors import warn
from lightning_gpuprof.schema.records import WARM_UP_STEPS, Cycle, Load, MemorySample, Period
from lightning_gpuprof.torch_internals import dynamo
from lightning_gpuprof.torch_internals.loaders import Feed

_STEPS_FOR_EACH_IN_A_RECORD = 250  # of the run so far; so records grow only with the logarithm of its length
_PAUSES = ("profiler", "compilation")
_QUEUE_TURNS = 5  # a queue drains slowly where the workers almost keep up
_REAL_WAIT_NS, _REAL_WAIT_SHARE = 5_000_000, 0.1  # handing over a batch that is ready takes less
# How often to look at memory and to catch up with the device: by the clock, or in a fast loop by the steps.
_SHORTEST_INTERVAL_NS, _LONGEST_INTERVAL_NS, _FEWEST_STEPS, _MOST_STEPS = 100_000_000, 5_000_000_000, 32, 1024
_INTERVALS_IN_A_RUN = 32
_SAMPLES_KEPT = 256
_SAME_PEAK_WITHIN = 0.01


class Lap(Struct, gc=False):
    """The record of one step."""

    step: int
    load: Load
    wait_ns: int | None
    updated: bool
    activity: str = "steps"  # another for a step that was recorded, compiled or broke
    losses: tuple[Reading, ...] = ()  # one for each backward pass
    loss_factor: float = 1  # turns their mean into the batch's loss
    loss_divisor: int = 1  # as in `Period`
    unmasked: tuple[Reading, ...] = ()  # for each mask, the positions that are no padding
    work_end: Any = None  # with no loader: the timestamp from which on the step waited for the next batch
    with_cupti: bool = False
    memory: MemorySample | None = None


class _Mark(Struct, gc=False):
    """The end of a stretch of time."""

    activity: str
    host_ns: int
    timestamp: Any
    lap: Lap | None = None  # the step that ends here, and is all the time in "steps" since the last one


class History:
    """Divides the run's time among its steps and other activities.

    Attributes:
        records: The finished periods and cycles, for whoever saves them.
        last_lap: It can still be changed.
    """

    def __init__(self, device: Device, first_step: int, under_way: tuple[int, int] | None = None) -> None:
        """For a first step that is `under_way`: when it began, and when our own set-up interrupted it."""
        self.records: list[Period | Cycle] = []
        self.last_lap: Lap | None = None
        self.slowdown = attached_cupti.SlowdownWatch()
        self.memory = _MemoryWatch(device)
        self._device = device
        self._count_compilations = dynamo.compile_counter()
        self._compilations = self._count_compilations()
        self._step_has_compiled = False
        self._marks: deque[_Mark] = deque()
        self._spare_timestamps: list[Any] = []
        if under_way is None:
            self._last_read = self._new_mark("other")
        else:
            self._last_read = _Mark("other", under_way[0], None)
            self._marks += _Mark("steps", under_way[1], None), self._new_mark("profiler")
        self._began_ns = self._read_ns = self._looked_ns = self.marked_ns = self._last_read.host_ns
        self._steps = self._steps_read = self._steps_at_look = self._step_ns = 0
        self._period = Period(first_step)
        self._cycles = _Cycles(self.records)
        self._has_told_of_loss = False

    def move_to(self, device: Device) -> None:
        """The model has moved. The steps so far say nothing of its pace, and their timestamps fit no later one."""
        for mark in (self._last_read, *self._marks):
            mark.timestamp = None
            if mark.lap is not None:
                mark.lap.work_end = None
        self._spare_timestamps.clear()
        self.records[:] = [record for record in self.records if isinstance(record, Period)]
        self._device, self.memory = device, _MemoryWatch(device)

    def mark(self, activity: str) -> None:
        """The time since the last mark went into this activity."""
        if self._has_compiled():
            self._step_has_compiled |= activity == "steps"
            activity = activity if activity == "steps" else "compilation"
        marks = self._marks
        if marks and marks[-1].activity == activity and marks[-1].lap is None:
            marks.pop()
        marks.append(self._new_mark(activity))

    def add_step(self, lap: Lap, feed: Feed) -> bool:
        """The step ends now. Returns whether there may be new `records`."""
        if (self._has_compiled() or self._step_has_compiled) and lap.activity != "profiler":
            lap.activity = "compilation"
        self._step_has_compiled, self._cycles.feed = False, feed
        lap.with_cupti = attached_cupti.is_attached() and not self._device.is_cpu
        mark = self._new_mark("steps", lap)
        self._steps += 1
        is_due = self._is_due(lap, mark.host_ns)
        if is_due:
            self._looked_ns, self._steps_at_look = mark.host_ns, self._steps
            lap.memory = self.memory.sample(lap.step)
            self._read_marks(may_wait=False)
        self._marks.append(mark)
        self.last_lap = lap
        return is_due

    def _is_due(self, lap: Lap, now_ns: int) -> bool:
        """Memory is alike only at the same point of each update cycle."""
        steps = self._steps - self._steps_at_look
        if not lap.updated and self._cycles.has_updated:
            return steps >= _MOST_STEPS
        if steps < _FEWEST_STEPS and now_ns - self._looked_ns < _SHORTEST_INTERVAL_NS:
            return self._steps == 1
        interval_ns = min((now_ns - self._began_ns) / _INTERVALS_IN_A_RUN, _LONGEST_INTERVAL_NS)
        return now_ns - self._looked_ns >= interval_ns or steps >= min(self._steps / _INTERVALS_IN_A_RUN, _MOST_STEPS)

    def catch_up(self) -> None:
        """Finish the records of all that the device has done, however short they are."""
        self._read_marks(may_wait=False)
        self._cycles.flush()

    def finish(self, may_wait: bool) -> None:
        """Without `may_wait`, steps that the device has not finished are left out: it may wait for a dead rank."""
        if self.last_lap is not None:
            self.last_lap.memory = self.memory.sample(self.last_lap.step, is_final=True)
        self._read_marks(may_wait)
        self._cycles.pause()
        self._cycles.flush()
        self._spend("other", self._step_ns)
        if self._period.spent_ns or self._period.steps:
            self.records.append(self._period)

    def _has_compiled(self) -> bool:
        before, self._compilations = self._compilations, self._count_compilations()
        return before != self._compilations

    def _new_mark(self, activity: str, lap: Lap | None = None) -> _Mark:
        device, timestamp = self._device, None
        if device.times_its_work and not device.is_capturing_graph():
            timestamp = device.timestamp(reuse=self._spare_timestamps.pop() if self._spare_timestamps else None)
        self.marked_ns = time.perf_counter_ns()
        return _Mark(activity, self.marked_ns, timestamp, lap)

    def _read_marks(self, may_wait: bool) -> None:
        device, marks = self._device, self._marks
        while marks and not device.is_capturing_graph():
            mark, start = marks[0], self._last_read.timestamp
            timestamps = [each for each in (start, mark.timestamp) if each is not None]
            if may_wait:
                for timestamp in timestamps:
                    device.wait_for(timestamp)
            elif not all(map(device.has_reached, timestamps)):
                return
            if len(timestamps) == 2:
                elapsed_ns = max(0, device.elapsed_ns(*timestamps))
                self._spare_timestamps.append(start)
            else:
                elapsed_ns = max(0, mark.host_ns - self._read_ns)
            self._read_ns += elapsed_ns
            self._last_read = marks.popleft()
            if mark.activity == "steps":
                self._step_ns += elapsed_ns
            else:
                self._spend(mark.activity, elapsed_ns)
                if mark.activity in _PAUSES:
                    self._cycles.pause()
            if mark.lap is not None:
                self._read_lap(mark.lap, mark.timestamp)

    def _spend(self, activity: str, time_ns: int) -> None:
        if time_ns:
            spent = self._period.spent_ns
            spent[activity] = spent.get(activity, 0) + time_ns

    def _read_lap(self, lap: Lap, end: Any) -> None:
        time_ns, self._step_ns, period = self._step_ns, 0, self._period
        if lap.wait_ns is not None:
            if lap.work_end is not None and end is not None and self._device.has_reached(lap.work_end):
                lap.wait_ns += max(0, self._device.elapsed_ns(lap.work_end, end))
            lap.wait_ns = min(lap.wait_ns, time_ns)
        if lap.unmasked:
            lap.load.padding = lap.load.masked - round(sum(map(float, lap.unmasked)))
        if lap.activity == "steps":
            self._spend("steps", time_ns - (lap.wait_ns or 0))
            self._spend("data", lap.wait_ns or 0)
        else:
            self._spend(lap.activity, time_ns)
            unusual = period.unusual_steps = period.unusual_steps or {}
            unusual[lap.activity] = unusual.get(lap.activity, 0) + 1
        if lap.losses:
            self._add_loss(lap)
        period.steps += 1
        period.memory = lap.memory or period.memory
        is_usual = lap.activity == "steps" and self._steps_read > 0 and end is not None
        if is_usual:
            self.slowdown.add(time_ns, lap.wait_ns or 0, lap.updated, lap.with_cupti)
        self._cycles.add(lap, time_ns if is_usual else None, self._steps_read)
        self._steps_read += 1
        if period.steps >= self._steps_read // _STEPS_FOR_EACH_IN_A_RECORD:
            self.records.append(period)
            self._period = Period(lap.step + 1)

    def _add_loss(self, lap: Lap) -> None:
        loss, period = lap.loss_factor * sum(map(float, lap.losses)) / len(lap.losses), self._period
        if math.isfinite(loss):
            period.losses += 1
            period.loss = loss if period.loss is None else period.loss + (loss - period.loss) / period.losses
            period.loss_divisor = lap.loss_divisor
            return
        if period.not_finite_step is None:
            period.not_finite_step = lap.step
        if not self._has_told_of_loss:
            self._has_told_of_loss = True
            warn(f"the loss is {loss} at step {lap.step}. Training goes on, but is unlikely to learn from such steps.")


class _Cycles:
    """Joins steps into update cycles, and leaves out those that live off batches which piled up in a pause.

    While the loop stands still, a loader's workers fill their queue. It is empty again once the loop has to wait. If
    that does not happen soon, the workers keep up, and only as many steps as the queue is long are left out.
    """

    def __init__(self, records: list[Period | Cycle]) -> None:
        self.feed = Feed()
        self.has_updated = False
        self._records = records
        self._cycle: Cycle | None = None
        self._is_spoilt = self._has_drained = False
        self._since_pause = self._record_length = 0
        self._in_doubt: list[Cycle] = []  # until it is known whether the queue drains
        self._growing: dict[tuple[object, ...], Cycle] = {}

    def pause(self) -> None:
        self._accept_those_in_doubt()
        self._since_pause, self._has_drained = 0, False

    def flush(self) -> None:
        self._records += self._growing.values()
        self._growing.clear()

    def add(self, lap: Lap, time_ns: int | None, steps_before: int) -> None:
        """`time_ns` is None for a step that cannot count."""
        self._record_length = steps_before // _STEPS_FOR_EACH_IN_A_RECORD
        if lap.activity in _PAUSES:
            self.pause()
        if time_ns is None or (lap.updated and not self.has_updated):  # the first update makes the optimizer's state
            self._is_spoilt = True
        else:
            warmth = min(steps_before, WARM_UP_STEPS) if self._since_pause else 1
            self._since_pause += 1
            if not self._has_drained:
                self._follow_queue(lap.wait_ns or 0, time_ns)
            step = Cycle(lap.step, 1, time_ns, lap.wait_ns, int(lap.updated), warmth, lap.with_cupti, lap.load)
            if self._cycle is None:
                self._cycle = step
            else:
                self._cycle.add(step)
        self.has_updated |= lap.updated
        if lap.updated or not self.has_updated:
            if self._cycle is not None and not self._is_spoilt:
                (self._accept if self._has_drained else self._in_doubt.append)(self._cycle)
            self._cycle, self._is_spoilt = None, False

    def _follow_queue(self, wait_ns: int, time_ns: int) -> None:
        queue = self.feed.prefetched
        if self._since_pause > _QUEUE_TURNS * queue:
            self._has_drained = True
            self._accept_those_in_doubt()
        elif wait_ns > max(_REAL_WAIT_NS, _REAL_WAIT_SHARE * time_ns):
            self._has_drained = self._is_spoilt = True
            self._in_doubt.clear()
        elif self._since_pause <= queue:
            self._is_spoilt = True

    def _accept_those_in_doubt(self) -> None:
        for cycle in self._in_doubt:
            self._accept(cycle)
        self._in_doubt.clear()

    def _accept(self, cycle: Cycle) -> None:
        if cycle.steps >= self._record_length:
            self._records.append(cycle)
            return
        kind = cycle.with_cupti, cycle.warmth, cycle.data_wait_ns is None, cycle.updates > 0
        growing = self._growing.setdefault(kind, cycle)
        if growing is not cycle:
            growing.add(cycle)
        if growing.steps >= self._record_length:
            self._records.append(self._growing.pop(kind))


class _MemoryWatch:
    """Samples memory, and says once that it grows."""

    def __init__(self, device: Device) -> None:
        self._device = device
        allocated, peak = device.allocated_and_peak_bytes()
        self._earlier_peak = peak if peak > allocated else 0  # it hides the run's own, until that is as high
        self._peak = 0
        self._samples: list[MemorySample] = []
        self._has_told = False

    def note_peak(self, at_least_bytes: int) -> None:
        """Of a recorded step."""
        if at_least_bytes >= (1 - _SAME_PEAK_WITHIN) * self._earlier_peak:
            self._earlier_peak = 0

    def before_peak_reset(self) -> None:
        self._read_device()
        self._earlier_peak = 0

    def sample(self, step: int, is_final: bool = False) -> MemorySample:
        sample = MemorySample(step, _host_bytes(), self._read_device() or None, self._peak or None)
        if self._has_told or is_final:
            return sample
        if len(self._samples) >= _SAMPLES_KEPT:
            del self._samples[1::2]
        self._samples.append(sample)
        for finding in memory_growth(self._samples):
            self._has_told = True
            warn(finding.message)
        return sample

    def _read_device(self) -> int:
        allocated, peak = self._device.allocated_and_peak_bytes()
        if peak > self._earlier_peak:
            self._peak = max(self._peak, peak)
        return allocated


def _host_bytes() -> int | None:
    """The resident memory that is not a file's: the pages of a mapped dataset are no leak."""
    with contextlib.suppress(OSError):
        _, resident, of_files, *_ = Path("/proc/self/statm").read_bytes().split()
        return (int(resident) - int(of_files)) * mmap.PAGESIZE
    return None
