"""The ``nsight`` timer. It counts FLOPs; the kernels are in Nsight's report, which is joined when it is read."""

import contextlib
import os
from pathlib import Path

from lightning_gpuprof.capture.device import Device, has_nvtx
from lightning_gpuprof.capture.step import ranges
from lightning_gpuprof.capture.timers.range_timer import RangeTimer
from lightning_gpuprof.errors import warn
from lightning_gpuprof.formats import nvtx_names
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.torch_internals import kineto, other_profilers

_REPORT = "The kernel times are in Nsight Systems' report. Join them with: lightning-gpuprof report FILE.nsys-rep"


class NsightTimer(RangeTimer):
    """Leaves the timing to nsys or ncu, and tells them where the FLOP counts are saved."""

    name = "nsight"

    def __init__(self, device: Device, tool: str | None) -> None:
        super().__init__(device, (Note(nvtx_names.AWAITS_REPORT, _REPORT),) if tool == "nsys" else ())
        self._profile: str | None = None
        self._operators = os.environ.get(nvtx_names.OPERATORS_VARIABLE) == "1"
        if self._operators and not has_nvtx():
            self._operators = False
            warn("operators get no ranges, as this torch was built without CUDA. The rest is recorded.")
        self._ranges = contextlib.ExitStack()

    def saves_to(self, folder: Path, rank: int) -> None:
        self._profile = nvtx_names.profile_mark(folder, rank)

    def start(self, step: int) -> None:
        if self._profile is not None:
            domain = ranges.domain()
            domain.mark(domain.get_event_attributes(message=self._profile, category=nvtx_names.PROFILE))
        if self._operators and not other_profilers.holds_this_thread():
            self._ranges.enter_context(kineto.operator_ranges())
        # torch runs one profiler at a time. With a range for each operator, the report itself has the shapes.
        self._begin(step, counting=not other_profilers.holds_this_thread())

    def stop(self) -> None:
        with self._ranges:
            super().stop()
