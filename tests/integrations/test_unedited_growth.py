"""Following a loop that calls its layers one by one takes work in proportion to their number."""

import cProfile
import pstats

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support.training import flops
from tests.support.watching import watched

WIDTH, BATCH, FEW, GROWTH = 4, 2, 30, 4
X = torch.ones(BATCH, WIDTH)


def through(layers, x):
    for layer in layers:
        x = layer(x)
    return x


def train(layers, data):
    for batch in data:
        through(layers, batch).sum().backward()


def module_list(linears):
    train(nn.ModuleList(linears), [X] * 4)


def a_model_for_each_layer(linears):
    train(linears, [X] * 4)


def frozen_half_and_validation(linears):
    layers, half = nn.ModuleList(linears), len(linears) // 2
    for batch in DataLoader(X.repeat(4, 1), batch_size=BATCH):
        with torch.no_grad():
            hidden = through(linears[:half], batch)
        through(linears[half:], hidden).sum().backward()
    layers.eval()
    with torch.no_grad():
        through(layers, X)


def calls_by_function(loop, count):
    linears = [nn.Linear(WIDTH, WIDTH) for _ in range(count)]
    with watched(steps=2) as session, cProfile.Profile() as counter:
        loop(linears)
    assert flops(session.result.to_dict())[0] == count * 2 * BATCH * WIDTH * WIDTH
    stats = pstats.Stats(counter).stats
    return {function: calls for function, (_, calls, *_) in stats.items() if "lightning_gpuprof" in function[0]}


@pytest.mark.parametrize("loop", [module_list, a_model_for_each_layer, frozen_half_and_validation])
def test_no_function_is_called_more_than_in_proportion(loop):
    few, many = calls_by_function(loop, FEW), calls_by_function(loop, GROWTH * FEW)
    allowed = {function: (GROWTH + 1) * max(few.get(function, 0), FEW) for function in many}
    assert {function: calls for function, calls in many.items() if calls > allowed[function]} == {}
