"""Calling a LightningModule's ``training_step`` and ``configure_optimizers`` with no Trainer."""

import sys
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from lightning_gpuprof.errors import InputError

_STEPS = 1000  # the length of training that schedulers are told; no figure depends on it


def is_lightning_module(module: nn.Module) -> bool:
    """Tell by its methods, since Lightning comes in two packages and neither need be installed."""
    return all(hasattr(type(module), name) for name in ("training_step", "configure_optimizers", "log_dict"))


def do_without_trainer(model: nn.Module) -> None:
    """Make logging and torchmetrics do nothing, as they need values, and give ``self.trainer`` what schedulers read.

    Call it while the model holds its stand-ins: what is set on a module then is undone with them.
    """
    metric = getattr(sys.modules.get("torchmetrics"), "Metric", ())
    for module in model.modules():
        attributes = vars(module)
        if is_lightning_module(module):
            attributes.update(log=_nothing, log_dict=_nothing, print=_nothing)
            attributes.update(manual_backward=_refuse, optimizers=_refuse)
            attributes["_trainer"] = attributes.get("_trainer") or _trainer()
        elif isinstance(module, metric):
            attributes.update(forward=_zero, update=_nothing, compute=_zero)


def show_optimizers(model: nn.Module, configured: Any) -> None:
    """Let a ``training_step`` read its learning rate. Call it after `do_without_trainer`."""
    optimizers, schedulers = optimizers_in(configured), list(_schedulers_in(configured))
    for module in filter(is_lightning_module, model.modules()):
        attributes = vars(module)
        if module.automatic_optimization:
            attributes["optimizers"] = lambda *_args, **_kwargs: _one_or_all(optimizers)
        attributes["lr_schedulers"] = lambda: _one_or_all(schedulers) if schedulers else None
        if isinstance(trainer := attributes["_trainer"], SimpleNamespace):
            trainer.optimizers = optimizers
            trainer.lr_scheduler_configs = [SimpleNamespace(scheduler=scheduler) for scheduler in schedulers]


def _one_or_all(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items


def _schedulers_in(configured: Any) -> Iterator[Any]:
    if isinstance(configured, torch.optim.lr_scheduler.LRScheduler):
        yield configured
    elif isinstance(configured, Mapping | list | tuple):
        for item in configured.values() if isinstance(configured, Mapping) else configured:
            yield from _schedulers_in(item)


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
