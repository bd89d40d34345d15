"""The ``nsight`` timer. It counts FLOPs; the kernels are in Nsight's report, which is joined when it is read."""

import contextlib
import os
from pathlib import Path

import torch

from lightning_gpuprof.capture.step import ranges
from lightning_gpuprof.capture.timers.range_timer import CountingTimer
from lightning_gpuprof.errors import warn
from lightning_gpuprof.formats import nvtx_names
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.torch_internals import host_profiler

_REPORT = "The kernel times are in Nsight Systems' report. Join them with: lightning-gpuprof report FILE.nsys-rep"


class NsightTimer(CountingTimer):
    name = "nsight"

    def __init__(self, device: torch.device, tool: str | None) -> None:
        super().__init__(device, (Note(nvtx_names.AWAITS_REPORT, _REPORT),) if tool == "nsys" else ())
        self._profile: str | None = None
        self._operators = os.environ.get(nvtx_names.OPERATORS_VARIABLE) == "1"
        if self._operators and not torch.backends.cuda.is_built():
            self._operators = False
            warn("operators get no ranges, as this torch was built without CUDA. The rest is recorded.")
        self._ranges = contextlib.ExitStack()
        if tool is not None:
            host_profiler.leave_cupti_alone()

    def saves_to(self, folder: Path, rank: int) -> None:
        self._profile = nvtx_names.profile_mark(folder, rank)

    def start(self, step: int) -> None:
        if self._profile is not None:
            domain = ranges.domain()
            domain.mark(domain.get_event_attributes(message=self._profile, category=nvtx_names.PROFILE))
        if self._operators and not host_profiler.is_busy():
            self._ranges.enter_context(host_profiler.operator_ranges())
        # torch runs one profiler at a time. With a range for each operator, the report itself has the shapes.
        self._begin(step, counting=not host_profiler.is_busy())

    def stop(self) -> None:
        with self._ranges:
            super().stop()
