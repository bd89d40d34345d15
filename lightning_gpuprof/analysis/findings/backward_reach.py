"""How far back backward has to go, and what it would be spared if it stopped there."""

from collections.abc import Iterable
from typing import NamedTuple

from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.rollup import ancestors, is_inside
from lightning_gpuprof.schema.records import Work, total


class ParameterUse(NamedTuple):
    """A parameter that gets a gradient, where forward meets it."""

    position: int  # among the layers, by their first call; a container may use its own before all that it calls
    layer: str
    owner: str  # the module that has it, which may be one that is never called, such as a ParameterList
    name: str
    home: str  # the same for tied parameters


def uses_in_order(run: RankRun) -> list[ParameterUse]:
    positions = {name: position for position, name in enumerate(run.tally.sum.layer_calls)}
    uses = []
    for name, layer in run.model.layers.items():
        if layer.trainable_params and not layer.grad_bytes:  # backward never got there
            continue
        user = next((module for module in (name, *ancestors(name)) if module in positions), name)
        for attribute, home in layer.trainable.items():
            uses.append(
                ParameterUse(positions.get(user, -1), user, name, f"{name}.{attribute}" if name else attribute, home)
            )
    return sorted(uses)


def layers_before(run: RankRun, first: ParameterUse) -> list[str]:
    """Those that forward is done with when it meets this parameter. One that is called more often may run after it."""
    calls = run.tally.sum.layer_calls
    earlier = list(calls)[: max(0, first.position)]
    return [name for name in earlier if not is_inside(first.layer, name) and calls[name] <= calls[first.layer]]


def backward_of(run: RankRun, layers: Iterable[str]) -> Work:
    """With their recomputation."""
    tables = [run.tally.sum.layers.get(phase, {}) for phase in ("backward", "recompute")]
    return total(table[name] for name in layers for table in tables if name in table)


def checkpointing_caution(run: RankRun) -> str:
    """Reentrant checkpointing gives a block no gradients unless its input requires one. We cannot tell which runs."""
    if not run.tally.sum.layers.get("recompute"):
        return ""
    return " Checkpointing must have use_reentrant=False for that, or the checkpointed layers get no gradients."
