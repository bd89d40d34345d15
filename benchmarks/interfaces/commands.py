"""``run`` and ``tune`` from their start to their report, over the script by itself."""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.measure import COMMAND, Result, interleaved, paired, show, wall_time_s

ROUNDS, STEPS = 5, 30
_SMALL = """
import torch
from torch import nn

blocks = (nn.Sequential(nn.Conv1d(32, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.SiLU()) for _ in range(4))
model, rows = nn.Sequential(*blocks), torch.randn({steps} * 8, 32, 256)
loss_of = lambda batch: model(batch).square().mean()
"""
_LARGE = """
import torch, transformers

config = transformers.GPT2Config(n_layer=24, n_embd=64, n_head=4, vocab_size=1000)
model, rows = transformers.GPT2LMHeadModel(config), torch.randint(1000, ({steps} * 8, 16))
loss_of = lambda batch: model(batch, labels=batch).loss
"""
_LOOP = """
optimizer = torch.optim.AdamW(model.parameters())
for batch in torch.utils.data.DataLoader(rows, 8):
    loss_of(batch).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
SCRIPTS = {"a 4-block convolutional net": _SMALL, "a 24-layer GPT-2": _LARGE}


def run() -> Iterator[Result]:
    for name, source in SCRIPTS.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "train.py").write_text(source.format(steps=STEPS) + _LOOP)
            script, timed = (sys.executable, "train.py"), partial(wall_time_s, cwd=folder)
            times = interleaved(
                {"alone": partial(timed, *script), "run": partial(timed, *COMMAND, "run", "--", *script)}, ROUNDS
            )
            yield paired(f"run, {name}, {STEPS} steps / the script", times["run"], times["alone"], None)
            tune = (*COMMAND, "tune", "--only", "fused-optimizer", "--train-steps", str(STEPS), "--", *script)
            yield paired(f"tune, {name}, one change / the script", [timed(*tune)], [timed(*script)], None)


if __name__ == "__main__":
    show(run())
