"""The real step time, from unprofiled steps near a window."""

import time
from collections import deque
from typing import Any, NamedTuple

import torch

from lightning_gpuprof.schema.records import Cycle


class _Lap(NamedTuple):
    step: int
    updated: bool
    start: Any  # None if the step was not timed
    end: Any


class StepClock:
    """Times steps from end to end. On a GPU it records events, so the device's work counts and nothing waits."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._laps: deque[_Lap] = deque(maxlen=4096)
        self._start: Any = None

    def restart(self) -> None:
        """What ran since the last step ended, such as validation, belongs to no step."""
        if self._start is not None:
            self._start = self._now()

    def lap(self, step: int, updated: bool, timed: bool = True) -> None:
        follows = bool(self._laps) and self._laps[-1].step == step - 1
        now = self._now()
        self._laps.append(_Lap(step, updated, self._start if timed and follows else None, now))
        self._start = now

    def take_cycles(self, trains: bool) -> list[Cycle]:
        """The whole update cycles so far. Where nothing is trained, each step is one."""
        cycles = []
        running: list[_Lap] | None = None
        kept = 0
        for index, lap in enumerate(self._laps):
            if lap.start is None:
                running = None
            elif running is not None:
                running.append(lap)
            if lap.updated or not trains:
                if running:
                    cycles.append(Cycle(running[0].step, len(running), sum(map(self._duration_ns, running))))
                running, kept = [], index
        for _ in range(kept):
            self._laps.popleft()
        if self._laps:  # it stays only to mark where the next cycle begins
            self._laps[0] = self._laps[0]._replace(start=None)
        return cycles

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter_ns()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _duration_ns(self, lap: _Lap) -> int:
        if self._device.type != "cuda":
            return int(lap.end - lap.start)
        lap.end.synchronize()
        return round(float(lap.start.elapsed_time(lap.end)) * 1e6)
