"""How far predictions are off. ``docs/benchmarks.md`` has these figures, and the benchmarks that measure them.

Each is a mean absolute error against real GPUs, on rows that no constant was fitted to.
"""

from typing import NamedTuple

from lightning_gpuprof.units import percent


class CheckedSteps(NamedTuple):
    error: float
    runs: int


class QuotedError(NamedTuple):
    text: str  # such as "10%" or "8% to 18%"
    basis: str  # such as "over 7 real runs on it"


STEP_TIME_ERRORS = {
    "NVIDIA GeForce RTX 3090": CheckedSteps(0.093, runs=78),
    "NVIDIA H100 80GB HBM3": CheckedSteps(0.10, runs=7),
    "NVIDIA L4": CheckedSteps(0.21, runs=2),
    "NVIDIA L40S": CheckedSteps(0.067, runs=10),
    "Tesla V100-PCIE-32GB": CheckedSteps(0.016, runs=2),
}
# The lowest and the highest mean error of the step time, over the sets of runs, without their GPUs' own efficiencies.
UNMEASURED_GPU_ERRORS = (0.08, 0.18)

KERNEL_TIME_ERRORS = {
    "NVIDIA A100 80GB PCIe": 0.093,
    "NVIDIA A100-SXM4-40GB": 0.097,
    "NVIDIA A100-SXM4-80GB": 0.16,
    "NVIDIA B200": 0.15,
    "NVIDIA B300 SXM6 AC": 0.16,
    "NVIDIA GB200": 0.18,
    "NVIDIA GB300": 0.14,
    "NVIDIA H100 80GB HBM3": 0.14,
    "NVIDIA H200": 0.12,
    "NVIDIA L4": 0.17,
    "NVIDIA L40S": 0.21,
    "NVIDIA RTX PRO 6000 Blackwell Server Edition": 0.14,
    "Tesla P100-PCIE-16GB": 0.27,
    "Tesla T4": 0.20,
    "Tesla V100-PCIE-32GB": 0.07,
}
_UNMEASURED_KERNEL_TIME_ERROR = 0.21  # the mean over those GPUs, without their own efficiencies

# Memory follows torch's allocator, which is the same on every GPU.
PEAK_MEMORY_ERROR, RESERVED_MEMORY_ERROR = 0.02, 0.021


def step_time_error(device: str | None, gpus: int = 1, nodes: int = 1) -> QuotedError:
    """The mean error to expect of a job on this GPU, by its full name in the device table."""
    if gpus == 1 and (checked := STEP_TIME_ERRORS.get(device or "")):
        return QuotedError(percent(checked.error), f"over {checked.runs} real runs on it")
    text = "{:.0%} to {:.0%}".format(*UNMEASURED_GPU_ERRORS)
    return QuotedError(text, "on other GPUs, as no run on this one was checked")


def kernel_time_error(device: str | None) -> float:
    return KERNEL_TIME_ERRORS.get(device or "", _UNMEASURED_KERNEL_TIME_ERROR)
