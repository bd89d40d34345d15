"""What a fake step must start from, to be the worst case in steady state. Most steps need nothing."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.torch_internals.fake.chance import Line


@dataclass(frozen=True)
class StartConditions:
    casts: dict[str, torch.dtype] = field(default_factory=dict)  # that earlier steps have left, by a weight's name
    deciding_lines: tuple[Line, ...] = ()  # whose random draws change what the step runs
    low_lines: frozenset[Line] = frozenset()  # those of them that are to draw low, and not high


class PassesOutcome(NamedTuple):
    """Of one forward and backward."""

    casts: dict[str, torch.dtype]  # the weights that they left in another dtype
    lines: tuple[Line, ...]  # that drew random numbers
    cost: int  # the bytes that they allocated in all, which grow with both their work and their peak


def worst_conditions(outcome_of: Callable[[StartConditions], PassesOutcome]) -> StartConditions:
    """Let a first step make its casts. Then try the other end of each line's draws in turn, and keep the costlier."""
    outcome = outcome_of(StartConditions())
    conditions, tried = StartConditions(outcome.casts), set()
    if outcome.casts and outcome.lines:
        outcome = outcome_of(conditions)
    while line := next((line for line in outcome.lines if line not in tried), None):
        tried.add(line)
        low_lines = conditions.low_lines | {line}
        with contextlib.suppress(InputError):  # a step may not survive the loss of all its layers
            other = outcome_of(replace(conditions, low_lines=low_lines))
            if other.cost != outcome.cost:
                conditions = replace(conditions, deciding_lines=(*conditions.deciding_lines, line))
            if other.cost > outcome.cost:
                conditions, outcome = replace(conditions, low_lines=low_lines), other
    return conditions
