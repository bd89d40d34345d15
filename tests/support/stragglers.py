"""A DDP job in which one rank is given more to do."""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_gpuprof import profile

BATCH, WIDTH, STEPS, RECORDED = 32, 128, 12, "7-9"
DELAY_S = 0.1  # far above the noise of a busy machine
PLACES = {"loader": "data", "matmuls": "compute", "forward": "host", "between passes": "host", "update": "host"}


class Work:
    """Does the extra work when it is called at its place."""

    def __init__(self, place, delay_s=DELAY_S):
        self.place, self.delay_s = place, delay_s

    def __call__(self, place, device=None):
        if place != self.place:
            return
        if place != "matmuls":
            time.sleep(self.delay_s)
            return
        size = 30_000 if device.type == "cuda" else 1400  # about as long as the delay
        square = torch.ones(size, size, device=device)
        square @ square


class Batches(Dataset):
    def __init__(self, work):
        self.work = work

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        self.work("loader")
        return torch.ones(BATCH, WIDTH)


class Net(nn.Module):
    """Its buffers make the other ranks wait at the start of forward too."""

    def __init__(self, work, depth=1):
        super().__init__()
        self.work = work
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(depth)), nn.BatchNorm1d(WIDTH))

    def forward(self, x):
        self.work("forward")
        self.work("matmuls", x.device)
        return self.layers(x)


def loader(work):
    return DataLoader(Batches(work), batch_size=None)


def train(work, device="cpu", depth=1, **options):
    model = nn.parallel.DistributedDataParallel(Net(work, depth).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    with profile(model, RECORDED, **options) as profiler:
        for batch in loader(work):
            with profiler.step():
                loss = model(batch.to(device)).sum()
                work("between passes")
                loss.backward()
                work("update")
                optimizer.step()
                optimizer.zero_grad()
