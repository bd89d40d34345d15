"""Whether CUPTI's teardown is safe on a real GPU. It must pass before `torch_internals/kineto.py` lists a case.

Each process trains three times with TEARDOWN_CUPTI=1, loader workers and pinned memory. Half of the processes have a
thread of their own that calls CUDA, and half go on to replay a CUDA graph under torch's profiler.
"""

import os
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.measure import NEEDS_A_REAL_GPU, has_real_gpu, quiet
from lightning_gpuprof import GPUProfiler
from lightning_gpuprof.capture import attached_cupti
from tests.support.training import Task, finding_ids, trainer

RUNS, LIMIT_S = 50, 120
# Each process tears down once for each of these. The second window ends with its run.
FITS = ({"steps": "10-12"}, {"steps": "37-39"}, {"steps": "2-3", "every": 16})


def fit(**selection: object) -> None:
    """With loader workers, whose batches another thread pins while CUPTI goes."""
    task = Task(nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Linear(62, 64)))
    data = DataLoader(torch.randn(40 * 8, 3, 64, 64), batch_size=8, num_workers=2, pin_memory=True)
    with tempfile.TemporaryDirectory() as folder:
        profiler = GPUProfiler(dirpath=folder, timer="kernels", **selection)
        trainer(profiler, accelerator="cuda", limit_val_batches=0).fit(task, data)
    summary = profiler.result.to_dict()
    assert not finding_ids(summary) & {"kernels-missing", "steps-without-kernels", "no-kernels", "partial"}
    assert not attached_cupti.is_attached()
    assert all(parameter.isfinite().all() for parameter in task.parameters())


def copy_until(stop: threading.Event) -> None:
    """As a prefetcher does."""
    batch = torch.ones(1024).pin_memory()
    with torch.cuda.stream(torch.cuda.Stream()):
        while not stop.wait(0.001):
            batch.cuda(non_blocking=True)


def replay_a_graph() -> None:
    values, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        values += 1
    os.environ["TEARDOWN_CUPTI"] = "0"  # torch's profiler would not wait for its teardown before the exit
    with torch.profiler.profile():  # attaches CUPTI once more
        graph.replay()
    graph.replay()
    assert values.tolist() == [2] * 8


def job(number: int) -> None:
    """Every other job has a thread of its own that calls CUDA. Half of each kind go on to use a CUDA graph."""
    stop = threading.Event()
    prefetcher = threading.Thread(target=copy_until, args=[stop], daemon=True)
    if number % 2:
        prefetcher.start()
    for selection in FITS:
        fit(**selection)
    stop.set()
    if number % 2:
        prefetcher.join()
    if number % 4 >= 2:
        replay_a_graph()


def outcome(number: int) -> str:
    command = [sys.executable, "-X", "faulthandler", "-m", __name__, str(number)]
    environment = os.environ | {"TEARDOWN_CUPTI": "1", "OMP_NUM_THREADS": "1"}
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=LIMIT_S)
    except subprocess.TimeoutExpired:
        return f"job {number} hung"
    return f"job {number} exited with {done.returncode}: {done.stderr[-1500:]}" if done.returncode else "passed"


def run() -> Iterator[str]:
    if not has_real_gpu():
        yield NEEDS_A_REAL_GPU
        return
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) * 3 // 4)) as pool:
        outcomes = Counter(pool.map(outcome, range(RUNS)))
    yield f"{outcomes.pop('passed', 0)} of {RUNS} processes passed, each with {len(FITS)} teardowns."
    yield from outcomes


if __name__ == "__main__":
    with quiet():
        job(int(sys.argv[1]))
