"""``report`` and ``compare`` in each format, as whole processes, over one that only parses the same files."""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn

from benchmarks.measure import COMMAND, Result, interleaved, paired, quiet, show, wall_time_s
from lightning_gpuprof import profile
from lightning_gpuprof.reports import FORMATS

SIZES, ROUNDS = (100, 10_000), 3
_PARSE = "import json, sys; [json.loads(line) for file in sys.argv[1:] for line in open(file)]"


def block(before: int, width: int) -> nn.Module:
    """Ten modules, itself included."""
    sizes = pairwise((before, width, 2 * width, width))
    return nn.Sequential(*(layer for size in sizes for layer in (nn.Linear(*size), nn.LayerNorm(size[1]), nn.GELU())))


def saved_profile(folder: str, layers: int, *, frozen: bool = False) -> Path:
    """The file of three steps. The layers' widths differ, as few of their figures should repeat."""
    widths = [8 + index % 23 for index in range(layers // 10 + 1)]
    model = nn.Sequential(*(block(before, width) for before, width in pairwise(widths)))
    model[: len(model) // 2].requires_grad_(not frozen)
    optimizer = torch.optim.AdamW(model.parameters())
    with quiet(), profile(model, range(1, 4), dirpath=folder, name="frozen" if frozen else "full") as profiler:
        for _ in range(5):
            with profiler.step():
                model(torch.ones(widths[0], widths[0])).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
    return profiler.result.path / "rank0.jsonl"


def run() -> Iterator[Result]:
    for layers in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            full, frozen = saved_profile(folder, layers), saved_profile(folder, layers, frozen=True)
            for command, files in (("report", [full]), ("compare", [full, frozen])):
                variants = {form: partial(wall_time_s, *COMMAND, command, *files, "--format", form) for form in FORMATS}
                times = interleaved(
                    variants | {"parse": partial(wall_time_s, sys.executable, "-c", _PARSE, *files)}, ROUNDS
                )
                for form in FORMATS:
                    yield paired(
                        f"{command}, {layers:,} layers, {form} / json.loads", times[form], times["parse"], None
                    )


if __name__ == "__main__":
    show(run())
