"""What seven ways of fine-tuning MobileNetV2 cost, on generated images."""

import argparse
import contextlib
import io
import logging
import warnings
from pathlib import Path

import lightning
import peft
import torch
import torchvision
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.data import DataLoader

from lightning_gpuprof import GPUProfiler, compare


def train_only(model, parameters):
    """Freeze all but these parameters and the classifier."""
    model.requires_grad_(False)
    for parameter in (*parameters, *model.classifier.parameters()):
        parameter.requires_grad_(True)


def batchnorm_only(model):
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    train_only(model, [parameter for norm in norms for parameter in norm.parameters()])


def lora(model):
    pointwise = [name for name, it in model.named_modules() if isinstance(it, nn.Conv2d) and it.kernel_size == (1, 1)]
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=pointwise), model)
    model.classifier.requires_grad_(True)


def checkpointing(model):
    for index in range(1, 18):
        model.features[index] = checkpoint_wrapper(model.features[index])


METHODS = {
    "full": lambda model: None,
    "head only": lambda model: train_only(model, []),
    "last blocks": lambda model: train_only(model, model.features[15:].parameters()),
    "BatchNorm only": batchnorm_only,
    "bias only": lambda model: train_only(model, [it for name, it in model.named_parameters() if "bias" in name]),
    "LoRA": lora,
    "checkpointing": checkpointing,
}


class Classifier(lightning.LightningModule):
    def __init__(self, method):
        super().__init__()
        self.net = torchvision.models.mobilenet_v2(num_classes=10)
        method(self.net)

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(parameter for parameter in self.parameters() if parameter.requires_grad)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch-size", type=int, default=32 if torch.cuda.is_available() else 2)
parser.add_argument("--image-size", type=int, default=224)
parser.add_argument("--steps", type=int, default=10, help="batches to train on; a few of them are profiled")
args = parser.parse_args()
batch = torch.randn(args.batch_size, 3, args.image_size, args.image_size), torch.randint(10, (args.batch_size,))
for package in ("lightning.pytorch", "pytorch_lightning"):
    logging.getLogger(package).setLevel(logging.WARNING)
warnings.filterwarnings("ignore", module="lightning\\.")

runs = {}
for name, method in METHODS.items():
    print(f"Profiling {name}", flush=True)
    profiler = GPUProfiler(name=name, dirpath=f"gpuprof/mobilenet/{name.lower().replace(' ', '-')}")
    trainer = lightning.Trainer(devices=1, max_epochs=1, callbacks=[profiler], barebones=True)
    with contextlib.redirect_stdout(io.StringIO()):  # each run's own report
        trainer.fit(Classifier(method), DataLoader([batch] * args.steps, batch_size=None))
    runs[name] = profiler.result

comparison = compare(runs)
page = Path("gpuprof/mobilenet/comparison.html")
page.write_text(comparison.to_html(), encoding="utf-8")
print(f"\n{comparison}\n\nAs a page: {page}\nOne method in detail: lightning-gpuprof report gpuprof/mobilenet/lora")
