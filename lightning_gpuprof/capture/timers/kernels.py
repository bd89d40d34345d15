"""The ``kernels`` and ``cpu`` timers, and the other timers' FLOP counter. All three run torch's profiler, Kineto.

Each step is a session of its own, and is reduced at once. That keeps memory flat, and finished steps on disk.
"""

import contextlib
import os
import sys
from collections.abc import Iterable
from math import inf
from pathlib import Path
from typing import Any

import torch

from lightning_gpuprof.capture import attached_cupti
from lightning_gpuprof.capture.device import DeviceInterface, profiler_records_kernels
from lightning_gpuprof.capture.faults import CannotProfile
from lightning_gpuprof.capture.step.ranges import RangeMark
from lightning_gpuprof.capture.timers.base import FindTensors, KindOfStep, Timer, WeightGradients
from lightning_gpuprof.capture.timers.device_memory import DeviceMemory, ExplainedPeak
from lightning_gpuprof.capture.timers.light_steps import LightSteps
from lightning_gpuprof.capture.timers.live_trace import TraceReader
from lightning_gpuprof.capture.user_code import Sampler, caller_unless_ours
from lightning_gpuprof.schema.records import Note, Step
from lightning_gpuprof.schema.trace import Kind, Trace
from lightning_gpuprof.torch_internals import autograd, distributed, kineto

_SPARE_PADDING, _MOST_PADDING = 32, 8192
_padding = _SPARE_PADDING  # how many empty kernels a session of this process starts with
_KINETOS_WARNING = "Exceeded max GPU buffer count"

_PROBES = 4  # sessions in which a test kernel may come back
_BACKWARD_SCOPE = 1  # torch's `RecordScope` of an autograd node


class KinetoTimer(Timer):
    """Times each operator with torch's profiler.

    Args:
        kernels: Time an operator by its kernels on the device. Otherwise it is timed on the host.
        keep_trace: `save_trace` may be called.
    """

    def __init__(self, device: DeviceInterface, kernels: bool, keep_trace: bool = False) -> None:
        self.name = "kernels" if kernels else "cpu"
        self._device, self._kernels, self._keep_trace = device, kernels, keep_trace
        self._reader = TraceReader(on_device=kernels)
        self._session = kineto.KinetoSession()
        self._memory: DeviceMemory | None = None
        self._sampler: Sampler | None = None
        self._steps, self._peak = LightSteps(device), ExplainedPeak()
        if kernels and (reason := device.why_allocations_are_unseen()):
            self.notes = (Note("no-peak-memory", f"Peak memory is unknown: {reason}."),)
        elif kernels:
            self._memory, self.sees_allocations = DeviceMemory(device), True

    @property
    def log(self) -> list[str]:
        """What Kineto printed during the last step."""
        return self._session.log

    def _may_be_light(self) -> bool:
        """Light steps need the allocations, and lack the operators that a kept trace and the cpu timer are for."""
        return self._memory is not None and not self._keep_trace

    def start(self, step: int, kind_of_step: KindOfStep | None = None) -> None:
        self._reader.check_no_range_was_left_open()
        device = self._device
        may_be_light = kind_of_step is not None and self._may_be_light() and not distributed.has_host_collectives()
        self._steps.start(kind_of_step if may_be_light and autograd.OPERATOR_SWITCH.available() else None)
        self._session = kineto.KinetoSession(
            device.profiler_type if self._kernels else None, for_saving=self._keep_trace
        )
        if not self._kernels:
            self._session.start()
            return
        device.synchronize()  # or the last step's kernels land in this one
        attached_cupti.before_session(device)
        if self._memory is not None:
            self._memory.before_step()
        with device.selected():
            self._session.start()
        _launch_padding(device)
        self._sampler = Sampler(caller_unless_ours)
        device.synchronize()

    def forget_steps(self) -> None:
        self._steps.forget()

    def layer_inputs(self, mark: RangeMark, args: tuple[Any, ...]) -> None:
        self._steps.layer_inputs(args)

    def repeats_backward(self) -> bool:
        return self._steps.repeats_backward()

    def enter(self, mark: RangeMark) -> Any:
        """Open the range in torch's profiler, from whose events it comes back as a span of the trace."""
        if mark.kind is Kind.LAYER_BACKWARD:  # the trace has the nodes themselves
            self._steps.backward_reached(mark.name)
            return None
        token = kineto.begin_range(mark.trace_name)
        self._steps.opened(mark)
        return token

    def exit(self, token: Any) -> None:
        if token is not None:
            token.__exit__(None, None, None)
            self._steps.closed()

    def stop(self) -> None:
        with self._device.selected() if self._kernels else contextlib.nullcontext():
            try:
                if self._sampler is not None:
                    self._sampler.stop()
                if self._kernels:  # torch waits for the current GPU alone, and `_lost_its_end` looks for this call
                    self._device.synchronize()
            finally:
                self._session.stop()

    def take_trace(self, find_tensors: FindTensors = list) -> Trace:
        """Read the stopped step's events into a trace. This can be done only once."""
        result, self._session.result = self._session.result, None
        trace = self._reader.read(result.events())
        trace.callers, self._sampler = [] if self._sampler is None else self._sampler.stop(), None
        # A light backward's allocations have no addresses, so its peak cannot be explained however high it is.
        trace.explained_bytes = sys.maxsize if self._steps.has_light_backward else self._peak.total_bytes
        if self._memory is not None:
            self._memory.add_to(trace, result, find_tensors)
        return trace

    def locate(self, tensor: torch.Tensor) -> tuple[int, int] | None:
        return None if self._memory is None else self._memory.locate(tensor)

    def reduce(self, weight_gradients: WeightGradients, find_tensors: FindTensors) -> Step | None:
        """Read the step's trace, and have `LightSteps.reduce` attribute it, whether the step was light or not."""
        trace = self.take_trace(find_tensors)
        trace.weight_gradients = weight_gradients
        trace.tf32 = self._device.tf32_allowed()
        if not self._kernels:
            return self._steps.reduce(trace, host_time=True, is_whole=True)
        _adapt_padding(trace)
        is_cut_off = _lost_its_end(trace, self.log)
        step = self._steps.reduce(trace, host_time=False, is_whole=not is_cut_off)
        if step is None:
            return None
        if is_cut_off:
            step.losses.append("end")
        attached_cupti.note_step(trace, step.busy_ns or 0)
        is_explained = self._peak.follow(step, has_addresses=not self._steps.has_light_backward)
        if not is_explained:
            self._steps.forget()
        return step

    def save_trace(self, path: Path) -> None:
        with contextlib.suppress(RuntimeError):
            self._session.save(str(path))
        if not _is_complete_trace(path):
            for part in (path, path.with_name(f"{path.name}.tmp")):
                part.unlink(missing_ok=True)
            raise CannotProfile(f"{path} could not be written whole. Free some space, or set dirpath.")

    def last_node(self) -> int | None:
        result = self._session.result
        nodes = [event for event in result.events() if event.scope() == _BACKWARD_SCOPE] if result else []
        last = max(nodes, key=lambda event: event.start_ns(), default=None)
        return last.sequence_nr() if last is not None and last.sequence_nr() >= 0 else None


