"""What each method trains, from closed formulas and from peft, and that a model is left as it was."""

import copy
import sys

import lightning
import peft
import pytest
import timm
import torch
import torchmetrics
import torchvision
import transformers
from torch import nn

from lightning_gpuprof import estimate, methods
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.estimation.model_structure import repeated_blocks
from tests.support.training import flops

WIDTH, INNER, LAYERS, VOCABULARY, TOKENS = 16, 24, 3, 50, 8
SIZES = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": LAYERS, "vocab_size": VOCABULARY}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "use_cache": False}
BLOCK_WEIGHTS = 4 * WIDTH * WIDTH + 3 * WIDTH * INNER
BLOCK_SIDES = 4 * 2 * WIDTH + 3 * (WIDTH + INNER)  # the inputs and outputs of its seven linear layers
HEAD = WIDTH * VOCABULARY
ALL_WEIGHTS = LAYERS * (BLOCK_WEIGHTS + 2 * WIDTH) + WIDTH + 2 * HEAD  # with the norms and the embedding
IDS = torch.zeros(1, TOKENS, dtype=torch.long)


def language_model(kind="llama", auto=transformers.AutoModelForCausalLM, **settings):
    return auto.from_config(transformers.AutoConfig.for_model(kind, **SIZES | settings)).train()


def estimated(model):
    step = lambda: model(input_ids=IDS, labels=IDS).loss  # noqa: E731
    return estimate(model, step, torch.optim.AdamW, device="L4").to_dict()


def trainable(model):
    return {name: parameter.numel() for name, parameter in model.named_parameters() if parameter.requires_grad}


def trained_by(method, model):
    with methods.applied(methods.parse(method), model):
        return trainable(model)


def layers_trained_by(method, model):
    return {name.rpartition(".")[0].partition(".lora_")[0] for name in trained_by(method, model)}


def state(model):
    """The identity of all that the modules hold, and the values of the weights."""
    held = [
        (name, key, [(each, id(value[each])) for each in value] if isinstance(value, dict) else id(value))
        for name, module in model.named_modules()
        for key, value in vars(module).items()
    ]
    return held, [(each.requires_grad, each.tolist()) for each in model.parameters()], torch.get_rng_state().tolist()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(4), nn.Linear(4, 4)

    def forward(self, x, scale=1):
        return x + scale * self.linear(self.norm(x)).tanh()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Linear(2, 4), nn.ModuleList(Block() for _ in range(3))
        self.decide = nn.Linear(4, 3)

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x, scale=2)
        return self.decide(x)


class PerceptualLoss(Net):
    pass


def task(**parts):
    module = lightning.LightningModule()
    for name, part in parts.items():
        module.add_module(name, part)
    return module


@pytest.mark.parametrize("name", ["full", "head", "last:2", "norm", "bias", "lora", "dora:4", "qlora:8+checkpointing"])
def test_a_name_is_written_as_it_was_read(name):
    method = methods.parse(name)
    assert str(method) == name
    assert method.quantize == ("nf4" if "qlora" in name else None)
    assert method.has_adapters == ("ora" in name)


@pytest.mark.parametrize("name", ["", "last", "last:0", "lora:x", "full:2", "lora+fsdp", "checkpointing", "lora:-1"])
def test_a_wrong_name_lists_the_methods(name):
    with pytest.raises(InputError, match=r"is no method. Use full, head, last:N"):
        methods.parse(name)


@pytest.mark.parametrize(
    ("method", "count"),
    [
        ("full", ALL_WEIGHTS),
        ("head", HEAD),
        ("last:2", 2 * (BLOCK_WEIGHTS + 2 * WIDTH) + HEAD),
        ("norm", (2 * LAYERS + 1) * WIDTH + HEAD),
        ("bias", HEAD),
        ("lora", 16 * LAYERS * BLOCK_SIDES),
        ("qlora:4+checkpointing", 4 * LAYERS * BLOCK_SIDES),
        ("dora:2", LAYERS * (2 * BLOCK_SIDES + 5 * WIDTH + 2 * INNER)),
    ],
)
def test_what_trains_in_a_llama_and_that_it_is_undone(method, count):
    model = language_model()
    model.model.layers[0].requires_grad_(False)
    before = state(model)
    assert sum(trained_by(method, model).values()) == count
    assert state(model) == before


