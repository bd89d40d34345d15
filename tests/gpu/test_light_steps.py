"""Steps that repeat an earlier one are recorded without operators, and have the figures of steps that are not."""

import contextlib
import gc
import random
import weakref
from functools import partial

import pytest
import torch
import transformers as tf
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_gpuprof import GPUProfiler, annotate, profile
from lightning_gpuprof.analysis.attribution import repeats
from tests.simgpu import library
from tests.support import memory_cases
from tests.support.gpu import gpu_trainer, matmul_s, of_passes
from tests.support.memory_cases import MIXED, Case, emptied_gpu, on_gpu
from tests.support.spies import light_steps
from tests.support.training import (
    BATCH,
    IN,
    MLP_BACKWARD,
    MLP_FORWARD,
    SEES_SAVED,
    Task,
    finding_ids,
    flops,
    rows,
    where_known,
)

pytestmark = pytest.mark.gpu
WIDTH = 64
ROUNDED = ("timeline", "other")
NOTABLE_SHARE = repeats._NOTABLE_SHARE


@pytest.fixture
def light(monkeypatch):
    """A pause of a busy machine must not keep steps in full."""
    monkeypatch.setattr(repeats, "_NOTABLE_SHARE", 1)
    return light_steps(monkeypatch)


def loop(model, step, items, first=2, **options):
    """No step is light before a run's first update, so each ends with one that changes nothing."""
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    with profile(model, steps=range(first, len(items)), **options) as profiler:
        for item in items:
            with profiler.step():
                step(item)
                optimizer.step()
    return profiler.result.to_dict()


def linear_flops(rows, inputs=WIDTH, outputs=WIDTH):
    return 2 * rows * inputs * outputs


def ones(*shape):
    return torch.ones(*shape, device="cuda")


class LayerDrop(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(4))
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, x, dropped):
        for index, layer in enumerate(self.layers):
            if index not in dropped:
                x = layer(x)
        return self.head(x)


class Experts(nn.Module):
    """The host reads how many tokens each expert gets, as it does in transformers' mixtures."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 3), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, counts):
        gate = self.router(x).softmax(-1)
        parts = x.split(counts.to(x.device).tolist())
        return torch.cat([expert(part) for expert, part in zip(self.experts, parts, strict=True)]) * gate[:, :1]


def with_layer_drop(model, batch, device):
    return model(ones(batch, WIDTH), {index for index in range(4) if random.random() < 0.3}).sum()


def with_experts(model, batch, device):
    first, second = random.randrange(1, batch // 2), random.randrange(1, batch // 2)
    return model(ones(batch, WIDTH), torch.tensor([first, second, batch - first - second])).sum()


def opt_with_layer_drop():
    sizes = {"hidden_size": 64, "ffn_dim": 128, "num_attention_heads": 4, "word_embed_proj_dim": 64}
    return tf.OPTForCausalLM(tf.OPTConfig(**sizes, num_hidden_layers=6, vocab_size=500, layerdrop=0.2))


def reentrant_llama():
    model = memory_cases.llama()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return model


def recurrent(model, batch, device):
    return model(torch.empty(batch, 32, WIDTH, device=device))[0].sum()


REPEATING = {
    name: memory_cases.CASES[name]
    for name in (
        "Llama, bf16-mixed",
        "Llama, eager attention",
        "Llama, LoRA, checkpointing",
        "Llama, DoRA",
        "BERT, float32",
        "T5, bf16-mixed",
        "ViT, bf16-mixed",
        "ResNet-18, 16-mixed",
        "ConvNeXt, channels last",
    )
} | {
    "Llama, reentrant checkpoints": Case(reentrant_llama, memory_cases.text, 2),
    "LSTM": Case(partial(nn.LSTM, WIDTH, WIDTH, 2, batch_first=True), recurrent, 4),
}
CHANGING = {
    "LayerDrop": Case(LayerDrop, with_layer_drop, 16),
    "OPT with LayerDrop": Case(opt_with_layer_drop, partial(memory_cases.text, length=32), 2),
    "mixture of experts": Case(Experts, with_experts, 32),
}


def trained(case, **options):
    """The loop keeps its losses, so each step's peak is a little higher."""
    emptied_gpu()
    random.seed(3)
    torch.manual_seed(3)
    model, mixed, losses = on_gpu(case), MIXED.get(case.precision), []
    optimizer = case.optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])

    def step(_):
        with torch.autocast("cuda", mixed) if mixed else contextlib.nullcontext(), annotate("model"):
            loss = case.loss(model, case.batch, "cuda")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    return loop(model, step, range(6), **options)


def flattened(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: figure for name, inner in items for key, figure in flattened(inner, (*path, name)).items()}


