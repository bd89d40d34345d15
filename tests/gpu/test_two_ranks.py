"""DDP and both kinds of FSDP on two ranks, over NCCL."""

import contextlib

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from lightning_gpuprof import GPUProfiler, load, profile
from tests.support import stragglers
from tests.support.gpu import collective_s, gpu_trainer, matmul_s, of_passes, profile_loop
from tests.support.gpu_ranks import BACKEND, WORLD_SIZE, run_on_two_ranks
from tests.support.training import Task, flops, rows

pytestmark = [pytest.mark.gpu, pytest.mark.simulated(devices=WORLD_SIZE)]

BATCH, WIDTH, DEPTH, STEPS = 64, 512, 4, 2
MATMUL = 2 * BATCH * WIDTH * WIDTH
LAYER_BYTES = (WIDTH + 1) * WIDTH * 4


def network():
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(DEPTH)))


def fit(strategy):
    profiler = GPUProfiler(steps="4-5", dirpath="out")
    options = {"devices": WORLD_SIZE, "use_distributed_sampler": False, "limit_val_batches": 0}
    data = DataLoader([torch.ones(BATCH, WIDTH)] * 8, batch_size=None)
    gpu_trainer(profiler, strategy=strategy, **options).fit(Task(network()), data)


def summaries():
    return [load("out", rank=rank).to_dict() for rank in range(WORLD_SIZE)]


def check_layers(summary, prefix, recomputed=False):
    """Each Linear has its own FLOPs and matmul time, whatever wraps it. The first needs no gradient of its input."""
    assert summary["timer"] == "kernels"
    for index in range(DEPTH):
        layer = rows(summary)[f"{prefix}{index}.0"]
        matmuls = [1, 2 if index else 1, 1 if recomputed else 0]
        assert of_passes(layer, "flops") == [STEPS * count * MATMUL for count in matmuls]
        expected_s = [STEPS * count * matmul_s(MATMUL) for count in matmuls]
        assert of_passes(layer, "counted_time_s") == pytest.approx(expected_s, rel=0.01)
    assert summary["job"]["flops"] == WORLD_SIZE * sum(flops(summary))
    assert summary["uncounted"] == []


def check_collectives(summary, sizes_bytes):
    communication = summary["phases"]["communication"]
    assert communication["kernels"] == STEPS * len(sizes_bytes)
    assert communication["time_s"] == pytest.approx(STEPS * sum(map(collective_s, sizes_bytes)), rel=0.01)


def check_traffic(summary, name, sizes_bytes, bus_factor, timed_part=1):
    """The sizes and factors are those of nccl-tests' PERFORMANCE.md."""
    time_s = sum(collective_s(size * timed_part) for size in sizes_bytes)
    (row,) = (row for row in summary["collectives"] if row["name"] == name)
    assert row == {
        "name": name,
        "count": STEPS * len(sizes_bytes),
        "bytes": STEPS * sum(sizes_bytes),
        "time_s": pytest.approx(STEPS * time_s, rel=0.01),
        "bus_gb_per_s": pytest.approx(bus_factor * sum(sizes_bytes) / time_s / 1e9, rel=0.01),
    }


