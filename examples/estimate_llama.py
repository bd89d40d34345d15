"""What fine-tuning a 7B Llama would cost, worked out on a laptop: no GPU, no download and no weights."""

import argparse

import peft
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_gpuprof import compare, estimate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokens", type=int, default=2048)
parser.add_argument("--layers", type=int, default=32)
args = parser.parse_args()
tokens = torch.zeros(1, args.tokens, dtype=torch.long)


def cost_of(name, lora=False, checkpointing=False):
    print(f"Estimating {name}", flush=True)
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=args.layers, use_cache=False))
        if lora:
            model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
    if checkpointing:  # transformers has renamed this method
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    return estimate(
        model,
        lambda: model(tokens, labels=tokens).loss,
        optimizer=torch.optim.AdamW,
        precision="bf16-true",
        name=name,
        dirpath=f"gpuprof/llama/{name}",
    )


runs = [cost_of("full"), cost_of("lora", lora=True), cost_of("lora-checkpointing", lora=True, checkpointing=True)]
print(f"\n{compare(runs)}\n\nOne method in detail: lightning-gpuprof report gpuprof/llama/lora")
