"""What a trial costs beyond its script, and whether the verdicts of ``tune`` hold against a stopwatch.

A trial of 100 steps of about 5 ms is compared with the same script by itself, which exits at once after those steps.
Its cost is the share of its wall time beyond that, and moves by about four points from run to run. Much of it is
importing this package. It is net of the 0.1 to 0.5 s that a trial saves by putting off Python's full garbage
collections until training begins.

``tune`` errs low by a few percent on steps this short: it times each one, and counts the start of the workers, which
the stopwatch leaves out. The well-tuned script is a hard case on a shared machine, where its noise is 18% to 46%.
"""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.measure import Result, interleaved, spread
from lightning_gpuprof.schema.trial import Request
from lightning_gpuprof.tuning.trials import Trials
from lightning_gpuprof.tuning.tuner import tune
from tests.support.forked_trials import Quiet

STEPS, ROUNDS, STOPWATCH_ROUNDS, WELL_TUNED_RUNS = 100, 5, 3, 10
# With a number as its argument, a script ends at once after so many steps, and prints how long they took.
_MODEL = """
import os, sys, time, torch
from torch import nn
from torch.utils.data import DataLoader

class Rows(torch.utils.data.Dataset):
    def __init__(self, wait_s=0):
        self.rows, self.wait_s = torch.randn(20_000, 256), wait_s

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if self.wait_s:
            time.sleep(self.wait_s)
        return {"x": self.rows[index]}

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 256))
        self[0].idle = nn.Conv2d(2, 2, 2)  # channels-last changes only this, so its trial measures the noise

    def forward(self, x):
        return {"loss": nn.functional.mse_loss(super().forward(x), x)}

ends = []
def step_ended(*_):
    ends.append(time.perf_counter())
    if sys.argv[1:] == [str(len(ends))]:
        print("\\n", ends[-1] - ends[0], flush=True)
        for worker in torch.multiprocessing.active_children():
            worker.kill()
        os._exit(0)
"""
_LOOP = """
net = Net()
optimizer = torch.optim.AdamW(net.parameters(), fused=True)
for batch in DataLoader(Rows({wait_s}), 32, shuffle=True, num_workers=0):
    net(**batch)["loss"].backward()
    optimizer.step()
    optimizer.zero_grad()
    step_ended()
"""
_LIGHTNING = """
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)

    on_train_batch_end = step_ended

lightning.Trainer().fit(Task(), DataLoader(Rows({wait_s}), 32, shuffle=True, num_workers=0))
"""
_TRANSFORMERS = """
class Ending(transformers.TrainerCallback):
    on_step_end = lambda *_, **__: step_ended()

arguments = transformers.TrainingArguments("out", per_device_train_batch_size=32, dataloader_num_workers=0)
transformers.Trainer(Net(), arguments, train_dataset=Rows({wait_s}), callbacks=[Ending()]).train()
"""
LOOPS = {
    "a plain loop": ("", _LOOP),
    "Lightning": ("import lightning", _LIGHTNING),
    "the Hugging Face Trainer": ("import transformers", _TRANSFORMERS),
}


def written(folder: str, loop: str, wait_s: float = 0) -> Path:
    imports, training = LOOPS[loop]
    path = Path(folder, "train.py")
    path.write_text(imports + _MODEL + training.format(wait_s=wait_s))
    return path


def by_itself(script: Path, steps: int) -> tuple[float, float]:
    """The time of the whole process, and of its steps after the first."""
    began = time.perf_counter()
    command = [sys.executable, script, str(steps)]
    output = subprocess.run(command, cwd=script.parent, check=True, capture_output=True, text=True).stdout
    return time.perf_counter() - began, float(output.split()[-1])


def trial_s(script: Path, request: Request) -> float:
    began = time.perf_counter()
    with Trials([sys.executable, str(script)], Quiet()) as trials:
        trials.require(trials.run("", request))
    return time.perf_counter() - began


def overhead(script: Path, loop: str) -> Iterator[Result]:
    requests = {"a change": Request(steps=STEPS), "the profile": Request(steps=STEPS, records=True, proposes=True)}
    if LOOPS[loop][0]:
        requests["a method"] = Request(steps=STEPS, records=True, method="full")
    variants = {name: partial(trial_s, script, request) for name, request in requests.items()}
    times = interleaved(variants | {"bare": lambda: by_itself(script, STEPS)[0]}, ROUNDS)
    for name in requests:
        shares = [1 - bare / ours for ours, bare in zip(times[name], times["bare"], strict=True)]
        detail = f"{spread(times[name], 1, 's')} against {spread(times['bare'], 1, 's')}"
        yield Result(
            f"share of a trial beyond the script's start and steps: {name}, {loop}", median(shares), 0.1, detail
        )


def tuned(script: Path, *only: str):
    with Trials([sys.executable, str(script)], Quiet()) as trials:
        return tune(trials, None, only)


def speedups(script: Path) -> tuple[float, float]:
    """The one that ``tune`` gives, and a stopwatch's on the script edited as it says."""
    tuning = tuned(script)
    [change] = [change for change in tuning.trials if change.verdict == "kept"]
    name, value = re.search(r"`(\w+)=(\d+)`", change.edit).groups()
    lines = script.read_text().splitlines()
    number = int(change.source.rpartition(":")[2]) - 1
    lines[number] = lines[number].replace(f"{name}=0", f"{name}={value}")
    edited = script.with_name("edited.py")
    edited.write_text("\n".join(lines))
    before_s, after_s = (by_itself(each, 3 * STEPS)[1] for each in (script, edited))
    return tuning.speedup, before_s / after_s


def against_a_stopwatch(script: Path, loop: str) -> Result:
    rounds = [speedups(script) for _ in range(STOPWATCH_ROUNDS)]
    error = median(abs(ours / true - 1) for ours, true in rounds)
    detail = "; ".join(f"{ours:.2f} times against {true:.2f}" for ours, true in rounds)
    return Result(f"error of the speed-up, by a stopwatch: {loop}", error, 0.15, detail)


def kept_of_a_well_tuned(script: Path) -> Result:
    """Its profile gives a reason for nothing, so two changes are forced."""
    runs = [tuned(script, "workers", "channels-last") for _ in range(WELL_TUNED_RUNS)]
    tried = [change for tuning in runs for change in tuning.trials]
    detail = f"{len(tried)} tried; the noise was {spread([tuning.noise for tuning in runs], 100, '%')}"
    kept = sum(change.verdict == "kept" for change in tried)
    return Result(f"changes kept in {WELL_TUNED_RUNS} runs on a well-tuned script", kept, 0, detail)


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        for loop in LOOPS:
            yield from overhead(written(folder, loop), loop)
        for loop in LOOPS:
            yield against_a_stopwatch(written(folder, loop, wait_s=0.001), loop)
        yield kept_of_a_well_tuned(written(folder, "a plain loop"))
