"""What layer rows inside torch.compile cost a profiled step, beside bare Kineto."""

from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.measure import Result, interleaved, paired
from benchmarks.overhead import GPU, PROFILERS, BareKineto, fit
from benchmarks.workloads import lora_llama
from tests.support.training import Task

STEPS, ROUNDS = 6, 15


class OperatorsOnly(BareKineto):
    """With no module hooks, which Dynamo would compile into the model."""

    def on_train_batch_start(self, run: Any, task: Task, batch: Any, index: int) -> None:
        if index in self.steps:
            options = {"use_device": "cuda", "profile_memory": True} if GPU else {}
            self.session = torch.autograd.profiler.profile(use_kineto=True, record_shapes=True, **options).__enter__()


def run() -> Iterator[Result]:
    """All variants run the same graphs. Ours comes first, so that they are compiled with their maps."""
    net, data = lora_llama()
    torch.compiler.reset()
    task = Task(torch.compile(net))
    builds = {
        "ours": PROFILERS["ours"],
        "bare": lambda _, steps: {"callbacks": [OperatorsOnly(steps)]},
        "none": PROFILERS["none"],
    }
    batches = [data] * STEPS
    steps = interleaved({key: lambda it=it: fit(task, batches, it)[1] for key, it in builds.items()}, ROUNDS)
    yield paired("LoRA Llama: profiled compiled step / bare Kineto", steps["ours"], steps["bare"], 1.15)
    yield paired("LoRA Llama: profiled compiled step / plain compiled step", steps["ours"], steps["none"], None)
