"""How far predictions are off. ``docs/benchmarks.md`` has these figures, and the benchmarks that measure them.

Each is a mean absolute error against real GPUs, on rows that no constant was fitted to. The one exception is the
H100's power limit, which was chosen with its runs on several GPUs in view.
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
    "NVIDIA A100-SXM4-80GB": CheckedSteps(0.062, runs=10),
    "NVIDIA GeForce RTX 3090": CheckedSteps(0.093, runs=78),
    "NVIDIA H100 80GB HBM3": CheckedSteps(0.10, runs=7),
    "NVIDIA L4": CheckedSteps(0.21, runs=2),
    "NVIDIA L40S": CheckedSteps(0.063, runs=10),
    "Tesla V100-PCIE-32GB": CheckedSteps(0.016, runs=2),
}
# The lowest and the highest mean error of the step time, over the sets of runs, without their GPUs' own efficiencies.
UNMEASURED_GPU_ERRORS = (0.08, 0.18)

IN_ONE_NODE_ERRORS = {
    "NVIDIA A100-SXM4-40GB": CheckedSteps(0.097, runs=18),
    "NVIDIA A100-SXM4-80GB": CheckedSteps(0.099, runs=30),
    "NVIDIA GeForce RTX 3090": CheckedSteps(0.33, runs=10),
    "NVIDIA GeForce RTX 4090": CheckedSteps(0.079, runs=4),
    "NVIDIA H100 80GB HBM3": CheckedSteps(0.13, runs=4),
    "NVIDIA H100 96GB HBM2e": CheckedSteps(0.14, runs=1),
    "NVIDIA RTX 6000 Ada Generation": CheckedSteps(0.51, runs=2),
    "NVIDIA RTX A5000": CheckedSteps(0.31, runs=2),
}
ACROSS_NODES_ERRORS = {
    "NVIDIA A100-SXM4-40GB": CheckedSteps(0.077, runs=24),
    "NVIDIA A100-SXM4-80GB": CheckedSteps(0.061, runs=28),
    "NVIDIA H100 80GB HBM3": CheckedSteps(0.07, runs=34),
    "NVIDIA H100 96GB HBM2e": CheckedSteps(0.17, runs=1),
}
_UNCHECKED_JOB_ERRORS = (0.10, 0.29)  # under FSDP on A100s and H100s in one node, and on PCIe cards

KERNEL_TIME_ERRORS = {
    "NVIDIA A100 80GB PCIe": 0.093,
    "NVIDIA A100-PCIE-40GB": 0.097,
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
PEAK_MEMORY_ERROR, RESERVED_MEMORY_ERROR = 0.02, 0.023


def step_time_error(device: str | None, gpus: int = 1, nodes: int = 1) -> QuotedError:
    """The mean error to expect of a job on this GPU, by its full name in the device table."""
    if gpus == 1:
        known, unchecked, where = STEP_TIME_ERRORS, UNMEASURED_GPU_ERRORS, "on it"
    elif nodes == 1:
        known, unchecked, where = IN_ONE_NODE_ERRORS, _UNCHECKED_JOB_ERRORS, "on several in one node"
    else:
        known, unchecked, where = ACROSS_NODES_ERRORS, _UNCHECKED_JOB_ERRORS, "on several nodes of them"
    if (checked := known.get(device or "")) is None:
        return QuotedError("{:.0%} to {:.0%}".format(*unchecked), f"on other GPUs, as no run {where} was checked")
    runs = "1 real run" if checked.runs == 1 else f"{checked.runs} real runs"
    return QuotedError(percent(checked.error), f"over {runs} {where}")


def kernel_time_error(device: str | None) -> float:
    """The mean error to expect of a single kernel's time on this GPU."""
    return KERNEL_TIME_ERRORS.get(device or "", _UNMEASURED_KERNEL_TIME_ERROR)
