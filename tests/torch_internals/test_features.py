"""Where torch lacks a private name, its feature is off with a note, and the rest works."""

import importlib
import pkgutil

import pytest
import torch

from lightning_gpuprof import profile, torch_internals
from lightning_gpuprof.torch_internals import features
from tests.support.spies import installed
from tests.support.training import MLP_BACKWARD, MLP_FORWARD, batches, flops, mlp

for module in pkgutil.walk_packages(torch_internals.__path__, f"{torch_internals.__name__}."):
    importlib.import_module(module.name)


def hide(monkeypatch, missing):
    """Deleting the name would break torch itself."""
    find = features.find
    monkeypatch.setattr(features, "find", lambda name: None if name == missing else find(name))


NAMING = [feature for feature in features.ALL if feature.needs]  # test_compile_caches.py makes the other fail


@pytest.mark.parametrize("feature", NAMING, ids=lambda feature: feature.needs[0])
def test_a_run_without_it(feature, monkeypatch):
    asked, available = [], features.Feature.available
    monkeypatch.setattr(features.Feature, "available", lambda self: asked.append(self) or available(self))
    hide(monkeypatch, feature.needs[-1])
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    with profile(model, 1, trace_workers=True) as prof:
        for batch in batches(3):
            with prof.step():
                model(batch).sum().backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
    summary = prof.result.to_dict()
    assert flops(summary) == (MLP_FORWARD, MLP_BACKWARD, 0)
    messages = [finding["message"] for finding in summary["findings"]]
    assert (feature.note().message in messages) == (feature in asked)
    assert not feature.available()
    assert feature.note() in features.take_notes()


@pytest.mark.skipif(not torch.__version__.startswith("2.14"), reason="the features are written for this release")
def test_the_newest_torch_has_them_all():
    before = installed()
    assert [name for feature in features.ALL for name in feature.needs if features.find(name) is None] == []
    assert installed() == before
