"""Two real processes on gloo and loopback."""

import contextlib
import csv
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from lightning.fabric.plugins.environments import LightningEnvironment

from lightning_gpuprof import load
from tests.support import rank_jobs
from tests.support.forks import exit_codes, stderr_of
from tests.support.reference import python_path
from tests.support.training import MLP_BACKWARD, MLP_FORWARD, finding_ids, flops, rows

RANK_FLOPS = 3 * (MLP_FORWARD + MLP_BACKWARD)


def launch(job, torchrun=False):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"] if torchrun else []
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"] if torchrun else []
    environment = {key: value for key, value in os.environ.items() if key not in ("MASTER_PORT", "LOCAL_RANK")}
    environment |= {"PYTHONPATH": python_path(), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *launcher, "-m", "tests.support.rank_jobs", job]
    # The limit is only there to turn a hang into a failure.
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)


def launch_in_forks(job):
    """As a cluster's launcher would, without the half minute that two processes take to import Lightning."""
    port = str(LightningEnvironment().main_port)
    both_done = multiprocessing.get_context("fork").Barrier(2)

    def rank_main(rank):
        os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo")
        warnings.resetwarnings()
        warnings.showwarning = lambda message, *_: os.write(2, f"{message}\n".encode())
        with open("stdout", "a") as stdout, contextlib.redirect_stdout(stdout):
            rank_jobs.main(job)
        both_done.wait(60)  # a fork ends at once, and rank 0 would take the store with it

    codes = exit_codes(lambda: rank_main(0), lambda: rank_main(1))
    return subprocess.CompletedProcess(
        job, any(codes) or None in codes, Path("stdout").read_text(), stderr_of(0) + stderr_of(1)
    )


def finished(job, torchrun=False):
    tests_the_launcher = torchrun or job in ("ddp", "ddp_spawn")
    run = launch(job, torchrun) if tests_the_launcher else launch_in_forks(job)
    assert run.returncode == 0, run.stderr
    return run


def read(name):
    return json.loads(Path(name).read_text())


def logged(key):
    with open("logs/lightning_logs/version_0/metrics.csv") as file:
        return [float(row[key]) for row in csv.DictReader(file) if row.get(key)]


@pytest.mark.parametrize("job", ["ddp", "ddp_spawn", "fully_shard", "tensor_parallel", "only_rank_0"])
def test_exact_job_flops_and_equal_weights(job):
    if job == "fully_shard" and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot run fully_shard on a CPU")
    run = finished(job)
    summary = read("result0.json")
    ranks = [0] if job == "only_rank_0" else [0, 1]
    shards = 2 if job == "tensor_parallel" else 1

    assert flops(summary) == (3 * MLP_FORWARD // shards, 3 * MLP_BACKWARD // shards, 0)
    assert (summary["job"]["world_size"], summary["job"]["ranks"]) == (2, ranks)
    assert [summary["job"]["flops"]] == logged("gpuprof/job_flops") == [len(ranks) * RANK_FLOPS // shards]
    assert logged("gpuprof/job_flops_per_s") == [pytest.approx(summary["job"]["flops_per_s"])]
    assert {name: row["type"] for name, row in rows(summary).items() if row["type"]} == {
        "": "Reporting",
        "net": "Sequential",
        "net.0": "Linear",
        "net.1": "ReLU",
        "net.2": "Linear",
    }
    assert rows(summary)["net.0"]["backward"]["flops"] == rows(summary)["net.0"]["forward"]["flops"] > 0
    assert summary["phases"]["communication"]["time_s"] > 0
    assert summary["uncounted"] == []
    own_rates = [load("logs/lightning_logs/version_0/gpuprof", rank=rank).to_dict()["samples_per_s"] for rank in ranks]
    assert summary["job"]["samples_per_s"] == (pytest.approx(sum(own_rates) / shards) if len(ranks) == 2 else None)
    assert ("shared-batches" in finding_ids(summary)) == (job == "tensor_parallel")
    assert load("logs/lightning_logs/version_0/gpuprof").to_dict()["job"] == summary["job"]
    assert run.stdout.count("Saved in") == 1
    assert "lightning-gpuprof:" not in run.stderr
    for rank in (0, 1):
        assert read(f"profiled{rank}.json") == read(f"plain{rank}.json")


@pytest.mark.parametrize(
    ("job", "rank"), [("only_rank_1", 1), ("no_callback_on_1", 0), ("no_callback_on_0", 1), ("faulty_rank", 0)]
)
def test_no_hang_whichever_rank_is_missing(job, rank):
    run = finished(job, torchrun=job == "no_callback_on_1")
    summary = load(".").to_dict() if job == "no_callback_on_0" else load("logs").to_dict()
    assert (summary["job"]["ranks"], summary["job"]["flops"]) == ([rank], RANK_FLOPS)
    assert "ranks-missing" in finding_ids(summary)
    assert run.stderr.count("lightning-gpuprof:") == (job == "faulty_rank")


def test_a_rank_that_raises_ends_the_job():
    run = launch("raises")
    assert run.returncode != 0
    assert "rank 1 fails" in run.stderr
    summary = load("logs", rank=1).to_dict()
    assert (summary["steps"], summary["partial"]) == ([2], True)


def test_waiting_for_a_late_rank_is_communication():
    run = finished("straggler")
    summary = read("result0.json")
    assert summary["steps"] == load("logs", rank=1).to_dict()["steps"] == [2, 3, 4]
    assert summary["job"]["slowest_rank"] == 1
    assert "rank 1" in run.stdout
    waited = summary["phases"]["communication"]["time_s"]
    assert waited > 1
    assert sum(row[phase]["time_s"] for row in summary["layers"] for phase in ("forward", "backward")) < waited / 4


def test_nodes_without_a_shared_disk_merge_and_the_metric_reduces(tmp_path):
    finished("plain_loop", torchrun=True)
    summary = read("result0.json")
    assert summary["job"]["flops"] == 2 * RANK_FLOPS
    for node in ("node0", "node1"):
        shutil.copytree(node, tmp_path / "gathered" / node)
    assert load("gathered").to_dict()["job"] == summary["job"]
    assert read("result1.json")["metric"] == {"flops": 1e15 + 1e7, "time_s": 4.0, "flops_per_s": (1e15 + 1e7) / 4}
