"""A small language model that keeps a GPU busy, and everyday mistakes to plant in its training, one at a time."""

import contextlib
import gc
import math
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_gpuprof import profile

BATCH, LENGTH, WIDTH, HEADS, BLOCKS = 8, 1024, 4096, 32, 2
VOCABULARY, PADDED_VOCABULARY = 50257, 50304
STEPS, RECORDED = 16, "12-13"


class Mistake(NamedTuple):
    finding: str
    layer: str | None = None  # where a line runs in each block, any of them will do: "blocks.*"
    line: str | None = None  # the comment at its end


MISTAKES = {
    "item": Mistake("host-sync", "blocks.*", "reads a value"),
    "branch": Mistake("host-sync", None, "branches on a tensor"),
    "slow python": Mistake("host-work", None, "is slow"),
    "slow loader": Mistake("input-bound"),
    "copy": Mistake("copy-bound", "", "copies a constant"),
    "unused gradients": Mistake("unused-gradients", "blocks.0", "calls a block"),
    "odd vocabulary": Mistake("unaligned-shapes", "head", "calls the head"),
    "float32 head": Mistake("fp32-products", "head", "calls the head"),
    "optimizer loop": Mistake("unfused-optimizer", None, "steps the optimizer"),
    "own attention": Mistake("unfused-attention", "blocks.*.attention", "defines attention"),
    "changing string": Mistake("recompiles", "blocks.0", "depends on a string"),
    "print": Mistake("graph-breaks", "blocks.0", "prints"),
}
COMPILED = ("changing string", "print")
FIXED_APART = (
    "unused gradients",
    "print",
)  # without any other mistake, the job is the clean one, or compiled like this


def source_of(comment):
    lines = Path(__file__).read_text().splitlines()
    return f"{__file__}:{next(number for number, line in enumerate(lines, 1) if line.endswith(f'# {comment}'))}"


class Attention(nn.Module):
    def __init__(self, mistake):
        super().__init__()
        self.mistake, self.qkv, self.out = mistake, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):  # defines attention
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if self.mistake == "own attention":
            mixed = (query @ key.mT / math.sqrt(WIDTH // HEADS)).softmax(-1) @ value
        else:
            mixed = F.scaled_dot_product_attention(query, key, value)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, mistake):
        super().__init__()
        self.mistake, self.norm, self.attention = mistake, nn.LayerNorm(WIDTH), Attention(mistake)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x, tag):
        x = x + self.attention(self.norm(x))
        if self.mistake == "item":
            self.largest = x.max().item()  # reads a value
        if self.mistake == "print":
            print(end="")  # prints
        if tag == "validation":  # depends on a string
            x = x.detach()
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self, mistake):
        super().__init__()
        vocabulary = VOCABULARY if mistake == "odd vocabulary" else PADDED_VOCABULARY
        self.mistake, self.embedding = mistake, nn.Embedding(vocabulary, WIDTH)
        self.blocks = nn.ModuleList(Block(mistake) for _ in range(BLOCKS))
        self.head = nn.Linear(WIDTH, vocabulary)
        self.offsets = torch.empty(2, BATCH, LENGTH, WIDTH, device="cpu" if mistake == "copy" else None)

    def forward(self, ids, tag):
        x = self.embedding(ids) + self.offsets.to(ids.device)[0]  # copies a constant
        for block in self.blocks:
            x = block(x, tag)  # calls a block
        in_float32 = self.mistake == "float32 head"
        with torch.autocast("cuda", enabled=False) if in_float32 else contextlib.nullcontext():
            return self.head(x)  # calls the head


class Batches(torch.utils.data.Dataset):
    def __init__(self, delay_s):
        self.delay_s, self.ids = delay_s, torch.zeros(BATCH, LENGTH, dtype=torch.int64, device="cuda")

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        time.sleep(self.delay_s)
        return self.ids


def trained(mistake, planted=True):
    """The summary of a run with the mistake, or after the fix that its finding advises."""
    gc.collect()  # the last job's model
    active = mistake if planted else None
    with torch.device("cuda"):
        model = LanguageModel(active)
    parameters = list(model.parameters())
    if mistake == "unused gradients":
        left_out = nn.ModuleList([model.embedding, model.blocks[0]])
        left_out.requires_grad_(planted)
        model.embedding.requires_grad_(False)
        parameters = [*model.blocks[1:].parameters(), *model.head.parameters()]
    optimizer = torch.optim.AdamW(parameters, **{"foreach": False} if active == "optimizer loop" else {"fused": True})
    if mistake in COMPILED:
        torch.compiler.reset()
        model.blocks[0].compile(backend="eager")
    loader = DataLoader(Batches(0.12 if active == "slow loader" else 0), batch_size=None)
    with tempfile.TemporaryDirectory() as folder, profile(model, RECORDED, dirpath=folder) as profiler:
        for index, ids in enumerate(loader):
            with profiler.step():
                with torch.autocast("cuda", torch.bfloat16):
                    logits = model(ids, f"batch {min(index, 3)}" if active == "changing string" else "training")
                    loss = F.cross_entropy(logits.flatten(0, 1), ids.flatten())
                if active == "branch" and loss.isnan():  # branches on a tensor
                    raise FloatingPointError
                loss.backward()
                optimizer.step()  # steps the optimizer
                optimizer.zero_grad()
                if active == "slow python":
                    time.sleep(0.12)  # is slow
    return profiler.result.to_dict()


def advice_in(summary):
    return [finding for finding in summary["findings"] if finding["level"] == "advice"]
