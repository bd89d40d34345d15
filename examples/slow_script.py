"""A training script with five everyday mistakes, for a GPU of 24 GB or more. docs/faster.md fixes them one by one.

lightning-gpuprof run -- python examples/slow_script.py
"""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY = 50257
BATCH, LENGTH, WIDTH, HEADS, BLOCKS = 8, 1024, 2048, 16, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = (query @ key.mT / query.shape[-1] ** 0.5).softmax(-1) @ value
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        self.largest_activation = x.abs().max().item()
        return x + self.down(F.gelu(self.up(x)))


with torch.device("cuda"):
    blocks = [Block() for _ in range(BLOCKS)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))
optimizer = torch.optim.AdamW(model.parameters(), foreach=False)

for _ in range(30):
    ids = torch.randint(50257, (BATCH, LENGTH), device="cuda")
    loss = F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
