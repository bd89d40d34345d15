"""Small models to compile, and what each of their layers costs by the closed formulas."""

from collections import Counter
from math import prod

import pytest
import torch
from torch import nn

from lightning_gpuprof import profile
from tests.support.training import rows

PASSES = ("forward", "backward", "recompute")
ROWS, WIDTH = 32, 64
MATMUL = 2 * ROWS * WIDTH * WIDTH


def linear():
    """With no bias, Inductor generates no kernel for it, and compiles it quickly."""
    return nn.Linear(WIDTH, WIDTH, bias=False)


class Block(nn.Module):
    def __init__(self, between=lambda hidden: hidden):
        super().__init__()
        self.up, self.down = linear(), linear()
        self.between = between

    def forward(self, x):
        return self.down(self.between(self.up(x)))


class Stack(nn.Module):
    def __init__(self, *blocks, call=lambda block, x: block(x)):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(blocks), linear()
        self.call = call

    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x)


def stack_flops(blocks, prefix="", matmul=MATMUL):
    """Forward and backward of a `Stack` of `Block`. The first layer needs no gradient of its input."""
    names = [*(f"blocks.{index}.{name}" for index in range(blocks) for name in ("up", "down")), "head"]
    return {prefix + name: (matmul, matmul if name == names[0] else 2 * matmul) for name in names}


def llama_with_lora(device):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=1, use_cache=False, **sizes)
    lora = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])
    ids = torch.randint(128, (2, 32), device=device)
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora).to(device).train()
    return model, lambda call: call(input_ids=ids, labels=ids).loss


def vit(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.ViTConfig(image_size=32, patch_size=8, num_hidden_layers=1, num_labels=16, **sizes)
    images = torch.randn(2, 3, 32, 32, device=device)
    return transformers.ViTForImageClassification(config).to(device), lambda call: call(images).logits.sum()


def resnet(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[1], layer_type="basic")
    images = torch.randn(2, 3, 32, 32, device=device)
    return transformers.ResNetForImageClassification(config).to(device), lambda call: call(images).logits.sum()


MODELS = [llama_with_lora, vit, resnet]


def by_formula(model, loss):
    """Each layer's forward and backward FLOPs, and its calls, from the shapes of one eager pass."""
    names = {module: name for name, module in model.named_modules()}
    expected, calls, running = {}, Counter(), []

    def after(module, args, output):
        name = running.pop()
        calls[name] += 1
        if isinstance(module, nn.Linear | nn.Conv2d):
            forward = 2 * output.numel() * prod(module.weight.shape[1:])
            expected[name] = (forward, forward * [args[0].requires_grad, module.weight.requires_grad].count(True))

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function is nn.functional.scaled_dot_product_attention:
                forward = 4 * args[0].numel() * args[1].shape[-2]
                expected[running[-1]] = (forward, 2 * forward)
            elif function in (torch.Tensor.matmul, torch.Tensor.__matmul__) and not result.requires_grad:
                expected[running[-1]] = (2 * result.numel() * args[0].shape[-1], 0)  # the rotary angles
            return result

    hooks = [module.register_forward_pre_hook(lambda module, _: running.append(names[module])) for module in names]
    hooks += [module.register_forward_hook(after) for module in names]
    with Functions():
        loss(model)
    for hook in hooks:
        hook.remove()
    return expected, dict(calls)


def profiled(model, loss, call=None, warm_up=1, **options):
    """The summary of one step of `call`, which is `model` compiled, after it has run `warm_up` steps."""
    with profile(model, steps=warm_up, dirpath="out", **options) as prof:
        for _ in range(warm_up + 1):
            with prof.step():
                loss(model if call is None else call).backward()
                model.zero_grad()
    return prof.result.to_dict()


def summed(inputs):
    return lambda call: call(inputs).sum()


def flops_by_layer(summary, phases=PASSES[:2]):
    costs = {name: tuple(row[phase]["flops"] for phase in phases) for name, row in rows(summary).items()}
    return {name: flops for name, flops in costs.items() if any(count != 0 for count in flops)}


def calls_by_layer(summary):
    return {name: row["calls"] for name, row in rows(summary).items() if row["calls"]}


def seconds(row):
    return sum(row[phase]["time_s"] for phase in PASSES)


def share_on_no_layer(summary):
    """Of the model's time, what is neither on a layer below the root nor in a fused entry."""
    layers = rows(summary)
    at_root = [entry for entry in summary["fused"] if len({name.split(".")[0] for name in entry["layers"]}) > 1]
    on_no_layer = seconds(layers[""]) - sum(entry["time_s"] for entry in at_root)
    return on_no_layer / sum(seconds(row) for row in layers.values() if row["type"])


def check_layers(build, device):
    """A model's compiled step against the formulas. Returns its summary."""
    if build is not resnet and not hasattr(torch.compiler, "is_exporting"):
        pytest.skip("this torch cannot compile transformers' attention masks, with or without a profiler")
    torch.compiler.reset()
    model, loss = build(device)
    expected, calls = by_formula(model, loss)
    compiled = torch.compile(model)
    # On a busy host, one pause can outweigh a whole small step. So the least disturbed of a few is checked.
    tries = [profiled(model, loss, compiled) for _ in range(5 if device == "cpu" else 1)]
    summary = min(tries, key=share_on_no_layer)
    layers = rows(summary)

    assert flops_by_layer(summary) == expected
    assert calls_by_layer(summary) == calls
    assert all(layers[name]["forward"]["time_s"] > 0 for name, (_, backward) in expected.items() if backward)
    assert summary["uncounted"] == []
    assert all(summary["phases"][phase]["complete"] for phase in PASSES)
    assert summary["fused"]
    assert all(len(entry["layers"]) > 1 and set(entry["layers"]) <= layers.keys() for entry in summary["fused"])
    assert -1e-6 <= share_on_no_layer(summary) <= 0.05
    return summary
