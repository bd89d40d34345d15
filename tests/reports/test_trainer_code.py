"""The code that a plan prints does to a model what its method does."""

import functools
import sys
from types import SimpleNamespace

import peft
import pytest
import timm
import torch
import torchvision
import transformers as tf
from lightning import LightningModule

from lightning_gpuprof import methods
from lightning_gpuprof.planning.recipes import recipe_of
from lightning_gpuprof.reports.plan.trainer_code import trainer_code
from tests.support.plans import answer, plan

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
SIZES |= {"num_hidden_layers": 3, "vocab_size": 99}


def llama():
    return tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES))


def mixtral():
    return tf.MixtralForCausalLM(tf.MixtralConfig(**SIZES))


def shared_expert():
    return tf.Qwen2MoeForCausalLM(tf.Qwen2MoeConfig(**SIZES, num_experts=4, shared_expert_intermediate_size=8))


def attention():
    return torchvision.models.VisionTransformer(32, 16, num_layers=2, num_heads=2, hidden_dim=8, mlp_dim=8)


def bert():
    return tf.BertForSequenceClassification(tf.BertConfig(**SIZES))


def vit():
    return timm.create_model("vit_tiny_patch16_224", depth=2)


def mobilenet():
    return torchvision.models.mobilenet_v2(width_mult=0.25)


class Task(LightningModule):
    def __init__(self):
        super().__init__()
        self.network = llama()


def printed(make, name, trainer=None, **settings):
    model, method = make(), methods.parse(name)
    with methods.applied(method, model):
        recipes, expected = {name: recipe_of(method, model)}, state(model)
    chosen = plan(name, 1.0, **settings)
    blocks = ["transformers.models.llama.modeling_llama.LlamaDecoderLayer"]
    return "\n".join(
        trainer_code(answer(chosen, recipes=recipes, trainer=trainer, blocks=blocks), chosen).lines
    ), expected


def state(model):
    """The weights that train, and the modules that are recomputed."""
    trained = {name: weight.shape for name, weight in model.named_parameters() if weight.requires_grad}
    marks = ("forward", "gradient_checkpointing", "grad_checkpointing")
    return trained, [name for name, module in model.named_modules() if any(map(vars(module).get, marks))]


@pytest.fixture(autouse=True)
def _no_gpu_needed(monkeypatch):
    monkeypatch.setattr("lightning.pytorch.Trainer", dict)
    monkeypatch.setattr(sys.modules["torch.optim.optimizer"], "register_optimizer_step_post_hook", id)
    monkeypatch.setattr("transformers.TrainingArguments", functools.partial(tf.TrainingArguments, use_cpu=True))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        *((llama, name) for name in ("full+checkpointing", "head", "last:2", "norm", "lora:4", "dora")),
        (mixtral, "lora"),
        (shared_expert, "dora"),
        (attention, "lora"),
        (bert, "bias"),
        (bert, "lora+checkpointing"),
        (vit, "lora+checkpointing"),
        (mobilenet, "norm+checkpointing"),
        (mobilenet, "lora"),
        (Task, "lora+checkpointing"),
    ],
)
def test_the_code_applies_the_method(make, name):
    code, expected = printed(make, name, trainer="lightning" if make is Task else None)
    model = make().eval()
    exec(code, {"module" if make is Task else "model": model})
    assert state(model) == expected and (make is Task or model.training)
    assert len(code.splitlines()) < 25


def test_a_model_that_reads_its_convolutions_strides_runs_with_adapters():
    def whisper():
        sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 4}
        return tf.WhisperForConditionalGeneration(tf.WhisperConfig(**sizes))

    model = whisper()
    exec(printed(whisper, "lora", precision="32-true")[0], {"model": model})
    model(torch.zeros(1, 80, 8), labels=torch.ones(1, 2, dtype=torch.long)).loss.backward()
    assert model.model.encoder.conv1.lora_B.default.weight.grad is not None


def test_ddp_is_told_of_layers_that_are_dropped_at_random():
    def opt(layerdrop):
        return tf.OPTForCausalLM(tf.OPTConfig(**SIZES, ffn_dim=8, layerdrop=layerdrop))

    dropping, plain = functools.partial(opt, 0.1), functools.partial(opt, 0.0)
    assert 'strategy="ddp_find_unused_parameters_true"' in printed(dropping, "full", gpus=2)[0]
    assert "ddp_find_unused_parameters=True" in printed(dropping, "full", "transformers", gpus=2)[0]
    assert 'strategy="ddp"' in printed(plain, "full", gpus=2)[0]


