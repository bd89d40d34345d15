"""Choosing the timer."""

import torch

from lightning_gpuprof.capture.timers.base import Timer
from lightning_gpuprof.capture.timers.cuda_events import EventTimer
from lightning_gpuprof.capture.timers.kernels import KinetoTimer, sees_kernels
from lightning_gpuprof.capture.timers.nsight import NsightTimer
from lightning_gpuprof.errors import InputError, warn
from lightning_gpuprof.nsight.attached import attached_tool
from lightning_gpuprof.nsight.messages import explain
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.torch_internals import host_profiler


def check_timer(wanted: str, device_type: str) -> None:
    """Refuse, before training starts, a timer that cannot work here."""
    if wanted in ("kernels", "events") and device_type != "cuda":
        raise InputError(
            f"timer={wanted!r} needs a CUDA or ROCm GPU, but this run is on {device_type}. Use timer='auto' or 'cpu'."
        )
    if wanted == "kernels" and (tool := attached_tool()):
        raise InputError(
            f"timer='kernels' needs CUPTI, which serves one profiler, and this process runs under {tool}. "
            f"Use timer='auto', which takes the kernels from {tool}."
        )


def build_timer(wanted: str, device: torch.device) -> Timer:
    tool = attached_tool()
    if wanted == "nsight" or (wanted == "auto" and tool):
        if tool is None:
            warn(
                "timer='nsight', but neither nsys nor ncu is attached: FLOPs are counted, and times stay unknown. "
                "Start the script with 'lightning-gpuprof nsys -- python ...', or use timer='auto'."
            )
        return NsightTimer(device, tool)
    if tool:
        host_profiler.leave_cupti_alone()
    if wanted == "events":
        return EventTimer(device)
    if wanted == "cpu" or device.type != "cuda":
        return KinetoTimer(device, kernels=False)
    works, log = sees_kernels(device)
    if works:
        return KinetoTimer(device, kernels=True)
    why = " ".join(
        [f"torch's profiler records no kernels here ({log or 'a test kernel did not come back'}).", *explain(log)]
    )
    if wanted == "kernels":
        raise InputError(f"timer='kernels' cannot work: {why} timer='auto' falls back on CUDA events.")
    note = Note("no-cupti", f"Times come from CUDA events: {why} 'lightning-gpuprof doctor' checks the set-up.")
    warn(note.message)
    return EventTimer(device, (note,))
