"""What following the whole run costs outside the selected steps: CPU time for each step, memory and disk.

``python -m benchmarks.watching --quick run lightning`` measures some of the jobs, with less certainty.

The variants of a job train side by side, each in a process of its own, and take turns of a few steps on one core. So
a machine whose speed drifts slows them alike. A process can be a little slower than its twin for its whole life, so
each round starts new ones, and the uncertainty comes from the differences between the rounds.

A step's cost is several times that of the same Python in a tight loop, as code that runs once a step finds the
processor's caches cold. A GPU adds an event and a copy of the loss. A model that is called twice in a pass also pays
a hook for each layer of the first call.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import lightning
import psutil
import torch
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate
from transformers import Trainer, TrainerCallback, TrainingArguments

from benchmarks.measure import Result, interleaved, quiet
from lightning_gpuprof import GPUProfiler, TransformersProfiler, profile
from tests.support.training import trainer
from tests.support.watching import watched

BATCH, LENGTH, WIDTH, VOCABULARY = 4, 16, 64, 128
NEVER = 10**7  # a step that no job reaches. A window would attach CUPTI, whose cost is not that of watching.
STEPS_IN_A_TURN, WARM_UP_TURNS, TURNS = 5, 5, 30
ROUNDS, QUICK_ROUNDS = 7, 4
SETTLED = 100  # by this step the window has passed, and all is imported
SLOW_IMPORTS = [
    "scipy.stats",
    "torch._inductor.compile_fx",
    "tests.support.training",
    "tests.support.watching",
    "transformers.trainer",
]

Batch = dict[str, torch.Tensor]
Tick = Callable[[], None]  # called before each batch is made
Variant = Callable[[Tick, str], None]  # trains until a tick ends it, and may save in the folder

processes = multiprocessing.get_context("forkserver")  # plain forks cannot use CUDA once their parent has


def device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


class LanguageModel(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
            for _ in range(depth)
        )

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, labels: torch.Tensor) -> Batch:
        hidden = self.embedding(input_ids) * attention_mask[..., None]
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return {"loss": nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())}


class Texts(Dataset):
    def __init__(self) -> None:
        ids = torch.randint(VOCABULARY, (64, LENGTH))
        masks = (torch.arange(LENGTH) < torch.randint(LENGTH // 2, LENGTH, (64, 1))).long()
        self.rows = [{"input_ids": x, "attention_mask": mask, "labels": x} for x, mask in zip(ids, masks, strict=True)]

    def __len__(self) -> int:
        return BATCH * 10**4

    def __getitem__(self, index: int) -> Batch:
        return self.rows[index % len(self.rows)]


def collating(tick: Tick) -> Callable[[list[Batch]], Batch]:
    def collate(rows: list[Batch]) -> Batch:
        tick()
        return default_collate(rows)

    return collate


def loader(tick: Tick) -> Iterable[Batch]:
    return DataLoader(Texts(), BATCH, collate_fn=collating(tick))


def generator(tick: Tick) -> Iterable[Batch]:
    texts, collate = Texts(), collating(tick)
    return (collate([texts[first + row] for row in range(BATCH)]) for first in itertools.count(0, BATCH))


def plain_loop(tick: Tick, folder: str, *, adapter: str, source: Callable = loader, compiled: bool = False) -> None:
    with contextlib.ExitStack() as stack:
        if adapter == "run":
            stack.enter_context(watched(steps=NEVER, dirpath=folder))
        model, place = LanguageModel(depth=4).to(device()), device()
        model = torch.compile(model, backend="eager") if compiled else model
        optimizer = torch.optim.AdamW(model.parameters())

        def train_on(batch: Batch) -> None:
            model(**{name: value.to(place) for name, value in batch.items()})["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()

        if adapter == "profile":
            profiler = stack.enter_context(profile(model, steps=NEVER, dirpath=folder))
            for batch in source(tick):
                with profiler.step():
                    train_on(batch)
        else:
            for batch in source(tick):
                train_on(batch)


class Task(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = LanguageModel(depth=3)

    def training_step(self, batch: Batch, batch_idx: int) -> torch.Tensor:
        return self.model(**batch)["loss"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def lightning_fit(tick: Tick, folder: str, *, callback: str) -> None:
    callbacks = {"none": [], "empty": [lightning.Callback()], "ours": [GPUProfiler(steps=NEVER, dirpath=folder)]}
    trainer(*callbacks[callback], accelerator=device(), max_epochs=-1).fit(Task(), loader(tick))


def transformers_train(tick: Tick, folder: str, *, callback: str) -> None:
    callbacks = {"none": [], "empty": [TrainerCallback()], "ours": [TransformersProfiler(steps=NEVER, dirpath=folder)]}
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH,
        max_steps=2 * NEVER,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to=[],
        save_strategy="no",
    )
    Trainer(LanguageModel(depth=2), arguments, collating(tick), Texts(), callbacks=callbacks[callback]).train()


def with_and_without(adapter: str, **options: Any) -> dict[str, Variant]:
    choices = {"ours": adapter, "unwatched": "none"}
    return {name: functools.partial(plain_loop, adapter=choice, **options) for name, choice in choices.items()}


def with_each_callback(train: Callable[..., None]) -> dict[str, Variant]:
    choices = {"ours": "ours", "no callback": "none", "an empty callback": "empty"}
    return {name: functools.partial(train, callback=choice) for name, choice in choices.items()}


JOBS: dict[str, tuple[str, dict[str, Variant]]] = {
    "control": ("the method's error: an unwatched step", with_and_without("none")),
    "lightning": ("Lightning: watched step", with_each_callback(lightning_fit)),
    "transformers": ("Hugging Face Trainer: watched step", with_each_callback(transformers_train)),
    "profile": ("profile(): watched step", with_and_without("profile")),
    "run": ("run: watched step", with_and_without("run")),
    "no-loader": ("run, with no DataLoader: watched step", with_and_without("run", source=generator)),
    "compiled": ("run, with a compiled model: watched step", with_and_without("run", compiled=True)),
}


def train_in_turns(variant: Variant, folder: str, referee: Connection) -> None:
    """Answers True with the mean CPU time of the next few steps, and False by exiting."""
    steps, started = itertools.count(), 0.0

    def tick() -> None:
        nonlocal started
        if (step := next(steps)) % STEPS_IN_A_TURN == 0:
            if step:
                referee.send((time.process_time() - started) / STEPS_IN_A_TURN)
            if not referee.recv():
                sys.exit()
            gc.freeze()  # one pass over all that torch imports would outweigh a whole round
            started = time.process_time()

    torch.manual_seed(0)
    torch.set_num_threads(1)  # idle threads spin, and that would count
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with quiet():
        variant(tick, folder)


@contextlib.contextmanager
def started(variant: Variant) -> Iterator[Callable[[], float]]:
    """Gives a function that lets the variant take one turn."""

    def take_turn() -> float:
        ours.send(True)
        return ours.recv()

    ours, theirs = processes.Pipe()
    with tempfile.TemporaryDirectory() as folder, ours:
        process = processes.Process(target=train_in_turns, args=(variant, folder, theirs))
        with theirs:
            process.start()
        try:
            yield take_turn
        finally:
            with contextlib.suppress(OSError):  # it may have failed
                ours.send(False)
            process.join()


def one_round(variants: dict[str, Variant]) -> dict[str, float]:
    """Means, since a median would hide what is done only now and then."""
    with contextlib.ExitStack() as stack:
        turns = {name: stack.enter_context(started(variant)) for name, variant in variants.items()}
        return {name: fmean(times) for name, times in interleaved(turns, TURNS, WARM_UP_TURNS).items()}


def step_costs(job: str, rounds: int) -> Iterator[Result]:
    title, variants = JOBS[job]
    means = [one_round(variants) for _ in range(rounds)]
    for other in [name for name in variants if name != "ours"]:
        step_s = fmean(mean[other] for mean in means)
        added = [mean["ours"] - mean[other] for mean in means]
        margin = stats.t.ppf(0.975, rounds - 1) * stdev(added) / rounds**0.5
        detail = f"{fmean(added) * 1e6:+.0f} us (+-{margin * 1e6:.0f} at 95%) on a step of {step_s * 1e3:.2f} ms"
        yield Result(f"{title} / {other}", 1 + fmean(added) / step_s, None if job == "control" else 1.01, detail)


def growth(steps: int, **options: Any) -> tuple[int, int]:
    """The bytes by which a tiny job's resident memory grows under `run`, and those of all that it saves."""
    torch.set_num_threads(1)
    sizes, process = [], psutil.Process()
    with tempfile.TemporaryDirectory() as folder:
        with quiet(), watched(dirpath=folder, **options):
            model, place = nn.Linear(8, 8).to(device()), device()
            optimizer = torch.optim.SGD(model.parameters())
            for step, batch in enumerate(DataLoader([torch.ones(BATCH, 8)] * steps, batch_size=None)):
                model(batch.to(place)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                if step >= SETTLED and step % 100 == 0:
                    sizes.append(process.memory_info().rss)
        return max(sizes) - sizes[0], sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def long_runs() -> Iterator[Result]:
    with ProcessPoolExecutor(1, processes) as pool:
        memory, disk = pool.submit(growth, 100_000).result()
    yield Result("100,000 steps: growth of resident memory, MB", memory / 1e6, 5, f"from step {SETTLED} on")
    yield Result("100,000 steps: on disk, MB", disk / 1e6, 2, "with the default window and the HTML report")
    with ProcessPoolExecutor(1, processes) as pool:
        memory, _ = pool.submit(functools.partial(growth, 20_000, every=100)).result()
    yield Result("20,000 steps with 200 windows: growth of resident memory, MB", memory / 1e6, 20, "the same")


def run(names: Iterable[str] = (*JOBS, "long"), rounds: int = ROUNDS) -> Iterator[Result]:
    processes.set_forkserver_preload(SLOW_IMPORTS)
    for name in names:
        yield from long_runs() if name == "long" else step_costs(name, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="JOB", help=f"any of {', '.join(JOBS)} and long")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="the uncertainty falls with their square root")
    parser.add_argument("--quick", dest="rounds", action="store_const", const=QUICK_ROUNDS, help="fewer rounds")
    given = parser.parse_args()
    if unknown := set(given.names) - {*JOBS, "long"}:
        parser.error(f"no such job: {', '.join(unknown)}")
    for result in run(given.names or (*JOBS, "long"), given.rounds):
        print(result, flush=True)
