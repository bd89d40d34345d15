"""Prepares each Python of a planned script as it starts. It imports no torch: each patch waits for its library."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from lightning_gpuprof.integrations.first_batch import ending
from lightning_gpuprof.launcher import run_status
from lightning_gpuprof.torch_internals import imports, launchers


def attach() -> None:
    """Arrange for each library to be patched as soon as the script imports it."""
    patchers: dict[str, Callable[[Any], object]] = {
        # Our own packages import torch too, and would be only half there when that import ends.
        "lightning_gpuprof.capture": lambda _: importlib.import_module("torch"),
        "lightning_gpuprof.estimation": lambda _: importlib.import_module("torch"),
        "torch": _ours("on_cpu", "prepare_torch"),
        "torch.distributed": launchers.keep_groups_alone,
        "torch.distributed.launcher.api": launchers.shrink_torchrun,
        "torch.distributed.run": launchers.count_one_gpu,
        "accelerate.commands.launch": launchers.shrink_accelerate_launch,
        "accelerate.state": launchers.keep_accelerate_alone,
        "lightning.fabric": _ours("on_cpu", "refuse_fabric"),
        "lightning_fabric": _ours("on_cpu", "refuse_fabric"),
        "lightning.pytorch": _ours("lightning", "prepare"),
        "pytorch_lightning": _ours("lightning", "prepare"),
        "transformers.modeling_utils": _ours("huggingface", "prepare_models"),
        "transformers.training_args": _ours("huggingface", "prepare_arguments"),
        "transformers.trainer": _ours("huggingface", "prepare_trainer"),
    }
    run_status.question()  # fail now if this Python has a release of ours that cannot read the question
    for module, patch in patchers.items():
        imports.when_imported(module, functools.partial(_patch, module, patch))


def _ours(file: str, function: str) -> Callable[[Any], None]:
    """Call a function of a neighbouring file. Those import torch, so each is loaded only when it is needed."""
    return lambda module: getattr(importlib.import_module(f"{__package__}.{file}"), function)(module)


def _patch(module: str, patch: Callable[[Any], object]) -> None:
    """Apply a patch, or else stop the script, which might really train without it."""
    try:
        patch(sys.modules[module])
    except Exception as error:
        ending.refuse(f"plan cannot follow this release of {module.partition('.')[0]}: {error!r}. {ending.IN_PYTHON}")
