"""A LightningCLI script that does not mention the profiler: a config file adds it.

    python main.py fit                      # no profiling
    python main.py fit -c profile.yaml      # profiling
    python main.py fit -c profile.yaml --trainer.callbacks.enabled=false

With no arguments it runs the second line.
"""

import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self, width: int = 512):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(784, width), nn.GELU(), nn.Linear(width, 10))

    def training_step(self, batch):
        inputs, labels = batch
        return nn.functional.cross_entropy(self.net(inputs), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.randn(2048, 784), torch.randint(10, (2048,))), batch_size=128)


if __name__ == "__main__":
    LightningCLI(
        Classifier,
        trainer_defaults={"max_epochs": 1, "devices": 1, "enable_checkpointing": False},
        seed_everything_default=0,
        args=None if sys.argv[1:] else ["fit", "-c", str(Path(__file__).with_name("profile.yaml"))],
    )
