"""torch.compile: the same graphs and the same weights as without us."""

import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader

from lightning_gpuprof import GPUProfiler, annotate, profile
from tests.support.training import (
    BATCH,
    HIDDEN,
    IN,
    MLP_BACKWARD,
    MLP_FORWARD,
    OUT,
    Task,
    finding_ids,
    flops,
    mlp,
    rows,
    trainer,
)

SIZES = [(BATCH, 6, 1, 9, 5)[step // 3 % 5] for step in range(37)]
SELECTED = range(0, 36, 3)  # twelve windows, each on the first batch of a new size


class Annotated(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp()

    def forward(self, x):
        with annotate("inside"):
            return self.inner(x)


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def compiled_task(how, backend):
    options = {"backend": backend, "fullgraph": True}
    task = Task(Annotated() if how == "annotated" else None)
    if how == "whole":
        return torch.compile(task, **options)
    if how == "blocks":
        task.net[0], task.net[2] = (torch.compile(task.net[index], **options) for index in (0, 2))
    elif how == "blocks in place":
        for index in (0, 2):
            task.net[index] = Block(task.net[index])
            task.net[index].compile(**options)
    elif how == "nested":
        task.net[0] = Block(task.net[0])
        task.net[0].compile(**options)
        task.net = torch.compile(task.net, **options)
    elif how == "in place":
        task.net = Annotated()
        task.net.compile(**options)
    else:
        task.net = torch.compile(task.net, **options)
    return task


def train(how, backend, *callbacks):
    torch.compiler.reset()
    counters.clear()
    counter = CompileCounterWithBackend(backend)
    task = compiled_task(how, counter)
    data = [torch.full((size, IN), step / 10) for step, size in enumerate(SIZES)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(*callbacks).fit(task, DataLoader(data, batch_size=None))
    assert not [it for it in caught if "global hooks" in str(it.message) or "gpuprof" in str(it.message)]
    assert not counters["graph_break"]
    return counter.frame_count, [parameter.detach() for parameter in task.parameters()]


@pytest.mark.parametrize(
    ("how", "backend"),
    [
        ("module", "inductor"),
        *((how, "aot_eager") for how in ("whole", "blocks", "blocks in place", "in place", "nested", "annotated")),
    ],
)
def test_graphs_and_weights_survive_twelve_windows_of_changing_shapes(how, backend):
    profiler = GPUProfiler(steps=list(SELECTED))
    graphs, weights = train(how, backend)
    graphs_beside_us, weights_beside_us = train(how, backend, profiler)

    assert graphs_beside_us == graphs > 1
    assert all(map(torch.equal, weights, weights_beside_us))
    summary = profiler.result.to_dict()
    assert summary["steps"] == list(SELECTED)
    assert "compiling" in finding_ids(summary)
    assert ("compiled" in finding_ids(summary)) == (backend != "inductor")
    samples = sum(SIZES[step] for step in SELECTED)
    assert flops(summary) == (samples * MLP_FORWARD // BATCH, samples * MLP_BACKWARD // BATCH, 0)
    if how.startswith("blocks"):
        assert rows(summary)["net.2"]["backward"]["flops"] == samples * 4 * HIDDEN * OUT
        assert rows(summary)["net.2"]["calls"] == 12
        assert rows(summary)["net.2"]["type"] == ("Linear" if how == "blocks" else "Block")
    assert not any("_orig_mod" in name for name in rows(summary))


def test_a_compiled_lightning_module_is_the_root_row():
    torch.compiler.reset()
    profiler = GPUProfiler(steps=1)
    data = DataLoader(torch.ones(2 * BATCH, IN), BATCH)
    trainer(profiler, limit_val_batches=0).fit(torch.compile(Task(), backend="aot_eager"), data)
    root = rows(profiler.result.to_dict())[""]
    assert (root["calls"], root["forward"]["flops"], root["backward"]["flops"]) == (1, MLP_FORWARD, MLP_BACKWARD)


def test_a_compiled_function_that_calls_backward_has_both_passes():
    torch.compiler.reset()
    model = mlp()
    step = torch.compile(lambda x: model(x).sum().backward(), backend="eager")
    with profile(model, steps=1) as prof:
        for _ in range(2):
            with prof.step():
                step(torch.ones(BATCH, IN))
    assert flops(prof.result.to_dict()) == (MLP_FORWARD, MLP_BACKWARD, 0)
