"""A small run of each kind: live, predicted and from Nsight."""

import torch
from torch import nn

from lightning_gpuprof import estimate, load, profile
from tests.support.nsys_files import Capture


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def network():
    return nn.Sequential(Residual(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)), nn.Linear(64, 1000))


def on_a_cpu():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    with profile(model, steps="1-2") as profiler:
        for batch in torch.ones(8, 32, 64):
            with profiler.step():
                model(batch).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
    return profiler.result


def predicted():
    model = network()

    def step():
        return nn.functional.cross_entropy(model(torch.ones(2**16, 64)), torch.zeros(2**16, dtype=torch.long))

    return estimate(model, step, torch.optim.AdamW, "bf16-mixed", device="L40S")


def from_nsys():
    capture = Capture()
    capture.range("step 0", 0, 9_000_000)
    capture.range("aten::mm, op_id = 1, sizes = [[512, 256], [256, 128]]", 1000, 9000)
    capture.launch(2000, 4_000_000)
    return load(capture.path)
