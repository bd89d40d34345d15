"""One profiled step of a plain loop."""

import contextlib
import io
import tempfile

import torch
from torch import nn

from lightning_gpuprof import profile


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def summary_of(function, *inputs, **options):
    """A step of a module or a function, as the layer "layer", with backward if its output needs one."""
    model = nn.ModuleDict({"layer": function if isinstance(function, nn.Module) else Function(function)})
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        with profile(model, steps=0, dirpath=folder, **options) as prof, prof.step():
            output = model["layer"](*inputs)
            output = output if isinstance(output, torch.Tensor) else output[0]
            if output.requires_grad:
                output.sum().backward()
        return prof.result.to_dict()
