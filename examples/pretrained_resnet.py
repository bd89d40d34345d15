"""Fine-tune a pretrained ResNet-18 on generated images, with the profiler as one more callback. Downloads 47 MB."""

import argparse

import lightning
import timm
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_gpuprof import GPUProfiler


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=10)

    def training_step(self, batch):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.net(images), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch-size", type=int, default=32 if torch.cuda.is_available() else 4)
parser.add_argument("--image-size", type=int, default=224)
args = parser.parse_args()
count = 16 * args.batch_size
data = TensorDataset(torch.randn(count, 3, args.image_size, args.image_size), torch.randint(10, (count,)))

trainer = lightning.Trainer(devices=1, max_epochs=1, enable_checkpointing=False, callbacks=[GPUProfiler(steps="10-12")])
trainer.fit(Classifier(), DataLoader(data, args.batch_size))
