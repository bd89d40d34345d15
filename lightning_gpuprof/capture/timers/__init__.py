"""The timers, which measure what runs inside a step's ranges, and the choice among them.

``base`` says what a timer does. ``kernels`` has the usual one, which runs torch's profiler for each step. It reads the
events into a `Trace` with ``live_trace``, adds the device's memory with ``device_memory``, and hands the trace to
``light_steps``. That reduces every step, and spares those that repeat an earlier one their operators. ``range_timers``
has the two timers that do without CUPTI.
"""

import torch

from lightning_gpuprof.capture.device import DeviceInterface, has_kernel_timing
from lightning_gpuprof.capture.timers.base import Timer
from lightning_gpuprof.capture.timers.kernels import KinetoTimer, why_no_kernels
from lightning_gpuprof.capture.timers.range_timers import EventTimer, NsightTimer
from lightning_gpuprof.errors import InputError, warn
from lightning_gpuprof.nsight.tools import attached_tool, explain
from lightning_gpuprof.schema.records import Note


def check_timer(wanted: str, device: torch.device) -> None:
    """Refuse, before training starts, a timer that cannot work here."""
    if wanted in ("kernels", "events") and not has_kernel_timing(device):
        raise InputError(
            f"timer={wanted!r} needs a CUDA or ROCm GPU, but this run is on {device.type}. Use timer='auto' or 'cpu'."
        )
    if wanted == "kernels" and (tool := attached_tool()):
        raise InputError(
            f"timer='kernels' needs CUPTI, which serves one profiler, and this process runs under {tool}. "
            f"Use timer='auto', which takes the kernels from {tool}."
        )


def build_timer(wanted: str, device: DeviceInterface, *, keep_trace: bool) -> Timer:
    """The timer that the option asks for. For "auto", that is the most exact one that works in this process."""
    tool = attached_tool()
    if wanted == "nsight" or (wanted == "auto" and tool):
        if tool is None:
            warn(
                "timer='nsight', but neither nsys nor ncu is attached: FLOPs are counted, and times stay unknown. "
                "Start the script with 'lightning-gpuprof nsys -- python ...', or use timer='auto'."
            )
        return NsightTimer(device, tool)
    if wanted == "events":
        return EventTimer(device)
    if wanted == "cpu" or device.profiler_type is None:
        return KinetoTimer(device, kernels=False, keep_trace=keep_trace)
    reason = why_no_kernels(device)
    if reason is None:
        return KinetoTimer(device, kernels=True, keep_trace=keep_trace)
    why = " ".join([f"torch's profiler records no kernels here ({reason}).", *explain(reason)])
    if wanted == "kernels":
        raise InputError(f"timer='kernels' cannot work: {why} timer='auto' falls back on CUDA events.")
    note = Note("no-cupti", f"Times come from CUDA events: {why} 'lightning-gpuprof doctor' checks the set-up.")
    warn(note.message)
    return EventTimer(device, (note,))
