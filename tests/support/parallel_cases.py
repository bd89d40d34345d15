"""One rank's predicted peak beside torch's allocator under DDP, FSDP and ``fully_shard``, in a fake process group."""

import contextlib
from functools import partial

import torch
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

from lightning_gpuprof import estimate
from lightning_gpuprof.estimation.model_structure import repeated_blocks
from tests.support.memory_cases import MIXED, emptied_gpu, on_gpu, on_meta

RANKS = 4


def alone(model, half):
    return model


def ddp(model, half):
    wrapped = DistributedDataParallel(model)
    wrapped.register_comm_hook(None, noop_hook)  # a fake group's all-reduce gives no result
    return wrapped


def fully_shard(model, half, mesh=None):
    policy = fsdp.MixedPrecisionPolicy(*(half, torch.float32) if half else ())
    for layer in model.modules():
        if half and getattr(layer, "track_running_stats", False):  # torch refuses these with weights in half precision
            fsdp.fully_shard(layer, mesh=mesh)
    for unit in (*repeated_blocks(model), model):
        fsdp.fully_shard(unit, mp_policy=policy, mesh=mesh)
    return model


def hybrid(model, half):
    mesh = torch.distributed.init_device_mesh("cuda", (2, 2), mesh_dim_names=("replicate", "shard"))
    return fully_shard(model, half, mesh)


def flat_fsdp(model, half):
    return fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy(set(map(type, repeated_blocks(model)))),
        mixed_precision=fsdp.MixedPrecision(half, torch.float32) if half else None,
        use_orig_params=True,
    )


SPREAD = {
    alone: {},
    ddp: {"replicas": RANKS},
    fully_shard: {"shards": RANKS},
    hybrid: {"shards": 2, "replicas": 2},
    flat_fsdp: {"shards": RANKS},
}


@contextlib.contextmanager
def fake_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def predicted_peak(case, wrap, accumulate):
    model = on_meta(case)
    options = {"device": torch.cuda.get_device_name(), "accumulate": accumulate, **SPREAD[wrap]}
    result = estimate(model, partial(case.loss, model, case.batch, "cpu"), case.optimizer, case.precision, **options)
    return result.to_dict()["memory"]["peak_bytes"]


@fake_group()
def real_peak(case, wrap, accumulate):
    emptied_gpu()
    floor, half = torch.cuda.memory_allocated(), MIXED.get(case.precision)
    model = wrap(on_gpu(case), half)
    optimizer = case.optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        for batch in range(accumulate):
            skips_sync = wrap is ddp and batch < accumulate - 1
            with model.no_sync() if skips_sync else contextlib.nullcontext():
                with torch.autocast("cuda", half, enabled=half is not None and "shards" not in SPREAD[wrap]):
                    loss = case.loss(model, case.batch, "cuda")
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated() - floor
