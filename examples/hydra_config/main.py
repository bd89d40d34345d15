"""A Hydra script whose config holds the profiler.

python main.py                            # profiling
python main.py gpuprof.steps=5-7          # other steps
python main.py gpuprof.enabled=false      # no profiling
"""

import hydra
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


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config):
    trainer = lightning.Trainer(**config.trainer, callbacks=[hydra.utils.instantiate(config.gpuprof)])
    trainer.fit(Classifier(**config.model))


if __name__ == "__main__":
    main()