def check_sharded(summary):
    """Each layer is gathered for both passes, and its gradient is scattered."""
    check_collectives(summary, DEPTH * [LAYER_BYTES, LAYER_BYTES, LAYER_BYTES // WORLD_SIZE])
    check_traffic(summary, "all_gather", 2 * DEPTH * [LAYER_BYTES], bus_factor=1 / 2)
    check_traffic(summary, "reduce_scatter", DEPTH * [LAYER_BYTES], bus_factor=1 / 2, timed_part=1 / WORLD_SIZE)
    assert summary["memory"]["param_bytes"] == summary["memory"]["grad_bytes"] == DEPTH * LAYER_BYTES // WORLD_SIZE


def test_ddp():
    run_on_two_ranks(lambda rank: fit(DDPStrategy(process_group_backend=BACKEND)))
    for summary in summaries():
        check_layers(summary, "net.")
        check_collectives(summary, [LAYER_BYTES, (DEPTH - 1) * LAYER_BYTES])  # the first bucket is full at 1 MiB
        check_traffic(summary, "all_reduce", [LAYER_BYTES, (DEPTH - 1) * LAYER_BYTES], bus_factor=1)
        assert summary["memory"]["param_bytes"] == summary["memory"]["grad_bytes"] == DEPTH * LAYER_BYTES


def test_fsdp_strategy_has_no_recompute_phase_without_checkpointing():
    run_on_two_ranks(lambda rank: fit(FSDPStrategy(auto_wrap_policy={nn.Linear}, process_group_backend=BACKEND)))
    for summary in summaries():
        check_layers(summary, "net.")
        check_sharded(summary)
        recompute = summary["phases"]["recompute"]
        assert (recompute["kernels"], recompute["time_s"], recompute["peak_bytes"]) == (0, 0, None)


def test_fsdp_strategy_with_checkpointing():
    def job(rank):
        policies = {"auto_wrap_policy": {nn.Linear}, "activation_checkpointing_policy": is_block}
        fit(FSDPStrategy(**policies, process_group_backend=BACKEND))

    def is_block(module, recurse, nonwrapped_numel):
        return recurse or (isinstance(module, nn.Sequential) and isinstance(module[-1], nn.Tanh))

    run_on_two_ranks(job)
    for summary in summaries():
        check_layers(summary, "net.", recomputed=True)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_fully_shard_in_a_plain_loop(checkpointed):
    def job(rank):
        torch.cuda.set_device(rank)
        torch.distributed.init_process_group(BACKEND)
        mesh, model = init_device_mesh("cuda", (WORLD_SIZE,)), network().cuda()
        if checkpointed:
            model = nn.Sequential(*map(checkpoint_wrapper, model))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        optimizer, x = torch.optim.AdamW(model.parameters()), torch.ones(BATCH, WIDTH, device="cuda")

        def step():
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        profile_loop(model, step, warm_up=2, recorded=STEPS, dirpath="out")

    run_on_two_ranks(job)
    for summary in summaries():
        check_layers(summary, "", recomputed=checkpointed)
        check_sharded(summary)
        # A matmul and a tanh in each block. Unpacking the gathered weights is backward's work.
        assert summary["phases"]["recompute"]["kernels"] == (STEPS * DEPTH * 2 if checkpointed else 0)


def test_each_kind_of_straggler_is_named():
    def job(rank):
        torch.cuda.set_device(rank)
        torch.distributed.init_process_group(BACKEND)
        for place in ("loader", "matmuls", "update"):
            stragglers.train(stragglers.Work(place if rank == 1 else None), "cuda", dirpath=place)

    run_on_two_ranks(job)
    for place in ("loader", "matmuls", "update"):
        assert load(place).to_dict()["job"]["straggler"] == {"rank": 1, "cause": stragglers.PLACES[place]}


def test_no_sync_is_advised_until_it_is_used():
    def job(rank):
        torch.cuda.set_device(rank)
        torch.distributed.init_process_group(BACKEND)
        model, data = nn.parallel.DistributedDataParallel(network().cuda()), torch.ones(BATCH, WIDTH, device="cuda")
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for folder, skipping in (("every", contextlib.nullcontext), ("once", model.no_sync)):
            with profile(model, "4-7", dirpath=folder) as profiler:
                for index in range(16):
                    with profiler.step():
                        with contextlib.nullcontext() if index % 4 == 3 else skipping():
                            model(data).sum().backward()
                        if index % 4 == 3:
                            optimizer.step()

    run_on_two_ranks(job)
    every, once = ({one["id"]: one for one in load(folder).to_dict()["findings"]} for folder in ("every", "once"))
    assert 0 < every["missing-no-sync"]["saves_s"] <= 3 / 4 * 2 * collective_s(DEPTH * LAYER_BYTES / 2) + 1e-9
    assert not {"missing-no-sync", "communication-bound"} & once.keys()


def test_manual_optimization_is_told_of_lightnings_own_no_sync():
    class Manual(Task):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.net(batch).sum())
            if batch_idx % 4 == 3:
                self.optimizers().step()

    def job(_rank):
        task, strategy = Manual(network()), DDPStrategy(process_group_backend=BACKEND)
        task.automatic_optimization = False
        trainer = gpu_trainer(GPUProfiler(steps="4-7", dirpath="out"), strategy=strategy, devices=WORLD_SIZE)
        trainer.fit(task, DataLoader(torch.ones(24, WIDTH)))

    run_on_two_ranks(job)
    (finding,) = (one for one in load("out").to_dict()["findings"] if one["id"] == "missing-no-sync")
    assert "block_backward_sync" in finding["message"]
