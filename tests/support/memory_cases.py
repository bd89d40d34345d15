"""Varied models and methods, for checking predicted memory against torch's own allocator."""

import contextlib
import gc
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import NamedTuple

import peft
import timm
import torch
import transformers as tf
from torch import nn
from torch.nn import functional

from lightning_gpuprof import estimate, largest_batch


class Case(NamedTuple):
    make: Callable  # the model
    loss: Callable  # of the model, the batch size and the device of the inputs
    batch: int
    optimizer: Callable = torch.optim.AdamW
    precision: str = "32-true"


SIZES = {"num_hidden_layers": 2, "hidden_size": 1024, "num_attention_heads": 8, "intermediate_size": 2816}
MIXED = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
MOMENTUM = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
FUSED = partial(torch.optim.AdamW, fused=True)


def llama(vocabulary=8000, **options):
    config = tf.LlamaConfig(**SIZES | options, vocab_size=vocabulary, num_key_value_heads=2)
    return tf.LlamaForCausalLM(config)


def lora(checkpointing=False, **options):
    model = llama().bfloat16()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(model, config)


def text(model, batch, device, length=512):
    tokens = torch.ones(batch, length, dtype=torch.long, device=device)
    return model(input_ids=tokens, labels=tokens).loss


def masked_text(model, batch, device):
    tokens = torch.ones(batch, 509, dtype=torch.long, device=device)
    allowed = torch.ones(batch, 1, 509, 509, dtype=torch.bool, device=device).tril()
    return model(input_ids=tokens, attention_mask=allowed, labels=tokens).loss


def chosen_log_probabilities(model, batch, device):
    tokens = torch.ones(batch, 512, dtype=torch.long, device=device)
    return -model(input_ids=tokens).logits.log_softmax(-1).gather(-1, tokens[..., None]).mean()


def images(model, batch, device, layout=torch.contiguous_format):
    data = torch.empty(batch, 3, 224, 224, device=device, memory_format=layout)
    return functional.cross_entropy(model(data), torch.zeros(batch, dtype=torch.long, device=device))


def sequences(model, batch, device):
    output = model(torch.empty(batch, 256, 512, device=device))
    return (output[0] if isinstance(output, tuple) else output).square().mean()


def encoder():
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True, activation="gelu")
    return nn.TransformerEncoder(layer, 3, nn.RMSNorm(512), enable_nested_tensor=False)


def upsampler():
    stages = [(nn.Conv2d(width, 64, 3, padding=1), nn.GroupNorm(8, 64), nn.SiLU()) for width in (3, 64)]
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    return nn.Sequential(
        *stages[0], nn.AvgPool2d(4), *stages[1], nn.Upsample(scale_factor=2), nn.ConvTranspose2d(64, 32, 2, 2), *head
    )


def t5():
    return tf.T5ForConditionalGeneration(tf.T5Config(num_layers=2, vocab_size=8000, decoder_start_token_id=0))


CASES = {
    "Llama, bf16-mixed": Case(llama, text, 4, precision="bf16-mixed"),
    "Llama, bf16, a mask": Case(llama, masked_text, 4, FUSED, "bf16-true"),
    "Llama, tied head, gathered loss": Case(
        partial(llama, 32000, tie_word_embeddings=True), chosen_log_probabilities, 1, FUSED, "bf16-true"
    ),
    "Llama, eager attention": Case(partial(llama, attn_implementation="eager"), text, 4, MOMENTUM, "16-mixed"),
    "Llama, LoRA with dropout": Case(partial(lora, lora_dropout=0.1), text, 4),
    "Llama, LoRA, checkpointing": Case(partial(lora, checkpointing=True), masked_text, 4),
    "Llama, DoRA": Case(partial(lora, use_dora=True), text, 2),
    "GPT-2, 16-mixed": Case(lambda: tf.GPT2LMHeadModel(tf.GPT2Config(n_layer=2)), text, 4, precision="16-mixed"),
    "BERT, float32": Case(lambda: tf.BertForMaskedLM(tf.BertConfig(num_hidden_layers=2)), text, 4),
    "T5, bf16-mixed": Case(t5, partial(text, length=256), 8, precision="bf16-mixed"),
    "ViT, bf16-mixed": Case(
        partial(timm.create_model, "vit_small_patch16_224", depth=4), images, 32, precision="bf16-mixed"
    ),
    "ResNet-18, 16-mixed": Case(partial(timm.create_model, "resnet18"), images, 32, MOMENTUM, "16-mixed"),
    "ConvNeXt, channels last": Case(
        lambda: timm.create_model("convnext_nano").to(memory_format=torch.channels_last),
        partial(images, layout=torch.channels_last),
        16,
        precision="bf16-mixed",
    ),
    "MobileNetV3, float32": Case(partial(timm.create_model, "mobilenetv3_small_100"), images, 32, torch.optim.RMSprop),
    "Transformer encoder": Case(encoder, sequences, 16, precision="bf16-mixed"),
    "Group norm and upsampling": Case(upsampler, images, 8, precision="16-mixed"),
}


