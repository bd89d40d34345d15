"""The loggers of a plain loop: those of the Fabric or the Accelerator that has set its model up."""

import contextlib
import dataclasses
from collections.abc import Callable

import torch

from lightning_gpuprof.errors import warn
from lightning_gpuprof.integrations.step_counter import LoopInfo
from lightning_gpuprof.torch_internals import loop_owners

# These drop what is logged at an earlier step than the last, and the script may count updates where we count batches.
_TRACKERS_WITH_ONE_COUNTER = ("wandb", "swanlab", "trackio")


def with_loggers(
    loop: LoopInfo, model: torch.nn.Module, watching: contextlib.ExitStack, finish: Callable[[], None]
) -> LoopInfo:
    """The loop with its loggers, if it has any. Until `watching` closes, closing its trackers calls `finish` first."""
    try:
        loggers = [logger for fabric in loop_owners.fabrics_of(model) for logger in fabric.loggers]
        accelerators = [owner for owner in loop_owners.accelerators_of(model) if owner.log_with or owner.trackers]
        # Only these lists are kept, as an Accelerator holds its models. ``init_trackers`` may fill them later.
        tracker_lists = [accelerator.trackers for accelerator in accelerators]
        for accelerator in accelerators:
            watching.enter_context(loop_owners.before_end_of_training(accelerator, finish))
    except Exception as error:
        warn(f"nothing is sent to the loop's loggers: looking for them failed with {error!r}.")
        return loop

    def log(values: dict[str, float], step: int) -> None:
        for logger in loggers:
            named = {name.replace("/", logger.group_separator): value for name, value in values.items()}
            logger.log_metrics(named, step=step)
            logger.save()  # the script may have finalised it already
        for trackers in tracker_lists:
            for tracker in trackers:
                tracker.log(dict(values), step=None if tracker.name in _TRACKERS_WITH_ONE_COUNTER else step)

    return dataclasses.replace(loop, log=log) if loggers or accelerators else loop
