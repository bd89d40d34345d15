"""What profiling costs a training run, beside bare Kineto and Lightning's PyTorchProfiler."""

import gc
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

from benchmarks.measure import Result, interleaved, paired, quiet, ratio
from lightning_gpuprof import GPUProfiler
from tests.support.training import Task, trainer

GPU = torch.cuda.is_available()
PROFILED = range(2, 5)  # where PyTorchProfiler's default schedule records
STEPS = 6
ROUNDS = 25


def mobilenet() -> tuple[nn.Module, torch.Tensor]:
    import torchvision

    return torchvision.models.mobilenet_v2(num_classes=10), torch.randn(2, 3, 224, 224)


def lora_llama() -> tuple[nn.Module, torch.Tensor]:
    import peft
    import transformers

    config = transformers.LlamaConfig(
        num_hidden_layers=4,
        hidden_size=128,
        num_attention_heads=8,
        num_key_value_heads=2,
        intermediate_size=352,
        vocab_size=1000,
        use_cache=False,
    )
    lora = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])
    return peft.inject_adapter_in_model(lora, transformers.LlamaForCausalLM(config)), torch.randint(1000, (2, 256))


def now() -> float:
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class Stopwatch(lightning.Callback):
    """Times the step itself: it starts after every profiler has, and is the first callback to end."""

    def __init__(self, task: Task) -> None:
        self.times: list[float] = []
        task.on_train_batch_start = lambda *_: self.times.append(-now())

    def on_train_batch_end(self, *_: Any) -> None:
        self.times[-1] += now()


class BareKineto(lightning.Callback):
    """Records what we record (operators with shapes, and with `layers` a range for each), and does nothing with it."""

    def __init__(self, layers: bool) -> None:
        self.layers, self.session, self.handles = layers, None, []

    def on_train_batch_start(self, run: Any, task: Task, batch: Any, index: int) -> None:
        if index not in PROFILED:
            return
        names, stack = {module: name for name, module in task.named_modules()}, []

        def enter(module: nn.Module, _: Any) -> None:
            stack.append(torch._C._profiler._RecordFunctionFast(names.get(module, "")))
            stack[-1].__enter__()

        if self.layers:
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
        return now() - start, median(watch.times[step] for step in PROFILED)


PROFILERS: dict[str, Callable[[str], dict[str, Any]]] = {
    "none": lambda folder: {"callbacks": [lightning.Callback()]},
    "ours": lambda folder: {"callbacks": [GPUProfiler(steps=PROFILED, dirpath=folder)]},
    "bare": lambda folder: {"callbacks": [BareKineto(layers=True)]},
    "operators": lambda folder: {"callbacks": [BareKineto(layers=False)]},
    "lightning": lambda folder: {"profiler": PyTorchProfiler(folder, record_shapes=True, with_flops=True)},
}


def profiled_steps(name: str, net: nn.Module, data: torch.Tensor) -> Iterator[Result]:
    task = Task(net)
    runs = interleaved({key: lambda build=build: fit(task, data, build) for key, build in PROFILERS.items()}, ROUNDS)
    steps = {key: [step for _, step in values] for key, values in runs.items()}
    added = {
        key: [it[0] - none[0] for it, none in zip(values, runs["none"], strict=True)] for key, values in runs.items()
    }
    yield paired(f"{name}: profiled step / bare Kineto with layer ranges", steps["ours"], steps["bare"], 1.10)
    yield paired(f"{name}: profiled step / bare Kineto, operators only", steps["ours"], steps["operators"], None)
    yield paired(f"{name}: profiled step / plain step", steps["ours"], steps["none"], None)
    yield paired(f"{name}: all time added by 3 steps / PyTorchProfiler's", added["ours"], added["lightning"], 0.25)
    yield paired(f"{name}: the same for bare Kineto, with no analysis", added["bare"], added["lightning"], None)


def unselected_step() -> Result:
    """One fit, in which we and an empty callback take turns from step to step."""
    ours, empty = GPUProfiler(steps=10**9), lightning.Callback()
    times: dict[bool, list[float]] = {True: [], False: []}

    class Alternating(Task):
        last = 0.0

        def on_train_batch_end(self, *_: Any) -> None:
            with_us, self.last, started = ours in self.trainer.callbacks, time.perf_counter(), self.last
            times[with_us].append(self.last - started)
            self.trainer.callbacks = [empty if with_us else ours]

    net = nn.Sequential(*(nn.Linear(192, 192) for _ in range(8)))
    with quiet():
        run = trainer(ours, accelerator="auto", limit_val_batches=0)
        run.fit(Alternating(net), DataLoader([torch.randn(32, 192)] * 10_000, batch_size=None))
    return ratio("unselected step / step with an empty callback", times[True][100:], times[False][100:], 1.01)


def run() -> Iterator[Result]:
    yield unselected_step()
    yield from profiled_steps("MobileNetV2", *mobilenet())
    yield from profiled_steps("LoRA Llama", *lora_llama())
