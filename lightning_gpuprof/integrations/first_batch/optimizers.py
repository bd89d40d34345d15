"""A script's optimizer, for whichever parameters a method trains."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lightning_gpuprof.estimation.lightning_module import optimizers_in


class ScriptOptimizer:
    """Called with the trainable parameters, as `estimate` does."""

    def __init__(self, model: nn.Module, own: torch.optim.Optimizer, make: Callable[[], Any] | None) -> None:
        """`own` is the one that the script has made, and `make` its way to make another, if it has one."""
        self._model, self._own, self._make = model, own, make
        group_of = {id(each): number for number, group in enumerate(own.param_groups) for each in group["params"]}
        self._group_of = {name: group_of[id(each)] for name, each in model.named_parameters() if id(each) in group_of}
        self._as_written = self._what_trains()

    def __call__(self, trainable: list[nn.Parameter]) -> Any:
        is_as_written = self._what_trains() <= self._as_written  # the planner may leave out repeated blocks
        made = self._made_by_the_script()
        if made is None:
            return self._like_its_own(is_as_written)
        (optimizer,) = optimizers_in(made)
        covered = set(map(id, _parameters_of(optimizer)))
        if not is_as_written and (left_out := [each for each in trainable if id(each) not in covered]):
            optimizer.add_param_group({**optimizer.param_groups[0], "params": left_out})
        return made

    def _what_trains(self) -> set[tuple[str, bool]]:
        return {(name, each.requires_grad) for name, each in self._model.named_parameters()}

    def _made_by_the_script(self) -> Any:
        """None if it gives one that it had made before, as LightningCLI does, or fails on what a method has frozen."""
        if self._make is not None:
            with contextlib.suppress(Exception):
                made = self._make()
                (optimizer,) = optimizers_in(made)
                is_of_the_model = set(map(id, _parameters_of(optimizer))) <= set(map(id, self._model.parameters()))
                if is_of_the_model and type(optimizer) is type(self._own):
                    return made
        return None

    def _like_its_own(self, is_as_written: bool) -> torch.optim.Optimizer:
        """Of the same class and with the same groups. A parameter that it lacked joins the first."""
        groups = [{**group, "params": []} for group in self._own.param_groups]
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad and (name in self._group_of or not is_as_written):
                groups[self._group_of.get(name, 0)]["params"].append(parameter)
        for group in groups:
            group.pop("param_names", None)
        kind = type(self._own)
        accepted = inspect.signature(kind).parameters
        options = {key: value for key, value in self._own.defaults.items() if key in accepted}
        return kind([group for group in groups if group["params"]], **options)


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
