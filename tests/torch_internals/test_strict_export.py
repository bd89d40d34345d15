"""A strict export gives the program that it gives without us, and what follows it is still seen."""

import contextlib
import subprocess
import sys

import pytest
import torch
from torch import nn

from lightning_gpuprof import profile
from tests.support.spies import installed
from tests.support.training import BATCH, IN, MLP_FORWARD, batches, flops, mlp
from tests.support.watching import watched

X = torch.ones(BATCH, IN)
STEPS, RECORDED = 7, 4
FIRST_EXPORT = """
import sys, torch, lightning_gpuprof

model, x = torch.nn.Sequential(torch.nn.Linear(4, 4)), torch.ones(2, 4)
with lightning_gpuprof.profile(model, 1) as prof:
    with prof.step():
        model(x).sum().backward()
    assert "torch.export._trace" not in sys.modules
    assert torch.equal(torch.export.export(model, (x,), strict=True).module()(x), model(x))
    with prof.step():
        model(x).sum().backward()
assert "torch-internals" not in [finding["id"] for finding in prof.result.to_dict()["findings"]]
"""


class Untraceable(nn.Module):
    def forward(self, x):
        torch._dynamo.graph_break()
        return x


def exported(model):
    return torch.export.export(model, (X,), strict=True).graph_module.code


def exports_in_a_loop(profiler, export):
    torch.compiler.reset()  # what earlier tests compiled counts towards Dynamo's limit
    model, results = mlp(), []
    optimizer = torch.optim.SGD(model.parameters())
    with watched(steps=RECORDED) if profiler == "run" else profile(model, RECORDED) as prof:
        for index, batch in enumerate(batches(STEPS)):
            with contextlib.nullcontext() if profiler == "run" else prof.step():
                model(batch).sum().backward()
                optimizer.step()
            if index in (RECORDED - 2, RECORDED, STEPS - 1):
                results.append(export(model))
    assert flops(prof.result.to_dict())[0] == MLP_FORWARD
    return results


@pytest.mark.parametrize("profiler", ["profile", "run"])
def test_the_program_is_the_same(profiler):
    expected, before = exported(mlp()), installed()
    assert exports_in_a_loop(profiler, exported) == [expected] * 3
    assert installed() == before


def test_steps_are_seen_after_an_export_has_failed():
    def fail(_model):
        with pytest.raises(torch._dynamo.exc.Unsupported, match="graph_break"):
            exported(Untraceable())

    assert len(exports_in_a_loop("run", fail)) == 3


def test_an_export_that_is_the_first_to_import_its_modules():
    done = subprocess.run([sys.executable, "-c", FIRST_EXPORT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
