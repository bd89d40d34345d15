"""Advice on partly frozen models, which needs no times. A fix must spare the FLOPs that it names."""

import re

import pytest
import torch
from torch import nn

from lightning_gpuprof import estimate
from tests.support.cases import train_only
from tests.support.planted import advice_in
from tests.support.training import flops

FEATURES = torch.ones(2, 8)
WITH_GRADIENT = torch.ones(2, 8, requires_grad=True)


def estimated(model, data=FEATURES):
    return estimate(model, lambda: model(data).sum()).to_dict()


def advice(model, data=FEATURES):
    return {finding["id"]: finding["message"] for finding in advice_in(estimated(model, data))}


def stack(*trainable):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(5)))
    train_only(model, lambda name: name.startswith(trainable))
    return model


def test_an_input_that_needlessly_requires_a_gradient():
    # Five matmuls in forward, five for inputs and one for a weight. Those for the first four inputs are spared.
    message = advice(stack("4"), WITH_GRADIENT)["backward-depth"]
    assert "before 4.bias" in message and f"{4 / 11:.0%} of all FLOPs" in message and "detach" in message
    assert advice(stack("1"), WITH_GRADIENT) == {}


def test_untying_a_head_spares_what_the_finding_says():
    model = nn.Sequential(nn.Embedding(8, 8), stack(), nn.Linear(8, 8, bias=False))
    model[2].weight = model[0].weight
    ids = torch.arange(4)
    tied = estimated(model, ids)
    (finding,) = advice_in(tied)
    assert "2.weight is tied to 0.weight" in finding["message"]
    model[2].weight = nn.Parameter(model[0].weight.detach().clone())
    model[0].requires_grad_(False)
    untied = estimated(model, ids)
    named = int(re.search(r"(\d+)% of all FLOPs", finding["message"])[1]) / 100
    head_input_share = 1 / 13  # of six matmuls in forward and seven in backward
    assert named + head_input_share == pytest.approx(1 - sum(flops(untied)) / sum(flops(tied)), abs=0.01)
    assert advice_in(untied) == []


class Prompted(nn.Module):
    def __init__(self):
        super().__init__()
        self.prompt, self.body = nn.ParameterList([torch.ones(8)]), stack("4")

    def forward(self, x):
        return self.body(x + self.prompt[0])


class Judged(nn.Module):
    """A frozen network sees the target first, and then the output, as in a perceptual loss."""

    def __init__(self):
        super().__init__()
        self.judge, self.generator = stack(), nn.Linear(8, 8)

    def forward(self, x):
        return self.judge(x) - self.judge(self.generator(x))


@pytest.mark.parametrize(
    "model",
    [stack(""), stack("4"), stack("1", "4"), stack(*(f"{index}.bias" for index in range(5))), Prompted(), Judged()],
    ids=["full", "head", "adapters", "biases", "soft prompt", "perceptual loss"],
)
def test_a_method_is_no_mistake(model):
    assert advice(model) == {}


@pytest.mark.parametrize(
    ("frozen", "training", "tracks", "fires"),
    [(True, True, True, True), (False, True, True, False), (True, False, True, False), (True, True, False, False)],
)
def test_frozen_batchnorm(frozen, training, tracks, fires):
    norm = nn.BatchNorm1d(8, track_running_stats=tracks).requires_grad_(not frozen).train(training)
    found = advice(nn.Sequential(norm, nn.Linear(8, 2)))
    assert list(found) == ["frozen-batchnorm"] * fires
    assert not fires or found["frozen-batchnorm"].startswith("Frozen BatchNorm1d 0 is in training mode")
