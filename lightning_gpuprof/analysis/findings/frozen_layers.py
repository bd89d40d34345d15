"""Rules for models that are partly frozen, or should be. They need no times, so an estimate gets them too.

Backward has to go back as far as the first parameter that learns. Whatever it does before that one can be spared.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from lightning_gpuprof.analysis.findings.evidence import time_per_step_s
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.rollup import ancestors, is_inside, label
from lightning_gpuprof.schema.compiled import common_ancestor
from lightning_gpuprof.schema.records import PASSES, Layer, Work, total
from lightning_gpuprof.schema.summary import Finding
from lightning_gpuprof.units import percent, scaled, seconds

_UNUSED_SHARE = 0.01  # of the parameters that get gradients

_SPARED_SHARE = 0.1  # of the FLOPs of all passes


def unused_gradients(run: RankRun) -> Iterator[Finding]:
    """``unused-gradients``: backward computes gradients that no optimizer reads."""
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
        f"{where} {label(name)}, belong to no optimizer, yet backward computes their gradients{cost}. If they are "
        f"meant to learn, add them to the optimizer. Otherwise freeze them with requires_grad_(False)."
        f"{_checkpointing_caution(run)}"
    )
    source = layers[name].source or layers[max(unused, key=unused.__getitem__)].source
    yield Finding("unused-gradients", message, layer=name, source=source, saves_s=saves)


def _holder_of(run: RankRun, unused: dict[str, int]) -> str:
    """The module that holds all these layers.

    If that is the whole model, it is the model's largest part in which nothing learns.
    """
    if ancestor := common_ancestor(list(unused)):
        return ancestor
    learning = [name for name, layer in run.model.layers.items() if layer.trainable_params and name not in unused]
    parts = max(unused, key=unused.__getitem__).split(".")
    candidates = [".".join(parts[:depth]) for depth in range(1, len(parts) + 1)]
    return next((name for name in candidates if not any(is_inside(other, name) for other in learning)), candidates[-1])


def _unused_backward_s(run: RankRun, unused: dict[str, int]) -> float | None:
    """What freezing them would save: all of backward before the first parameter that learns.

    Later layers must still pass gradients on, so they save only the gradients of their weights.
    """
    layers = run.model.layers
    wholly_unused = {name for name, count in unused.items() if count >= layers[name].trainable_params}
    unused_homes = {home for name in wholly_unused for home in layers[name].trainable.values()}
    first = next((use for use in _uses_in_order(run) if use.home not in unused_homes), None)
    before = [] if first is None else _layers_before(run, first)
    time_ns = _backward_of(run, before).time_ns
    for name in wholly_unused.difference(before):
        work = run.summed.layers.get("backward", {}).get(name)
        if work is not None and work.flops:
            time_ns += (work.counted_ns or work.time_ns) * work.weight_grad_flops // work.flops
    return time_per_step_s(run, time_ns) or None


def backward_depth(run: RankRun) -> Iterator[Finding]:
    """``backward-depth``: backward runs through frozen layers that come before all that is meant to learn.

    Where early parameters learn, as with LoRA, BitFit or a soft prompt, the method needs all of backward.
    """
    uses = _uses_in_order(run)
    if uses and (finding := _for_the_input(run, uses[0]) or _for_a_tied_head(run, uses)):
        yield finding


class _ParameterUse(NamedTuple):
    """A parameter that gets a gradient, and where forward uses it."""

    position: int  # among the layers, by their first call; a container may use its own before all that it calls
    layer: str
    owner: str  # the module that has it, which may be one that is never called, such as a ParameterList
    name: str
    home: str  # the name under which it counts, which tied parameters share


def _for_the_input(run: RankRun, first: _ParameterUse) -> Finding | None:
    """The finding where backward goes on only because the input requires a gradient."""
    layers = _layers_before(run, first)
    if (spared := _notable_backward(run, layers)) is None:
        return None
    message = (
        f"Nothing learns before {first.name}, yet backward goes on through the layers before it, because an input "
        f"requires a gradient: {_cost(run, spared)}. Unless you use that gradient, {_way_to_detach(run, layers)}"
    )
    earliest = next(name for name in layers if _backward_of(run, [name]).flops)
    return Finding("backward-depth", message, layer=earliest, saves_s=time_per_step_s(run, spared.time_ns))


def _way_to_detach(run: RankRun, layers: list[str]) -> str:
    """The advice on how to stop the input from requiring a gradient.

    transformers adds a hook on the input each time that checkpointing is turned on, and removes only the last.
    """
    if not any(run.model.layers[name].library == "transformers" for name in layers if name in run.model.layers):
        return f"detach that input.{_checkpointing_caution(run)}"
    if not _checkpointing_caution(run):
        return "leave out enable_input_require_grads()."
    return (
        "turn checkpointing on once, on the finished model and not through the Trainer, with use_reentrant=False. "
        "Then call disable_input_require_grads(), which reentrant checkpointing does not allow."
    )


def _for_a_tied_head(run: RankRun, uses: list[_ParameterUse]) -> Finding | None:
    """The finding where backward goes on only because a trainable head shares its weight with an early layer."""
    early, *later = uses
    head = next((use for use in later if use.home == early.home), None)
    if head is None or run.model.layers[head.owner].type == run.model.layers[early.owner].type:
        return None
    spared = _notable_backward(run, _layers_before(run, later[0]))
    if spared is None:
        return None
    message = (
        f"The trainable {head.name} is tied to {early.name}, so backward runs through the frozen layers before "
        f"{later[0].layer}: {_cost(run, spared)}. If {early.layer} is not meant to learn, give {head.layer} its own "
        f"copy of the parameter, and freeze {early.name}.{_checkpointing_caution(run)}"
    )
    return Finding("backward-depth", message, layer=early.layer, saves_s=time_per_step_s(run, spared.time_ns))


def _notable_backward(run: RankRun, layers: list[str]) -> Work | None:
    """These layers' backward, or None if it is small.

    It is None too if it has gradients of weights. Then the layers do learn, though they were frozen when the step
    ended.
    """
    work = _backward_of(run, layers)
    is_notable = work.flops > _SPARED_SHARE * _all_flops(run)
    return work if is_notable and not work.weight_grad_flops else None


def _all_flops(run: RankRun) -> int:
    return sum(run.phase(phase).flops for phase in PASSES)


def _cost(run: RankRun, spared: Work) -> str:
    """What the spared work costs, in words."""
    share, time_s = f"{percent(spared.flops / _all_flops(run))} of all FLOPs", time_per_step_s(run, spared.time_ns)
    return share if time_s is None else f"{seconds(time_s)}, and {share}"


def frozen_statistics(run: RankRun) -> Iterator[Finding]:
    """``frozen-batchnorm``: a frozen normalisation layer is in training mode, so its statistics still change."""
    layers = run.model.layers
    names = [name for name in run.summed.layer_calls if name in layers and _drifts_while_frozen(layers[name])]
    if not names:
        return
    first, module_type = label(names[0]), layers[names[0]].type
    if len(names) > 1:
        who, them = f"{len(names)} frozen {module_type} layers, from {first} on, are", "them"
    else:
        who, them = f"Frozen {module_type} {first} is", "it"
    yield Finding(
        "frozen-batchnorm",
        f"{who} in training mode, so the running statistics still change. If that is not meant, call .eval() on "
        f"{them} in an override of the model's train(), as trainers call that again.",
        layer=names[0],
    )


def _drifts_while_frozen(layer: Layer) -> bool:
    """A layer with any sign of learning is not frozen: a GAN's discriminator is so for only a part of each step."""
    learns = layer.trainable or layer.grad_bytes or layer.optimizer_bytes
    return layer.updates_statistics and layer.params > 0 and not learns