class FlopCounter(KinetoTimer):
    """Counts FLOPs for the timers that see no operators. It needs no CUPTI, and its times mean nothing."""

    def __init__(self, device: DeviceInterface) -> None:
        super().__init__(device, kernels=False)
        self._for_the_step = contextlib.ExitStack()

    def _may_be_light(self) -> bool:
        return True

    def start(self, step: int, kind_of_step: KindOfStep | None = None) -> None:
        self._for_the_step.callback(super().stop)
        super().start(step, kind_of_step)
        self._for_the_step.enter_context(self._device.graph_replays_shown())

    def stop(self) -> None:
        self._for_the_step.close()


def why_no_kernels(device: DeviceInterface) -> str | None:
    """The reason why torch's profiler records no kernels here; None if it does. Without CUPTI it fails silently."""
    if not profiler_records_kernels():
        return "this build of torch has no CUPTI support"
    timer = KinetoTimer(device, kernels=True)
    probe = torch.ones(1, device=device.torch_device)
    for _ in range(_PROBES):
        try:
            timer.start(0)
            probe.add_(1)
        finally:
            timer.stop()
        trace = timer.take_trace()
        can_pad_more = _adapt_padding(trace)
        if any(activity.copy is None for activity in trace.activities):
            return None
        if not can_pad_more:
            break
    if complaints := " ".join(line for line in timer.log if "CUPTI" in line):
        return complaints
    return (
        "a test kernel did not come back; if an earlier torch profiler session in this process recorded only the CPU, "
        "give that one ProfilerActivity.CUDA too"
    )


def _is_complete_trace(path: Path) -> bool:
    """Whether Kineto wrote the file to its end, where it puts the trace's name."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - len(os.fsencode(path)) - 1024))
            end = file.read()
    except OSError:
        return False
    return b'"traceName"' in end and end.rstrip().endswith(b"}")


def _launch_padding(device: DeviceInterface) -> None:
    """Launch empty kernels at the start of a session, for CUPTI to lose in place of the step's.

    CUPTI from CUDA 12.6 to 13.0 gives a session's first kernels wrong timestamps, so that Kineto drops them. It can
    lose one more with each session of a process: https://github.com/pytorch/pytorch/issues/192021
    """
    device.launch_empty_kernels(_padding)


def _adapt_padding(trace: Trace) -> bool:
    """Keep the padding well above what this session lost before its step began. Returns whether it grew."""
    global _padding
    launch, step = Kind.LAUNCH, Kind.STEP
    spans = [span for spans in trace.threads.values() for span in spans if span.kind is launch or span.kind is step]
    start = min((span.start for span in spans if span.kind is step), default=inf)
    launched = {span.number for span in spans if span.start < start and "LaunchKernel" in span.name}
    lost = len(launched - {activity.correlation for activity in trace.activities})
    before, _padding = _padding, min(max(_padding, _SPARE_PADDING + 2 * lost), _MOST_PADDING)
    return _padding > before


def _lost_its_end(trace: Trace, log: Iterable[str]) -> bool:
    """Whether CUPTI dropped the step's last records. A whole trace has our synchronisation after the step."""
    launch, step = Kind.LAUNCH, Kind.STEP
    last_call = step_end = 0
    for spans in trace.threads.values():
        for span in spans:
            if span.kind is launch:
                last_call = max(last_call, span.end)
            elif span.kind is step:
                step_end = span.end
    return last_call < step_end or any(_KINETOS_WARNING in line for line in log)
