"""What a plan is for: a model, with the step that trains it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lightning_gpuprof.schema.records import Note


@dataclass(frozen=True, kw_only=True)
class ScriptSettings:
    """How a script trains, as its Trainer was set up."""

    trainer: str  # "lightning" or "transformers"
    precision: str  # one of Lightning's names
    batch: int  # of one GPU
    accumulate: int
    gpus: int
    unfreezes: bool = False  # more of its weights train in later epochs
    callback_bytes: int = 0  # of the weights that its callbacks keep on each GPU, such as a moving average


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A model, and the step that trains it at any batch size."""

    name: str
    model: torch.nn.Module  # methods are applied to it in place, and undone
    step: Callable[[int], Any]  # takes the batch size, runs forward and returns the loss
    sample: str  # such as "2,048 tokens" or "3x224x224"
    optimizer: Callable[..., Any] = torch.optim.AdamW  # as for `estimate`
    script: ScriptSettings | None = None
    notes: tuple[Note, ...] = ()
