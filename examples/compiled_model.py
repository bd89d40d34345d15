"""Profile a model in eager mode and under torch.compile, and see what compilation gains in each layer."""

import torch
from torch import nn

from lightning_gpuprof import compare, profile

WIDTH = 256
device = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.act = nn.GELU()
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


def train(model, name):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    # torch.compile compiles at the model's first call, which has to come inside this block.
    with profile(model, steps="10-12", name=name) as prof:
        for batch in torch.randn(60, 512, WIDTH, device=device):
            with prof.step():
                model(batch).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
    return prof.result


model = nn.Sequential(Block(), Block()).to(device)
eager = train(model, "eager")
compiled = train(torch.compile(model), "compiled")
print(compare([eager, compiled]))
