"""Ranges, collectives and ranks that outlast a recorded step."""

import json
import os
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional_collectives
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_gpuprof import GPUProfiler, load, profile
from lightning_gpuprof.errors import ProfilerWarning
from lightning_gpuprof.torch_internals import kineto
from tests.support.forks import exit_codes, on_two_ranks, stderr_of
from tests.support.training import BATCH, IN, Task, finding_ids, flops, mlp, trainer

X = torch.ones(BATCH, IN)
MATMUL = 2 * BATCH * IN * IN
DEPTHS = (1, 4, 12)  # whether a stray write kills the process depends on the heap


def stack_of(layers):
    return nn.Sequential(*(nn.Linear(IN, IN) for _ in range(layers)))


class Stream(IterableDataset):
    def __iter__(self):
        for _ in range(32):
            with torch.profiler.record_function("load"):
                yield X


@pytest.mark.parametrize("layers", DEPTHS)
def test_a_range_around_a_datasets_yield(layers):
    def fit():
        trainer(GPUProfiler("3-30", dirpath="out")).fit(Task(stack_of(layers)), DataLoader(Stream(), batch_size=None))

    assert exit_codes(fit) == [0], stderr_of(0)
    summary = load("out").to_dict()
    assert (summary["steps"], flops(summary)[0]) == (list(range(3, 31)), 28 * layers * MATMUL)


def test_a_range_that_we_cannot_end_stops_the_recording():
    model, theirs = mlp(), torch._C._profiler._RecordFunctionFast("theirs")
    with pytest.warns(ProfilerWarning, match="'theirs' was still open"), profile(model, "0-2") as prof:
        for step in range(3):
            with prof.step():
                model(X).sum().backward()
                if step == 0:
                    theirs.__enter__()
                else:
                    assert not torch.autograd._profiler_enabled()
                    theirs = None
    assert prof.result.to_dict()["steps"] == [0]


@pytest.mark.parametrize("layers", DEPTHS)
def test_a_collective_that_is_waited_for_in_the_next_step(layers):
    def train(rank):
        model, pending = stack_of(layers), None
        with profile(model, "2-21", dirpath="out") as prof:
            for _ in range(24):
                with prof.step():
                    loss = model(X).sum()
                    loss.backward()
                    if pending is not None:
                        pending.wait()
                    time.sleep(0.03 * rank)
                    pending = dist.all_reduce(loss.detach().clone(), async_op=True)
        pending.wait()
        dist.barrier()

    assert on_two_ranks(train) == [0, 0], stderr_of(0)
    assert load("out").to_dict()["job"]["flops"] == 2 * 20 * (3 * layers - 1) * MATMUL


def gather_with_a_list(values):
    return dist.all_gather([torch.empty_like(values) for _ in range(2)], values, async_op=True).wait


def gather_functionally(values):
    return functional_collectives.all_gather_tensor(values, 0, dist.group.WORLD).wait


@pytest.mark.parametrize("launch", [gather_with_a_list, gather_functionally])
def test_gloos_threads_write_nothing_into_a_session(launch):
    """They copy the gathered values with torch's operators, and may do so while the session stops."""

    def train(rank):
        model = mlp()
        with profile(model, 0, dirpath="out", keep_trace=True) as prof, prof.step():
            model(X).sum().backward()
            launch(torch.ones(8))()
        dist.barrier()

    assert on_two_ranks(train) == [0, 0], stderr_of(0)
    (trace,) = Path("out").rglob("rank0-*.trace.json")
    events = [event for event in json.loads(trace.read_text())["traceEvents"] if event.get("cat") == "cpu_op"]
    assert len({event["tid"] for event in events}) == 1
    assert not any(event["name"].startswith("gloo:") for event in events)
    assert any("gather" in event["name"] for event in events)


def test_collectives_can_still_be_looked_up_and_overridden():
    """A selective checkpoint's policy holds operators in a set, and fault-tolerant groups subclass torch's."""

    class Group(dist.ProcessGroup):
        def allreduce(self, tensors, options):
            return super().allreduce(tensors, options)

    def train():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        group, cpu = Group(0, 1), torch.device("cpu")
        group._register_backend(cpu, dist.ProcessGroup.BackendType.GLOO, dist.group.WORLD._get_backend(cpu))
        operators = [torch.ops._c10d_functional.all_reduce, torch.ops._c10d_functional.all_reduce.default]
        known = set(operators)
        with profile(mlp(), 0) as prof, prof.step():
            assert all(operator in known for operator in operators)
            assert group.allreduce([torch.ones(2)], dist.AllreduceOptions()).wait()

    assert exit_codes(train) == [0], stderr_of(0)