def _uses_in_order(run: RankRun) -> list[_ParameterUse]:
    """The parameters that get gradients, in the order in which forward uses them."""
    positions = {name: position for position, name in enumerate(run.summed.layer_calls)}
    uses = []
    for name, layer in run.model.layers.items():
        if layer.trainable_params and not layer.grad_bytes:  # backward never got there
            continue
        user = next((module for module in (name, *ancestors(name)) if module in positions), name)
        for attribute, home in layer.trainable.items():
            uses.append(
                _ParameterUse(positions.get(user, -1), user, name, f"{name}.{attribute}" if name else attribute, home)
            )
    return sorted(uses)


def _layers_before(run: RankRun, first: _ParameterUse) -> list[str]:
    """The layers that forward has finished when it uses this parameter.

    A layer that is called more often than the parameter's own may run after it too, and is left out.
    """
    calls = run.summed.layer_calls
    earlier = list(calls)[: max(0, first.position)]
    return [name for name in earlier if not is_inside(first.layer, name) and calls[name] <= calls[first.layer]]


def _backward_of(run: RankRun, layers: Iterable[str]) -> Work:
    """These layers' work in backward, with their recomputation."""
    tables = [run.summed.layers.get(phase, {}) for phase in ("backward", "recompute")]
    return total(table[name] for name in layers for table in tables if name in table)


def _checkpointing_caution(run: RankRun) -> str:
    """A sentence for runs that checkpoint, as we cannot tell whether theirs is reentrant.

    Reentrant checkpointing gives a block no gradients unless its input requires one.
    """
    if not run.summed.layers.get("recompute"):
        return ""
    return " Checkpointing must have use_reentrant=False for that, or the checkpointed layers get no gradients."
