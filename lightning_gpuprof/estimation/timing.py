"""How long a kernel takes on a GPU: a roofline with tiles, waves and a cache, and a few constants for each kind.

``fitted.json`` holds the constants, and ``python -m benchmarks.prediction.fit`` fits them again.
"""

import functools
from math import ceil, sqrt
from pathlib import Path
from statistics import median
from typing import NamedTuple

import msgspec
from msgspec import Struct

from lightning_gpuprof.analysis.flops.known_gpus import Gpu, differs_only_in_link, gpu_named
from lightning_gpuprof.estimation.kernels import PredictedKernel

FITTED_PATH = Path(__file__).with_name("fitted.json")
_TILES = ((256, 128), (128, 128), (128, 64), (64, 64), (128, 32), (64, 32), (32, 32), (128, 16), (16, 16))
_SHORTEST_SPLIT = 256  # the shortest part of the inner size, where a matmul with few tiles splits it to fill the GPU
_RATE_NAMES = {"int8": "float16", "float8": "float8"}
_FAST_FLOAT64 = ("sm60", "sm70", "sm80", "sm90", "sm100", "gfx")
_POWER_BOUND_FLOPS_PER_S = 700e12  # tensor cores this fast, as from the H100 on, can draw more than a GPU is allowed


class FittedConstants(Struct):
    """The content of ``fitted.json``."""

    credit: str
    constants: dict[str, float]
    # "tensor", "float32" or "bandwidth" -> GPU -> the share of that peak which large kernels reach.
    # "attention" is a share of the rate of large matmuls.
    efficiency: dict[str, dict[str, float]]


@functools.cache
def fitted() -> FittedConstants:
    """The constants that ship with the package."""
    return msgspec.json.decode(FITTED_PATH.read_bytes(), type=FittedConstants)


class KernelDuration(NamedTuple):
    """How long a kernel takes, and what limits it."""

    seconds: float
    bound: str  # "compute", "bandwidth" or "launch"
    tensor_s: float  # what the tensor cores would take at their peak


