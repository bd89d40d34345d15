"""The history of a whole run: every step's time, loss and memory, added up in bounded memory.

It gives two kinds of record. A `Period` says where the time of some steps went, and a `Cycle` holds whole update cycles
of ordinary steps, from which the step time is later taken.

Times are on the device's clock where it has one. Nothing waits for the device: its timestamps, and the losses with
them, are read once it has passed them.
"""

import contextlib
import math
import mmap
import time
from collections import deque
from pathlib import Path

import torch

from lightning_gpuprof.analysis.findings.whole_run import memory_growth
from lightning_gpuprof.analysis.totals.cycles import CycleBuilder, record_length
from lightning_gpuprof.capture import attached_cupti
from lightning_gpuprof.capture.device import DeviceInterface
from lightning_gpuprof.capture.step_stats import LoadCounter, StepStats, TimeMark
from lightning_gpuprof.errors import warn
from lightning_gpuprof.schema.records import Cycle, MemorySample, Period
from lightning_gpuprof.torch_internals import autograd, dynamo

_PAUSES = ("profiler", "compilation")
# How often to look at memory and to catch up with the device: by the clock, or in a fast loop by the steps.
_SHORTEST_INTERVAL_NS, _LONGEST_INTERVAL_NS, _FEWEST_STEPS, _MOST_STEPS = 100_000_000, 5_000_000_000, 32, 512
_INTERVALS_IN_A_RUN = 16  # between those bounds, an interval is this fraction of the run so far
_SAMPLES_KEPT = 256
_GROWTH_BETWEEN_CHECKS = 1.125  # memory is checked for a leak whenever the run has grown so much longer
_SAME_PEAK_WITHIN = 0.01


