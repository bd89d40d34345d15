"""ZeRO, with a stand-in that keeps its tensors where DeepSpeed 0.20 does, as rank 0 of two."""

import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch import nn

from lightning_gpuprof import profile
from tests.support.training import BATCH, HIDDEN, IN, OUT, mlp, rows

PARAMETERS = IN * HIDDEN + HIDDEN + HIDDEN * OUT + OUT
RANKS = 2
CLIPPING_FLOPS = 2 * (PARAMETERS // RANKS)  # of the dot product that the stand-in takes for the gradients' norm


class ZeROOptimizer:
    def __init__(self, module, master, stage):
        self.optimizer, self.master = torch.optim.Adam([master]), master
        self.bit16_groups = [list(module.parameters())]
        self.partition_gradients, self.gradient_accumulation_dtype = stage > 1, torch.float32


class DeepSpeedEngine(nn.Module):
    def __init__(self, module, stage):
        super().__init__()
        self.module, self._stage = module, stage
        master = torch.zeros(PARAMETERS // RANKS, requires_grad=True)
        self.zero = ZeROOptimizer(module, master, stage)
        left = master.numel()
        for parameter in module.parameters():
            if stage == 3:
                parameter.ds_shape, parameter.ds_numel = parameter.shape, parameter.numel()
                parameter.ds_tensor = torch.zeros(parameter.numel() // RANKS)
                parameter.ds_tensor.ds_numel, parameter._z3_optimizer = parameter.ds_tensor.numel(), self.zero
            elif fragment := min(left, parameter.numel()):
                parameter._hp_mapping = SimpleNamespace(lp_fragment_address=SimpleNamespace(numel=fragment))
                left -= fragment
            else:
                parameter._hp_mapping = None
            if stage > 1:
                parameter.register_post_accumulate_grad_hook(lambda reduced: setattr(reduced, "grad", None))

    def forward(self, x):
        for parameter in self.module.parameters() if self._stage == 3 else ():
            parameter.data = torch.zeros(parameter.ds_shape)
        return self.module(x)

    def step(self):
        self._take_model_step(None)

    def _take_model_step(self, _lr_kwargs):
        gradient = self.zero.master.grad = torch.ones_like(self.zero.master)
        gradient.dot(gradient)
        self.zero.optimizer.step()
        for parameter in self.module.parameters():
            parameter.grad = None
            if self._stage == 3 and len(parameter.ds_shape) > 1:  # small ones stay gathered
                parameter.data = torch.empty(0)


@pytest.fixture(autouse=True)
def _as_deepspeed(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", ModuleType("deepspeed"))
    for name in ("engine", "base_optimizer"):
        monkeypatch.setitem(sys.modules, f"deepspeed.runtime.{name}", sys.modules[__name__])


@pytest.mark.parametrize(("stage", "weight_shards", "gradient_shards"), [(1, 1, 1), (2, 1, RANKS), (3, RANKS, RANKS)])
def test_sizes_are_this_ranks_and_the_update_is_the_optimizers(stage, weight_shards, gradient_shards):
    engine = DeepSpeedEngine(mlp(), stage)
    with profile(engine, "1-2") as profiler:
        for index in range(3):
            with profiler.step():
                engine(torch.ones(BATCH, IN)).sum().backward()
                if index % 2 == 0:
                    engine.step()
    summary = profiler.result.to_dict()
    memory = summary["memory"]
    assert summary["trainable_params"] == PARAMETERS
    assert memory["param_bytes"] == 4 * PARAMETERS // weight_shards
    assert memory["grad_bytes"] == 4 * PARAMETERS // gradient_shards
    assert memory["optimizer_bytes"] is None  # of a flat copy
    assert summary["phases"]["optimizer"]["flops"] == CLIPPING_FLOPS
    assert rows(summary)["module.0"]["forward"]["flops"] == 2 * 2 * BATCH * IN * HIDDEN
