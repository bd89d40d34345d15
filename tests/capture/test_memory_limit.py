"""A step that is too large to record gets a warning, and training goes on."""

import psutil
import pytest
import torch
from torch import nn

from lightning_gpuprof import profile
from lightning_gpuprof.capture import memory_limit
from lightning_gpuprof.errors import ProfilerWarning
from tests.support.spies import installed

MOST_NODES = 100


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(memory_limit, "free_bytes", lambda: 4 * MOST_NODES * 64_000)


def train(steps, turns, through_modules=True):
    """Returns the profile, the weight's gradient, and whether each step was still recorded as its backward began."""
    model, recorded = nn.Linear(1, 1, bias=False), []
    nn.init.ones_(model.weight)
    with profile(model, steps) as prof:
        for count in turns:
            with prof.step():
                x = torch.ones(1, 1)
                for _ in range(count):
                    x = model(x) if through_modules else x @ model.weight
                x.register_hook(lambda _: recorded.append(torch.autograd._profiler_enabled()))
                x.sum().backward()
    return prof.result, model.weight.grad.item(), recorded


@pytest.mark.parametrize("through_modules", [True, False])
def test_a_step_that_grows_too_large_is_dropped_and_the_earlier_ones_stay(little_memory, through_modules):
    before = installed()
    with pytest.warns(ProfilerWarning, match="a quarter of this rank's free host memory") as caught:
        result, gradient, recorded = train("0-2", [10, 200, 10], through_modules)
    assert (len(caught), result.to_dict()["steps"], gradient, recorded) == (1, [0], 220, [True, False, False])
    assert installed() == before


def test_steps_that_are_known_to_be_too_large_are_never_begun(little_memory, tmp_path):
    with pytest.warns(ProfilerWarning, match="401 or more autograd nodes"):
        result, gradient, _ = train(2, [200] * 3)
    assert (result, gradient, list(tmp_path.iterdir())) == (None, 600, [])


def test_free_memory_is_no_more_than_the_machine_has():
    assert 0 < memory_limit.free_bytes() < psutil.virtual_memory().total
