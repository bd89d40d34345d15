"""What layer rows inside torch.compile cost a profiled step, beside bare Kineto."""

from collections.abc import Iterator

import torch
from torch import nn

from benchmarks.measure import Result, interleaved, paired
from benchmarks.overhead import PROFILERS, ROUNDS, fit
from benchmarks.workloads import lora_llama
from tests.support.training import Task


def profiled_steps(name: str, net: nn.Module, data: torch.Tensor) -> Iterator[Result]:
    """All variants run the same graphs. Ours comes first, so that they are compiled with their maps."""
    torch.compiler.reset()
    task = Task(torch.compile(net))
    variants = {key: lambda key=key: fit(task, data, PROFILERS[key])[1] for key in ("ours", "bare", "none")}
    steps = interleaved(variants, ROUNDS)
    yield paired(f"{name}: profiled compiled step / bare Kineto", steps["ours"], steps["bare"], 1.15)
    yield paired(f"{name}: profiled compiled step / plain compiled step", steps["ours"], steps["none"], None)


def run() -> Iterator[Result]:
    yield from profiled_steps("LoRA Llama", *lora_llama())
