"""What an integration tells the session of its run."""

import platform
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from lightning_gpuprof.analysis.totals.rank_run import Run
from lightning_gpuprof.schema.records import Step
from lightning_gpuprof.selection import Plan


@dataclass(kw_only=True, frozen=True)
class RunInfo:
    """Whatever can change during the run is a function, and is asked again for each recorded step."""

    model: torch.nn.Module
    device: Callable[[], torch.device]
    name: str
    root: Path  # the run's folder goes inside
    precision: str | None = None
    plan: Plan = field(default_factory=Plan)
    accumulation: Callable[[], int | None] = lambda: None  # where it may differ from the plan's
    batch_size: Callable[[], int | None] = lambda: None
    optimizers: Callable[[], list[Any]] = list
    marked_phases: tuple[str, ...] = ()  # those of data, transfer and forward that the integration marks itself
    tells_updates: bool = False  # whether it knows when the optimizer has stepped
    steps_adjoin: bool = False  # each step lasts until the next one begins, so no gap shows the wait for a batch
    batch_iterators: tuple[type, ...] = ()  # classes beside DataLoader's whose ``__next__`` is the wait for a batch
    on_trend: Callable[[Run, Step], None] | None = None  # gets the recent steps and the sum of all


def new_run_name(stage: str) -> str:
    """The name of a run's folder."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{stage}-{secrets.token_hex(3)}"


def versions() -> dict[str, str]:
    return {"python": platform.python_version(), "torch": str(torch.__version__)}
