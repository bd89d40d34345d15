"""Jobs of two processes, run as ``python -m tests.support.rank_jobs JOB``. Each rank leaves a JSON file."""

import json
import os
import sys
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn

from lightning_gpuprof import GPUProfiler, JobThroughput, profile
from tests.support.training import Task, batches, mlp, trainer

STEPS = "2-4"


class Reporting(Task):
    def __init__(self, job, label):
        super().__init__()
        self.job, self.label = job, label

    def configure_model(self):
        if self.job == "fully_shard":
            try:
                from torch.distributed.fsdp import fully_shard
            except ImportError:
                from torch.distributed._composable.fsdp import fully_shard

            for module in (self.net[0], self.net[2], self.net):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])
        elif self.job == "tensor_parallel":
            from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)

    def training_step(self, batch, batch_idx):
        if self.global_rank == 1:
            if (self.job, batch_idx) == ("raises", 3):
                raise LookupError("rank 1 fails")
            if self.job == "straggler":
                torch.ones(1500, 1500) @ torch.ones(1500, 1500)
        return super().training_step(batch, batch_idx)

    def on_train_batch_start(self, batch, batch_idx):
        if (self.job, self.global_rank, batch_idx) == ("straggler", 1, 2):
            time.sleep(2)

    def on_train_end(self):
        weights = [(it.to_local() if hasattr(it, "to_local") else it).tolist() for it in self.parameters()]
        Path(f"{self.label}{self.global_rank}.json").write_text(json.dumps(weights))


def fit(job, label, *callbacks, **options):
    strategy = "ddp_spawn" if job == "ddp_spawn" else "ddp"
    if job in ("fully_shard", "tensor_parallel"):
        sizes = (2, 1) if job == "fully_shard" else (1, 2)
        strategy = ModelParallelStrategy(*sizes, save_distributed_checkpoint=False)
    task = Reporting(job, label)
    task.net[1] = nn.ReLU()
    run = trainer(
        *callbacks, devices=2, strategy=strategy, use_distributed_sampler=False, limit_val_batches=0, **options
    )
    run.fit(task, batches(12))
    return run


def plain_loop():
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    # The metric comes first: torch 2.6 can deadlock when a gloo group is destroyed just after an all-gather.
    metric = JobThroughput()
    metric.update(flops=(1e15, 1e7)[rank], time_s=(5.0, 4.0)[rank], communication_s=(3.0, 1.0)[rank])
    reduced = {name: value.item() for name, value in metric.compute().items()}
    model = nn.parallel.DistributedDataParallel(mlp())
    with profile(model, STEPS, dirpath=f"node{rank}") as prof:
        for batch in batches(6):
            with prof.step():
                model(batch).sum().backward()
    Path(f"result{rank}.json").write_text(json.dumps({**prof.result.to_dict(), "metric": reduced}))
    torch.distributed.destroy_process_group()


def main(job):
    lightning.seed_everything(0, verbose=False)
    if job == "plain_loop":
        return plain_loop()
    rank = int(os.environ.get("LOCAL_RANK", 0))
    profiler = GPUProfiler(STEPS, ranks={"only_rank_0": 0, "only_rank_1": 1}.get(job))
    if (job, rank) == ("faulty_rank", 1):
        from lightning_gpuprof.capture.step import autograd_graph

        autograd_graph.weight_gradients = None
    lacks_callback = (job, rank) in (("no_callback_on_1", 1), ("no_callback_on_0", 0))
    run = fit(job, "profiled", *([] if lacks_callback else [profiler]), logger=CSVLogger("logs"))
    if run.global_rank == 0 and profiler.result is not None:
        Path("result0.json").write_text(json.dumps(profiler.result.to_dict()))
    if job in ("ddp", "ddp_spawn", "fully_shard", "tensor_parallel", "only_rank_0"):
        fit(job, "plain")


if __name__ == "__main__":
    main(sys.argv[1])