@pytest.mark.parametrize("waits_in", ["all_reduce", "DDP"])
def test_the_wait_for_a_late_rank_is_communication(waits_in):
    late_s = 0.5

    def train(rank):
        model = nn.parallel.DistributedDataParallel(mlp()) if waits_in == "DDP" else mlp()
        with profile(model, 2, dirpath="out") as prof:
            for step in range(3):
                with prof.step():
                    loss = model(X).sum()
                    time.sleep(2 * late_s if (rank, step) == (1, 2) else 0)
                    loss.backward()
                    if waits_in == "all_reduce":
                        dist.all_reduce(loss.detach())
        dist.barrier()

    assert on_two_ranks(train) == [0, 0], stderr_of(0)
    early, late = (load("out", rank=rank).to_dict() for rank in (0, 1))
    assert late["phases"]["communication"]["time_s"] < late_s < early["phases"]["communication"]["time_s"]
    assert early["exposed_communication_s"] == early["phases"]["communication"]["time_s"]


@pytest.mark.parametrize("slow", ["start", "stop"])
def test_our_pause_on_one_rank_is_not_the_others_communication(slow):
    pause_s = 2

    def train(rank):
        if rank == 1:
            original = getattr(kineto.KinetoSession, slow)
            setattr(kineto.KinetoSession, slow, lambda session: (time.sleep(pause_s), original(session)))
        model = nn.parallel.DistributedDataParallel(mlp())
        with profile(model, "2-3", dirpath="out") as prof:
            for _ in range(4):
                with prof.step():
                    model(X).sum().backward()
        dist.barrier()

    assert on_two_ranks(train) == [0, 0], stderr_of(0)
    assert 0 < load("out", rank=0).to_dict()["phases"]["communication"]["time_s"] < pause_s / 2


def test_ranks_that_select_different_steps_do_not_hang():
    def train(rank):
        model = nn.parallel.DistributedDataParallel(mlp())
        with profile(model, 1 + 2 * rank, dirpath="out") as prof:
            for _ in range(5):
                with prof.step():
                    model(X).sum().backward()
        dist.barrier()

    assert on_two_ranks(train) == [0, 0], stderr_of(0)
    assert [load("out", rank=rank).to_dict()["steps"] for rank in (0, 1)] == [[1], [3]]


def test_when_rank_0_dies_the_others_say_so_in_one_line():
    def train(rank):
        model = nn.parallel.DistributedDataParallel(mlp())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with pytest.raises(RuntimeError), profile(model, "1-5", dirpath="out") as prof:
                for step in range(6):
                    with prof.step():
                        if (rank, step) == (0, 3):
                            os._exit(9)
                        model(X).sum().backward()
        Path("warned").write_text("\n".join(str(each.message) for each in caught if each.category is ProfilerWarning))

    assert on_two_ranks(train) == [9, 0], stderr_of(1)
    (line,) = Path("warned").read_text().splitlines()
    assert "rank 0 may have died" in line
    assert stderr_of(1) == ""
    assert load("out", rank=1).to_dict()["steps"] == [1, 2]


class Recorded(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch.autograd._profiler_enabled()


def test_a_worker_that_is_forked_in_a_recorded_step_records_nothing():
    model = mlp()
    with profile(model, 0) as prof, prof.step():
        (is_recording,) = DataLoader(Recorded(), batch_size=None, num_workers=1, multiprocessing_context="fork")
        assert torch.autograd._profiler_enabled()
    assert not is_recording


def test_layers_on_a_thread_of_the_users_are_not_a_complete_zero():
    from concurrent.futures import ThreadPoolExecutor

    model = mlp()
    with ThreadPoolExecutor(1) as pool, profile(model, 0) as prof, prof.step():
        pool.submit(model, X).result().sum().backward()
    summary = prof.result.to_dict()
    assert (summary["phases"]["forward"]["flops"], summary["phases"]["forward"]["complete"]) == (None, False)
    assert "threads" in finding_ids(summary)