def counts_and_times(summary):
    kept = {key: summary[key] for key in ("steps", "layers", "ranges", "phases", "memory", "gradients", "uncounted")}
    for table in ("operators", "kernels"):
        kept[table] = {(row["phase"], row["name"]): row for row in summary[table]}
    figures = {path: figure for path, figure in flattened(kept).items() if "wall_s" not in path}
    # The allocator's rounding is among the timeline's other bytes, and those are of the step that explained the peak.
    times = {path: figure for path, figure in figures.items() if isinstance(figure, float) or path[1::3] == ROUNDED}
    return {path: figure for path, figure in figures.items() if path not in times}, times


@pytest.mark.parametrize("name", REPEATING | CHANGING)
def test_light_steps_have_the_figures_of_full_ones(name, light):
    case = (REPEATING | CHANGING)[name]
    full = trained(case, keep_trace=True)
    assert not any(light)
    summary = trained(case)
    (counts, times), (full_counts, full_times) = counts_and_times(summary), counts_and_times(full)
    assert counts.items() ^ full_counts.items() == set()
    if library.is_loaded():  # where a kernel always takes the same time
        assert times == pytest.approx(full_times, rel=2e-3)
    assert finding_ids(summary) & {"count-missed", "unfused-attention"} == finding_ids(full) & {"unfused-attention"}
    assert any(light) == (name != "mixture of experts")
    if name in REPEATING:
        assert light[-4:] == [False, True, True, True]


@pytest.mark.parametrize("timer", ["kernels", "events"])
@pytest.mark.parametrize("dropped", [{0}, {2}, {3}, {1, 2, 3}])
@pytest.mark.parametrize("first_drops", [False, True])
def test_a_step_is_recorded_from_the_layer_at_which_it_differs(timer, dropped, first_drops, light):
    model, usual, other = LayerDrop().cuda(), *((dropped, set()) if first_drops else (set(), dropped))
    drops = [usual, usual, usual, other, usual]

    def step(dropped):
        model(ones(8, WIDTH).requires_grad_(), dropped).sum().backward()
        model.zero_grad()

    summary = loop(model, step, drops, timer=timer)
    assert (summary["steps"], light[-3:]) == ([2, 3, 4], [False, True, False])
    for index in range(4):
        forward = linear_flops(8) * sum(index not in dropped for dropped in drops[2:])
        assert of_passes(rows(summary)[f"layers.{index}.0"], "flops") == [forward, 2 * forward, 0]


class HiddenRank(nn.Module):
    """No layer's inputs show the rank, and all sizes round up to the same block."""

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Parameter(torch.ones(8, 4)), nn.Parameter(torch.ones(4, 8))

    def forward(self, x, rank):
        return x @ self.down[:, :rank] @ self.up[:rank]


@pytest.mark.parametrize("timer", ["kernels", "events"])
def test_a_step_whose_shapes_differ_out_of_sight_is_left_out(timer, light):
    model = HiddenRank().cuda()
    summary = loop(model, lambda rank: model(ones(2, 8), rank).sum().backward(), [2, 2, 2, 2, 3, 4, 4], timer=timer)
    assert (summary["steps"], light[-5:]) == ([2, 3, 5, 6], [False, True, True, False, False])
    assert flops(summary)[0] == 2 * linear_flops(2, 8, 2 + 2 + 4 + 4)
    (note,) = (finding for finding in summary["findings"] if finding["id"] == "count-missed")
    assert note["message"].startswith("Step 4 is left out.")


def test_a_step_with_other_kernels_is_left_out(light):
    class Activated(nn.Linear):
        def forward(self, x, activation):
            return activation(super().forward(x))

    model, activations = Activated(WIDTH, WIDTH).cuda(), [torch.tanh] * 3 + [torch.sigmoid, torch.tanh]
    summary = loop(model, lambda activation: model(ones(8, WIDTH), activation).sum().backward(), activations)
    assert summary["steps"] == [2, 4]
    assert not any("sigmoid" in row["name"] for row in summary["kernels"])


