"""Findings about partly frozen models. They need no times, so an estimate gets them too."""

from collections.abc import Iterator

from lightning_gpuprof.analysis.findings.backward_reach import (
    ParameterUse,
    backward_of,
    checkpointing_caution,
    layers_before,
    uses_in_order,
)
from lightning_gpuprof.analysis.findings.evidence import time_per_step_s
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.schema.records import PASSES, Layer, Work
from lightning_gpuprof.schema.summary import Finding
from lightning_gpuprof.units import percent, seconds

_SPARED_SHARE = 0.1  # of the FLOPs of all passes


def frozen_statistics(run: RankRun) -> Iterator[Finding]:
    layers = run.model.layers
    names = [name for name in run.tally.sum.layer_calls if name in layers and _drifts_while_frozen(layers[name])]
    if not names:
        return
    first, module_type = names[0] or "(root)", layers[names[0]].type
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
    """A GAN's discriminator is frozen for a part of each step, and learns in the rest."""
    learns = layer.trainable or layer.grad_bytes or layer.optimizer_bytes
    return layer.updates_statistics and layer.params > 0 and not learns


def backward_depth(run: RankRun) -> Iterator[Finding]:
    """Backward runs through frozen layers that come before all that is meant to learn.

    Where early parameters learn, as with LoRA, BitFit or a soft prompt, the method needs all of backward.
    """
    uses = uses_in_order(run)
    if uses and (finding := _for_the_input(run, uses[0]) or _for_a_tied_head(run, uses)):
        yield finding


def _for_the_input(run: RankRun, first: ParameterUse) -> Finding | None:
    layers = layers_before(run, first)
    if (spared := _notable_backward(run, layers)) is None:
        return None
    message = (
        f"Nothing learns before {first.name}, yet backward goes on through the layers before it, because an input "
        f"requires a gradient: {_cost(run, spared)}. Unless you use that gradient, {_way_to_detach(run, layers)}"
    )
    earliest = next(name for name in layers if backward_of(run, [name]).flops)
    return Finding("backward-depth", message, layer=earliest, saves_s=time_per_step_s(run, spared.time_ns))


def _way_to_detach(run: RankRun, layers: list[str]) -> str:
    """transformers adds a hook on the input each time that checkpointing is turned on, and removes only the last."""
    if not any(run.model.layers[name].library == "transformers" for name in layers if name in run.model.layers):
        return f"detach that input.{checkpointing_caution(run)}"
    if not checkpointing_caution(run):
        return "leave out enable_input_require_grads()."
    return (
        "turn checkpointing on once, on the finished model and not through the Trainer, with use_reentrant=False. "
        "Then call disable_input_require_grads(), which reentrant checkpointing does not allow."
    )


def _for_a_tied_head(run: RankRun, uses: list[ParameterUse]) -> Finding | None:
    early, *later = uses
    head = next((use for use in later if use.home == early.home), None)
    if head is None or run.model.layers[head.owner].type == run.model.layers[early.owner].type:
        return None
    spared = _notable_backward(run, layers_before(run, later[0]))
    if spared is None:
        return None
    message = (
        f"The trainable {head.name} is tied to {early.name}, so backward runs through the frozen layers before "
        f"{later[0].layer}: {_cost(run, spared)}. If {early.layer} is not meant to learn, give {head.layer} its own "
        f"copy of the parameter, and freeze {early.name}.{checkpointing_caution(run)}"
    )
    return Finding("backward-depth", message, layer=early.layer, saves_s=time_per_step_s(run, spared.time_ns))


def _notable_backward(run: RankRun, layers: list[str]) -> Work | None:
    """None too if they have gradients of weights: those learn, though they were frozen when the step ended."""
    work = backward_of(run, layers)
    is_notable = work.flops > _SPARED_SHARE * _all_flops(run)
    return work if is_notable and not work.weight_grad_flops else None


def _all_flops(run: RankRun) -> int:
    return sum(run.phase(phase).flops for phase in PASSES)


def _cost(run: RankRun, spared: Work) -> str:
    share, time_s = f"{percent(spared.flops / _all_flops(run))} of all FLOPs", time_per_step_s(run, spared.time_ns)
    return share if time_s is None else f"{seconds(time_s)}, and {share}"
