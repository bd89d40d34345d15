"""Turns what either Trainer has at its first batch into the planner's `Workload`."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from lightning_gpuprof.capture.step.model_map import class_name
from lightning_gpuprof.estimation.lightning_module import optimizers_in
from lightning_gpuprof.integrations.first_batch import ending, on_cpu
from lightning_gpuprof.integrations.first_batch.batches import FirstBatch
from lightning_gpuprof.launcher import run_status
from lightning_gpuprof.planning.progress import shown_progress
from lightning_gpuprof.planning.workload import ScriptSettings, Workload
from lightning_gpuprof.schema.plan import Answer
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.torch_internals.dry_run import unwritten

_TRUE_PRECISIONS = {torch.bfloat16: "bf16-true", torch.float16: "16-true", torch.float64: "64-true"}


def plan_and_end(
    model: torch.nn.Module,
    batch: FirstBatch,
    loss_of: Callable[[Any], Any],
    optimizer: Callable[..., Any],
    script: ScriptSettings,
    notes: Sequence[Note],
) -> NoReturn:
    """Plan the script, send the answer and end the program. `loss_of` runs the script's forward on a batch."""

    def step(size: int) -> Any:
        with unwritten(model):
            return loss_of(batch.of_size(size))

    def plan() -> Answer:
        from lightning_gpuprof.planning import planner  # only now, as the script may still be importing its libraries

        if any(map(torch.nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
            with torch.no_grad():
                step(batch.samples)  # only a real forward gives lazy layers their shapes
        on_cpu.redirection.end()
        inside_peft = getattr(model, "get_base_model", lambda: model)()
        workload = Workload(
            name=class_name(inside_peft),
            model=model,
            step=step,
            sample=batch.sample(),
            optimizer=optimizer,
            script=script,
            notes=(*notes, *on_cpu.notes),
        )
        with shown_progress() as progress:
            return planner.plan(workload, run_status.question(), progress)

    ending.answer(plan)


def precision_of(model: torch.nn.Module, written: str) -> str:
    """The precision in which the script trains. A Trainer that is given none leaves the weights as they were loaded."""
    dtypes = {parameter.dtype for parameter in model.parameters()}
    return _TRUE_PRECISIONS.get(dtypes.pop(), written) if written == "32-true" and len(dtypes) == 1 else written


class ScriptOptimizer:
    """Makes an optimizer like the script's, for whichever parameters a fine-tuning method trains.

    `estimate` calls it with the trainable parameters.
    """

    def __init__(self, model: nn.Module, own: torch.optim.Optimizer, make: Callable[[], Any] | None) -> None:
        """`own` is the optimizer that the script has made, and `make` is its way to make another, if it has one."""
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
        """A new optimizer from the script's own code, or None.

        That code may fail on what a method has frozen, or may return an optimizer made earlier, as LightningCLI does.
        """
        if self._make is not None:
            with contextlib.suppress(Exception):
                made = self._make()
                (optimizer,) = optimizers_in(made)
                is_of_the_model = set(map(id, _parameters_of(optimizer))) <= set(map(id, self._model.parameters()))
                if is_of_the_model and type(optimizer) is type(self._own):
                    return made
        return None

    def _like_its_own(self, is_as_written: bool) -> torch.optim.Optimizer:
        """A new optimizer of the same class and with the same groups. Parameters that it lacked join the first."""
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


class NoResults(dict[str, float]):
    """Stands for the metrics of an evaluation before training, which a plan skips. Every key gives NaN."""

    def __missing__(self, _key: str) -> float:
        return float("nan")