@pytest.mark.parametrize(
    ("kind", "settings", "dora"),
    [
        ("llama", {"tie_word_embeddings": True, "dtype": torch.bfloat16}, True),
        ("gpt2", {}, False),
        ("mixtral", {"num_local_experts": 4}, False),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_adapters_give_the_estimate_that_pefts_own_do(kind, settings, dora):
    model = language_model(kind, num_hidden_layers=1, **settings)
    config = peft.LoraConfig(r=16, target_modules="all-linear", use_dora=dora)
    theirs = estimated(peft.get_peft_model(copy.deepcopy(model), config))
    with methods.applied(methods.parse("dora" if dora else "lora"), task(model=model)):
        ours = estimated(model)
    assert flops(ours) == flops(theirs)
    for key in ("param_bytes", "grad_bytes", "peak_bytes"):
        assert ours["memory"][key] == theirs["memory"][key]


def test_the_flops_of_training_the_head_alone():
    model = language_model()
    with methods.applied(methods.parse("head"), model):
        assert flops(estimated(model))[1:] == (2 * TOKENS * HEAD, 0)


def test_a_method_starts_from_the_model_without_its_own_adapters():
    plain = {"full": ALL_WEIGHTS, "lora:2": 2 * LAYERS * BLOCK_SIDES, "head": HEAD}
    config = peft.LoraConfig(r=5, target_modules=["q_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(language_model(), config)
    before = state(model)
    assert {method: sum(trained_by(method, model).values()) for method in plain} == plain
    assert state(model) == before
    with methods.applied(methods.parse("lora:2"), model):
        assert estimated(model)["trainable_params"] == plain["lora:2"]


def test_planning_reads_no_weights():
    model = language_model()
    with methods.applied(methods.parse("dora"), model):
        assert all(each.is_meta == ("lora_" in name) for name, each in model.named_parameters())


def test_the_head_trains_with_adapters_unless_it_predicts_tokens():
    classifier = language_model("bert", transformers.AutoModelForSequenceClassification)
    assert {"classifier.weight", "classifier.bias"} == {n for n in trained_by("lora", classifier) if "lora_" not in n}
    # Two classes, like the two rows of BERT's table of segments.
    assert "own.weight" in trained_by("lora", task(encoder=classifier.bert, own=nn.Linear(WIDTH, 2)))
    hand_written = nn.Sequential(nn.Embedding(9, 4), Block(), Block(), nn.Linear(4, 9))
    assert layers_trained_by("lora", hand_written) == {"1.linear", "2.linear"}


@pytest.mark.parametrize(
    ("build", "head", "last", "blocks"),
    [
        (torchvision.models.resnet18, "fc", "layer4.1", 8),
        (torchvision.models.mobilenet_v2, "classifier.1", "features.18", 19),
        (lambda: timm.create_model("convnext_atto"), "head.fc", "stages.3.blocks.1", 12),
        (lambda: language_model("gpt2", tie_word_embeddings=False), "lm_head", "transformer.h.2", LAYERS),
        (Net, "decide", "blocks.2", 3),
        (lambda: task(fc=nn.Linear(4, 2), block1=Block(), block2=Block()), "fc", "block2", 2),
        (
            lambda: task(ups=nn.ModuleList([Block()]), mid=nn.ModuleList([Block()]), head=Block().linear),
            "head",
            "ups.0",
            2,
        ),
    ],
)
def test_the_head_and_the_last_block(build, head, last, blocks):
    with torch.device("meta"):
        net = build()
        model = task(net=net, teacher=Net().requires_grad_(False), loss=PerceptualLoss())
    model.accuracy = torchmetrics.Accuracy("binary")
    assert len(repeated_blocks(net)) == blocks
    assert layers_trained_by("head", model) == {f"net.{head}"}
    expected = {f"net.{part}.{name}" for part in (head, last) for name, _ in net.get_submodule(part).named_parameters()}
    assert set(trained_by("last:1", model)) == expected


def test_single_layers_are_blocks_where_nothing_larger_repeats():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2), nn.Linear(2, 2))
    assert layers_trained_by("last:1", model) == {"2", "3"}


def test_blocks_are_called_and_stay_the_same_with_adapters():
    tables = nn.ModuleDict({"tokens": nn.Embedding(9, 4), "positions": nn.Embedding(5, 4)})
    pairs = nn.ModuleList(nn.ModuleList([Block(), Block()]) for _ in range(2))
    model = task(tables=tables, pairs=pairs, head=nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)))
    expected = [block for pair in pairs for block in pair]
    assert repeated_blocks(model) == expected
    with methods.applied(methods.parse("lora"), model):
        assert repeated_blocks(model) == expected


