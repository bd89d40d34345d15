"""The demo: a MobileNetV2-style classifier on generated images."""

import logging
import warnings
from typing import Any

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_gpuprof.integrations.lightning import GPUProfiler

# Each stage has its expansion, its output channels, its number of blocks, and the stride of its first block.
_STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 2, 2), (6, 64, 2, 2), (6, 96, 2, 1), (6, 160, 1, 2))
_CLASSES = 10
_BATCHES_ON_A_GPU, _BATCHES_ON_A_CPU = 80, 36  # the warm-up, the recorded steps, and enough for a steady step time


def _convolution(inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)]


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int) -> None:
        super().__init__()
        wide = inputs * expansion
        self.expand = nn.Sequential(*_convolution(inputs, wide), nn.ReLU6(inplace=True))
        self.depthwise = nn.Sequential(*_convolution(wide, wide, 3, stride, groups=wide), nn.ReLU6(inplace=True))
        self.project = nn.Sequential(*_convolution(wide, outputs))
        self.residual = stride == 1 and inputs == outputs

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.project(self.depthwise(self.expand(x)))
        return x + y if self.residual else y


class MobileNetDemo(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        width = 32
        self.stem = nn.Sequential(*_convolution(3, width, 3, 2), nn.ReLU6(inplace=True))
        self.blocks = nn.Sequential()
        for expansion, outputs, repeats, stride in _STAGES:
            for index in range(repeats):
                self.blocks.append(InvertedResidual(width, outputs, expansion, 1 if index else stride))
                width = outputs
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, _CLASSES))

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.head(self.blocks(self.stem(images))), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def _batches(gpu: bool) -> DataLoader[Any]:
    """One ready batch, over and over: collating and pinning new ones takes longer than a GPU's step."""
    batch_size, side, count = (32, 224, _BATCHES_ON_A_GPU) if gpu else (8, 96, _BATCHES_ON_A_CPU)
    images = torch.randn(batch_size, 3, side, side, pin_memory=gpu)
    labels = torch.randint(_CLASSES, (batch_size,), pin_memory=gpu)
    return DataLoader([[images, labels]] * count, batch_size=None)  # type: ignore[arg-type]


def train(dirpath: str, **options: Any) -> GPUProfiler:
    """Train for one short epoch, and return the profiler. `options` are `GPUProfiler`'s."""
    gpu = torch.cuda.is_available()
    for name in ("lightning.pytorch", "pytorch_lightning"):  # they share one function for their start-up lines
        logging.getLogger(name).setLevel(logging.WARNING)
    profiler = GPUProfiler(dirpath=dirpath, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning\\.")  # advice on loaders and loggers, not on the profile
        trainer = lightning.Trainer(
            accelerator="gpu" if gpu else "cpu",
            devices=1,
            max_epochs=1,
            callbacks=[profiler],
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        trainer.fit(MobileNetDemo(), _batches(gpu))
    return profiler
