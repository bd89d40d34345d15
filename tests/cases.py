"""Building the fine-tuning cases of the reference data, whose models are given as source."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

CASES = "flops/cases.json"


class Ckpt(nn.Module):
    def __init__(self, m):
        super().__init__()
        self.m = m

    def forward(self, x):
        return checkpoint(self.m, x, use_reentrant=False)


def train_only(model, keep):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(keep(name))


def build(case):
    import peft
    import torchvision
    import transformers

    scope = {"torch": torch, "nn": nn, "torchvision": torchvision, "tf": transformers, "peft": peft}
    scope |= {"Ckpt": Ckpt, "train_only": train_only}
    scope["model"] = eval(case["model"], scope)
    exec(case["method"], scope)
    return scope["model"].train(), eval(case["input"], scope)
