"""Live steps: each FLOP lands on the layer and the pass that caused it."""

import functools
import re
import time
from concurrent.futures import ThreadPoolExecutor

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.data import DataLoader

from lightning_gpuprof import GPUProfiler, annotate, load, profile
from tests.support.training import (
    BATCH,
    HIDDEN,
    IN,
    MLP_BACKWARD,
    MLP_FORWARD,
    OUT,
    Task,
    batches,
    finding_ids,
    flops,
    mlp,
    profile_step,
    rows,
    trainer,
    where_known,
)

N, D = 4, 8
PRODUCT = 2 * N * D * D


def passes(row):
    return tuple(row[phase]["flops"] for phase in ("forward", "backward", "recompute"))


class Net(nn.Module):
    def __init__(self, forward, **modules):
        super().__init__()
        self.run = forward
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.run(self, x)


def linear():
    return nn.Linear(D, D, bias=False)


def data():
    return torch.randn(N, D, requires_grad=True)


def test_layers_that_share_an_input_keep_their_own_backward():
    net = Net(lambda m, x: m.wide(x).sum() + m.frozen(x).sum(), wide=nn.Linear(D, 3 * D), frozen=linear())
    net.frozen.requires_grad_(False)
    summary = profile_step(net, data())
    assert passes(rows(summary)["net.wide"]) == (3 * PRODUCT, 6 * PRODUCT, 0)
    assert passes(rows(summary)["net.frozen"]) == (PRODUCT, PRODUCT, 0)
    assert summary["gradients"] == {"input_flops": 4 * PRODUCT, "weight_flops": 3 * PRODUCT, "unsplit_flops": 0}


def test_shared_modules_and_tied_weights():
    net = Net(lambda m, x: m.tied(m.shared(m.shared(x))), shared=linear(), tied=linear())
    net.tied.weight = net.shared.weight
    layers = rows(summary := profile_step(net, data()))
    assert (layers["net.shared"]["calls"], passes(layers["net.shared"])) == (2, (2 * PRODUCT, 4 * PRODUCT, 0))
    assert passes(layers["net.tied"]) == (PRODUCT, 2 * PRODUCT, 0)
    assert summary["trainable_params"] == D * D
    assert [summary["memory"][kind] for kind in ("param_bytes", "grad_bytes", "optimizer_bytes")] == [4 * D * D] * 3


def test_in_place_work_on_a_view_stays_with_its_layer():
    def add_into_view(module, x):
        x = x.clone()
        x[:N].addmm_(torch.ones(N, D), module.inner.weight)
        return x

    net = Net(lambda m, x: m.last(m.edit(x)), edit=Net(add_into_view, inner=linear()), last=linear())
    layers = rows(profile_step(net, data()))
    assert passes(layers["net.edit"]) == (PRODUCT, PRODUCT, 0)
    assert passes(layers["net.last"]) == (PRODUCT, 2 * PRODUCT, 0)


@pytest.mark.parametrize("listening", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_functions_are_recomputed_under_their_own_layers(reentrant, listening, request):
    tool = request.getfixturevalue("tool") if listening else None
    constant = torch.ones(D, D)

    def forward(m, x):
        return checkpoint(lambda x: m.second((m.first(x) @ constant).sin()), x, use_reentrant=reentrant)

    layers = rows(profile_step(Net(forward, first=linear(), second=linear()), data()))
    assert passes(layers["net.first"]) == (PRODUCT, 2 * PRODUCT, PRODUCT)
    assert passes(layers["net"]) == (PRODUCT, PRODUCT, PRODUCT)
    # Without reentrance, recomputation stops once the last layer has saved its input.
    assert passes(layers["net.second"]) == (PRODUCT, 2 * PRODUCT, PRODUCT if reentrant else 0)
    assert layers["net.first"]["calls"] == 1
    if tool:
        assert tool.balanced
        assert tool.named("bwd net.first")


def test_selective_checkpointing_does_not_count_cached_products():
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])

    def forward(m, x):
        return checkpoint(lambda x: m.b(m.a(x).sin()).cos(), x, use_reentrant=False, context_fn=contexts)

    assert flops(profile_step(Net(forward, a=linear(), b=linear()), data())) == (2 * PRODUCT, 4 * PRODUCT, 0)


def test_a_gradient_penalty_is_backward_work():
    def forward(m, x):
        (gradient,) = torch.autograd.grad(m.critic(x).sum(), x, create_graph=True)
        return gradient.square()

    summary = profile_step(Net(forward, critic=linear()), data())
    # The input's gradient, then that product's gradient of the weight.
    assert passes(rows(summary)["net.critic"]) == flops(summary) == (PRODUCT, 2 * PRODUCT, 0)


def test_mixed_precision_counts_each_product_once_in_its_real_dtype():
    net = Net(lambda m, x: torch.bmm(m.a(x).float()[None], torch.ones(1, D, D)), a=linear())
    summary = profile_step(net, data(), precision="bf16-mixed")
    assert flops(summary) == (2 * PRODUCT, 3 * PRODUCT, 0)
    assert summary["device"]["dtype_flops"] == {"bfloat16": 5 * PRODUCT}


