"""What ten times as much of something costs: CPU time and memory that one profiled step and its reports add.

Each size has a process of its own, in each of several rounds.
"""

import functools
import gc
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

from benchmarks.measure import Result, interleaved, json_from, megabytes, paired, quiet
from lightning_gpuprof import profile

Case = tuple[nn.Module, Callable[[], None]]  # a model, and its step
X = torch.ones(4, 8)
ROUNDS = 11


def operators(count: int) -> Case:
    cell = nn.GRUCell(8, 8)

    def step() -> None:
        state = X
        for _ in range(count):
            state = cell(X, state)
        state.sum().backward()

    return cell, step


def grad_calls(count: int) -> Case:
    model = nn.Linear(8, 8)

    def step() -> None:
        x = X.clone().requires_grad_()
        for _ in range(count):
            x = x + 0.01 * torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)[0]
        x.sum().backward()

    return model, step


def nesting(count: int) -> Case:
    model = nn.Sequential()
    for _ in range(count):
        model = nn.Sequential(nn.Linear(8, 8), model)
    return model, lambda: model(X).sum().backward()


def layers(count: int) -> Case:
    model = nn.Sequential(*(nn.Sequential(*(nn.Linear(8, 8) for _ in range(9))) for _ in range(count // 10)))
    return model, lambda: model(X).sum().backward()


CASES = {
    "operators": (operators, 100),
    "grad calls": (grad_calls, 50),
    "nesting": (nesting, 100),
    "layers": (layers, 500),
}


def _status_bytes(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return int(next(line for line in lines if line.startswith(key)).split()[1]) * 1024


def added_by_profiling(case: Case) -> tuple[float, int]:
    model, step = case
    start = time.process_time()
    step()
    plain_s = time.process_time() - start
    gc.collect()  # or the profiled step pays for the full collection that building the model has made due
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak of resident memory
    resident, start = _status_bytes("VmRSS"), time.process_time()
    with tempfile.TemporaryDirectory() as folder, quiet(), profile(model, 0, dirpath=folder) as prof, prof.step():
        step()
    return time.process_time() - start - plain_s, _status_bytes("VmHWM") - resident


def run() -> Iterator[Result]:
    for name, (_, count) in CASES.items():
        sizes = {"few": count, "many": 10 * count}
        variants = {key: functools.partial(json_from, __name__, name, size) for key, size in sizes.items()}
        usage = interleaved(variants, ROUNDS, warm_up=0)
        (few_s, few_bytes), (many_s, many_bytes) = (zip(*usage[key], strict=True) for key in sizes)
        yield paired(f"{name}, {10 * count:,} / {count:,}: time", many_s, few_s, 12)
        yield megabytes(f"{name}, {10 * count:,} / {count:,}: memory", many_bytes, few_bytes, 12)


if __name__ == "__main__":
    sys.setrecursionlimit(20_000)
    torch.set_num_threads(1)
    build = CASES[sys.argv[1]][0]
    added_by_profiling(layers(10))  # so that imports and templates are paid for
    print(json.dumps(added_by_profiling(build(int(sys.argv[2])))))
