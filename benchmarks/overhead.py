"""What the selected steps cost a training run, beside bare Kineto and Lightning's PyTorchProfiler, in CPU time."""

import gc
import operator
import tempfile
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import lightning
import torch
from lightning.pytorch.profilers import PyTorchProfiler
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.measure import Result, interleaved, on_simulated_gpu, paired, quiet
from benchmarks.workloads import large_lora_llama, lora_llama, mobilenet, resnet50
from lightning_gpuprof import GPUProfiler
from tests.support.training import Task, trainer

GPU = torch.cuda.is_available()
PROFILED = range(2, 5)  # where PyTorchProfiler's default schedule records
STEPS = 6
ROUNDS = 7 if GPU else 15


def now() -> float:
    if GPU:
        torch.cuda.synchronize()
    return time.process_time()


class Stopwatch(lightning.Callback):
    """Times the step itself: it starts after every profiler has, and is the first callback to end."""

    def __init__(self, task: Task) -> None:
        self.times: list[float] = []
        task.on_train_batch_start = lambda *_: self.times.append(-now())

    def on_train_batch_end(self, *_: Any) -> None:
        self.times[-1] += now()


class BareKineto(lightning.Callback):
    """Records what we record (operators with shapes, and a range for each layer), and does nothing with it."""

    def __init__(self) -> None:
        self.session, self.handles = None, []

    def on_train_batch_start(self, run: Any, task: Task, batch: Any, index: int) -> None:
        if index not in PROFILED:
            return
        names, stack = {module: name for name, module in task.named_modules()}, []

        def enter(module: nn.Module, _: Any) -> None:
            stack.append(torch._C._profiler._RecordFunctionFast(names.get(module, "")))
            stack[-1].__enter__()

        self.handles = [
            nn.modules.module.register_module_forward_pre_hook(enter),
            nn.modules.module.register_module_forward_hook(lambda *_: stack.pop().__exit__(None, None, None)),
        ]
        options = {"use_device": "cuda", "profile_memory": True} if GPU else {}
        self.session = torch.autograd.profiler.profile(use_kineto=True, record_shapes=True, **options).__enter__()

    def on_train_batch_end(self, *_: Any) -> None:
        if self.session is not None:
            self.session.__exit__(None, None, None)
            for handle in self.handles:
                handle.remove()
            self.session = None


def fit(task: Task, data: torch.Tensor, build: Callable[[str], dict[str, Any]]) -> tuple[float, float]:
    """The time of a whole fit, and the median of the profiled steps themselves."""
    watch = Stopwatch(task)
    with tempfile.TemporaryDirectory() as folder, quiet():
        options = build(folder)
        run = trainer(watch, *options.pop("callbacks", []), accelerator="auto", limit_val_batches=0, **options)
        gc.collect()
        start = now()
        run.fit(task, DataLoader([data] * STEPS, batch_size=None))
        task.trainer = None  # or it keeps the profiler alive, and the next fit pays for freeing its events
        del run, options
        gc.collect()
        return now() - start, median(watch.times[step] for step in PROFILED)


PROFILERS: dict[str, Callable[[str], dict[str, Any]]] = {
    "none": lambda folder: {"callbacks": [lightning.Callback()]},
    "ours": lambda folder: {"callbacks": [GPUProfiler(steps=PROFILED, dirpath=folder)]},
    "bare": lambda folder: {"callbacks": [BareKineto()]},
    "lightning": lambda folder: {"profiler": PyTorchProfiler(folder, record_shapes=True, with_flops=True)},
}


def profiled_steps(name: str, net: nn.Module, data: torch.Tensor, target: float) -> Iterator[Result]:
    task = Task(net)
    runs = interleaved({key: lambda build=build: fit(task, data, build) for key, build in PROFILERS.items()}, ROUNDS)
    steps = {key: [step for _, step in fits] for key, fits in runs.items()}
    wholes = {key: [whole for whole, _ in fits] for key, fits in runs.items()}
    added = {key: list(map(operator.sub, wholes[key], wholes["none"])) for key in runs}
    yield paired(f"{name}: all time added by 3 steps / PyTorchProfiler's", added["ours"], added["lightning"], target)
    yield paired(f"{name}: the same for bare Kineto, with no analysis", added["bare"], added["lightning"], None)
    yield paired(f"{name}: profiled step / bare Kineto with layer ranges", steps["ours"], steps["bare"], None)
    yield paired(f"{name}: profiled step / plain step", steps["ours"], steps["none"], None)


def run() -> Iterator[Result]:
    torch.set_num_threads(1)  # idle threads spin, and that would count
    if GPU:
        yield from profiled_steps("ResNet-50", *resnet50(), target=0.15)
        yield from profiled_steps("16-layer LoRA Llama", *large_lora_llama(), target=0.15)
    else:
        yield from profiled_steps("MobileNetV2", *mobilenet(), target=0.20)
        yield from profiled_steps("4-layer LoRA Llama", *lora_llama(), target=0.20)
        on_simulated_gpu("overhead")
