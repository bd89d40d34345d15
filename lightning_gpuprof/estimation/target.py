"""The GPU that an estimate is for."""

import numbers
import re
from collections.abc import Mapping
from math import inf
from typing import Any

from lightning_gpuprof.analysis.flops.known_gpus import DTYPES, Gpu, Peaks, find_gpu
from lightning_gpuprof.errors import InputError

CONTEXT_BYTES = 512 * 2**20  # what CUDA and its libraries take outside torch's allocator
NCCL_BYTES = 350 * 10**6  # its buffers, also outside the allocator
_REQUIRED = ("memory_mib", "gb_per_s", "float32", "bfloat16")
_DEFAULTS = {"name": "Custom GPU", "architecture": "sm80", "sms": 108, "cache_mib": 40}
_TEXTS = ("name", "architecture")


def gpu_of(device: str | Mapping[str, Any]) -> Gpu:
    if isinstance(device, Mapping):
        return _described(device)
    if not isinstance(device, str):
        raise InputError(f"device={device!r} is not valid. Give a GPU's name, such as 'L40S', or a mapping of figures.")
    return find_gpu(device)


def capacity_bytes(gpu: Gpu, ranks: int = 1) -> int:
    """What is left for torch's allocator in a job on so many GPUs."""
    return max(0, gpu.memory_bytes - CONTEXT_BYTES - (NCCL_BYTES if ranks > 1 else 0))


def _described(given: Mapping[str, Any]) -> Gpu:
    keys = dict.fromkeys([*_REQUIRED, *DTYPES, *_DEFAULTS])
    problems = [f"lacks {key!r}" for key in _REQUIRED if key not in given]
    for key, value in given.items():
        if key not in keys:
            problems.append(f"has the unknown key {key!r}")
        elif not (isinstance(value, str) if key in _TEXTS else is_positive(value)):
            problems.append(f"needs {'text' if key in _TEXTS else 'a positive number'} for {key!r}, not {value!r}")
        elif key == "memory_mib" and value * 2**20 <= CONTEXT_BYTES:
            problems.append(f"has {value} MiB of memory, but the CUDA context alone takes {CONTEXT_BYTES // 2**20}")
        elif key == "architecture" and not re.fullmatch(r"sm\d+|gfx\w+", value):
            problems.append(f"needs a name such as 'sm89' or 'gfx942' for 'architecture', not {value!r}")
    if problems:
        raise InputError(
            f"device {', and '.join(problems)}. Describe a GPU as in dict(memory_mib=24209, gb_per_s=1008, "
            f"float32=82.6, bfloat16=165.2), with dense TFLOP/s. Its keys: {', '.join(keys)}."
        )
    figures = {**_DEFAULTS, "float16": given["bfloat16"], **given}
    rates = {dtype: float(figures[dtype]) * 1e12 for dtype in DTYPES if dtype in figures}
    return Gpu(
        name=figures["name"],
        architecture=figures["architecture"],
        peaks=Peaks(rates, float(figures["gb_per_s"]) * 1e9),
        memory_bytes=int(figures["memory_mib"] * 2**20),
        sms=max(1, int(figures["sms"])),
        cache_bytes=max(1, int(figures["cache_mib"] * 2**20)),
    )


def is_positive(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 < float(value) < inf
