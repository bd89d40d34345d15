"""``python -m benchmarks.prediction.fit`` fits the time model's constants again, and writes ``fitted.json``.

First to every other row of the operator tables. Then, with those constants fixed, the kinds of kernel that no table
covers to every other whole step of peft's and timm's. Each constant is drawn weakly towards its starting value, so one
that the data says nothing of stays there.

It fits 33 constants, and up to four efficiencies for each measured GPU. The host's 10 us for each operator and a
kernel's least 2 us are assumed. No row tells the speed of memory-efficient attention or of quantized layers.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np
from scipy.optimize import least_squares

from benchmarks.prediction import measured_runs
from benchmarks.prediction.measured_operators import measured_kernels
from lightning_gpuprof.analysis.flops.known_gpus import Gpu, find_gpu
from lightning_gpuprof.estimation.kernels import PredictedKernel, kernels_of
from lightning_gpuprof.estimation.timing import FITTED_PATH, FittedConstants, TimeModel
from lightning_gpuprof.schema.fake_call import Operation

CREDIT = (
    "Fitted to measurements published by NVIDIA's aiconfigurator (Apache-2.0), NeuSight (MIT), "
    "Hugging Face's peft (Apache-2.0) and timm (Apache-2.0). host_us, least_us and unthrottled_load are assumed."
)
ASSUMED = {"host_us": 10.0, "least_us": 2.0, "unthrottled_load": 0.33}
OF_OPERATORS = {
    "overlap_power": 3.0,
    "matmul_least_us": 3.0,
    "cache_share": 0.5,
    "cache_speedup": 2.0,
    "last_wave_share": 0.6,
    "tensor.start_up_depth": 100.0,
    "tensor.tile_edge_cost": 20.0,
    "float32.start_up_depth": 30.0,
    "float32.tile_edge_cost": 10.0,
    "attention.start_up_length": 200.0,
    "softmax.traffic": 1.2,
    "layer_norm.traffic": 1.2,
}
OF_STEPS = {
    "efficient_attention.slowdown": 2.0,
    "unaligned_matmul.slowdown": 2.0,
    "convolution.slowdown": 1.2,
    "convolution.traffic": 1.2,
    "grouped_convolution.slowdown": 1.5,
    "grouped_convolution.traffic": 1.5,
    "depthwise.element_ns": 0.05,
    "depthwise.traffic": 1.5,
    "depthwise_channels_last.element_ns": 0.05,
    "depthwise_channels_last.traffic": 1.5,
    "layout_conversion.traffic": 1.0,
    "pointwise_layout_conversion.traffic": 1.0,
    "batch_norm.traffic": 1.6,
    "layer_norm_backward.traffic": 1.7,
    "softmax_backward.traffic": 1.7,
    "reduction.traffic": 1.2,
    "pooling.element_ns": 1.5,
    "strided.element_ns": 0.4,
    "transposing.element_ns": 1.0,
    "concatenation.element_ns": 0.5,
    "fft.traffic": 2.0,
}
EFFICIENCIES_OF_STEPS = {("tensor", "NVIDIA GeForce RTX 3090"): 0.95, ("bandwidth", "NVIDIA GeForce RTX 3090"): 0.88}
EFFICIENCIES_OF_STEPS |= {("float32", "NVIDIA L40S"): 0.5, ("bandwidth", "NVIDIA L40S"): 0.8}
_NEVER_FASTER = ("unaligned_matmul.slowdown",)  # few rows tell of it, and they would make it a gain
_ROWS_PER_GPU = 80  # of each table
_PULL = 0.1  # a constant that is e times its starting value weighs as much as one row that is 10% off
_MOST_EFFICIENT = 1.05  # cards boost above the clock of their data sheet

Key = str | tuple[str, str]  # a constant, or the units and the GPU of an efficiency


class Sample(NamedTuple):
    gpu: Gpu
    kernels: dict[PredictedKernel, int]  # how often each runs
    seconds: float


def as_fitted(values: dict[Key, float]) -> FittedConstants:
    result = FittedConstants(CREDIT, dict(ASSUMED), {})
    for key, value in values.items():
        if isinstance(key, str):
            result.constants[key] = value
        else:
            result.efficiency.setdefault(key[0], {})[key[1]] = value
    return result


def fit(samples: list[Sample], start: dict[Key, float], fixed: dict[Key, float]) -> dict[Key, float]:
    prior, gpus = np.log(list(start.values())), {sample.gpu.name: sample.gpu for sample in samples}

    def residuals(logs: np.ndarray) -> np.ndarray:
        constants = as_fitted(fixed | dict(zip(start, np.exp(logs).tolist(), strict=True)))
        durations: dict[str, Callable] = {name: TimeModel(gpu, constants).duration for name, gpu in gpus.items()}
        predicted = [
            sum(count * durations[sample.gpu.name](kernel).seconds for kernel, count in sample.kernels.items())
            for sample in samples
        ]
        return np.concatenate(
            [np.log(predicted) - np.log([sample.seconds for sample in samples]), _PULL * (logs - prior)]
        )

    upper = [np.log(_upper_limit(key)) for key in start]
    lower = [0.0 if key in _NEVER_FASTER else -np.inf for key in start]
    best = least_squares(residuals, prior, bounds=(lower, upper), loss="soft_l1", f_scale=0.1, max_nfev=9)
    return {key: float(f"{value:.3g}") for key, value in zip(start, np.exp(best.x), strict=True)}


def _upper_limit(key: Key) -> float:
    if isinstance(key, tuple):
        return _MOST_EFFICIENT if key[0] == "tensor" else 1.0
    return 1.0 if key == "last_wave_share" else np.inf


def operator_samples() -> list[Sample]:
    samples = []
    for table in measured_kernels().values():
        for name in dict.fromkeys(row.gpu.name for row in table):
            rows = [row for row in table[::2] if row.gpu.name == name]
            every = max(1, len(rows) // _ROWS_PER_GPU) | 1  # odd, so as not to follow the tables' grids
            samples += [Sample(row.gpu, {row.kernel: 1}, row.seconds) for row in rows[::every]]
    return samples


def step_samples() -> list[Sample]:
    samples = []
    for run in (*measured_runs.image_generation_runs(), *measured_runs.timm_runs()):
        if run.is_fitted and (log := measured_runs.log_of(run)):
            kernels: Counter[PredictedKernel] = Counter()
            for operation, count in Counter(event for event in log.events if isinstance(event, Operation)).items():
                for kernel in kernels_of(operation, measured_runs.TF32):
                    kernels[kernel] += count
            samples.append(Sample(find_gpu(run.gpu), kernels, run.step_s))
    return samples


def fit_to_operators() -> dict[Key, float]:
    samples = operator_samples()
    start: dict[Key, float] = dict(OF_OPERATORS)
    for sample in samples:
        (kernel,) = sample.kernels
        if kernel.kind == "attention":
            start["attention", sample.gpu.name] = 0.8
        elif kernel.flops:
            start["float32" if kernel.dtype == "float32" else "tensor", sample.gpu.name] = 0.7
        else:
            start["bandwidth", sample.gpu.name] = 0.8
    return fit(samples, start, {})


def main() -> None:
    values = fit_to_operators()
    values |= fit(step_samples(), OF_STEPS | EFFICIENCIES_OF_STEPS, values)
    FITTED_PATH.write_bytes(msgspec.json.format(msgspec.json.encode(as_fitted(values))) + b"\n")
    print(f"Wrote {FITTED_PATH}. Run `make bench ONLY=prediction`, and bring its errors up to date.")


if __name__ == "__main__":
    main()
