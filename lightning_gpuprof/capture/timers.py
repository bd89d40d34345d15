"""Choosing the timer."""

import torch

from lightning_gpuprof.capture.kineto_timer import KinetoTimer
from lightning_gpuprof.capture.timer import Timer
from lightning_gpuprof.errors import InputError


def check_timer(wanted: str, device_type: str) -> None:
    """Refuse, before training starts, a timer that cannot work here."""
    if wanted in ("kernels", "events") and device_type != "cuda":
        raise InputError(
            f"timer={wanted!r} needs a CUDA or ROCm GPU, but this run is on {device_type}. Use timer='auto' or 'cpu'."
        )


def build_timer(wanted: str, device: torch.device) -> Timer:
    return KinetoTimer(device, kernels=device.type == "cuda" and wanted != "cpu")
