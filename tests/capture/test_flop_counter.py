"""The FLOP counter of the nsight and events timers, and the choice of timer."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_gpuprof import GPUProfiler, profile
from lightning_gpuprof.capture import timers
from lightning_gpuprof.capture.device import DeviceInterface
from lightning_gpuprof.errors import InputError, ProfilerWarning
from tests.support.cases import CASE_BY_NAME, build, case_of
from tests.support.spies import installed, light_steps
from tests.support.training import (
    BATCH,
    IN,
    MLP_BACKWARD,
    MLP_FORWARD,
    Task,
    finding_ids,
    flops,
    mlp,
    rows,
    trainer,
)

PASSES = ("forward", "backward", "recompute")


@pytest.fixture
def light(monkeypatch):
    """As under nsys, on a device whose allocator is always asked for the same."""
    monkeypatch.setattr(DeviceInterface, "ever_requested_bytes", lambda _: 1)
    monkeypatch.setenv("NSYS_PROFILING_SESSION_ID", "1")
    return light_steps(monkeypatch)


def fit(task, data, steps, **options):
    profiler = GPUProfiler(steps=steps, dirpath="out")
    trainer(profiler, limit_val_batches=0, **options).fit(task, DataLoader(data, batch_size=None))
    return profiler.result.to_dict()


def loop(model, inputs, step, **options):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])  # no step is light before a run's first update
    with profile(model, steps=range(len(inputs)), **options) as profiler:
        for item in inputs:
            with profiler.step():
                step(item)
                optimizer.step()
    return profiler.result.to_dict()


@pytest.mark.parametrize("name", CASE_BY_NAME)
def test_case_is_exact_when_counted_and_when_reused(name, light):
    case = case_of(name)
    net, data = build(case)
    summary = fit(Task(net), [data] * 3, "1-2")
    layers = {name.replace(".m.", "."): row for name, row in rows(summary).items()}
    assert (summary["timer"], summary["uncounted"], light) == ("nsight", [], [False, True])
    assert flops(summary) == tuple(2 * case["flops"][phase] for phase in PASSES)
    for layer, expected in case["layers"].items():
        assert {phase: layers[f"net.{layer}"][phase]["flops"] / 2 for phase in PASSES} == expected, layer


def test_only_a_new_window_or_new_shapes_are_counted(light):
    sizes = [4, 4, 4, 6, 6, 6, 9, 4, 4, 4]
    before = installed()
    summary = fit(Task(), [torch.ones(size, IN) for size in sizes], "0-5,7-9")
    samples = sum(sizes) - 9
    assert flops(summary) == (MLP_FORWARD // BATCH * samples, MLP_BACKWARD // BATCH * samples, 0)
    assert light == [False, False, True, False, False, True, False, False, True]
    assert installed() == before


class Pair(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.encoder, self.decoder, self.reentrant = (
            nn.Linear(3, 5),
            nn.Sequential(nn.Linear(5, 7), nn.Tanh()),
            reentrant,
        )

    def forward(self, source, length):
        state = self.encoder(source).sum(0).expand(length, 5)
        return checkpoint(self.decoder, state, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_shapes_that_change_in_mid_step_are_counted_from_there(reentrant, light):
    model, lengths = Pair(reentrant), [2, 2, 6, 3]
    summary = loop(model, lengths, lambda length: model(torch.ones(4, 3), length).sum().backward())
    encoder, decoder = 4 * 2 * 4 * 3 * 5, 2 * sum(lengths) * 5 * 7
    assert [rows(summary)["encoder"][phase]["flops"] for phase in PASSES] == [encoder, encoder, 0]
    assert [rows(summary)["decoder.0"][phase]["flops"] for phase in PASSES] == [decoder, 2 * decoder, decoder]
    assert light == [False, False, True, False]


def test_an_update_with_products_counts_only_where_it_ran(light):
    class Orthogonal(torch.optim.SGD):
        def step(self, closure):
            loss = closure()
            torch.ones(2, 3) @ torch.ones(3, 4)
            return loss

    task = Task()
    task.configure_optimizers = lambda: Orthogonal(task.parameters())
    summary = fit(task, [torch.ones(BATCH, IN)] * 6, "0-5", accumulate_grad_batches=2)
    assert flops(summary) == (6 * MLP_FORWARD, 6 * MLP_BACKWARD, 0)
    assert summary["phases"]["optimizer"]["flops"] == 3 * 2 * 2 * 3 * 4


def test_products_before_the_first_layer_are_never_reused(light):
    model = mlp()
    summary = loop(model, [2, 5], lambda inner: model(torch.ones(BATCH, inner) @ torch.ones(inner, IN)))
    assert flops(summary)[0] == 2 * MLP_FORWARD + 2 * BATCH * (2 + 5) * IN


def test_a_step_that_differs_only_in_backward_is_left_out(light):
    model = nn.Sequential(nn.Conv1d(1, 1, 1, bias=False), nn.Conv1d(1, 1, 1, bias=False))

    def step(weights):
        model(torch.ones(1, 1, 4)).sum().backward(inputs=weights)

    both, last = list(model.parameters()), [model[1].weight]
    summary = loop(model, [both, both, last, last], step)
    assert (summary["steps"], flops(summary)[1]) == ([0, 1, 3], (3 + 3 + 1) * 2 * 4)
    assert "count-missed" in finding_ids(summary)


def test_nested_and_sparse_tensors_do_no_harm(light):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()

    @torch.no_grad()
    def step(_):
        model(torch.ones(2, 3, 8), src_key_padding_mask=torch.tensor([[0, 0, 1], [0, 0, 0]]).bool())
        torch.eye(3).to_sparse_csr() @ torch.ones(3, 3)

    assert loop(model, range(3), step)["steps"] == [0, 1, 2]


@pytest.mark.parametrize("compiled", [False, True])
def test_weights_and_graphs_are_as_without_us(compiled, light):
    sizes = [4, 4, 4, 6, 6, 5]

    def train(*callbacks):
        torch.compiler.reset()
        backend, task = CompileCounterWithBackend("aot_eager"), Task(nn.Sequential(mlp(), nn.Dropout()))
        task.net = torch.compile(task.net, backend=backend, fullgraph=True) if compiled else task.net
        trainer(*callbacks).fit(task, DataLoader([torch.randn(size, IN) for size in sizes], batch_size=None))
        return list(task.parameters()), backend.frame_count

    profiler = GPUProfiler(steps="1-5", dirpath="out")
    (plain, graphs), (profiled, our_graphs) = train(), train(profiler)
    summary = profiler.result.to_dict()
    assert all(map(torch.equal, plain, profiled))
    assert our_graphs == graphs
    assert ("compiled" in finding_ids(summary)) == compiled
    assert flops(summary)[:2] == (MLP_FORWARD // BATCH * 25, MLP_BACKWARD // BATCH * 25)


def test_a_cpu_only_torch_gives_no_operator_ranges_and_still_counts(light, monkeypatch):
    monkeypatch.setenv("LIGHTNING_GPUPROF_OPERATOR_RANGES", "1")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    model = mlp()
    with pytest.warns(ProfilerWarning, match="built without CUDA"):
        assert flops(loop(model, [torch.ones(BATCH, IN)], model))[0] == MLP_FORWARD


def test_the_kernels_timer_is_refused_under_nsys(light):
    with pytest.raises(InputError, match="runs under nsys"):
        timers.check_timer("kernels", torch.device("cuda"))


def test_the_nsight_timer_without_nsight_warns_and_still_counts():
    model = mlp()
    with pytest.warns(ProfilerWarning, match="neither nsys nor ncu"):
        summary = loop(model, [torch.ones(BATCH, IN)], model, timer="nsight")
    assert (flops(summary)[0], summary["phases"]["forward"]["time_s"]) == (MLP_FORWARD, None)
