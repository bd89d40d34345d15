"""gloo's collectives and stragglers, on two forked ranks."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_gather_tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from lightning_gpuprof import load, profile
from tests.support import stragglers
from tests.support.forks import on_two_ranks, stderr_of
from tests.support.training import BATCH, HIDDEN, IN, OUT, batches, finding_ids, mlp

STEPS = 2
PARAM_BYTES = 4 * ((IN + 1) * HIDDEN + (HIDDEN + 1) * OUT)


def profiled(build, **options):
    """`build` gives each rank its model and its step."""

    def job(rank):
        model, step = build()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
        with profile(model, range(3, 3 + STEPS), dirpath="out", **options) as profiler:
            for _ in batches(12):
                with profiler.step():
                    step()
                    optimizer.step()

    assert on_two_ranks(job) == [0, 0], stderr_of(0)
    return load("out").to_dict()


def traffic(summary):
    """A step's calls and bytes."""
    return {
        row["name"]: (row["count"] / STEPS, row["bytes"] and row["bytes"] / STEPS) for row in summary["collectives"]
    }


def under_ddp(net, hook=None, data=None, **options):
    def build():
        model = nn.parallel.DistributedDataParallel(net, **options)
        if hook is not None:
            model.register_comm_hook(None, hook)
        return model, lambda: model(torch.ones(BATCH, IN) if data is None else data).sum().backward()

    return profiled(build)


def test_ddp_has_its_bytes_but_no_bandwidth_as_its_transfers_overlap_backward():
    summary = under_ddp(nn.Sequential(mlp(), nn.BatchNorm1d(OUT, affine=False)))
    assert traffic(summary) == {"all_reduce": (1, PARAM_BYTES), "broadcast": (1, 2 * 4 * OUT + 8)}
    assert [row["bus_gb_per_s"] for row in summary["collectives"]] == [None, None]
    time_s = sum(row["time_s"] for row in summary["collectives"])
    assert time_s == pytest.approx(summary["phases"]["communication"]["time_s"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"bucket_cap_mb": 1e-6}, (4, PARAM_BYTES)),
        ({"find_unused_parameters": True}, (2, PARAM_BYTES + 4 * 4)),
        ({"hook": fp16_compress_hook}, (1, PARAM_BYTES / 2)),
    ],
    ids=["a bucket for each parameter", "flags of use", "compressed"],
)
def test_what_else_ddp_sends(options, expected):
    assert traffic(under_ddp(mlp(), **options)) == {"all_reduce": expected}


def test_a_small_blocking_call_does_not_lend_its_bandwidth_to_the_gradients():
    net = mlp()
    net.register_forward_pre_hook(lambda *_: dist.all_reduce(torch.ones(1)))
    summary = under_ddp(net)
    assert traffic(summary) == {"all_reduce": (2, PARAM_BYTES + 4)}
    assert summary["collectives"][0]["bus_gb_per_s"] is None
    assert summary["job"]["samples_per_s"] > summary["samples_per_s"]


def test_sparse_gradients_have_no_known_size():
    summary = under_ddp(nn.Embedding(100, 4, sparse=True), data=torch.arange(3))
    assert traffic(summary) == {"all_reduce": (1, None)}


def test_blocking_collectives_have_the_bandwidth_of_their_own_group():
    def build():
        model, part = mlp(), torch.ones(1000, dtype=torch.float64)
        alone, _ = dist.new_subgroups(1)

        def step():
            model(torch.ones(BATCH, IN)).sum().backward()
            dist.all_reduce(part)
            dist.all_gather([part.clone(), part.clone()], part)
            dist.broadcast(part, dist.get_rank(), group=alone)
            dist.reduce(part, 0, async_op=True).wait()
            dist.barrier()

        return model, step

    summary = profiled(build, keep_trace=True)
    sizes = {"all_reduce": 8000, "all_gather": 16000, "broadcast": 8000, "reduce": 8000, "barrier": 0}
    assert traffic(summary) == {name: (1, size) for name, size in sizes.items()}
    tells_blocking = hasattr(dist.AllreduceOptions(), "asyncOp")  # torch 2.6 does not
    factors = {"all_reduce": 1, "all_gather": 1 / 2} if tells_blocking else {}
    for row in summary["collectives"]:
        factor = factors.get(row["name"])
        assert row["bus_gb_per_s"] == (factor and pytest.approx(factor * row["bytes"] / row["time_s"] / 1e9))