def test_qlora_hands_each_adapted_weight_to_bitsandbytes(monkeypatch):
    class Linear4bit(torch.nn.Linear):
        def __init__(self, inputs, outputs, compute_dtype, device):
            super().__init__(inputs, outputs, device=device)

    def params_4bit(data, quant_type, module):
        module.quant_type = quant_type
        return torch.nn.Parameter(data, requires_grad=False)

    monkeypatch.setitem(sys.modules, "bitsandbytes.nn", SimpleNamespace(Linear4bit=Linear4bit, Params4bit=params_4bit))
    code, expected = printed(llama, "qlora")
    model = llama().bfloat16()
    tokens = torch.arange(8)[None]
    logits = model(tokens).logits
    exec(code, {"model": model})
    assert [layer.quant_type for layer in model.modules() if isinstance(layer, Linear4bit)] == ["nf4"] * 7 * 3
    assert state(model) == expected and torch.equal(model(tokens).logits, logits)


def test_a_module_of_the_older_package_gets_that_packages_trainer():
    base = type("LightningModule", (torch.nn.Linear,), {"__module__": "pytorch_lightning.core.module"})
    code, _ = printed(functools.partial(base, 2, 2), "full", "lightning", gpus=2, sharding="fsdp")
    assert "from pytorch_lightning import Trainer" in code and "from lightning" not in code


def test_lightnings_arguments_for_several_nodes():
    code, _ = printed(llama, "full", gpus=9, nodes=2, sharding="zero2", batch=3, accumulate=4)
    names = {"model": llama().bfloat16()}
    exec(code, names)
    assert names["batch_size"] == 3 and names["model"].dtype == torch.float32
    assert names["trainer"] == {
        "accelerator": "gpu",
        "devices": 3,
        "num_nodes": 3,
        "strategy": "deepspeed_stage_2",
        "accumulate_grad_batches": 4,
        "precision": "bf16-mixed",
    }


@pytest.mark.parametrize(("name", "sharding"), [("full+checkpointing", "fsdp"), ("lora", "ddp")])
def test_a_hugging_face_script_gets_training_arguments(name, sharding):
    code, _ = printed(llama, name, "transformers", gpus=4, sharding=sharding, batch=3, accumulate=2)
    names = {"model": llama()}
    exec(code, names)
    arguments, is_full = names["arguments"], name != "lora"
    assert (arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps) == (3, 2)
    assert arguments.bf16 == arguments.gradient_checkpointing == bool(arguments.fsdp) == is_full
    assert names["model"].dtype == (torch.float32 if is_full else torch.bfloat16)
    assert code.endswith("torchrun --nproc-per-node 4") and ('["LlamaDecoderLayer"]' in code) == is_full


@pytest.mark.parametrize(("make", "name"), [(llama, "lora"), (llama, "dora+checkpointing"), (bert, "lora:4")])
def test_what_a_hugging_face_trainer_saves_loads_as_it_was_trained(make, name):
    code, (expected, _) = printed(make, name, "transformers", precision="32-true")
    base = make()
    base.save_pretrained("base")
    names = {"model": type(base).from_pretrained("base")}
    exec(code, names)
    model = names["model"].eval()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    assert sorted(weight.shape for weight in trained) == sorted(expected.values())
    for weight in trained:
        torch.nn.init.normal_(weight)
    tf.Trainer(model, names["arguments"]).save_model("saved")
    tokens = torch.arange(8)[None]
    assert not torch.allclose(model(tokens).logits, base.eval()(tokens).logits)
    torch.testing.assert_close(peft.PeftModel.from_pretrained(base, "saved")(tokens).logits, model(tokens).logits)


def test_frozen_matrices_are_halved_and_adapters_are_not():
    code, _ = printed(llama, "lora", precision="16-mixed", frozen_in_half=True)
    model = llama()
    exec(code.partition("batch_size =")[0], {"model": model})
    dtypes = {(weight.requires_grad, weight.dtype) for weight in model.parameters() if weight.dim() > 1}
    assert dtypes == {(False, torch.float16), (True, torch.float32)}
    with torch.autocast("cpu", torch.float16):
        tokens = torch.zeros(1, 4, dtype=torch.long)
        assert model(tokens, labels=tokens).loss.isfinite()


def test_checkpointing_takes_a_pretrained_model_out_of_eval_mode():
    task = Task()
    task.network.eval()
    with methods.checkpointing(task, True):
        assert all(module.training for module in task.modules())
    assert not task.network.training
    assert "module.network.train()" in printed(Task, "full+checkpointing", trainer="lightning")[0]
