"""Profile a plain PyTorch loop, with a range of your own."""

import torch
from torch import nn

from lightning_gpuprof import annotate, profile

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 2).to(device)
optimizer = torch.optim.AdamW(model.parameters())

with profile(model, steps="10-12") as prof:
    for batch in torch.randn(16, 8, 64, 128):
        with prof.step():
            batch = batch.to(device)
            output = model(batch)
            with annotate("loss"):
                loss = nn.functional.mse_loss(output, batch)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

backward = prof.result.to_dict()["phases"]["backward"]
print(f"Backward ran at {backward['flops_per_s'] / 1e9:.1f} GFLOP/s")