@pytest.mark.parametrize(
    "exchange", ["all_reduce in a layer", "all_to_all in a layer", "all_gather in a layer", "send"]
)
def test_ranks_that_exchange_activations_in_their_own_way_have_no_job_rate(exchange):
    def hand_over(_module, _inputs, output):
        if exchange == "send":
            (dist.recv if dist.get_rank() else dist.send)(output.detach(), 1 - dist.get_rank())
        elif exchange == "all_gather in a layer":  # as torch's context parallelism gathers keys and values
            all_gather_tensor(output.detach(), 0, dist.group.WORLD).sum()
        elif exchange == "all_to_all in a layer":
            dist.all_to_all_single(torch.empty_like(output), output.detach())
        else:
            dist.all_reduce(output.detach())

    def build():
        model = mlp()
        model[0].register_forward_hook(hand_over)
        return model, lambda: model(torch.ones(BATCH, IN)).sum().backward()

    summary = profiled(build)
    assert summary["samples_per_s"] and summary["job"]["samples_per_s"] is None
    assert "shared-batches" in finding_ids(summary)
    parts = 2 if exchange == "all_gather in a layer" else 1
    assert list(traffic(summary).values()) == [(1, parts * 4 * BATCH * HIDDEN)]


@pytest.mark.parametrize(("place", "slow_rank"), [("loader", 1), ("matmuls", 0), ("forward", 1), ("update", 0)])
def test_a_straggler_is_named_with_its_cause(place, slow_rank):
    def job(rank):
        stragglers.train(stragglers.Work(place if rank == slow_rank else None), dirpath="out")

    assert on_two_ranks(job) == [0, 0], stderr_of(0)
    summary = load("out").to_dict()
    assert summary["job"]["straggler"] == {"rank": slow_rank, "cause": stragglers.PLACES[place]}
    assert "straggler" in finding_ids(summary) and "communication-bound" not in finding_ids(summary)


def accumulating(skips_sync, in_one_step):
    """Four batches for each update."""

    def job(_rank):
        model = nn.parallel.DistributedDataParallel(mlp())
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
        with profile(model, "4-7", dirpath="out") as profiler:
            for _ in range(9):
                with profiler.step() if in_one_step else contextlib.nullcontext():
                    for is_last in (False, False, False, True):
                        with contextlib.nullcontext() if in_one_step else profiler.step():
                            with model.no_sync() if skips_sync and not is_last else contextlib.nullcontext():
                                loss = model(torch.ones(BATCH, IN)).sum()
                                loss.backward()
                            dist.all_reduce(loss.detach())
                            if is_last:
                                optimizer.step()

    assert on_two_ranks(job) == [0, 0], stderr_of(0)
    return load("out").to_dict()


@pytest.mark.parametrize("in_one_step", [False, True])
def test_accumulation_that_averages_every_batch_is_told_of_no_sync(in_one_step):
    summary = accumulating(skips_sync=False, in_one_step=in_one_step)
    (finding,) = (finding for finding in summary["findings"] if finding["id"] == "missing-no-sync")
    assert "an update's 4 backward passes" in finding["message"] and "communication-bound" not in finding_ids(summary)
    assert 0 < finding["saves_s"] <= 3 / 4 * summary["step_time_s"]
    assert "missing-no-sync" not in finding_ids(accumulating(skips_sync=True, in_one_step=in_one_step))
