"""Models that draw lots, convert themselves in forward, have lost a tie, or were loaded by bitsandbytes."""

import copy
import random
from random import random as imported_by_name
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import transformers as tf
from accelerate import init_empty_weights
from torch import nn

from lightning_gpuprof import estimate
from lightning_gpuprof.errors import InputError
from tests.support.training import finding_ids, flops, rows

WIDTH, BATCH, DEPTH = 64, 4, 3
MATMUL = 2 * BATCH * WIDTH**2
DATA = torch.ones(BATCH, WIDTH)
TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


def estimated(model, step=None, **options):
    return estimate(model, step or (lambda: model(DATA).sum()), **options).to_dict()


def forward_flops(summary):
    return summary["phases"]["forward"]["flops"]


class Chancy(nn.ModuleList):
    """Each layer has a function that says whether it runs."""

    def __init__(self, *decisions):
        super().__init__(nn.Linear(WIDTH, WIDTH) for _ in decisions)
        self.decisions = decisions

    def forward(self, x):
        for layer, runs in zip(self, self.decisions, strict=True):
            x = layer(x) if runs() else x
        return x


RARELY = {
    "torch, high": lambda: torch.rand([]) > 0.99,
    "torch, low": lambda: torch.rand(1).item() < 0.01,
    "one for each layer": lambda: torch.empty(DEPTH).uniform_(2, 3)[1] < 2.01,
    "Bernoulli": lambda: torch.distributions.Bernoulli(0.01).sample(),
    "not Bernoulli": lambda: not torch.empty(1).bernoulli_(0.99),
    "numpy, high": lambda: np.random.uniform(0, 10) > 9.9,
    "numpy, low": lambda: np.random.rand(1).item() < 0.01,
    "Python": lambda: random.uniform(0, 1) < 0.01,
    "imported by name": lambda: imported_by_name() > 0.99,
    "torch, whole and high": lambda: torch.randint(3, 1000, ()) == 999,
    "torch, whole and low": lambda: torch.randint(1000, (1,)).item() == 0,
    "numpy's Bernoulli": lambda: np.random.binomial(1, 0.05),
    "numpy's choice": lambda: np.random.choice([False, True], p=[0.95, 0.05]),
    "Python, whole": lambda: random.randint(1, 20) == 1,
}


def test_every_layer_that_can_run_counts_whichever_way_it_is_drawn():
    never = (lambda: torch.rand([]) < 0, lambda: torch.bernoulli(torch.zeros(())))
    summary = estimated(Chancy(*RARELY.values(), *never))
    ran = [name for index, name in enumerate(RARELY) if rows(summary)[str(index)]["forward"]["flops"]]
    assert ran == list(RARELY) and forward_flops(summary) == len(RARELY) * MATMUL
    assert "random-branches" in finding_ids(summary)


def test_a_random_size_counts_as_its_largest():
    model = nn.Linear(WIDTH, WIDTH)
    summary = estimated(model, lambda: model(torch.ones(random.choice([8, 64, 16, 32]), WIDTH)).sum())
    assert forward_flops(summary) == 2 * 64 * WIDTH**2


def test_draws_that_decide_nothing_get_no_note_and_a_loop_on_them_ends():
    def step():
        while random.random() > 0.5:
            pass
        return model(DATA * torch.rand(WIDTH)).sum()

    model = nn.Linear(WIDTH, WIDTH)
    assert "random-branches" not in finding_ids(estimated(model, step))


def test_layer_drop_and_spec_augment_do_not_depend_on_the_seed():
    def memory_and_flops(layerdrop, seed):
        sizes = {"conv_dim": [8], "conv_stride": [5], "conv_kernel": [10], "num_conv_pos_embedding_groups": 2}
        model = tf.Wav2Vec2Model(tf.Wav2Vec2Config(**TINY, **sizes, layerdrop=layerdrop, mask_time_prob=0.3)).train()
        tf.set_seed(seed)
        expected = (random.random(), np.random.rand(), torch.rand([]))
        tf.set_seed(seed)
        summary = estimated(model, lambda: model(torch.ones(2, 500)).last_hidden_state.sum())
        assert (random.random(), np.random.rand(), torch.rand([])) == expected
        return summary["memory"]["peak_bytes"], flops(summary)

    assert memory_and_flops(0.9, seed=1) == memory_and_flops(0, seed=2)


@pytest.mark.parametrize(
    ("convert", "dtype"),
    [
        (lambda module: module.to(torch.float32), torch.float32),
        (lambda module: module.cuda(), torch.float32),
        (lambda module: module.half(), torch.float16),
        (lambda module: module.to("cuda:0", torch.float64), torch.float64),
    ],
)
def test_a_module_that_forward_converts_counts_as_converted_before(convert, dtype):
    def build():
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))

    model, teacher, data = build(), build().requires_grad_(False), DATA.to(dtype)
    before = copy.deepcopy([model.state_dict(), teacher.state_dict()])
    summary = estimated(model, lambda: convert(teacher)(convert(model)(data)).sum(), optimizer=torch.optim.Adam)

    assert forward_flops(summary) == 2 * MATMUL
    assert summary["memory"]["param_bytes"] == summary["memory"]["grad_bytes"] == (WIDTH + 3) * WIDTH * dtype.itemsize
    torch.testing.assert_close([model.state_dict(), teacher.state_dict()], before, rtol=0, atol=0)


