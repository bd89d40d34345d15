"""Full fine-tuning, LoRA, and LoRA with checkpointing on pretrained DistilGPT2. Downloads 350 MB."""

import argparse
import contextlib
import io

import peft
import torch
from transformers import AutoModelForCausalLM

from lightning_gpuprof import compare, profile

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch-size", type=int, default=8 if torch.cuda.is_available() else 1)
parser.add_argument("--tokens", type=int, default=512 if torch.cuda.is_available() else 128)
parser.add_argument("--steps", type=int, default=8, help="batches to train on; the last three are profiled")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"


def measure(name, lora=False, checkpointing=False):
    print(f"Profiling {name}", flush=True)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))
    if checkpointing:  # transformers has renamed this method
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    model.to(device).train()
    optimizer = torch.optim.AdamW((it for it in model.parameters() if it.requires_grad), lr=1e-5)
    batches = torch.randint(model.config.vocab_size, (args.steps, args.batch_size, args.tokens), device=device)

    last = list(range(args.steps))[-3:]
    quiet = contextlib.redirect_stdout(io.StringIO())  # each run's own report
    with quiet, profile(model, last, name=name, dirpath=f"gpuprof/distilgpt2/{name}") as prof:
        for tokens in batches:
            with prof.step():
                model(tokens, labels=tokens).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    return prof.result


runs = [measure("full"), measure("lora", lora=True), measure("lora-checkpointing", lora=True, checkpointing=True)]
print(f"\n{compare(runs)}\n\nOne method in detail: lightning-gpuprof report gpuprof/distilgpt2/lora")
