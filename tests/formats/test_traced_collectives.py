"""Collectives and stragglers in other profilers' files. Factors are those of nccl-tests' PERFORMANCE.md."""

import json
import time
from math import prod
from pathlib import Path

import pytest
import torch

from lightning_gpuprof import load
from tests.formats.test_foreign_traces import event, kernel, summary_of
from tests.formats.test_published_traces import raw
from tests.formats.test_published_traces import summary_of as published
from tests.support.forks import on_two_ranks, stderr_of
from tests.support.training import BATCH, HIDDEN, IN, OUT, mlp


def by_name(summary):
    return {row["name"]: row for row in summary["collectives"]}


@pytest.mark.parametrize(
    ("name", "item_bytes", "ranks"),
    [("a100_resnet50_ddp_noshapes_train.json.gz", 4, 2), ("mi300x_resnet18_ddp_checkpointed_train.json.gz", 2, 8)],
)
def test_published_all_reduces(name, item_bytes, ranks):
    kernels = [it for it in raw(name)["traceEvents"] if it.get("cat") == "kernel"]
    reducing = [it for it in kernels if it["args"].get("Collective name") == "allreduce"]
    size = item_bytes * sum(it["args"]["In msg nelems"] for it in reducing)
    time_s = sum(it["dur"] for it in reducing) / 1e6
    assert by_name(published(name))["all_reduce"] == {
        "name": "all_reduce",
        "count": len(reducing),
        "bytes": size,
        "time_s": pytest.approx(time_s),
        "bus_gb_per_s": pytest.approx(size / time_s * 2 * (ranks - 1) / ranks / 1e9),
    }
    time_s = sum(row["time_s"] for row in published(name)["collectives"])
    assert time_s == pytest.approx(published(name)["phases"]["communication"]["time_s"])


def test_an_older_trace_tells_a_group_only_by_the_shapes_of_a_gather():
    name = "a100_recsys_cuda_graphs_train.json.gz"  # of 16 ranks, which gather in groups of 8
    gathers = [it for it in raw(name)["traceEvents"] if it.get("name") == "c10d::_allgather_base_"]
    size = 4 * sum(prod(it["args"]["Input Dims"][0]) for it in gathers)
    rows = by_name(published(name))
    assert rows["all_gather"]["bytes"] == size
    assert rows["all_gather"]["bus_gb_per_s"] == pytest.approx(size * 7 / 8 / rows["all_gather"]["time_s"] / 1e9)
    assert rows["all_reduce"]["bytes"] and rows["all_reduce"]["bus_gb_per_s"] is None


def test_nsys_tells_no_sizes():
    row = by_name(published("2gpu_video_fsdp_forward_window.sqlite.xz"))["all_to_all"]
    assert row["time_s"] > 0 and row["bytes"] is row["bus_gb_per_s"] is None


def described(name, inputs, outputs, ranks, dtype="Half", at=10):
    """A kernel of 100 us."""
    launch, work = kernel("ncclDevKernel_Generic", at, at + 5, 100)
    work["args"] |= {"Collective name": name, "In msg nelems": inputs, "Out msg nelems": outputs}
    work["args"] |= {"Group size": ranks, "dtype": dtype}
    return [launch, work]


@pytest.mark.parametrize(
    ("torchs_name", "inputs", "outputs", "name", "factor"),
    [
        ("allreduce", 4000, 4000, "all_reduce", 2 * 3 / 4),
        ("_allgather_base", 1000, 4000, "all_gather", 3 / 4),
        ("_reduce_scatter_base", 4000, 1000, "reduce_scatter", 3 / 4),
        ("all_to_allv", 4000, 4000, "all_to_all", 3 / 4),
        ("scatter", 4000, 1000, "scatter", 3 / 4),
        ("broadcast", 4000, 4000, "broadcast", 1),
        ("reduce", 4000, 4000, "reduce", 1),
        ("send", 4000, 4000, "send_recv", 1),
    ],
)
def test_each_kind_in_a_group_of_four(tmp_path, torchs_name, inputs, outputs, name, factor):
    (row,) = summary_of(described(torchs_name, inputs, outputs, 4), tmp_path)["collectives"]
    assert (row["name"], row["bytes"]) == (name, 8000)
    assert row["bus_gb_per_s"] == pytest.approx(factor * 8000 / 100e-6 / 1e9)


@pytest.mark.parametrize("damage", [{"inputs": "many"}, {"inputs": -1}, {"inputs": 10**400}, {"dtype": ["Float"]}])
def test_one_call_of_unknown_size_leaves_bytes_and_bandwidth_unknown(tmp_path, damage):
    sound = {"name": "allreduce", "inputs": 4000, "outputs": 4000, "ranks": 2}
    (row,) = summary_of(described(**sound) + described(**sound | damage, at=200), tmp_path)["collectives"]
    assert (row["count"], row["bytes"], row["bus_gb_per_s"]) == (2, None, None)


def test_a_folder_of_gpu_traces_names_the_rank_with_longer_kernels(tmp_path):
    for rank, compute_us in enumerate((50_000, 80_000, 50_000)):
        events = [
            event("user_annotation", "ProfilerStep#1", 0, 100),
            *kernel("gemm", 10, 20, compute_us),
            *kernel("ncclDevKernel_AllReduce", 30, 20 + compute_us, 82_000 - compute_us),
        ]
        trace = {"traceEvents": events, "distributedInfo": {"rank": rank, "world_size": 3}}
        (tmp_path / f"worker{rank}.json").write_text(json.dumps(trace))
    assert load(tmp_path).to_dict()["job"]["straggler"] == {"rank": 1, "cause": "compute"}


def test_a_folder_of_torchs_own_traces_on_gloo():
    def job(rank):
        model = torch.nn.parallel.DistributedDataParallel(mlp())
        schedule = torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1)
        with torch.profiler.profile(record_shapes=True, schedule=schedule) as profiler:
            for _ in range(5):
                time.sleep(0.1 * rank)
                model(torch.ones(BATCH, IN)).sum().backward()
                profiler.step()
        profiler.export_chrome_trace(f"traces/worker{rank}.json")

    Path("traces").mkdir()
    assert on_two_ranks(job) == [0, 0], stderr_of(0)
    summary = load("traces").to_dict()
    size = 3 * 4 * ((IN + 1) * HIDDEN + (HIDDEN + 1) * OUT)
    (row,) = summary["collectives"]
    assert (row["name"], row["count"], row["bytes"]) == ("all_reduce", 3, size)
    assert row["bus_gb_per_s"] == pytest.approx(size / row["time_s"] / 1e9)
    assert summary["job"]["straggler"] == {"rank": 1, "cause": "host"}
