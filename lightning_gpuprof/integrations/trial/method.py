"""Applies a fine-tuning method to the model of a script's Trainer, just before its optimizer is made."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lightning_gpuprof import methods
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.integrations.trial.measuring import fail
from lightning_gpuprof.integrations.trial.script_watch import LIGHTNINGS
from lightning_gpuprof.torch_internals import imports, patches, trainers

_NO_TRAINER = (
    "compare --methods needs a Lightning or Hugging Face Trainer, as it must change the model before the optimizer is "
    "made. In any other loop, freeze or adapt the model in Python, train each way under lightning_gpuprof.profile, "
    "and give the results to lightning_gpuprof.compare."
)


class TrialMethod:
    """Patches both Trainers to train with one method.

    They no longer resume from a checkpoint, as that would hold another method's weights and optimizer state.
    """

    def __init__(self, name: str, later_names: list[str]) -> None:
        """`later_names` are the later trials' methods. A model that lacks the parts for one is refused at once."""
        self._method, self._later = methods.parse(name), list(map(methods.parse, later_names))
        self._trained: dict[nn.Parameter, bool] | None = None
        for package in LIGHTNINGS:
            imports.when_imported(package, functools.partial(self._prepare_lightning, package))
        patches.route_once_imported(["transformers.trainer"], "Trainer.train", self._run_transformers)

    def check(self) -> None:
        """Call this during training. It fails the trial if the method was never applied, or has been undone."""
        if self._trained is None:
            fail(_NO_TRAINER, is_refusal=True)
        if any(parameter.requires_grad != trains for parameter, trains in self._trained.items()):
            fail("the script froze or unfroze weights after the method was applied. Leave that out for the comparison.")

    def _apply(self, model: nn.Module) -> None:
        try:
            for method in (self._method, *self._later):
                methods.check_parts(method, model)
        except InputError as error:
            fail(str(error), is_refusal=True)
        try:
            # Adapters draw random numbers, and each method is to get the same batches.
            with torch.random.fork_rng(devices=[]):
                methods.apply(self._method, model)
            methods.set_checkpointing(model, self._method.checkpointing)
        except InputError as error:
            fail(f"it cannot apply: {error}")
        self._trained = {parameter: parameter.requires_grad for parameter in model.parameters()}

    def _prepare_lightning(self, package: str) -> None:
        trainers.route_lightning_runs(sys.modules[package], self._run_lightning)

    def _run_lightning(self, run: Callable[..., Any], trainer: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer.state.fn.value != "fit":
            return run(trainer, module, *args, **kwargs)
        trainer.callbacks = [each for each in trainer.callbacks if not hasattr(each, "freeze_before_training")]

        def set_up(original: Callable[..., None], strategy: Any, *args: Any, **kwargs: Any) -> None:
            """The module's own ``setup`` and ``configure_model`` have run, and this makes the optimizers."""
            self._apply(module)
            original(strategy, *args, **kwargs)
            _add_missing_parameters(trainer.optimizers, module)

        with trainers.method_wrapped(trainer.strategy, "setup", set_up):
            return run(trainer, module)

    def _run_transformers(self, train: Callable[..., Any], trainer: Any, *_args: Any, **kwargs: Any) -> Any:
        vars(trainer.args).update(dict.fromkeys(trainers.checkpointing_arguments(trainer.args), False))

        def make_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._apply(model := original(*args, **kwargs))
            return model

        if trainer.model_init is None:
            self._apply(trainer.model)
            _add_missing_parameters([trainer.optimizer] if trainer.optimizer else [], trainer.model)
        with trainers.method_wrapped(trainer, "call_model_init", make_model):
            return train(trainer, trial=kwargs.get("trial"))


def _add_missing_parameters(optimizers: list[Any], model: nn.Module) -> None:
    """A script may list its optimizer's parameters itself. Trainable ones that it lacks join the first group."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    known = {id(parameter) for group in groups for parameter in group["params"]}
    missing = {name: each for name, each in model.named_parameters() if each.requires_grad and id(each) not in known}
    if groups:
        groups[0]["params"] += missing.values()
        groups[0].get("param_names", []).extend(missing)
