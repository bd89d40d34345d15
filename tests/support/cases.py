"""Fine-tuning cases, with each layer's own FLOPs from closed formulas and the bytes saved for backward on a CPU.

A case's model, input and method are Python source. Its figures are of one step on the sum of the first output.
"""

import json

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend
from torch.utils.checkpoint import checkpoint

from tests.support.reference import ROOT

CASES = ROOT / "tests/fixtures/cases.json"
CASE_BY_NAME = json.loads(CASES.read_text())


class Ckpt(nn.Module):
    def __init__(self, m):
        super().__init__()
        self.m = m

    def forward(self, x):
        return checkpoint(self.m, x, use_reentrant=False)


def train_only(model, keep):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(keep(name))


def fuses_grouped_attention():
    query, key = torch.ones(1, 4, 8, 8), torch.ones(1, 2, 8, 8)
    return torch._fused_sdp_choice(query, key, key, enable_gqa=True) != SDPBackend.MATH.value


def case_of(name):
    if name == "llama/lora" and not fuses_grouped_attention():
        pytest.skip("this torch runs the case's attention unfused, which spares the frozen keys' gradient")
    return CASE_BY_NAME[name]


def build(case):
    import peft
    import transformers

    scope = {"torch": torch, "nn": nn, "tf": transformers, "peft": peft}
    scope |= {"Ckpt": Ckpt, "train_only": train_only}
    if "torchvision" in case["model"]:
        scope["torchvision"] = pytest.importorskip("torchvision")
    scope["model"] = eval(case["model"], scope)
    exec(case["method"], scope)
    return scope["model"].train(), eval(case["input"], scope)
