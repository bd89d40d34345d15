"""An ordinary training script for MobileNetV2, on generated images. One command compares ways to fine-tune it:

lightning-gpuprof compare --methods full,head,last:3,lora:4,full+checkpointing -- python examples/train_mobilenet.py
"""

import argparse

import lightning
import torch
import torchvision
from torch.utils.data import DataLoader, Dataset

CLASSES = 10


class Images(Dataset):
    """Noise over a coarse pattern for each class, so that there is something to learn."""

    def __init__(self, size):
        self.patterns = torch.nn.functional.interpolate(torch.randn(CLASSES, 3, 4, 4), size)

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        pattern = self.patterns[index % CLASSES]
        return pattern + torch.randn_like(pattern), index % CLASSES


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torchvision.models.mobilenet_v2(num_classes=CLASSES)

    def training_step(self, batch):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.net(images), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains MobileNetV2.")
    parser.add_argument("--batch-size", type=int, default=32 if torch.cuda.is_available() else 8)
    parser.add_argument("--image-size", type=int, default=224 if torch.cuda.is_available() else 96)
    args = parser.parse_args()
    loader = DataLoader(Images(args.image_size), args.batch_size, shuffle=True)
    lightning.Trainer(devices=1, max_epochs=1).fit(Classifier(), loader)