class TimeModel:
    """Predicts the times of kernels on one GPU."""

    def __init__(self, gpu: Gpu, constants: FittedConstants) -> None:
        self._gpu, self._constants = gpu, constants.constants
        self._efficiency = {units: _efficiency(gpu, known) for units, known in constants.efficiency.items()}
        self._peak_bytes_per_s = gpu.peaks.bytes_per_s or 0.0
        self._bytes_per_s = self._peak_bytes_per_s * self._efficiency["bandwidth"]

    @property
    def host_s(self) -> float:
        """What Python and torch's dispatcher take for one operator."""
        return self._constants["host_us"] / 1e6

    def duration(self, kernel: PredictedKernel) -> KernelDuration:
        """The longer of the kernel's compute time and its memory time, roughly, plus a fixed cost for each launch."""
        constants, launches = self._constants, kernel.launches
        memory_s = self._memory_s(kernel.moved_bytes / launches) * constants.get(f"{kernel.kind}.traffic", 1.0)
        has_tiles = any(kernel.sides)
        if kernel.kind.endswith("attention"):
            compute_s = self._attention_s(kernel)
        elif has_tiles:
            compute_s = self._matmul_s(kernel) * constants.get(f"{kernel.kind}.slowdown", 1.0)
        else:
            compute_s = kernel.elements * constants.get(f"{kernel.kind}.element_ns", 0.0) / 1e9 / self._gpu.sms
        power = constants["overlap_power"]  # the two overlap, but not fully where they are about as long
        busy_s = (compute_s**power + memory_s**power) ** (1 / power)
        peak, units = self._peak(kernel.dtype)
        at_peak_s = kernel.flops / launches / peak
        # No launch beats the data sheet, whatever the constants say, and even on a card that boosts above it.
        busy_s = max(busy_s, at_peak_s, self._least_memory_s(kernel.moved_bytes / launches))
        least_s = constants["matmul_least_us" if has_tiles else "least_us"] / 1e6
        bound = "compute" if compute_s > memory_s else "bandwidth"
        if busy_s + least_s < self.host_s:
            bound = "launch"
        return KernelDuration(launches * (busy_s + least_s), bound, launches * at_peak_s if units == "tensor" else 0.0)

    def throttling(self, load: float) -> float:
        """How many times as long the tensor cores' kernels take, in passes that ask for this share of their peak.

        At its power limit a GPU lowers its clock. Power goes with the load, and with about the square of the clock.
        """
        if (self._gpu.peaks.for_dtype("bfloat16") or 0) < _POWER_BOUND_FLOPS_PER_S:
            return 1.0
        return max(1.0, sqrt(load / self._constants["unthrottled_load"]))

    def _least_memory_s(self, moved_bytes: float) -> float:
        """The time at the data sheet's bandwidth. It is no limit for data that fits the cache."""
        return moved_bytes / self._peak_bytes_per_s if moved_bytes > self._gpu.cache_bytes else 0.0

    def _memory_s(self, moved_bytes: float) -> float:
        """The time to move so many bytes. What fits the cache is mostly still there from the kernel before."""
        overflow = moved_bytes / (self._gpu.cache_bytes * self._constants["cache_share"])
        hits = 1 / (1 + overflow**2)
        return moved_bytes / self._bytes_per_s * (1 - hits + hits / self._constants["cache_speedup"])

    def _flops_per_s(self, dtype: str) -> tuple[float, str]:
        """The rate of a large matmul, and the units that it runs on."""
        peak, units = self._peak(dtype)
        return peak * self._efficiency[units], units

    def _peak(self, dtype: str) -> tuple[float, str]:
        """The data sheet's FLOP/s for a dtype, and the units that it runs on: "tensor" or "float32"."""
        peaks = self._gpu.peaks
        plain = peaks.for_dtype("float32") or 0.0
        on_tensor_cores = peaks.flops_per_s.get(_RATE_NAMES.get(dtype.partition("_")[0], dtype))
        if on_tensor_cores and dtype != "float32":
            return on_tensor_cores, "tensor"
        is_slow = dtype in ("float64", "complex128") and not self._gpu.architecture.startswith(_FAST_FLOAT64)
        return plain / 64 if is_slow else plain, "float32"

    def _matmul_s(self, kernel: PredictedKernel) -> float:
        """The result is cut into tiles, which the SMs take in waves. The library picks the best size of tile."""
        batch, rows, columns, inner = kernel.sides
        rate, units = self._flops_per_s(kernel.dtype)
        sms, constants = self._gpu.sms, self._constants
        start_up, edge_cost = constants[f"{units}.start_up_depth"], constants[f"{units}.tile_edge_cost"]
        last_wave = constants["last_wave_share"]
        longer, shorter = max(rows, columns), min(rows, columns)
        work = []
        for height, width in _TILES:
            tiles = batch * ceil(longer / height) * ceil(shorter / width)
            splits = max(1, min(sms // tiles, inner // _SHORTEST_SPLIT))
            waves = max(1.0, tiles * splits / sms)
            waves += (ceil(waves) - waves) * last_wave
            area = height * width + edge_cost * (height + width)
            work.append(waves * area * (inner / splits + start_up))
        largest_area = 1 + edge_cost * (1 / 256 + 1 / 128)
        return 2 * min(work) / largest_area * sms / rate

    def _attention_s(self, kernel: PredictedKernel) -> float:
        """Each SM takes blocks of 128 queries, so few heads or short sequences leave some SMs idle."""
        heads, rows, columns, _ = kernel.sides
        rate, units = self._flops_per_s(kernel.dtype)
        blocks = heads * ceil(rows / 128)
        idle = max(1.0, self._gpu.sms / blocks)
        start_up = 1 + self._constants["attention.start_up_length"] / columns
        if units == "tensor":
            rate *= self._efficiency["attention"] / self._constants.get(f"{kernel.kind}.slowdown", 1.0)
        return kernel.flops / rate * start_up * idle


def is_measured(gpu: Gpu) -> bool:
    """Whether the constants were fitted to measurements of this GPU."""
    others = (gpu_named(name) for known in fitted().efficiency.values() for name in known)
    return any(other and differs_only_in_link(gpu, other) for other in others)


def _efficiency(gpu: Gpu, known: dict[str, float]) -> float:
    """The share of a peak that this GPU reaches. One that was not measured takes the median of those most like it."""
    measured = [(other, share) for name, share in known.items() if (other := gpu_named(name))]
    if own := [share for other, share in measured if differs_only_in_link(gpu, other)]:
        return own[0]
    same_class = [(other, share) for other, share in measured if _has_half_rate(other) == _has_half_rate(gpu)]
    candidates = same_class or measured
    same_chip = [(other, share) for other, share in candidates if other.architecture == gpu.architecture]
    return median(share for _, share in same_chip or candidates)


def _has_half_rate(gpu: Gpu) -> bool:
    """GeForce cards run tensor cores at half rate, so they come near that peak without meeting a power limit."""
    return (gpu.peaks.for_dtype("float16") or 0) < 3 * (gpu.peaks.for_dtype("float32") or 0)