def test_adapters_go_on_the_convolutions_that_peft_can_adapt():
    convolutions = [nn.Conv2d(8, 8, 3, stride=2, groups=groups) for groups in (1, 2, 8)]
    model = nn.Sequential(*convolutions, nn.Conv2d(8, 2, 1))
    assert layers_trained_by("lora:4", model) == {"0", "1", "3"}
    assert layers_trained_by("dora:4", model) == {"0", "3"}
    with methods.applied(methods.parse("lora:4"), model):
        assert sum(trainable(model[0]).values()) == 4 * (8 * 3 * 3 + 8)
        assert model[0].stride == (2, 2)


@pytest.mark.parametrize("method", ["lora:2+checkpointing", "dora:2", "norm", "bias", "last:1+checkpointing"])
def test_real_training_changes_only_what_trains(method):
    attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    model, data = nn.Sequential(attention, Block(), Block(), nn.Linear(4, 2)), torch.randn(2, 3, 4)
    output = model(data)
    methods.apply(methods.parse(method), model)
    torch.testing.assert_close(model(data), output)
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    optimizer = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.1)
    for _ in range(2):
        model(data).square().sum().backward()
        optimizer.step()
    changed = {name for name, each in model.named_parameters() if not torch.allclose(each, before[name], atol=1e-5)}
    assert changed == set(trainable(model))
    assert any("self_attn" in name for name in changed) == method.startswith(("lora", "bias"))


def test_wrapped_blocks_run_twice_with_the_same_names_and_gradients():
    model, data = Net(), torch.randn(5, 2)
    gradients = torch.autograd.grad(model(data).sum(), model.parameters())
    before, names = state(model), list(model.state_dict())
    with methods.checkpointing(model, True):
        assert methods.is_checkpointed(model) and list(model.state_dict()) == names
        torch.testing.assert_close(torch.autograd.grad(model(data).sum(), model.parameters()), gradients)
        assert flops(estimate(model, lambda: model(data).sum()).to_dict())[2] == 3 * 2 * 5 * 4 * 4
        with methods.checkpointing(model, False):
            assert flops(estimate(model, lambda: model(data).sum()).to_dict())[2] == 0
    assert state(model) == before


def test_a_librarys_own_switch_is_used_and_can_be_turned_off():
    model = task(text=language_model(), image=timm.create_model("test_vit"), own=Net())
    before = state(model)
    with methods.checkpointing(model, True):
        assert model.text.model.layers[0].gradient_checkpointing and model.image.grad_checkpointing
        assert [module for module in model.modules() if "forward" in vars(module)] == list(model.own.blocks)
        assert flops(estimated(model.text))[2] > 0
        with methods.checkpointing(model, False), methods.applied(methods.parse("head"), model.text):
            assert not methods.is_checkpointed(model)
            assert flops(estimated(model.text))[1:] == (2 * TOKENS * HEAD, 0)
    assert state(model) == before


@pytest.mark.parametrize(
    ("method", "build", "message"),
    [
        (
            "head",
            lambda: language_model("bert", transformers.AutoModel),
            r"BertModel has no clear head.*requires_grad_",
        ),
        ("last:1", Block, r"Block has none.*requires_grad_"),
        ("last:4", Net, "Use last:3 or less"),
        ("lora+checkpointing", lambda: nn.Sequential(Block(), nn.Linear(4, 2)), "use_reentrant=False"),
        ("lora", Block, "no linear or convolution layer.*inject_adapter_in_model"),
    ],
)
def test_a_method_that_cannot_apply_says_what_to_do(method, build, message):
    model = build()
    before = state(model)
    with pytest.raises(InputError, match=message):
        trained_by(method, model)
    assert state(model) == before


def test_real_qlora_needs_a_quantized_model():
    with pytest.raises(InputError, match="load_in_4bit"):
        methods.apply(methods.parse("qlora"), Net())


def test_only_adapters_need_peft(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert layers_trained_by("head", Net()) == {"decide"}
    with pytest.raises(InputError, match=r"lora needs peft\. Run: pip install peft"):
        trained_by("lora", Net())
