"""Calling a LightningModule's ``training_step`` and ``configure_optimizers`` with no Trainer."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.torch_internals import patches

_STEPS = 1000  # for schedulers; no figure depends on it


def is_lightning_module(module: nn.Module) -> bool:
    return all(hasattr(type(module), name) for name in ("training_step", "configure_optimizers", "log_dict"))


@contextlib.contextmanager
def without_trainer(model: nn.Module) -> Iterator[None]:
    """Logging and torchmetrics do nothing, as they need values. ``self.trainer`` has what schedulers ask for."""
    metric = getattr(sys.modules.get("torchmetrics"), "Metric", ())
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            replacements: dict[str, Any] = {}
            if is_lightning_module(module):
                replacements = {"log": _nothing, "log_dict": _nothing, "manual_backward": _refuse}
                replacements |= {"optimizers": _refuse, "_trainer": vars(module).get("_trainer") or _trainer()}
            elif isinstance(module, metric):
                replacements = {"forward": _zero, "update": _nothing, "compute": _zero}
            for name, replacement in replacements.items():
                stack.enter_context(patches.entry(vars(module), name, replacement))
        yield


def _trainer() -> SimpleNamespace:
    lengths = dict.fromkeys(("estimated_stepping_batches", "max_steps", "max_epochs", "num_training_batches"), _STEPS)
    counters = dict.fromkeys(("global_step", "current_epoch", "global_rank", "local_rank"), 0)
    ones = dict.fromkeys(("world_size", "num_devices", "num_nodes", "accumulate_grad_batches"), 1)
    return SimpleNamespace(**lengths, **counters, **ones, logger=None, loggers=[], training=True, is_global_zero=True)


def _nothing(*_args: Any, **_kwargs: Any) -> None:
    pass


def _zero(*_args: Any, **_kwargs: Any) -> torch.Tensor:
    return torch.zeros(())


def _refuse(*_args: Any, **_kwargs: Any) -> None:
    raise InputError(
        "estimate runs backward and the optimizers itself, so it cannot use a training_step with manual optimization. "
        "Give a step that only returns the loss."
    )


def optimizers_in(configured: Any) -> list[Any]:
    """The optimizers in any of the forms that ``configure_optimizers`` may return."""
    if isinstance(configured, Mapping) and "optimizer" in configured:
        return [configured["optimizer"]]
    if not isinstance(configured, list | tuple):
        return [configured]
    has_schedulers = len(configured) == 2 and isinstance(configured[0], list | tuple)
    return [
        optimizer for item in (configured[0] if has_schedulers else configured) for optimizer in optimizers_in(item)
    ]
