"""Short runs on a GPU, and the times that the simulated one gives its work."""

import torch

from lightning_gpuprof import profile
from tests.support.training import trainer

PASSES = ("forward", "backward", "recompute")
KERNEL_S = 4e-6
CUDNN_GRAPH_S = 50e-6
_CYCLES_PER_S = 2e9


def matmul_s(flops):
    return 2e-6 + flops / 500e12


def collective_s(size_bytes):
    return 10e-6 + size_bytes / 200e9


def spin(seconds):
    """Launches one kernel that takes this long on the simulated GPU."""
    torch.cuda._sleep(round((seconds - KERNEL_S) * _CYCLES_PER_S))


def gpu_trainer(*callbacks, **options):
    return trainer(*callbacks, accelerator="cuda", **options)


def profile_loop(model, step, *, warm_up=1, recorded=1, **options):
    """The summary of the last calls of `step`, in a plain loop."""
    with profile(model, steps=range(warm_up, warm_up + recorded), **options) as profiler:
        for _ in range(warm_up + recorded):
            with profiler.step():
                step()
    return profiler.result.to_dict()


def of_passes(row, key):
    return [row[phase][key] for phase in PASSES]
