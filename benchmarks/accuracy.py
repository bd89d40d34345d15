"""Each tool's FLOPs for one training step, over the closed formula."""

import tempfile
from collections.abc import Callable, Iterator

import torch
from lightning.fabric.utilities.throughput import measure_flops
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measure import quiet
from lightning_gpuprof import profile
from tests.support.cases import CASE_BY_NAME, build
from tests.support.training import first_output


def step(model: nn.Module, data: torch.Tensor) -> None:
    first_output(model(data)).sum().backward()


def ours(model: nn.Module, data: torch.Tensor) -> int:
    with tempfile.TemporaryDirectory() as folder, profile(model, 0, dirpath=folder) as prof, prof.step():
        step(model, data)
    return prof.result.to_dict()["job"]["flops"]


def flop_counter(model: nn.Module, data: torch.Tensor) -> int:
    with FlopCounterMode(display=False) as counter:
        step(model, data)
    return counter.get_total_flops()


def torch_profiler(model: nn.Module, data: torch.Tensor) -> int:
    with torch.profiler.profile(with_flops=True) as recording:
        step(model, data)
    return sum(event.flops for event in recording.key_averages())


def lightning(model: nn.Module, data: torch.Tensor) -> int:
    return measure_flops(model, lambda: first_output(model(data)), torch.sum)


TOOLS: dict[str, Callable[[nn.Module, torch.Tensor], int]] = {
    "ours": ours,
    "FlopCounterMode": flop_counter,
    "torch.profiler": torch_profiler,
    "measure_flops": lightning,
}


def run() -> Iterator[str]:
    yield f"{'FLOPs / closed formula':<24}" + "".join(f"{tool:>17}" for tool in TOOLS)
    for name, case in CASE_BY_NAME.items():
        with quiet():
            shares = [count(*build(case)) / sum(case["flops"].values()) for count in TOOLS.values()]
        yield f"{name:<24}" + "".join(f"{share:17.3f}" for share in shares)
