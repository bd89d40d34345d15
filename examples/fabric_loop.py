"""Profile a Fabric loop. With devices=2 or more, each rank records and rank 0 prints the merged report."""

import torch
from lightning import Fabric
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gpuprof import profile

fabric = Fabric(devices=1)
fabric.launch()

model = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 10))
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
loader = fabric.setup_dataloaders(DataLoader(TensorDataset(torch.randn(2048, 784), torch.randint(10, (2048,))), 128))

with profile(model) as prof:
    for images, labels in loader:
        with prof.step():
            fabric.backward(nn.functional.cross_entropy(model(images), labels))
            optimizer.step()
            optimizer.zero_grad()
