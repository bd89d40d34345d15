"""Findings that need a live run but no GPU: unused gradients, recompilations and graph breaks."""

import pytest
import torch
from torch import nn

from lightning_gpuprof import profile
from tests.support.planted import advice_in

IDS = ("unused-gradients", "recompiles", "graph-breaks")


def found(model, step, steps=6):
    with profile(model, steps - 1) as profiler:
        for index in range(steps):
            with profiler.step():
                step(index)
    return {finding["id"]: finding for finding in advice_in(profiler.result.to_dict()) if finding["id"] in IDS}


def training(model, *optimizers):
    """The first optimizer steps every time, and the others only at the start."""

    def step(index):
        model(torch.ones(2, 8)).sum().backward()
        for optimizer in optimizers if index == 0 else optimizers[:1]:
            optimizer.step()

    return step


def backbone_and_head():
    return nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), nn.Linear(8, 2))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=1e-3)


def test_a_backbone_that_no_optimizer_has():
    model = backbone_and_head()
    finding = found(model, training(model, sgd(model[1].parameters())))["unused-gradients"]
    assert finding["layer"] == "0" and finding["message"].startswith(f"{2 * (8 * 8 + 8)} parameters")


def test_an_optimizer_that_steps_now_and_then_uses_its_gradients():
    model = backbone_and_head()
    assert found(model, training(model, sgd(model[1].parameters()), sgd(model[0].parameters()))) == {}


def test_master_weights_and_updates_by_hand_are_no_finding():
    model = backbone_and_head()
    copies = [parameter.detach().clone() for parameter in model[0].parameters()]
    assert found(model, training(model, sgd([*copies, *model[1].parameters()]))) == {}
    assert found(model, training(model)) == {}


class Tagged(nn.Linear):
    def forward(self, x, tag=""):
        if tag == "print":
            print(end="")
        return super().forward(x)


@pytest.fixture
def compiled():
    torch.compiler.reset()
    yield torch.compile(Tagged(8, 8), backend="eager")
    torch.compiler.reset()


def test_learning_a_dynamic_size_and_evaluating_are_no_recompilations_to_mend(compiled):
    def step(index):
        with torch.no_grad() if index == 3 else torch.enable_grad():
            compiled(torch.ones(2 + index, 8))

    assert found(compiled, step) == {}


def test_recompilations_before_the_window_and_up_to_the_limit(compiled):
    finding = found(compiled, lambda index: compiled(torch.ones(2, 8), f"batch {index}"), steps=11)["recompiles"]
    assert "tag" in finding["message"] and "limit" in finding["message"]
    assert finding["layer"] == "" and finding["source"].startswith(f"{__file__}:")


def test_a_break_from_before_the_run_counts_for_its_own_model_alone(compiled):
    compiled(torch.ones(2, 8), "print")
    finding = found(compiled, lambda _: compiled(torch.ones(2, 8), "print"))["graph-breaks"]
    assert finding["source"] == f"{__file__}:{Tagged.forward.__code__.co_firstlineno + 2}"
    assert "print" in finding["message"]
    other = nn.Linear(8, 8)
    assert found(other, training(other)) == {}