def test_attention_and_depthwise_convolution():
    attention = Net(lambda m, x: nn.functional.scaled_dot_product_attention(x, x, m.scale(x)), scale=nn.PReLU())
    assert flops(profile_step(attention, torch.randn(1, 12, 64, 64)))[0] == 12_582_912
    depthwise = nn.Conv2d(32, 32, 3, padding=1, groups=32, bias=False)
    assert flops(profile_step(depthwise, torch.randn(1, 32, 8, 8, requires_grad=True))) == (36_864, 73_728, 0)


def test_resnet50_has_the_published_flops_and_states_the_convention(capsys):
    torchvision = pytest.importorskip("torchvision")
    summary = profile_step(torchvision.models.resnet50().eval(), torch.randn(1, 3, 224, 224))
    multiply_adds = torchvision.models.ResNet50_Weights.DEFAULT.meta["_ops"] * 1e9
    assert flops(summary)[0] == pytest.approx(2 * multiply_adds, rel=1e-3)
    assert "multiply-add is 2 FLOPs" in capsys.readouterr().out


def test_a_range_holds_what_ran_inside_and_its_backward():
    def forward(m, x):
        with annotate("outer"):
            x = m.a(x)
            x = annotate("inner")(m.b)(x)
        return m.c(x)

    summary = profile_step(Net(forward, a=linear(), b=linear(), c=linear()), data())
    assert {it["name"]: (it["calls"], *passes(it)) for it in summary["ranges"]} == {
        "outer": (1, 2 * PRODUCT, 4 * PRODUCT, 0),
        "inner": (1, PRODUCT, 2 * PRODUCT, 0),
    }


def test_work_outside_modules_has_rows_of_its_own():
    profiler = GPUProfiler(steps="2-3")
    trainer(profiler, gradient_clip_val=1.0).fit(Task(), batches(5))
    layers = rows(summary := profiler.result.to_dict())
    for name, phase in [
        ("(outside modules)", "forward"),
        ("(gradient accumulation)", "backward"),
        ("(gradient clipping)", "other"),
    ]:
        assert layers[name]["type"] is None
        assert layers[name][phase]["time_s"] > 0
    assert sum(row["other"]["time_s"] for row in layers.values()) == pytest.approx(summary["phases"]["other"]["time_s"])
    assert layers["net.0"]["saved_bytes"] == where_known(4 * BATCH * IN)
    assert layers["net.1"]["saved_bytes"] == where_known(4 * BATCH * HIDDEN)
    assert layers["net.2"]["trainable_params"] == HIDDEN * OUT + OUT


def test_a_closure_that_repeats_is_never_the_optimizers_work():
    class Lbfgs(Task):
        closures = 0

        def training_step(self, batch, batch_idx):
            self.closures += batch_idx == 1
            return self.net(batch).square().sum()

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.01, max_iter=3)

    summary = profile_step(task := Lbfgs(), torch.randn(BATCH, IN))
    assert task.closures > 1
    assert flops(summary) == (task.closures * MLP_FORWARD, task.closures * MLP_BACKWARD, 0)


def test_a_step_without_a_loss_has_no_backward():
    class Skipping(Task):
        def training_step(self, batch, batch_idx):
            self.net(batch)

    summary = profile_step(Skipping(), torch.randn(BATCH, IN))
    assert flops(summary) == (MLP_FORWARD, 0, 0)
    assert summary["memory"]["saved_bytes"] is None


class Clock:
    """Stands in for the step clock's time, so that steps take exactly as long as a test says."""

    def __init__(self, monkeypatch):
        self.now_ns = 0
        monkeypatch.setattr("time.perf_counter_ns", lambda: self.now_ns)


def test_step_time_is_of_whole_unprofiled_cycles_without_validation(monkeypatch):
    clock = Clock(monkeypatch)

    class Paced(Task):
        def training_step(self, batch, batch_idx):
            clock.now_ns += 10**9 if torch.autograd._profiler_enabled() else 10**6
            return super().training_step(batch, batch_idx)

        def on_before_optimizer_step(self, optimizer):
            clock.now_ns += 8 * 10**6

        def on_validation_batch_start(self, *_):
            clock.now_ns += 10**9

    profiler = GPUProfiler(steps="14-15")
    trainer(profiler, accumulate_grad_batches=4, val_check_interval=3).fit(Paced(), batches(40), batches(1))
    summary = profiler.result.to_dict()
    assert summary["step_time_range_s"] == pytest.approx([0.003, 0.003])
    assert summary["samples_per_s"] == pytest.approx(BATCH / 0.003)
    optimizer = summary["phases"]["optimizer"]
    assert optimizer["time_per_step_s"] == pytest.approx(optimizer["time_s"] / 4)


