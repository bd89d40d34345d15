"""An ordinary Lightning script. It needs no change: an environment variable adds the profiler.

python train.py                                       # no profiling
LIGHTNING_GPUPROF=1 python train.py                   # the default steps
LIGHTNING_GPUPROF=profile.yaml python train.py        # options from a file
LIGHTNING_GPUPROF='{steps: 5-7}' python train.py      # or inline
"""

import lightning
import torch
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
    lightning.Trainer(max_epochs=1, devices=1, enable_checkpointing=False).fit(Classifier())