def test_a_batch_of_other_shapes_is_recorded_in_full(light):
    sizes = [4, 4, 4, 4, 6, 6, 6, 4, 4]
    profiler = GPUProfiler(steps="2-8", dirpath="out")
    gpu_trainer(profiler).fit(Task(), DataLoader([torch.ones(size, IN) for size in sizes], batch_size=None))
    summary, samples = profiler.result.to_dict(), sum(sizes[2:])
    assert light[-7:-3] == [False, True, False, False]
    assert flops(summary) == (MLP_FORWARD // BATCH * samples, MLP_BACKWARD // BATCH * samples, 0)


@pytest.mark.parametrize("timer", ["kernels", "events"])
def test_each_place_in_an_update_cycle_is_a_kind_of_its_own(timer, light):
    def fit(**options):
        profiler = GPUProfiler(steps="4-11", dirpath="out", **options)
        batches = DataLoader([torch.ones(BATCH, IN)] * 12, batch_size=None)
        gpu_trainer(profiler, accumulate_grad_batches=4).fit(Task(nn.Linear(IN, 2**18)), batches)
        return profiler.result.to_dict()

    summary = fit(timer=timer)
    assert (summary["steps"], flops(summary)[0]) == (list(range(4, 12)), 8 * linear_flops(BATCH, IN, 2**18))
    assert light[-8:] == [False, False, True, False, True, True, True, True]


def test_what_a_loop_does_now_and_then_outside_the_model_is_its_own(light):
    model = nn.Linear(WIDTH, WIDTH).cuda()

    def step(index):
        output = model(ones(8, WIDTH))
        output.sum().backward()
        if index == 3:
            output.argmax().item()
        if index == 4:
            ones(2, 3) @ ones(3, 5)

    summary = loop(model, step, range(6))
    assert (summary["steps"], light[-4:]) == ([2, 3, 4, 5], [False, True, True, True])
    assert summary["phases"]["other"]["flops"] == linear_flops(2, 3, 5)
    assert [stall["count"] for stall in summary["stalls"] if stall["cause"] == "sync"] == [1]


def test_a_second_call_with_other_shapes_is_recorded_with_all_of_backward(light):
    model = nn.ModuleDict({"encoder": nn.Linear(WIDTH, WIDTH), "decoder": nn.Linear(WIDTH, 2)}).cuda()

    def step(length):
        state = checkpoint(model.encoder, ones(8, WIDTH), use_reentrant=False).sum(0)
        model.decoder(state.expand(length, WIDTH).clone()).sum().backward()

    summary = loop(model, step, [3, 3, 3, 5])
    assert (summary["steps"], light[-2:]) == ([2, 3], [False, True])
    assert of_passes(rows(summary)["encoder"], "flops")[:2] == [2 * linear_flops(8)] * 2
    assert of_passes(rows(summary)["decoder"], "flops") == [linear_flops(8, outputs=2) * n for n in (1, 2, 0)]


@pytest.mark.parametrize("timer", ["kernels", "events"])
@pytest.mark.parametrize("passes", [[1, 1, 1, 1, 2, 1], [2, 2, 2, 2, 1, 2]])
def test_a_step_with_more_or_fewer_passes_is_kept(passes, timer, light):
    model = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2)).cuda()

    def step(count):
        for index in range(count):
            model[index](ones(8 * (index + 1), WIDTH)).sum().backward()
        model.zero_grad()

    summary, second = loop(model, step, passes, timer=timer), linear_flops(16) * passes[2:].count(2)
    assert (summary["steps"], light[-4:]) == ([2, 3, 4, 5], [False, True, True, False])
    assert of_passes(rows(summary)["0"], "flops") == [4 * linear_flops(8), 4 * linear_flops(8), 0]
    assert of_passes(rows(summary)["1"], "flops") == [second, second, 0]
    if SEES_SAVED or timer == "events":
        assert summary["memory"]["saved_bytes"] == where_known(16 * WIDTH * 4)
    else:  # by allocations, which miss the second batch, as it is made before its forward begins
        assert summary["memory"]["saved_bytes"] == 8 * WIDTH * 4


@pytest.mark.parametrize("timer", ["kernels", "events"])
def test_a_loss_of_varying_size_loses_no_step(timer):
    model = nn.Linear(WIDTH, WIDTH).cuda()
    summary = loop(model, lambda count: model(ones(8, WIDTH))[:count].exp().sum().backward(), range(1, 7), timer=timer)
    assert (summary["steps"], flops(summary)) == ([2, 3, 4, 5], (4 * linear_flops(8), 4 * linear_flops(8), 0))


def test_a_light_step_that_goes_higher_has_its_own_peak_and_no_guess_of_what_that_holds(light):
    model, extra = nn.Linear(WIDTH, WIDTH).cuda(), 2**28

    def step(index):
        model(ones(8, WIDTH)).sum().backward()
        if index == 3:
            levels.append(torch.cuda.memory_allocated() + extra)
            torch.empty(extra, dtype=torch.uint8, device="cuda")

    levels = []
    summary = loop(model, step, range(5))
    assert (summary["steps"], light[-3:]) == ([2, 3, 4], [False, True, False])
    assert (summary["memory"]["peak_bytes"], summary["memory"]["at_peak"]) == (levels[0], None)
    assert "peak-unexplained" in finding_ids(summary)


