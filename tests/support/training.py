"""Small models and a quiet Trainer."""

import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_gpuprof import GPUProfiler

BATCH, IN, HIDDEN, OUT = 4, 8, 16, 2
# Two products; the first needs no gradient of its input.
MLP_FORWARD = 2 * BATCH * (IN * HIDDEN + HIDDEN * OUT)
MLP_BACKWARD = 2 * BATCH * (IN * HIDDEN + 2 * HIDDEN * OUT)

SEES_SAVED = hasattr(torch._C._autograd.SavedTensor, "data")


def where_known(saved_bytes, rel=0):
    """What to expect of saved bytes: before 2.10 torch does not show them, and a CPU run records no allocations."""
    return pytest.approx(saved_bytes, rel=rel) if SEES_SAVED else None


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(IN, HIDDEN), nn.ReLU(inplace=True), nn.Linear(HIDDEN, OUT))


def batches(count=20):
    data = torch.randn(count * BATCH, IN, generator=torch.Generator().manual_seed(1))
    return DataLoader(data, batch_size=BATCH)


def first_output(output):
    return output if isinstance(output, torch.Tensor) else output[0]


class Task(lightning.LightningModule):
    """Trains `net` on the sum of its first output."""

    def __init__(self, net=None):
        super().__init__()
        self.net = mlp() if net is None else net

    def training_step(self, batch, batch_idx):
        return first_output(self.net(batch)).sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return first_output(self.net(batch)).sum()

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=1e-6, momentum=0.9)


def trainer(*callbacks, cls=lightning.Trainer, **options):
    defaults = {
        "accelerator": "cpu",
        "devices": 1,
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "num_sanity_val_steps": 0,
    }
    return cls(callbacks=list(callbacks), **defaults | options)


def profile_step(net, data, timer="auto", **options):
    """The summary of one step of `net` on `data`, through a real fit."""
    profiler = GPUProfiler(steps=1, dirpath="out", timer=timer)
    task = net if isinstance(net, lightning.LightningModule) else Task(net)
    trainer(profiler, limit_val_batches=0, **options).fit(task, DataLoader([data, data], batch_size=None))
    return profiler.result.to_dict()


def flops(summary):
    return tuple(summary["phases"][phase]["flops"] for phase in ("forward", "backward", "recompute"))


def rows(summary):
    return {row["name"]: row for row in summary["layers"]}


def finding_ids(summary):
    return {finding["id"] for finding in summary["findings"]}
