"""Does an 8B Llama fit a 24 GB card, at what batch, and how fast? No GPU, no download and no weights."""

import argparse

import peft
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_gpuprof import estimate, largest_batch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="RTX 4090")
parser.add_argument("--tokens", type=int, default=1024)
parser.add_argument("--layers", type=int, default=32)
args = parser.parse_args()
LLAMA_3_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


def build(lora, checkpointing):
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**LLAMA_3_8B, num_hidden_layers=args.layers, use_cache=False))
        if lora:
            model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
    if checkpointing:  # transformers has renamed this method
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    return model


def show(name, lora=True, checkpointing=False, quantize=None):
    model = build(lora, checkpointing)

    def step(batch_size):
        tokens = torch.zeros(batch_size, args.tokens, dtype=torch.long)
        return model(tokens, labels=tokens).loss

    setup = {"optimizer": torch.optim.AdamW, "precision": "bf16-true", "device": args.device, "quantize": quantize}
    batch_size = largest_batch(model, step, **setup)
    result = estimate(model, lambda: step(max(batch_size, 1)), **setup, name=name, dirpath=f"gpuprof/llama/{name}")
    summary = result.to_dict()
    fits, peak_gb = summary["memory"]["fits"], summary["memory"]["peak_bytes"] / 1e9
    speed = f"{summary['tokens_per_s']:,.0f}" if fits else "-"
    print(f"{name:<20}{'yes' if fits else 'no':>5}{batch_size:>15}{peak_gb:>10.1f} GB{speed:>10}", flush=True)


print(f"Predicted for the {args.device}, in bfloat16, with sequences of {args.tokens:,} tokens\n")
print(f"{'':<20}{'fits':>5}{'largest batch':>15}{'peak':>13}{'tokens/s':>10}")
show("full", lora=False)
show("lora")
show("lora-checkpointing", checkpointing=True)
show("qlora", checkpointing=True, quantize="nf4")
print("\nOne method in detail: lightning-gpuprof report gpuprof/llama/lora")