def test_the_router_of_a_switch_transformer_stays_in_float32():
    sizes = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_heads": 2, "num_experts": 2, "vocab_size": 32}
    config = tf.SwitchTransformersConfig(**sizes, num_layers=2, num_sparse_encoder_layers=1)
    model = tf.SwitchTransformersEncoderModel(config).train()
    tokens = torch.zeros(2, 8, dtype=torch.long)
    summary = estimated(model, lambda: model(tokens).last_hidden_state.sum(), precision="bf16-true", device="L4")
    assert summary["memory"]["param_bytes"] == 2 * model.num_parameters() + 2 * 16 * 2


def tied_pair():
    model = nn.Sequential(nn.Embedding(100, 16), nn.Linear(16, 100, bias=False))
    model[1].weight = model[0].weight
    return model


def llama(tied=True):
    return tf.LlamaForCausalLM(tf.LlamaConfig(**TINY, vocab_size=100, tie_word_embeddings=tied))


@pytest.mark.parametrize(
    "build",
    [tied_pair, lambda: llama().bfloat16(), lambda: llama(tied=False)],
    ids=["by assignment", "by its config, and cast", "not tied"],
)
def test_a_model_under_init_empty_weights_is_tied_as_a_real_one(build):
    with init_empty_weights():
        model = build()
    parameters = list(map(id, model.parameters()))
    memory = estimated(model, lambda: model(torch.zeros(1, 4, dtype=torch.long))[0].sum())["memory"]
    assert memory["param_bytes"] == memory["grad_bytes"] == sum(weight.nbytes for weight in build().parameters())
    assert list(map(id, model.parameters())) == parameters


class Params4bit(nn.Parameter):
    """These four have the names, shapes and attributes of bitsandbytes' classes."""


class Int8Params(nn.Parameter):
    has_fp16_weights = False


class Linear8bitLt(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs, bias=False)
        self.weight = Int8Params(torch.zeros(outputs, inputs, dtype=torch.int8), requires_grad=False)

    def forward(self, x):
        raise AssertionError("its kernels cannot run on fake tensors")


class Linear4bit(Linear8bitLt):
    def __init__(self, inputs, outputs, nested=False):
        super().__init__(inputs, outputs)
        self.weight = Params4bit(torch.zeros(outputs * inputs // 2, 1, dtype=torch.uint8), requires_grad=False)
        self.weight.quant_state = SimpleNamespace(blocksize=64, nested=nested, quant_type="nf4")
        self.compute_dtype = torch.bfloat16


@pytest.mark.parametrize(
    ("layer", "bits"),  # the QLoRA paper's 4.5 and 4.127
    [(Linear4bit, 4.5), (lambda *sizes: Linear4bit(*sizes, nested=True), 4.127), (Linear8bitLt, 8)],
)
def test_a_model_that_bitsandbytes_loaded(layer, bits):
    model = nn.Sequential(layer(WIDTH, 4096), layer(4096, 2048))
    packed = model[1].weight
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["0"]), model)
    summary = estimated(model, optimizer=torch.optim.AdamW, device="L4")

    assert rows(summary)["1"]["param_bytes"] * 8 / (4096 * 2048) == pytest.approx(bits, rel=2e-3)
    assert rows(summary)["1"]["forward"]["flops"] == rows(summary)["1"]["backward"]["flops"] == 2 * BATCH * 4096 * 2048
    assert summary["memory"]["grad_bytes"] == 2 * (WIDTH + 4096) * model[0].lora_A.default.weight.element_size()
    assert "quantized" in finding_ids(summary) and model[1].weight is packed


def test_other_packed_weights_are_refused():
    model = nn.Embedding(8, 8)
    model.weight = Params4bit(torch.zeros(32, 1, dtype=torch.uint8), requires_grad=False)
    with pytest.raises(InputError, match=r"Embedding\.weight is a Params4bit"):
        estimated(model)


def test_the_mean_of_a_squared_error_keeps_the_storage_of_its_elements():
    model, target = nn.Linear(WIDTH, 4096), torch.ones(4096, 4096, device="meta")
    memory = estimated(model, lambda: nn.functional.mse_loss(model(target[:, :WIDTH]), target))["memory"]
    tensors = ("output", "target", "loss", "gradient")
    assert memory["peak_bytes"] == pytest.approx(len(tensors) * target.nbytes, rel=0.02)


def test_code_that_asks_about_cudas_autocast_is_told_of_the_estimates():
    model, answers = nn.Linear(WIDTH, WIDTH), []

    def step():
        answers.append((torch.is_autocast_enabled(), torch.get_autocast_dtype("cuda")))
        return model(DATA).sum()

    estimated(model, step, precision="bf16-mixed", device="L4")
    assert answers == [(True, torch.bfloat16)]
