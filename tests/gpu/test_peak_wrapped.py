"""The peak of a model under DDP, FSDP and torch.compile."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from lightning_gpuprof import load
from lightning_gpuprof.estimation.temporaries import keeps_cublas_workspaces
from tests.support.gpu import profile_loop
from tests.support.gpu_ranks import BACKEND, WORLD_SIZE, run_on_two_ranks
from tests.support.training import SEES_SAVED

pytestmark = pytest.mark.gpu

ROWS, WIDTH, DEPTH = 16384, 512, 4
WEIGHT_BYTES, ACTIVATION_BYTES = DEPTH * WIDTH * WIDTH * 4, ROWS * WIDTH * 4


def network():
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh()) for _ in range(DEPTH))).cuda()


def check_peak(model, dirpath, shards=1, rank=0):
    """Ranks may peak differently, as NCCL's watchdog frees DDP's first buckets when it gets to them."""
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.ones(ROWS, WIDTH, device="cuda")

    def step():
        torch.cuda.reset_peak_memory_stats()
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        peaks.append(torch.cuda.max_memory_allocated())

    peaks = []
    profile_loop(model, step, warm_up=2, dirpath=dirpath)
    memory = load(dirpath, rank=rank).to_dict()["memory"]
    sizes = memory["at_peak"]["bytes"]
    assert sum(sizes.values()) == memory["peak_bytes"] == peaks[-1]
    assert (sizes["parameters"], sizes["optimizer"]) == (WEIGHT_BYTES // shards, 2 * WEIGHT_BYTES // shards)
    most = {kind: max(moment["bytes"][kind] for moment in memory["timeline"]) for kind in sizes}
    assert most["gradients"] == WEIGHT_BYTES // shards
    if SEES_SAVED:
        assert most["saved"] == memory["saved_bytes"] >= DEPTH * ACTIVATION_BYTES
    return memory


@pytest.mark.simulated(devices=WORLD_SIZE)
def test_ddp_and_fsdp():
    def job(rank):
        torch.cuda.set_device(rank)
        torch.distributed.init_process_group(BACKEND)
        check_peak(nn.parallel.DistributedDataParallel(network()), "ddp", rank=rank)
        mesh, model = init_device_mesh("cuda", (WORLD_SIZE,)), network()
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        check_peak(model, "fsdp", shards=WORLD_SIZE, rank=rank)

    run_on_two_ranks(job)


def test_a_compiled_model():
    memory = check_peak(torch.compile(network()), "compiled")
    saved_by = {tensor["layer"] for tensor in memory["largest"] if tensor["kind"] == "saved" and tensor["operator"]}
    # Where each matmul has a workspace of its own, the peak comes after the last layer's output has been freed.
    blocks = sorted({int(layer.partition(".")[0]) for layer in saved_by})
    assert blocks == list(range(DEPTH if keeps_cublas_workspaces() else DEPTH - 1))
