"""Profile the Hugging Face Trainer on a small GPT-2 with gradient accumulation."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from lightning_gpuprof import TransformersProfiler

model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=128, n_head=4, vocab_size=1000, bos_token_id=0, eos_token_id=0))
dataset = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(1000, (96, 64))]
arguments = TrainingArguments(
    "outputs",
    num_train_epochs=1,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    save_strategy="no",
    report_to="none",
)

Trainer(model, arguments, train_dataset=dataset, callbacks=[TransformersProfiler()]).train()
