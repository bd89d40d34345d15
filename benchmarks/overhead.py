"""What the selected steps cost a training run, beside bare Kineto and Lightning's PyTorchProfiler, in CPU time.

PyTorchProfiler records shapes and FLOPs, and leaves a trace and a table. Our time includes the reports. Bare Kineto,
the recorder inside torch.profiler, adds 0.07 to 0.11 of what PyTorchProfiler does before any event is read.

This is where our time goes, in milliseconds of CPU time, by timers around each part. The first four columns are from
the simulated GPU, for a full and for a light step. On the CPU, and with varying lengths, every step is a full one.

                                                      ResNet-50    16-layer Llama    4-layer Llama
    Part of a step                                  full  light       full  light           on CPU
    Inside the step: hooks, recording, the graph      32     12         88     29               15
    Kineto: stopping, listing and freeing events      32     11        147     44               27
    Reading the events                                13      4         48     18                7
    The allocations' addresses, and their contents    14      1         50      2
    Attribution, timelines and the peak               31     10        104     39               14
    Set-up, and describing the model                  15      6         30     12                6
    Once in a run: probes and reports                 55               123                      41

For ResNet-50, one full step and the reports alone use up the target for three steps. The rest has no single hot spot.

A light step records kernels and allocations. These are Kineto's costs of each choice, on the simulated GPU:

    A step records                                  ResNet-50   Llama
    operators, shapes, kernels and allocations          33 ms  141 ms
    the same, without CUPTI's links to operators        32 ms  141 ms
    kernels and allocations                              9 ms   39 ms
    kernels alone                                        6 ms   30 ms

Kernels alone would have to be chosen before the batch is known, and would give the step no peak of its own.
"""

import gc
import operator
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import lightning
import torch
from lightning.pytorch.profilers import PyTorchProfiler
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.measure import Result, interleaved, on_simulated_gpu, paired, quiet
from benchmarks.workloads import Workload, large_lora_llama, lora_llama, mobilenet, resnet50
from lightning_gpuprof import GPUProfiler
from tests.support.training import Task, trainer

GPU = torch.cuda.is_available()
FIRST = 2  # where PyTorchProfiler's default schedule begins to record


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

    def __init__(self, steps: range) -> None:
        self.steps, self.session, self.handles = steps, None, []

    def on_train_batch_start(self, run: Any, task: Task, batch: Any, index: int) -> None:
        if index not in self.steps:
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


def fit(task: Task, batches: list[torch.Tensor], build: Callable[[str, range], dict[str, Any]]) -> tuple[float, float]:
    """Train once. Returns the CPU time of the whole fit, and the median time of a profiled step.

    The first two steps and the last are not profiled.
    """
    watch, steps = Stopwatch(task), range(FIRST, len(batches) - 1)
    with tempfile.TemporaryDirectory() as folder, quiet():
        options = build(folder, steps)
        run = trainer(watch, *options.pop("callbacks", []), accelerator="auto", limit_val_batches=0, **options)
        gc.collect()
        start = now()
        run.fit(task, DataLoader(batches, batch_size=None))
        task.trainer = None  # or it keeps the profiler alive, and the next fit pays for freeing its events
        del run, options
        gc.collect()
        return now() - start, median(watch.times[step] for step in steps)


def lightnings_profiler(folder: str, steps: range) -> PyTorchProfiler:
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=len(steps), repeat=1)
    return PyTorchProfiler(folder, schedule=schedule, record_shapes=True, with_flops=True)


PROFILERS: dict[str, Callable[[str, range], dict[str, Any]]] = {
    "none": lambda folder, steps: {"callbacks": [lightning.Callback()]},
    "ours": lambda folder, steps: {"callbacks": [GPUProfiler(steps=steps, dirpath=folder)]},
    "bare": lambda folder, steps: {"callbacks": [BareKineto(steps)]},
    "lightning": lambda folder, steps: {"profiler": lightnings_profiler(folder, steps)},
}


def profiled_steps(
    name: str, workload: Workload, target: float, rounds: int, steps: int = 3, lengths_vary: bool = False
) -> Iterator[Result]:
    net, data = workload
    task = Task(net)
    batches = [data[:, 8 * index :].clone() if lengths_vary else data for index in range(FIRST + steps + 1)]
    runs = interleaved({key: partial(fit, task, batches, build) for key, build in PROFILERS.items()}, rounds)
    times = {key: [step for _, step in fits] for key, fits in runs.items()}
    wholes = {key: [whole for whole, _ in fits] for key, fits in runs.items()}
    added = {key: list(map(operator.sub, wholes[key], wholes["none"])) for key in runs}
    name = f"{name}, {steps} steps{' of varying length' if lengths_vary else ''}"
    yield paired(f"{name}: all added time / PyTorchProfiler's", added["ours"], added["lightning"], target)
    yield paired("  the same for bare Kineto, with no analysis", added["bare"], added["lightning"], None)
    yield paired("  a profiled step / a plain one", times["ours"], times["none"], None)


def run() -> Iterator[Result | str]:
    torch.set_num_threads(1)  # idle threads spin, and that would count
    if GPU:
        for name, build in {"ResNet-50": resnet50, "16-layer LoRA Llama": large_lora_llama}.items():
            yield from profiled_steps(name, build(), target=0.15, rounds=7)
            yield from profiled_steps(name, build(), target=0.07, rounds=3, steps=20)
        yield from profiled_steps("16-layer LoRA Llama", large_lora_llama(), target=0.20, rounds=5, lengths_vary=True)
    else:
        yield from profiled_steps("MobileNetV2", mobilenet(), target=0.20, rounds=9)
        yield from profiled_steps("4-layer LoRA Llama", lora_llama(), target=0.20, rounds=9)
        yield from profiled_steps("4-layer LoRA Llama", lora_llama(), target=0.20, rounds=9, lengths_vary=True)
        yield from on_simulated_gpu("benchmarks", "overhead")
