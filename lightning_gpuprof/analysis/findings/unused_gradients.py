"""Gradients that backward computes, and no optimizer reads."""

from collections.abc import Iterator

from lightning_gpuprof.analysis.findings.backward_reach import (
    backward_of,
    checkpointing_caution,
    layers_before,
    uses_in_order,
)
from lightning_gpuprof.analysis.findings.evidence import time_per_step_s
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.rollup import is_inside
from lightning_gpuprof.schema.compiled import common_ancestor
from lightning_gpuprof.schema.summary import Finding
from lightning_gpuprof.units import percent, scaled, seconds

_UNUSED_SHARE = 0.01  # of the parameters that get gradients


def unused_gradients(run: RankRun) -> Iterator[Finding]:
    layers = run.model.layers
    unused = {name: layer.unoptimized_params for name, layer in layers.items() if layer.unoptimized_params}
    with_gradients = sum(layer.trainable_params for layer in layers.values() if layer.grad_bytes)
    count = sum(unused.values())
    if not count or count < _UNUSED_SHARE * with_gradients:
        return
    name = _holder_of(run, unused)
    where = "in" if all(is_inside(layer, name) for layer in unused) else "among them those of"
    saves = _unused_backward_s(run, unused)
    cost = f", which takes {seconds(saves)}" if saves else ""
    message = (
        f"{scaled(count)} parameters ({percent(count / max(count, with_gradients))} of those that get gradients), "
        f"{where} {name or '(root)'}, belong to no optimizer, yet backward computes their gradients{cost}. If they are "
        f"meant to learn, add them to the optimizer. Otherwise freeze them with requires_grad_(False)."
        f"{checkpointing_caution(run)}"
    )
    source = layers[name].source or layers[max(unused, key=unused.__getitem__)].source
    yield Finding("unused-gradients", message, layer=name, source=source, saves_s=saves)


def _holder_of(run: RankRun, unused: dict[str, int]) -> str:
    """The module that holds them all; if that is the whole model, the largest part that holds nothing else."""
    if ancestor := common_ancestor(list(unused)):
        return ancestor
    learning = [name for name, layer in run.model.layers.items() if layer.trainable_params and name not in unused]
    parts = max(unused, key=unused.__getitem__).split(".")
    candidates = [".".join(parts[:depth]) for depth in range(1, len(parts) + 1)]
    return next((name for name in candidates if not any(is_inside(other, name) for other in learning)), candidates[-1])


def _unused_backward_s(run: RankRun, unused: dict[str, int]) -> float | None:
    """All of backward before the first parameter that learns. Later layers must still pass gradients on."""
    layers = run.model.layers
    wholly_unused = {name for name, count in unused.items() if count >= layers[name].trainable_params}
    unused_homes = {home for name in wholly_unused for home in layers[name].trainable.values()}
    first = next((use for use in uses_in_order(run) if use.home not in unused_homes), None)
    before = [] if first is None else layers_before(run, first)
    time_ns = backward_of(run, before).time_ns
    for name in wholly_unused.difference(before):
        work = run.tally.sum.layers.get("backward", {}).get(name)
        if work is not None and work.flops:
            time_ns += (work.counted_ns or work.time_ns) * work.weight_grad_flops // work.flops
    return time_per_step_s(run, time_ns) or None
