"""What both Trainers do at the first batch."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from lightning_gpuprof.capture.step.model_map import class_name
from lightning_gpuprof.formats import run_status
from lightning_gpuprof.integrations.first_batch import ending, on_cpu
from lightning_gpuprof.integrations.first_batch.batches import FirstBatch
from lightning_gpuprof.planning.progress import shown_progress
from lightning_gpuprof.planning.workload import Script, Workload
from lightning_gpuprof.schema.plan import Answer
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.torch_internals.no_writes import unwritten

_TRUE_PRECISIONS = {torch.bfloat16: "bf16-true", torch.float16: "16-true", torch.float64: "64-true"}


def precision_of(model: torch.nn.Module, written: str) -> str:
    """A Trainer that is given no precision leaves the weights as they were loaded."""
    dtypes = {parameter.dtype for parameter in model.parameters()}
    return _TRUE_PRECISIONS.get(dtypes.pop(), written) if written == "32-true" and len(dtypes) == 1 else written


def plan_and_end(
    model: torch.nn.Module,
    batch: FirstBatch,
    loss_of: Callable[[Any], Any],
    optimizer: Callable[..., Any],
    script: Script,
    notes: Sequence[Note],
) -> NoReturn:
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