class RunHistory:
    """Divides the run's time among its steps and its other activities.

    The session calls `add_step` as each step ends, and `mark` as any other activity does. Both only take a timestamp.
    The marks are read into `records` every few dozen steps.

    Args:
        under_way: For a first step that has already begun: when it began, and when our own set-up interrupted it.

    Attributes:
        records: The finished periods and cycles. Whoever saves them clears the list.
        last_step: The stats of the last step, which the session may still change.
        loader_start_ns: What the steps' loaders have taken to start their workers, since the last mark.
        loads: Works out the samples and the input sizes of each step.
        slowdown: Compares the steps before and after CUPTI was attached.
        memory: Samples the host's and the device's memory.
    """

    def __init__(self, device: DeviceInterface, first_step: int, under_way: tuple[int, int] | None = None) -> None:
        self.records: list[Period | Cycle] = []
        self.last_step: StepStats | None = None
        self.loader_start_ns = 0
        self.slowdown, self.memory = attached_cupti.SlowdownWatch(), _MemoryWatch(device)
        self._device, self._first_step = device, first_step
        self._count_compilations = dynamo.compile_counter()
        self._new: list[StepStats] = []  # not yet given to `loads`
        self._unread: deque[TimeMark] = deque()  # the device may not have reached them
        self._last_read = self._stamped(TimeMark("other"))
        if under_way is not None:
            set_up = self._stamped(TimeMark("profiler"))
            self._last_read = TimeMark("other", under_way[0], next_node=set_up.next_node)  # with nothing compiled yet
            self._unread += TimeMark("steps", under_way[1], compilations=set_up.compilations), set_up
        self.loads = LoadCounter(self._last_read)
        self._began_ns = self._read_ns = self._last_read.host_ns
        self._due_step, self._due_ns = first_step, self._began_ns  # when to take stock next
        self._step_ns, self._step_has_compiled = 0, False  # of the step that is being read, so far
        self._start_ns = 0  # the part of `_step_ns` in which a loader started its workers
        self._period = Period(first_step)
        self._cycles = CycleBuilder(self.records)
        self._has_told_of_loss = False

    def move_to(self, device: DeviceInterface) -> None:
        """Follow the model to another device. The steps so far say nothing of its pace, so their cycles are dropped."""
        self.catch_up()
        self._last_read.timestamp = None
        self._unread.clear()
        self.records[:] = [record for record in self.records if isinstance(record, Period)]
        self._device, self.memory = device, _MemoryWatch(device)

    def mark(self, activity: str) -> None:
        """Say that the time since the last mark or step went into this activity."""
        mark, marks = self._stamped(TimeMark(activity)), self._unread
        self._work_out_loads()
        self.loads.add(mark)
        goes_on = len(marks) > 1 and type(marks[-1]) is TimeMark and marks[-1].activity == activity
        if goes_on and marks[-2].compilations == mark.compilations:  # joins an evaluation's marks, one for each batch
            mark.loader_start_ns += marks.pop().loader_start_ns
        marks.append(mark)
        if len(marks) > _MOST_STEPS:
            self._read(may_wait=False)

    def add_step(self, stats: StepStats) -> bool:
        """Say that this step ends now. Returns whether there may be new `records`."""
        if stats.masks:
            masks = [] if self._device.is_capturing_graph() else stats.masks
            stats.masks = [(mask.numel(), self._device.read_later(torch.count_nonzero(mask))) for mask in masks]
        self._stamped(stats)
        is_due = (stats.step >= self._due_step or stats.host_ns >= self._due_ns) and self._take_stock(stats)
        self._new.append(stats)
        self.last_step = stats
        return is_due

    def _stamped(self, mark: TimeMark) -> TimeMark:
        mark.timestamp, mark.host_ns = self._device.timestamp_if_possible(), time.perf_counter_ns()
        mark.compilations, mark.next_node = self._count_compilations(), autograd.next_sequence_number()
        mark.loader_start_ns, self.loader_start_ns = self.loader_start_ns, 0
        return mark

    def _take_stock(self, stats: StepStats) -> bool:
        """Sample memory and read what the device has passed. Returns whether it did.

        Memory is only comparable at the same point of each update cycle, so this may be put off until the next update.
        """
        if self._cycles.has_updated and not stats.updated and stats.step < self._due_step + _MOST_STEPS:
            return False
        steps, elapsed_ns = stats.step - self._first_step, stats.host_ns - self._began_ns
        self._due_step = stats.step + min(max(steps // _INTERVALS_IN_A_RUN, _FEWEST_STEPS), _MOST_STEPS)
        interval_ns = min(max(elapsed_ns // _INTERVALS_IN_A_RUN, _SHORTEST_INTERVAL_NS), _LONGEST_INTERVAL_NS)
        self._due_ns = stats.host_ns + interval_ns
        stats.memory = self.memory.sample(stats.step)
        self._read(may_wait=False)
        return True

    def sources_of_steps(self) -> list[int]:
        """The ids of the datasets that the latest steps have fetched from."""
        self._work_out_loads()
        return self.loads.sources

    def work_out_load(self, stats: StepStats) -> None:
        """Fill in a recorded step's load before the step is added, as its record needs it at once."""
        self._work_out_loads()
        stats.next_node = autograd.next_sequence_number()
        self.loads.add(stats)

    def _work_out_loads(self) -> None:
        """Fill in the loads of the new steps. This runs before each recorded step, so CUPTI was the same for all."""
        with_cupti = attached_cupti.is_attached() and not self._device.is_cpu
        for stats in self._new:
            stats.with_cupti = with_cupti
            if stats.load is None:
                self.loads.add(stats)
        self._unread += self._new
        self._new.clear()

    def catch_up(self) -> None:
        """Turn all that the device has done into `records`, even if that makes a short one."""
        self._read(may_wait=False)
        self._cycles.flush()

    def finish(self, may_wait: bool) -> None:
        """Finish the last records.

        Unless it `may_wait`, the steps that the device has not finished are left out: the device may be waiting for a
        dead rank.
        """
        if self.last_step is not None:
            self.last_step.memory = self.memory.sample(self.last_step.step)
        self._read(may_wait)
        self._cycles.pause()
        self._cycles.flush()
        self._spend("other", self._step_ns)
        if self._period.spent_ns or self._period.steps:
            self.records.append(self._period)

    def _read(self, may_wait: bool) -> None:
        """Give the time of each mark that the device has reached to its activity, or to the step that it is part of."""
        self._work_out_loads()
        device, marks = self._device, self._unread
        self._cycles.prefetched = self.loads.feed.prefetched
        if device.is_capturing_graph():
            return
        while marks:
            last, mark = self._last_read, marks[0]
            if mark.timestamp is not None and not device.has_reached(mark.timestamp):
                if not may_wait:
                    return
                device.wait_for(mark.timestamp)
            if last.timestamp is None or mark.timestamp is None:
                elapsed_ns = max(0, mark.host_ns - self._read_ns)
            else:
                elapsed_ns = max(0, device.elapsed_ns(last.timestamp, mark.timestamp))
                device.recycle(last.timestamp)
            self._read_ns, self._last_read = self._read_ns + elapsed_ns, marks.popleft()
            has_compiled = mark.compilations != last.compilations
            if start_ns := min(mark.loader_start_ns, elapsed_ns):
                elapsed_ns -= start_ns
                self._step_ns, self._start_ns = self._step_ns + start_ns, self._start_ns + start_ns
            if mark.activity == "steps":
                self._step_ns += elapsed_ns
                self._step_has_compiled |= has_compiled
            else:
                self._spend("compilation" if has_compiled else mark.activity, elapsed_ns)
                if has_compiled or mark.activity in _PAUSES:
                    self._cycles.pause()
            if isinstance(mark, StepStats):
                self._read_step(mark)

    def _spend(self, activity: str, time_ns: int) -> None:
        if time_ns:
            spent = self._period.spent_ns
            spent[activity] = spent.get(activity, 0) + time_ns

    def _read_step(self, stats: StepStats) -> None:
        """Add a step whose time is now known to the running period, and to the cycles if it was an ordinary one."""
        time_ns, wait_ns, period, load = self._step_ns, stats.wait_ns, self._period, stats.load
        activity = "compilation" if self._step_has_compiled and stats.counts_as != "profiler" else stats.counts_as
        self._step_ns, self._step_has_compiled, steps_before = 0, False, stats.step - self._first_step
        if wait_ns is not None:
            if stats.work_end is not None and stats.timestamp is not None and self._device.has_reached(stats.work_end):
                wait_ns = max(0, self._device.elapsed_ns(stats.work_end, stats.timestamp))
            wait_ns = min(wait_ns + self._start_ns, time_ns)
        self._start_ns = 0
        assert load is not None
        for positions, ones in stats.masks:
            if ones is not None:
                load.masked, load.padding = load.masked + positions, load.padding + positions - int(ones)
        if stats.losses and not any(loss is None for loss in stats.losses):
            self._add_loss(stats)
        step = None
        if activity == "steps":
            self._spend("steps", time_ns - (wait_ns or 0))
            self._spend("data", wait_ns or 0)
            if steps_before and stats.timestamp is not None:  # the first step also sets everything up
                self.slowdown.add(time_ns, wait_ns or 0, stats.updated, stats.with_cupti)
                step = Cycle(
                    stats.step, 1, time_ns, wait_ns, int(stats.updated), with_cupti=stats.with_cupti, load=load
                )
        else:
            self._spend(activity, time_ns)
            unusual = period.unusual_steps = period.unusual_steps or {}
            unusual[activity] = unusual.get(activity, 0) + 1
            if activity in _PAUSES:
                self._cycles.pause()
        self._cycles.add(step, stats.updated, steps_before)
        period.steps, period.memory = period.steps + 1, stats.memory or period.memory
        if period.steps >= record_length(steps_before):
            self.records.append(period)
            self._period = Period(stats.step + 1)

    def _add_loss(self, stats: StepStats) -> None:
        """Add the step's loss to the running period, or warn once if it is not finite."""
        period, passes, divisor = self._period, len(stats.losses), round(stats.loss_divisor, 6)
        losses = self._cycles.losses
        loss = stats.loss_factor * sum(map(float, stats.losses)) / passes
        if divisor == passes:  # the batch came in chunks, whose losses add up to its own
            loss *= passes
        if stats.batches:
            losses.note_feed(stats.batches[-1][0])
        if math.isfinite(loss):
            if stats.loss_is_share:
                losses.add_share(period, loss, stats.updated)
            else:
                losses.add(period, loss, int(divisor) if passes == 1 and divisor % 1 == 0 else 1)
            return
        if period.not_finite_step is None:
            period.not_finite_step = stats.step
        if not self._has_told_of_loss:
            self._has_told_of_loss = True
            warn(
                f"the loss is {loss} at step {stats.step}. Training goes on, but is unlikely to learn from such steps."
            )


class _MemoryWatch:
    """Samples the host's and the device's memory, and warns once if it keeps growing.

    Attributes:
        peak_bytes: The allocator's highest level during the run; 0 if it is not known.
    """

    def __init__(self, device: DeviceInterface) -> None:
        self._device = device
        allocated, peak = device.allocated_and_peak_bytes()
        # A peak from before the run hides the run's own, until the run goes as high.
        self._earlier_peak = peak if peak > allocated else 0
        self.peak_bytes = 0
        self._samples: list[MemorySample] = []
        self._next_check = 0.0

    def note_peak(self, at_least_bytes: int) -> None:
        """Learn of a recorded step's peak.

        If it is as high as the earlier one, torch's figure holds for this run too.
        """
        if at_least_bytes >= (1 - _SAME_PEAK_WITHIN) * self._earlier_peak:
            self._earlier_peak = 0

    def before_peak_reset(self) -> None:
        """Read the allocator's peak before the script resets it."""
        self._read_device()
        self._earlier_peak = 0

    def sample(self, step: int) -> MemorySample:
        sample = MemorySample(step, _host_bytes(), self._read_device() or None, self.peak_bytes or None)
        if len(self._samples) >= _SAMPLES_KEPT:
            del self._samples[1::2]
        self._samples.append(sample)
        first_step = self._samples[0].step
        if step >= self._next_check:
            self._next_check = first_step + (step - first_step) * _GROWTH_BETWEEN_CHECKS
            for finding in memory_growth(self._samples):
                self._next_check = math.inf
                warn(finding.message)
        return sample

    def _read_device(self) -> int:
        allocated, peak = self._device.allocated_and_peak_bytes()
        if peak > self._earlier_peak:
            self.peak_bytes = max(self.peak_bytes, peak)
        return allocated


def _host_bytes() -> int | None:
    """The process's resident memory without mapped files, as the pages of a mapped dataset are no leak."""
    with contextlib.suppress(OSError):
        _, resident, of_files, *_ = Path("/proc/self/statm").read_bytes().split()
        return (int(resident) - int(of_files)) * mmap.PAGESIZE
    return None
