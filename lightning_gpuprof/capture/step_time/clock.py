"""A stopwatch on the unrecorded steps near each window."""

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from msgspec import structs

from lightning_gpuprof.capture import attached_cupti
from lightning_gpuprof.capture.device import Device
from lightning_gpuprof.capture.run_info import RunInfo
from lightning_gpuprof.capture.step_time.fetches import Fetches, FetchWatch
from lightning_gpuprof.capture.step_time.slowdown import Slowdown
from lightning_gpuprof.capture.step_time.steady_state import Lap, Prefetching, steady_cycles
from lightning_gpuprof.schema.records import Cycle, Note
from lightning_gpuprof.torch_internals import autograd, autograd_threads, dynamo, module_calls, optimizer_calls

_WANTED_STEPS, _WANTED_QUEUE_TURNS, _WANTED_CYCLES = 256, 12, 6
_MAX_READINGS = 8192
_NOTABLE_WAIT_SHARE = 0.05
_WAIT_IS_A_GAP = Note(
    "data-wait-inferred",
    "The batches come from no DataLoader, so the data wait is all the time between two steps.",
)
_WAIT_IS_HIDDEN = Note(
    "data-wait-inferred",
    "The batches come from no DataLoader, and an evaluation or a checkpoint follows each update. "
    "The wait for them is unknown, and the step time may lack it.",
)


class _Reading(NamedTuple):
    """A lap as it is known before the device has done its work."""

    lap: Lap
    start: Any  # None if something else ran in it
    end: Any
    fetch_ns: int | None
    gap_ns: int  # between the last step's end and this one's beginning
    batch_size: int | None
    work_end: Any  # where steps adjoin: the device's timestamp after the last backward or update
    before_break: bool = False  # an evaluation or the like came next


