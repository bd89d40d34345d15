"""Gradients that backward computes, and no optimizer reads."""

from collections.abc import Iterator

from lightning_gpuprof.analysis.attribution.places import ACCUMULATION
from lightning_gpuprof.analysis.findings.evidence import time_per_step_s
from lightning_gpuprof.analysis.totals.rank_run import Run
from lightning_gpuprof.schema.compiled import common_ancestor
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import percent, scaled

_SHARE = 0.01  # of the parameters that get gradients


def unused_gradients(summary: Summary, run: Run) -> Iterator[Finding]:
    layers = run.model.layers
    unused = {name: layer.unoptimized_params for name, layer in layers.items() if layer.unoptimized_params}
    with_gradients = sum(layer.trainable_params for layer in layers.values() if layer.grad_bytes)
    count = sum(unused.values())
    if not count or count < _SHARE * with_gradients:
        return
    name = _home(run, unused)
    where = "in" if all(_is_inside(layer, name) for layer in unused) else "most of them in"
    message = (
        f"{scaled(count)} parameters ({percent(count / max(count, with_gradients))} of those that get gradients), "
        f"{where} {name or '(root)'}, belong to no optimizer, yet backward computes their gradients. Freeze them with "
        "requires_grad_(False), or add them to the optimizer if they are meant to learn."
    )
    source = layers[name].source or layers[max(unused, key=unused.__getitem__)].source
    yield Finding("unused-gradients", message, layer=name, source=source, saves_s=_saves_s(summary, run, unused))


def _is_inside(name: str, ancestor: str) -> bool:
    return not ancestor or name == ancestor or name.startswith(f"{ancestor}.")


def _home(run: Run, unused: dict[str, int]) -> str:
    """The module that holds them all; if that is the whole model, the largest part that holds nothing else."""
    if ancestor := common_ancestor(list(unused)):
        return ancestor
    learning = [name for name, layer in run.model.layers.items() if layer.trainable_params and name not in unused]
    parts = max(unused, key=unused.__getitem__).split(".")
    candidates = [".".join(parts[:depth]) for depth in range(1, len(parts) + 1)]
    return next((name for name in candidates if not any(_is_inside(other, name) for other in learning)), candidates[-1])


def _saves_s(summary: Summary, run: Run, unused: dict[str, int]) -> float | None:
    """Their own backward, and that of every layer which backward crosses only to reach them."""
    layers, summed = run.model.layers, run.tally.sum
    home = _home(run, unused)
    spared = {ACCUMULATION, *unused, *(name for name in layers if home and _is_inside(name, home))}
    for name in summed.layer_calls:
        if name in layers and layers[name].trainable_params and name not in unused:
            break
        spared.add(name)
    rows = [summed.layers.get(phase, {}) for phase in ("backward", "recompute")]
    return time_per_step_s(run, sum(work.time_ns for table in rows for name, work in table.items() if name in spared))
