"""A compiled model under real nsys."""

import pytest

from lightning_gpuprof import load
from tests.support.compiled import flops_by_layer, stack_flops
from tests.support.nsys_files import add_kernels, export_every_table, launch, ranges
from tests.support.training import rows

SCRIPT = """
import torch
from lightning_gpuprof import profile
from tests.support.compiled import ROWS, WIDTH, Block, Stack

model = torch.compile(Stack(Block(torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Sigmoid()))))
with profile(model) as prof:
    for _ in range(5):
        with prof.step():
            model(torch.ones(ROWS, WIDTH)).sum().backward()
"""
BETWEEN = ["blocks.0.between.0", "blocks.0.between.1"]


def test_layer_ranges_are_in_the_capture_and_kernels_in_them_reach_their_rows(tmp_path):
    done = launch(tmp_path, SCRIPT, "--steps", "1-3", "--capture-range=nvtx")
    assert done.returncode == 0, done.stderr
    (report,) = tmp_path.glob("out/*/*.nsys-rep")
    export = report.with_suffix(".sqlite")
    export_every_table(report, export)
    found = ranges(export)
    assert {f"{prefix} {layer}" for prefix in ("fwd", "bwd") for layer in stack_flops(1)} <= {row[0] for row in found}

    add_kernels(export, [(thread, start + 1, 1000) for name, start, _, thread, _ in found if " for blocks" in name])
    summary = load("out").to_dict()
    three_steps = {name: (3 * forward, 3 * backward) for name, (forward, backward) in stack_flops(1).items()}
    assert flops_by_layer(summary) == three_steps
    assert rows(summary)["blocks.0.up"]["calls"] == 3
    for phase in ("forward", "backward"):
        assert rows(summary)["blocks.0.up"][phase]["time_s"] == pytest.approx(3e-6)
        assert {"layers": BETWEEN, "phase": phase, "time_s": pytest.approx(3e-6)} in summary["fused"]
