"""A training script with slow data loading and needless activation checkpointing. It can be sped up on a CPU too.

lightning-gpuprof tune -- python examples/slow_loader.py
"""

import time

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

TOKENS, WIDTH = 64, 128


class Sequences(Dataset):
    def __len__(self):
        return 1200

    def __getitem__(self, index):
        time.sleep(0.002)  # as for a file on a network drive
        return torch.randn(TOKENS, WIDTH)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 4, 256, 0, batch_first=True) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Encoder().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in DataLoader(Sequences(), batch_size=8):
        batch = batch.to(device)
        nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