def test_a_teacher_outside_the_model_is_recorded_beside_light_calls(light):
    teacher, student = nn.Linear(WIDTH, WIDTH).cuda(), nn.Linear(WIDTH, WIDTH).cuda()

    def step(_):
        with torch.no_grad():
            target = teacher(ones(8, WIDTH))
        (student(ones(8, WIDTH)) - target).sum().backward()

    summary = loop(student, step, range(5))
    assert (light[-3:], flops(summary)) == ([False, True, True], (6 * linear_flops(8), 3 * linear_flops(8), 0))


def test_a_layer_that_is_unfrozen_inside_the_window_is_counted():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)).cuda().requires_grad_(False)
    model[1].requires_grad_()

    def step(index):
        model(ones(8, WIDTH)).sum().backward()
        model[0].requires_grad_(index >= 3)

    summary = loop(model, step, range(7))
    assert [rows(summary)[name]["backward"]["flops"] / linear_flops(8) for name in "01"] == [3, 2 + 2 * 3]


def test_a_matmul_between_the_calls_keeps_steps_in_full(light):
    model = nn.Linear(WIDTH, WIDTH).cuda()
    summary = loop(model, lambda n: functional.linear(model(ones(8, WIDTH)), ones(n, WIDTH)).sum().backward(), range(5))
    assert not any(light)
    assert rows(summary)["(outside modules)"]["backward"]["flops"] == linear_flops(8, outputs=2 + 3 + 4)


def test_a_test_of_a_tensor_is_a_synchronisation_in_light_steps_too(light):
    class Checked(nn.Linear):
        def forward(self, x):
            bool(x.any())
            return super().forward(x)

    model = Checked(WIDTH, WIDTH).cuda()
    summary = loop(model, lambda _: model(ones(8, WIDTH)).sum().backward(), range(5))
    (sync,) = (stall for stall in summary["stalls"] if stall["cause"] == "sync")
    assert (light[-3:], sync["count"], sync["layer"]) == ([False, True, True], 3, "")
    assert "test_light_steps.py" in sync["source"]


def test_times_are_the_steps_own(simulation, light):
    """A copy's time goes by its bytes, which neither its name nor any allocation tells."""

    class Loading(nn.Linear):
        def forward(self, x, size):
            on_gpu[:size].copy_(on_host[:size], non_blocking=True)
            return super().forward(x)

    on_host = torch.ones(10**6, dtype=torch.uint8).pin_memory()
    model, on_gpu, sizes = Loading(WIDTH, WIDTH).cuda(), on_host.cuda(), [10, 10, 10, 10**5, 10**6]
    summary = loop(model, lambda size: model(ones(8, WIDTH), size), sizes)
    (copies,) = summary["copies"]
    assert light[-3:] == [False, True, True]
    assert copies["time_s"] == pytest.approx(3e-6 + sum(sizes[2:]) / 25e9, abs=1e-8)
    assert rows(summary)[""]["forward"]["counted_time_s"] == pytest.approx(3 * matmul_s(linear_flops(8)), abs=1e-8)


def test_operators_on_the_host_that_hold_the_gpu_up_keep_steps_in_full(light, monkeypatch):
    class Sorting(nn.Linear):
        def forward(self, x):
            torch.rand(300_000).sort()
            return super().forward(x)

    monkeypatch.setattr(repeats, "_NOTABLE_SHARE", NOTABLE_SHARE)
    model = Sorting(WIDTH, WIDTH).cuda()
    assert loop(model, lambda _: model(ones(8, WIDTH)), range(5))["steps"] == [2, 3, 4]
    assert not any(light)


@pytest.mark.parametrize("timer", ["kernels", "events"])
def test_no_optimizer_is_kept_alive_between_steps(timer):
    model = nn.Linear(WIDTH, WIDTH).cuda()
    with profile(model, steps="1-4", timer=timer) as profiler:
        for _ in range(5):
            optimizer = torch.optim.Adam(model.parameters())
            with profiler.step():
                model(ones(8, WIDTH)).sum().backward()
                optimizer.step()
            reference, optimizer = weakref.ref(optimizer), None
            gc.collect()
            assert reference() is None


def test_operators_are_recorded_again_after_an_error_in_a_light_step():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Identity()).cuda()
    model[1].register_forward_pre_hook(lambda *_: 1 / divisors.pop(0) and None)
    divisors = [1, 1, 1, 0]
    with pytest.raises(ZeroDivisionError):
        loop(model, lambda _: model(ones(8, WIDTH)), range(4))
    with torch.profiler.profile() as theirs:
        ones(2).add_(1)
    assert "aten::add_" in {event.name for event in theirs.events()}