def test_a_selection_with_no_update_says_so():
    profiler = GPUProfiler(steps="4-5")
    trainer(profiler, accumulate_grad_batches=4).fit(Task(), batches(12))
    summary = profiler.result.to_dict()
    assert "no-update" in finding_ids(summary)
    assert summary["phases"]["optimizer"]["time_per_step_s"] is None


def test_waiting_for_data_is_the_data_phase():
    def slow(samples):
        time.sleep(0.05)
        return torch.stack(samples)

    profiler = GPUProfiler(steps="1-2")
    trainer(profiler).fit(Task(), DataLoader(torch.randn(4 * BATCH, IN), BATCH, collate_fn=slow))
    assert profiler.result.to_dict()["phases"]["data"]["wall_s"] >= 0.1


def test_the_kept_trace_reads_as_the_profile_does():
    profiler = GPUProfiler(steps=2, keep_trace=True)
    trainer(profiler).fit(Task(), batches(4))
    (trace,) = profiler.result.path.glob("*.trace.json")
    live, read = profiler.result.to_dict(), load(trace).to_dict()
    assert read["steps"] == [2]
    assert passes(rows(read)["net.2"]) == passes(rows(live)["net.2"])
    assert rows(read)["net.2"]["type"] == "Linear"
    for phase, cost in live["phases"].items():
        assert read["phases"][phase]["time_s"] == pytest.approx(cost["time_s"], rel=0.02, abs=2e-5)


def test_data_parallel_is_named():
    summary = profile_step(nn.DataParallel(linear()), data())
    assert "data-parallel" in finding_ids(summary)
    assert rows(summary)["net"]["type"] == "Linear"


@pytest.mark.parametrize("where", ["callback before", "callback after", "module"])
def test_batch_end_hooks_are_part_of_the_step(where):
    def average(*_):
        torch.ones(3, 3) @ torch.ones(3, 3)

    task, callback, profiler = Task(), lightning.Callback(), GPUProfiler(steps="2-4")
    (task if where == "module" else callback).on_train_batch_end = average
    trainer(*([callback, profiler] if where == "callback before" else [profiler, callback])).fit(task, batches(5))
    summary = profiler.result.to_dict()
    assert (summary["phases"]["other"]["flops"], summary["partial"]) == (3 * 2 * 3**3, False)


def test_the_optimizers_flops_are_weighted_like_its_time():
    class Multiplying(torch.optim.Optimizer):
        def step(self, closure):
            closure()
            torch.ones(4, 4) @ torch.ones(4, 4)

    task, profiler = Task(), GPUProfiler()
    task.configure_optimizers = lambda: Multiplying(task.parameters(), {})
    trainer(profiler, accumulate_grad_batches=8).fit(task, batches(16))
    cost = profiler.result.to_dict()["phases"]["optimizer"]
    assert (cost["flops"], cost["flops_per_step"]) == (2 * 4**3, 2 * 4**3 / 8)
    assert re.search(r"^optimizer .* 16(\.0)? ", str(profiler.result), re.MULTILINE)


def test_accumulation_that_a_scheduler_sets_is_followed():
    profiler = GPUProfiler()
    trainer(profiler, GradientAccumulationScheduler({0: 8})).fit(Task(), batches(24))
    summary = profiler.result.to_dict()
    cost = summary["phases"]["optimizer"]
    assert summary["steps"][-1] == 15
    assert cost["time_per_step_s"] == pytest.approx(cost["time_s"] / 8)


@pytest.mark.parametrize(("factor", "skipped"), [(1e-6, False), (float("inf"), True)])
def test_an_update_that_the_gradient_scaler_skips_is_named(factor, skipped):
    task, profiler = Task(), GPUProfiler(steps=2)
    task.training_step = lambda batch: task.net(batch).float().sum() * factor
    trainer(profiler, plugins=[MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]).fit(task, batches(3))
    assert ("update-skipped" in finding_ids(profiler.result.to_dict())) == skipped


@pytest.mark.parametrize(
    ("count", "collate", "samples"),
    [(3, torch.stack, 3), (5, lambda it: torch.stack(it).expand(2, -1, -1), 5), (5, lambda it: torch.ones(70, IN), 5)],
    ids=["short", "time first", "nodes of graphs"],
)
def test_samples_are_those_of_the_real_batch(count, collate, samples):
    profiler = GPUProfiler(steps=4)
    trainer(profiler, max_epochs=5).fit(Task(), DataLoader(torch.ones(count, IN), batch_size=5, collate_fn=collate))
    summary = profiler.result.to_dict()
    assert summary["samples_per_s"] * summary["step_time_s"] == pytest.approx(samples)


def test_layers_on_the_users_own_thread_are_named():
    model = mlp()
    with profile(model, steps=0) as prof, prof.step(), ThreadPoolExecutor(1) as pool:
        pool.submit(model, torch.ones(BATCH, IN)).result()
    assert "threads" in finding_ids(prof.result.to_dict())
