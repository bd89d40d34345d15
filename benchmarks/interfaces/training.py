"""What three profiled steps add to a fine-tuning job in each kind of loop, over what torch's own profiler adds."""

import contextlib
import gc
import operator
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial

import lightning
import torch
import transformers as tf
from lightning.pytorch.profilers import PyTorchProfiler
from torch.utils.data import DataLoader

from benchmarks.measure import Result, interleaved, paired, quiet, show
from lightning_gpuprof import GPUProfiler, TransformersProfiler, profile
from tests.support.training import trainer

STEPS, PROFILED, BATCH, ROUNDS = 6, range(2, 5), 4, 5
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODELS = {
    "2-layer BERT": partial(tf.BertConfig, num_hidden_layers=2),
    "24-layer BERT": partial(tf.BertConfig, num_hidden_layers=24, hidden_size=192),
}
ROWS = [{"input_ids": torch.randint(1000, (128,)), "labels": torch.tensor(0)}] * (STEPS * BATCH)


def torchs_profiler(folder: str) -> torch.profiler.profile:
    """It leaves what Lightning's PyTorchProfiler does: a trace, and a table of operators."""

    def report(profiler: torch.profiler.profile) -> None:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        print(profiler.key_averages().table())

    schedule = torch.profiler.schedule(wait=1, warmup=1, active=len(PROFILED), repeat=1)
    return torch.profiler.profile(schedule=schedule, on_trace_ready=report, record_shapes=True, with_flops=True)


class Classifier(lightning.LightningModule):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: dict) -> torch.Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def with_lightning(model: torch.nn.Module, profiler: str, folder: str) -> None:
    callbacks = [GPUProfiler(steps=PROFILED, dirpath=folder)] if profiler == "ours" else []
    theirs = PyTorchProfiler(folder, record_shapes=True, with_flops=True) if profiler == "theirs" else None
    trainer(*callbacks, accelerator=DEVICE, profiler=theirs).fit(Classifier(model), DataLoader(ROWS, BATCH))


def in_a_plain_loop(model: torch.nn.Module, profiler: str, folder: str) -> None:
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters())
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(profile(model, PROFILED, dirpath=folder)) if profiler == "ours" else None
        theirs = stack.enter_context(torchs_profiler(folder)) if profiler == "theirs" else None
        for batch in DataLoader(ROWS, BATCH):
            with ours.step() if ours else contextlib.nullcontext():
                model(**{name: tensor.to(DEVICE) for name, tensor in batch.items()}).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            if theirs:
                theirs.step()


def with_transformers(model: torch.nn.Module, profiler: str, folder: str) -> None:
    arguments = tf.TrainingArguments(
        folder, per_device_train_batch_size=BATCH, max_steps=STEPS, save_strategy="no", disable_tqdm=True
    )
    with contextlib.ExitStack() as stack:
        callback = TransformersProfiler(steps=PROFILED, dirpath=folder) if profiler == "ours" else tf.TrainerCallback()
        if profiler == "theirs":
            theirs = stack.enter_context(torchs_profiler(folder))
            callback.on_step_end = lambda *_, **__: theirs.step()
        tf.Trainer(model, arguments, train_dataset=ROWS, callbacks=[callback]).train()


LOOPS = {"GPUProfiler": with_lightning, "profile()": in_a_plain_loop, "TransformersProfiler": with_transformers}


def cpu_time_s(loop: Callable[..., None], model: torch.nn.Module, profiler: str) -> float:
    """With the garbage that it leaves."""
    with tempfile.TemporaryDirectory() as folder, quiet():
        gc.collect()
        start = time.process_time()
        loop(model, profiler, folder)
        gc.collect()
        return time.process_time() - start


def run() -> Iterator[Result]:
    torch.set_num_threads(1)
    for size, config in MODELS.items():
        model = tf.BertForSequenceClassification(config(vocab_size=1000))
        for name, loop in LOOPS.items():
            variants = {profiler: partial(cpu_time_s, loop, model, profiler) for profiler in ("none", "ours", "theirs")}
            times = interleaved(variants, ROUNDS)
            ours, theirs = (list(map(operator.sub, times[key], times["none"])) for key in ("ours", "theirs"))
            yield paired(f"{name}, {size}: added time / torch's profiler's", ours, theirs, None)


if __name__ == "__main__":
    show(run())
