"""Each byte that a model holds is in one figure, and each step is described as it ran."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.data import DataLoader

from lightning_gpuprof import GPUProfiler, profile
from lightning_gpuprof.formats.saved_profile import read_records
from lightning_gpuprof.schema.records import Step
from tests.support.training import BATCH, HIDDEN, IN, OUT, SEES_SAVED, Task, finding_ids, mlp, rows, trainer

X = torch.ones(BATCH, IN)


def summary_of(model, step=lambda: None, steps=1):
    with profile(model, steps=steps - 1) as prof:
        for _ in range(steps):
            with prof.step():
                step()
    return prof.result.to_dict()


def sizes(model):
    memory = summary_of(model)["memory"]
    return memory["param_bytes"], memory["buffer_bytes"]


def holding(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        if isinstance(tensor, nn.Parameter):
            module.register_parameter(name, tensor)
        else:
            module.register_buffer(name, tensor)
    return module


def test_codes_and_scales_in_buffers():
    assert sizes(holding(codes=torch.zeros(64, 128, dtype=torch.int8), scales=torch.ones(64))) == (0, 8448)


def test_a_cached_tensor_counts_as_a_buffer():
    model = nn.Module()
    model.mask = torch.ones(8, 8, dtype=torch.bool)
    assert sizes(model) == (0, 64)


@pytest.mark.parametrize(("nested", "expected"), [(False, 4096 + 128 * 4), (True, 4096 + 128 + 4)])
def test_packed_weights_count_with_their_scales(nested, expected):
    """As bitsandbytes keeps a 64 by 128 weight in NF4, with a scale for each 64 values."""
    weight = nn.Parameter(torch.zeros(4096, 1, dtype=torch.uint8), requires_grad=False)
    scales = torch.zeros(128, dtype=torch.uint8 if nested else torch.float32)
    scales_of_scales = SimpleNamespace(absmax=torch.ones(1)) if nested else None
    weight.quant_state = SimpleNamespace(absmax=scales, shape=(64, 128), state2=scales_of_scales)
    assert sizes(holding(weight=weight)) == (expected, 0)


def test_a_shared_storage_counts_once():
    flat = torch.ones(100)
    model = holding(
        first=nn.Parameter(flat[:60]), second=nn.Parameter(flat[60:]), again=nn.Parameter(flat[:60]), whole=flat
    )
    model.register_buffer("expanded", torch.ones(1).expand(1000))
    assert sizes(model) == (400, 4)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_and_wrapped_tensors_count_what_they_store():
    class Wrapper(torch.Tensor):
        def __new__(cls, codes):
            wrapper = torch.Tensor._make_wrapper_subclass(cls, (64, 64))
            wrapper.codes = codes
            return wrapper

        @classmethod
        def __torch_dispatch__(cls, *args, **kwargs):
            raise NotImplementedError

    assert sizes(holding(matrix=torch.eye(10).to_sparse_csr())) == (0, 11 * 8 + 10 * 8 + 10 * 4)
    assert sizes(holding(wrapped=Wrapper(torch.zeros(2048, dtype=torch.uint8)))) == (0, 2048)
    assert sizes(holding(wrapped=Wrapper(None))) == (0, None)


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantiz)")
def test_weights_that_do_not_show_their_size_are_unknown():
    assert sizes(torch.ao.quantization.quantize_dynamic(mlp()))[0] is None


def test_a_wrapped_optimizers_state_counts_once():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner, self.state = inner, inner.state

        def step(self):
            self.inner.step()

    model = mlp()
    optimizer = Wrapper(torch.optim.SGD(model.parameters(), momentum=0.9))
    memory = summary_of(model, lambda: (model(X).sum().backward(), optimizer.step()))["memory"]
    assert memory["optimizer_bytes"] == memory["param_bytes"] == 4 * ((IN + 1) * HIDDEN + (HIDDEN + 1) * OUT)


def test_a_second_optimizers_loaded_state_counts_before_it_steps():
    model = nn.Sequential(nn.Linear(IN, HIDDEN, bias=False), nn.Linear(HIDDEN, OUT, bias=False))
    waiting, stepping = (torch.optim.SGD(layer.parameters(), momentum=0.9) for layer in model)
    waiting.load_state_dict(waiting.state_dict() | {"state": {0: {"momentum_buffer": torch.ones(HIDDEN, IN)}}})
    memory = summary_of(model, lambda: (model(X).sum().backward(), stepping.step()), steps=2)["memory"]
    assert memory["optimizer_bytes"] == 4 * (IN * HIDDEN + HIDDEN * OUT)


def test_the_state_of_master_copies_is_unknown_not_zero():
    model = mlp()
    masters = [parameter.detach().clone() for parameter in model.parameters()]
    optimizer = torch.optim.Adam(masters)

    def step():
        model(X).sum().backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad
        optimizer.step()

    assert summary_of(model, step)["memory"]["optimizer_bytes"] is None


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("how", ["script", "trace"])
def test_a_scripted_block_gets_its_own_backward(how):
    block = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU())
    block = torch.jit.script(block) if how == "script" else torch.jit.trace(block, torch.ones(BATCH, HIDDEN))
    model = nn.Sequential(nn.Linear(IN, HIDDEN), block, nn.Linear(HIDDEN, OUT))
    summary = summary_of(model, lambda: model(X).sum().backward(), steps=6)
    backward = [rows(summary)[name]["backward"]["flops"] for name in "012"]
    assert backward == [2 * BATCH * IN * HIDDEN, 2 * 4 * BATCH * HIDDEN * HIDDEN, 4 * BATCH * HIDDEN * OUT]
    if summary["memory"]["saved_bytes"] is None:
        assert "no-saved-bytes" in finding_ids(summary)
    else:  # TorchScript left the block to eager autograd
        assert SEES_SAVED and summary["memory"]["saved_bytes"] == 4 * BATCH * (IN + 3 * HIDDEN)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3, IN, IN))

    def forward(self, x):
        return torch.bmm(self.weight[torch.arange(BATCH) % 3], x.unsqueeze(-1))


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.halves = nn.ParameterList(torch.ones(IN // 2, IN) for _ in range(2))

    def forward(self, x):
        return x @ torch.cat(list(self.halves)).T


@pytest.mark.parametrize(
    ("layer", "is_split"),
    [
        (Experts, True),
        (Fused, True),
        (lambda: parametrizations.weight_norm(nn.Linear(IN, IN)), True),
        (lambda: nn.Sequential(nn.RMSNorm(IN), nn.Linear(IN, IN)), True),
        (lambda: prune.identity(nn.Linear(IN, IN), "weight"), False),
    ],
)
def test_gradients_of_computed_weights_are_right_or_unsplit(layer, is_split):
    model, matmul = layer(), 2 * BATCH * IN * IN
    gradients = summary_of(model, lambda: model(X.clone().requires_grad_()).sum().backward())["gradients"]
    assert list(gradients.values()) == ([matmul, matmul, 0] if is_split else [0, 0, 2 * matmul])


def test_a_reloaded_loader_gives_its_own_batch_size():
    class Growing(Task):
        def train_dataloader(self):
            size = (4, 32)[self.current_epoch]
            return DataLoader(torch.ones(20 * size, IN), batch_size=size)

    profiler = GPUProfiler("35-37")
    trainer(profiler, max_epochs=2, reload_dataloaders_every_n_epochs=1, limit_val_batches=0).fit(Growing())
    summary = profiler.result.to_dict()
    steady = [4] * 10 + [32] * 16  # steps 10 to 34, and 39
    assert summary["samples_per_s"] * summary["step_time_s"] == pytest.approx(sum(steady) / len(steady))


def test_a_module_that_is_added_inside_a_window_gets_its_row():
    model = nn.Sequential(nn.Linear(IN, IN))
    with profile(model, steps="0-1") as prof:
        for _ in range(2):
            with prof.step():
                model(X).sum().backward()
            model.append(nn.Linear(IN, IN))
    assert rows(prof.result.to_dict())["1"]["forward"]["flops"] == 2 * BATCH * IN * IN


class Words(nn.Module):
    """More positions than tokens in its tables, and more ids for its relative bias than for either."""

    def __init__(self):
        super().__init__()
        self.positions, self.tokens, self.bias = nn.Embedding(64, IN), nn.Embedding(10, IN), nn.Embedding(4, 1)

    def forward(self, ids):
        length = ids.shape[1]
        bias = self.bias(torch.zeros(length, length, dtype=torch.long)).sum()
        return self.positions(torch.arange(length)[None]) + self.tokens(ids) + bias


def test_tokens_are_the_ids_of_the_token_embedding():
    def tokens(model, batch):
        summary_of(model, lambda: model(batch).sum().backward())
        (file,) = sorted(Path("gpuprof").glob("*/rank0.jsonl"), key=os.path.getmtime)[-1:]
        return next(record.tokens for record in read_records(file) if isinstance(record, Step))

    assert tokens(Words(), torch.zeros(3, 20, dtype=torch.long)) == 60
    assert tokens(mlp(), X) is None
    assert tokens(nn.Embedding(10, IN), torch.zeros(BATCH, dtype=torch.long)) is None  # class labels


def test_tokens_are_counted_where_another_weight_stands_in_during_the_call():
    """As under FSDP."""

    class LanguageModel(nn.Sequential):
        def get_input_embeddings(self):
            return self[0]

    model, ids = LanguageModel(nn.Embedding(10, IN)), torch.zeros(3, 20, dtype=torch.long)
    gathered = {"0.weight": nn.Parameter(torch.ones(10, IN))}
    summary_of(model, lambda: torch.func.functional_call(model, gathered, ids).sum().backward())
    (file,) = Path("gpuprof").glob("*/rank0.jsonl")
    assert next(record.tokens for record in read_records(file) if isinstance(record, Step)) == 60


def test_counting_tokens_runs_no_parametrization():
    def random_state(enabled):
        torch.manual_seed(0)
        model = parametrize.register_parametrization(nn.Embedding(10, IN), "weight", nn.Dropout())
        with profile(model, 0, enabled=enabled) as prof, prof.step():
            model(torch.zeros(3, 20, dtype=torch.long)).sum().backward()
        return torch.get_rng_state()

    assert torch.equal(random_state(enabled=True), random_state(enabled=False))


@pytest.mark.parametrize(
    ("batch_size", "arrange", "samples"),
    [(8, lambda batch: batch.transpose(0, 1), 8), (8, lambda batch: batch, 8), (1, lambda batch: batch[0, :, None], 1)],
    ids=["time first", "batch first", "one sample in pieces"],
)
def test_a_plain_loops_samples_are_the_loaders_on_any_axis(batch_size, arrange, samples):
    model = nn.Linear(IN, IN)
    with profile(model, 0) as prof:
        batch = next(iter(DataLoader(torch.ones(8, 5, IN), batch_size)))
        with prof.step():
            model(arrange(batch)).sum().backward()
    (file,) = Path("gpuprof").glob("*/rank0.jsonl")
    assert [record.samples for record in read_records(file) if isinstance(record, Step)] == [samples]
