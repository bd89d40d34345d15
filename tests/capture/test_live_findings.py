"""Findings that need a live run but no GPU, such as unused gradients, recompilations and graph breaks."""

import importlib

import pytest
import torch
from torch import nn

from lightning_gpuprof import profile
from tests.support.planted import advice_in

IDS = ("unused-gradients", "recompiles", "graph-breaks", "frozen-batchnorm")


def found(model, step, steps=6, ids=IDS):
    """It records one step, whose times a busy machine can upset. So by default it gives no finding on times."""
    with profile(model, steps - 1) as profiler:
        for index in range(steps):
            with profiler.step():
                step(index)
    return {finding["id"]: finding for finding in advice_in(profiler.result.to_dict()) if finding["id"] in ids}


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


def test_a_break_that_the_user_cannot_or_will_not_move_is_no_finding(compiled, tmp_path, monkeypatch):
    library = tmp_path / "site-packages" / "loud_layers.py"
    library.parent.mkdir()
    library.write_text("from torch import nn\nclass Loud(nn.Module):\n def forward(self, x):\n  print()\n  return x")
    monkeypatch.syspath_prepend(library.parent)
    model = nn.Sequential(nn.Linear(8, 8), importlib.import_module("loud_layers").Loud())
    eager_part = torch.compiler.disable(lambda x: x.sum())
    loss_of = torch.compile(lambda x: eager_part(model(x)), backend="eager")
    assert found(model, lambda _: loss_of(torch.ones(2, 8)).backward()) == {}


def test_a_loss_in_the_root_module_is_named_with_its_operator():
    class Contrastive(nn.Sequential):
        def forward(self, x):
            return torch.cdist(super().forward(x), x, p=3).mean()

    model = Contrastive(nn.Linear(64, 64))
    finding = found(model, lambda _: model(torch.ones(256, 64)).backward(), 2, ["slow-layers"])["slow-layers"]
    assert finding["layer"] == "" and "cdist" in finding["message"]


def test_a_loss_of_matmuls_that_dwarfs_the_model_is_named_too():
    model = nn.Linear(8, 8)

    def step(_):
        features = model(torch.ones(600, 8))
        (features @ features.T).matrix_power(2).mean().backward()

    finding = found(model, step, 2, ["slow-layers"])["slow-layers"]
    assert finding["message"].startswith("Code outside the modules, such as a loss")


def test_a_discriminator_that_is_frozen_for_a_part_of_each_step_learns():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    optimizer = torch.optim.Adam(model.parameters())

    def step(index):
        training(model.requires_grad_(True), optimizer)(index)
        model.requires_grad_(False)

    assert "frozen-batchnorm" not in found(model, step)