def on_meta(case):
    with torch.device("meta"):
        return case.make().train()


def predicted_memory(case, device):
    model = on_meta(case)
    step = partial(case.loss, model, case.batch, "cpu")
    return estimate(model, step, case.optimizer, case.precision, device=device).to_dict()["memory"]


def predicted_batch(case, device):
    model = on_meta(case)
    return largest_batch(
        model, lambda size: case.loss(model, size, "cpu"), case.optimizer, case.precision, device=device
    )


class Script(NamedTuple):
    """How a user's script trains a case. By default, as an estimate assumes."""

    weights: str = "moved"  # or "cast" on the GPU from float32, or with the "adapters later" than the frozen ones
    zero_grad: str = "last"  # or "first", or "before backward"
    keeps: bool = False  # the last loss and batch
    clips: bool = False
    steps: int = 3


PLAIN = Script()
SCRIPTS = {
    "plain": PLAIN,
    "cast on the GPU": Script("cast", "first", keeps=True, steps=6),
    "adapters added later": Script("adapters later", clips=True, steps=4),
    "late zero_grad": Script("moved", "before backward", keeps=True, clips=True, steps=10),
    "cast, late zero_grad": Script("cast", "before backward", steps=6),
}


def emptied_gpu():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()


def on_gpu(case, weights="moved"):
    model = on_meta(case)
    if case.precision == "bf16-true":
        model.bfloat16()
    dtypes = [tensor.dtype for tensor in chain(model.parameters(), model.buffers())]
    if weights == "cast":
        model.float()
    move_without_values(model, adapters_later=weights == "adapters later")
    for tensor, dtype in zip(chain(model.parameters(), model.buffers()), dtypes, strict=True):
        tensor.data = tensor.data.to(dtype)
    return model


def real_peaks(case, batch, script=PLAIN):
    """The most memory that the script's steps on the GPU allocate and reserve."""
    emptied_gpu()
    model, kept = on_gpu(case, script.weights), {}
    if script.keeps:
        model.register_forward_pre_hook(lambda _, *batch: kept.update(batch=batch), with_kwargs=True)
    optimizer = case.optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])
    mixed = MIXED.get(case.precision)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(script.steps):
        if script.zero_grad == "first":
            optimizer.zero_grad()
        with torch.autocast("cuda", mixed) if mixed else contextlib.nullcontext():
            loss = case.loss(model, batch, "cuda")
        if script.zero_grad == "before backward":
            optimizer.zero_grad()
        loss.backward()
        if script.clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if script.zero_grad == "last":
            optimizer.zero_grad()
        if not script.keeps:
            del loss
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def move_without_values(model, adapters_later=False):
    """As ``to_empty``, which would untie weights."""
    moved = {}

    def move(tensor):
        if id(tensor) not in moved:
            empty = torch.empty_like(tensor, device="cuda")
            moved[id(tensor)] = (
                tensor,
                nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty,
            )
        return moved[id(tensor)][1]

    def visit(module):
        for child in module.children():
            visit(child)
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if tensor.is_meta:
                setattr(module, name, move(tensor))

    for parameter in model.parameters():
        if adapters_later and not parameter.requires_grad:
            move(parameter)
    visit(model)
    moved.clear()  # `visit` refers to itself, so the weights would stay until garbage is collected


def really_fits(case, batch, script=PLAIN):
    try:
        real_peaks(case, batch, script)
    except torch.OutOfMemoryError:
        return False
    return True
