"""Single kernels that others timed on real GPUs."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.prediction.measured_runs import rows
from lightning_gpuprof.analysis.flops.known_gpus import Gpu, gpu_named
from lightning_gpuprof.estimation.kernels import PredictedKernel, attention_kernel

_SHORTEST_S = 50e-6  # NeuSight timed single launches, so its shorter rows show the host
_FEWEST_TOKENS = 512  # the rest of that table is of decoding, not of training
_VECTOR_KINDS = {
    "ln": ("layer_norm", 2),
    "softmax": ("softmax", 2),
    "add": ("elementwise", 3),
    "relu": ("elementwise", 2),
}


class MeasuredKernel(NamedTuple):
    gpu: Gpu
    kernel: PredictedKernel
    seconds: float


def measured_kernels() -> dict[str, list[MeasuredKernel]]:
    return {
        "bfloat16 matmuls": list(_bfloat16_matmuls()),
        "float32 matmuls": list(_float32_matmuls()),
        "attention": list(_attention()),
        "vector operators": list(_vector_operators()),
    }


def _timed(name: str, shortest_s: float = 0) -> Iterator[tuple[Gpu, dict[str, str], float]]:
    for row in rows(name):
        gpu, seconds = gpu_named(row["device"]), float(row["ms"]) / 1e3
        if gpu is not None and seconds > shortest_s:
            yield gpu, row, seconds


def _matmul(sides: tuple[int, int, int, int], dtype: str, item_bytes: int) -> PredictedKernel:
    batch, rows, columns, inner = sides
    moved_bytes = batch * (rows * inner + inner * columns + rows * columns) * item_bytes
    return PredictedKernel("matmul", moved_bytes, flops=2 * batch * rows * columns * inner, dtype=dtype, sides=sides)


def _bfloat16_matmuls() -> Iterator[MeasuredKernel]:
    for gpu, row, seconds in _timed("aiconfigurator/gemm_bf16.csv"):
        height, width, inner = (int(row[side]) for side in "mnk")
        if height >= _FEWEST_TOKENS:
            yield MeasuredKernel(gpu, _matmul((1, height, width, inner), "bfloat16", 2), seconds)


def _float32_matmuls() -> Iterator[MeasuredKernel]:
    for name in ("linear", "bmm"):
        for gpu, row, seconds in _timed(f"neusight/op_{name}.csv", _SHORTEST_S):
            batch, height, inner, width = (int(row[side]) for side in "BMNK")
            sides = (1, batch * height, width, inner) if name == "linear" else (batch, height, width, inner)
            yield MeasuredKernel(gpu, _matmul(sides, "float32", 4), seconds)


def _attention() -> Iterator[MeasuredKernel]:
    for gpu, row, seconds in _timed("aiconfigurator/attention_forward_bf16.csv", _SHORTEST_S):
        batch, length, heads, key_heads, width = (
            int(row[key]) for key in ("batch", "seq", "heads", "kv_heads", "head_dim")
        )
        moved_bytes = 2 * batch * length * width * (2 * heads + 6 * key_heads)  # it also writes the keys to a cache
        sides = (batch * heads, length, length, width)
        yield MeasuredKernel(
            gpu, attention_kernel("attention", sides, "bfloat16", moved_bytes, is_causal=True), seconds
        )


def _vector_operators() -> Iterator[MeasuredKernel]:
    for gpu, row, seconds in _timed("neusight/op_vec.csv", _SHORTEST_S):
        if row["op"] in _VECTOR_KINDS:
            (kind, tensors), elements = _VECTOR_KINDS[row["op"]], int(row["B"]) * int(row["H"])
            yield MeasuredKernel(gpu, PredictedKernel(kind, 4 * tensors * elements, elements), seconds)