class StepClock:
    """Times steps from end to end, with their waits for data. The device's work counts, and nothing waits for it."""

    def __init__(self, run: RunInfo, device: Device) -> None:
        self._run, self._device = run, device
        self._fetches = FetchWatch()
        self._compilations = dynamo.compile_counter()
        self._installed: contextlib.ExitStack | None = None
        self._readings: deque[_Reading] = deque(maxlen=_MAX_READINGS)
        self._position = _Position()
        self._loaders = _Loaders()
        self._slowdown = Slowdown(run.plan.first_step)
        self._thread = threading.get_ident()
        self._steps_timed = 0
        self._wait_was_inferred = self._wait_was_hidden = False

    def start(self) -> None:
        """Safe to repeat."""
        if self._installed is None:
            self._position = _Position()
            self._installed = contextlib.ExitStack()
            self._thread = threading.get_ident()
            autograd_threads.sign()  # an optimizer may step inside backward
            self._installed.enter_context(self._fetches.installed(self._run.batch_iterators))
            if not self._run.tells_updates:
                self._installed.enter_context(optimizer_calls.after_steps(self._note_update))
            if self._run.steps_adjoin:
                self._installed.enter_context(autograd.engine_wrapped(self._noting_backward))
            elif not self._run.tells_updates:
                self._installed.enter_context(module_calls.mode_changes_seen(self._run.model, self._note_mode))

    def _note_mode(self, training: bool) -> None:
        """Between two steps, ``model.eval()`` begins an evaluation. ``model.train()`` or the next step ends it."""
        position = self._position
        if position.in_step:
            return
        if not training:
            position.is_evaluating = True
        elif position.is_evaluating:
            with contextlib.suppress(RuntimeError):  # as in `_note_work`
                self.resume()

    def _works_for_the_loop(self) -> bool:
        """Other threads may train models of their own."""
        return not torch.compiler.is_compiling() and autograd_threads.works_for(self._thread)

    def _note_update(self, *_: Any) -> None:
        if self._works_for_the_loop():
            self._position.saw_update = True
            if self._run.steps_adjoin:
                self._note_work()

    def _noting_backward(self, run_backward: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            gradients = run_backward(*args, **kwargs)
            if self._works_for_the_loop():
                self._note_work()
            return gradients

        dynamo.never_compile([call])
        return call

    def _note_work(self) -> None:
        """What follows a step's last backward or update, on the device's clock, stands for the gap between steps."""
        with contextlib.suppress(RuntimeError):  # the device has failed, which the loop will find out by itself
            self._position.work_end = self._now()

    def stop(self) -> None:
        installed, self._installed = self._installed, None
        if installed is not None:
            installed.close()

    def move_to(self, device: Device) -> None:
        """The model has moved, so the steps so far say nothing of it."""
        self._device, self._position.start = device, None
        self._readings.clear()

    @property
    def wanted_steps(self) -> int:
        """How many steps to time for a window, those that will be left out included."""
        accumulation = self._run.accumulation() or self._run.plan.accumulation or 1
        queue = self._loaders.prefetching.batches
        return max(_WANTED_STEPS, _WANTED_QUEUE_TURNS * queue, _WANTED_CYCLES * accumulation)

    @property
    def has_enough(self) -> bool:
        return len(self._readings) >= _WANTED_STEPS and len(self._readings) >= self.wanted_steps

    @property
    def fetched_batch_size(self) -> int | None:
        return self._fetches.batch_size

    def saw_update(self) -> bool:
        """Whether an optimizer has stepped since the last step ended."""
        return self._position.saw_update

    def step_began(self) -> None:
        if self._position.is_evaluating and self._fetches.is_empty:  # else this step's own fetch is mixed up with it
            self.resume()
        self._position.in_step = self._position.next_step_began = True
        self._position.gap_ns = time.perf_counter_ns() - self._position.host_ns

    def step_ended(self, step: int, updated: bool) -> None:
        position, fetches = self._position, self._fetches.take()
        evaluated = self._loaders.note(fetches) or position.is_evaluating
        compilations = self._compilations()
        is_timed = position.start is not None and position.step == step - 1 and compilations == position.compilations
        now = self._now()
        if is_timed:
            lap = Lap(
                step=step,
                time_ns=None,
                wait_ns=0,
                starts_cycle=position.updated,
                ends_cycle=updated,
                after_pause=position.paused,
                after_break=position.had_break or evaluated or fetches.starts_epoch,
                with_cupti=attached_cupti.is_attached() and not self._device.is_cpu,
            )
            start = None if evaluated or now is None else position.start
            reading = _Reading(
                lap=lap,
                start=start,
                end=now,
                fetch_ns=fetches.wait_ns,
                gap_ns=position.gap_ns,
                batch_size=self._loaders.batch_size,
                work_end=position.work_end,
            )
            self._readings.append(reading)
        self._position = _Position(step, updated, start=now, compilations=compilations, paused=not is_timed)

    def recorded_step_ended(self, step: int, updated: bool) -> None:
        """Call it when our own work on the step is done."""
        self._loaders.note(self._fetches.take())
        self._loaders.recorded_batch_size = self._loaders.batch_size
        self._position = _Position(step, updated, start=self._now(), compilations=self._compilations())

    def resume(self, paused: bool = False) -> None:
        """What ran since the last step, such as validation, belongs to no step. `paused` says that it was our work."""
        position = self._position
        position.in_step = position.is_evaluating = False
        self._fetches.take()
        if position.start is not None and self._installed is not None:
            position.start, position.host_ns = self._now(), time.perf_counter_ns()
            position.compilations = self._compilations()
            position.paused |= paused
            position.had_break |= not paused
            if not paused and self._readings and self._readings[-1].lap.step == position.step:
                self._readings[-1] = self._readings[-1]._replace(before_break=True)

    def _now(self) -> Any:
        device = self._device
        return device.timestamp() if device.times_its_work and not device.is_capturing_graph() else None

    def take_cycles(self, trains: bool, may_wait: bool = True) -> list[Cycle]:
        """The steady update cycles since the last call. Where nothing is trained, each step is one.

        Without `may_wait`, the steps that the device has not finished are left out: it may be waiting for a dead rank.
        """
        readings = list(self._readings)
        self._readings.clear()
        if readings and self._may_include_work_after_loop(readings[-1].lap):
            readings.pop()
        timed = [reading for reading in readings if reading.start is not None]
        has_fetches = any(reading.fetch_ns is not None for reading in timed)
        laps = []
        for reading in readings:
            time_ns = self._duration_ns(reading, may_wait)
            wait_ns = (reading.fetch_ns or 0) if has_fetches else reading.gap_ns
            if not has_fetches and time_ns is not None and reading.work_end is not None:
                wait_ns += max(0, self._device.elapsed_ns(reading.work_end, reading.end))
            lap = reading.lap._replace(time_ns=time_ns, wait_ns=wait_ns)
            laps.append(lap if trains else lap._replace(starts_cycle=True, ends_cycle=True))
        self._slowdown.add(laps, self._loaders.prefetching)
        if self._run.steps_adjoin and not has_fetches:
            cut_steps = {reading.lap.step for reading in readings if reading.before_break}
            cycles = self._cycles_without_a_loader(laps, cut_steps)
        else:
            cycles = self._steady_cycles(laps)
        self._steps_timed += sum({cycle.first_step: cycle.steps for cycle in cycles}.values())  # some come twice
        if not has_fetches:
            wait_ns = sum(cycle.data_wait_ns or 0 for cycle in cycles)
            self._wait_was_inferred |= wait_ns > _NOTABLE_WAIT_SHARE * sum(cycle.time_ns for cycle in cycles)
        return cycles

    def _may_include_work_after_loop(self, lap: Lap) -> bool:
        """Where steps adjoin, one that no other has followed holds whatever the script did after its loop."""
        return self._run.steps_adjoin and lap.step == self._position.step and not self._position.next_step_began

    def _steady_cycles(self, laps: list[Lap]) -> list[Cycle]:
        steady = functools.partial(
            steady_cycles, prefetching=self._loaders.prefetching, first_step=self._run.plan.first_step
        )
        return self._slowdown.cycles(laps, steady)

    def _cycles_without_a_loader(self, laps: list[Lap], cut_steps: set[int]) -> list[Cycle]:
        """Each lap ends with the wait for the next batch, so those that a break has cut short are left out.

        If that leaves no cycle, they count after all, and the wait is unknown.
        """
        whole_laps = [lap._replace(time_ns=None) if lap.step in cut_steps else lap for lap in laps]
        if cycles := self._steady_cycles(whole_laps):
            return cycles
        cycles = self._steady_cycles(laps)
        self._wait_was_hidden |= bool(cycles)
        return [structs.replace(cycle, data_wait_ns=None) for cycle in cycles]

    def _duration_ns(self, reading: _Reading, may_wait: bool) -> int | None:
        if reading.start is None or reading.batch_size != self._loaders.recorded_batch_size:
            return None
        if may_wait:
            self._device.wait_for(reading.start)
            self._device.wait_for(reading.end)
        elif not (self._device.has_reached(reading.start) and self._device.has_reached(reading.end)):
            return None
        return max(0, self._device.elapsed_ns(reading.start, reading.end))

    def notes(self) -> list[Note]:
        """What to know of the cycles of the whole run."""
        notes = self._slowdown.notes()
        if self._wait_was_inferred:
            notes.append(_WAIT_IS_A_GAP)
        elif self._wait_was_hidden:
            notes.append(_WAIT_IS_HIDDEN)
        prefetching, timed = self._loaders.prefetching, self._steps_timed
        if timed >= prefetching.steady_steps or not (timed or prefetching.batches):
            return notes
        if timed:
            what = f"The step time is of only {timed} unprofiled step{'s' if timed > 1 else ''}"
        else:
            what = f"The unprofiled steps may all have lived off the {prefetching.batches} batches that were prefetched"
        more = 2 * prefetching.steady_steps
        message = (
            f"The run is too short for a steady step time. {what}. Let it run {more} steps past the selected ones."
        )
        return [*notes, Note("short-run", message)]


class _Position:
    """Where the last step ended, and what has happened since."""

    def __init__(
        self, step: int = -2, updated: bool = False, *, start: Any = None, compilations: int = 0, paused: bool = True
    ) -> None:
        self.step, self.updated = step, updated
        self.start = start  # the device's timestamp
        self.host_ns = time.perf_counter_ns()
        self.compilations = compilations
        self.paused = paused
        self.saw_update = self.had_break = self.in_step = self.is_evaluating = self.next_step_began = False
        self.gap_ns = 0
        self.work_end: Any = None


class _Loaders:
    """What is known of the DataLoaders that feed the steps."""

    def __init__(self) -> None:
        self.prefetching = Prefetching()
        self.batch_size: int | None = None
        self.recorded_batch_size: int | None = None  # steps of another size say nothing of the recorded ones
        self._datasets: set[int] = set()

    def note(self, fetches: Fetches) -> bool:
        """Returns whether an evaluation ran: several batches came from a loader that the last step did not use."""
        if not fetches.batches:
            return False
        usual, self._datasets = self._datasets, set(fetches.batches)
        if usual and any(count > 1 for dataset, count in fetches.batches.items() if dataset not in usual):
            return True
        loaders = list(fetches.states.values())
        deepest = max(loaders, key=lambda loader: loader.prefetched)
        self.prefetching = Prefetching(deepest.workers, deepest.prefetched)
        self.batch_size = loaders[-1].batch_size
        return False


dynamo.never_compile([StepClock._note_update])
