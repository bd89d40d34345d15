"""Findings about partly frozen models. They need no times, so an estimate gets them too."""

from collections.abc import Iterator
from typing import NamedTuple

from lightning_gpuprof.analysis.attribution.places import OUTSIDE
from lightning_gpuprof.analysis.findings.evidence import time_per_step_s
from lightning_gpuprof.analysis.totals.rank_run import Run
from lightning_gpuprof.schema.records import Layer, Work
from lightning_gpuprof.schema.summary import Finding
from lightning_gpuprof.units import percent

_SHARE_OF_BACKWARD, _SHARE_OF_FORWARD = 0.25, 0.1


class _Use(NamedTuple):
    """A trainable parameter, where forward meets it."""

    in_container: bool  # a module that calls others may use its own parameters before or after them
    position: int
    layer: str
    name: str
    home: str  # the same for tied parameters


def frozen_statistics(run: Run) -> Iterator[Finding]:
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
        f"{them} after model.train().",
        layer=names[0],
    )


def _drifts_while_frozen(layer: Layer) -> bool:
    return layer.updates_statistics and layer.params > 0 and not layer.trainable


def backward_depth(run: Run) -> Iterator[Finding]:
    """Backward spends much on frozen layers, only to reach something that comes before them."""
    summed, flops = run.tally.sum, run.phase("backward").flops
    backward = summed.layers.get("backward", {})
    carried = _flops_through_frozen(run.model.layers, backward)
    if not carried or carried < max(_SHARE_OF_BACKWARD * flops, _SHARE_OF_FORWARD * run.phase("forward").flops):
        return
    reach = _Reach(run)
    if reach.earliest is None:
        return
    cause = reach.parameter_to_blame(reach.earliest)
    cost = f"frozen layers take {percent(carried / flops)} of its FLOPs just to pass gradients on"
    if cause is None:
        reason = (
            f"down to {reach.earliest}, whose input requires a gradient although no trainable parameter comes before it"
        )
        advice = "Unless you need that gradient, detach the input; in transformers, disable_input_require_grads()."
    elif twin := reach.later_use_of(cause):
        reason = f"because the trainable {twin.name} is tied to {cause.name}"
        advice = f"Give {twin.layer or '(root)'} its own copy of the parameter, and freeze {cause.name}."
        only_the_tied_pair_trains = len(reach.uses) == 2
        if only_the_tied_pair_trains and (alone := reach.flops_alone(twin.layer)):
            cost = f"it costs {flops / alone:.1f} times the FLOPs of training {twin.layer} alone"
    else:
        reason = f"down to the trainable {cause.name}"
        trains_matmuls = run.phase("backward").weight_grad_flops > 0
        advice = _advice_for(cause, reach.trains_only_before(reach.earliest) and not trains_matmuls)
    extent = reach.extent_from(cause.layer if cause and not cause.in_container else reach.earliest)
    passes = (summed.layers.get(phase, {}) for phase in ("backward", "recompute"))
    saves = time_per_step_s(run, sum(work.time_ns for rows in passes for work in rows.values()))
    layer = cause.layer if cause else reach.earliest
    yield Finding("backward-depth", f"{extent}, {reason}: {cost}. {advice}", layer=layer, saves_s=saves)


def _flops_through_frozen(layers: dict[str, Layer], backward: dict[str, Work]) -> int:
    frozen = _frozen(layers)
    return sum(
        work.flops
        for name, work in backward.items()
        if ("" if name == OUTSIDE else name) in frozen and not work.weight_grad_flops
    )


class _Reach:
    """How far back a run's backward goes, with the layers in the order in which forward calls them.

    Attributes:
        earliest: The first layer that has FLOPs in backward, if any has.
        uses: Those of the trainable parameters, in order of forward: first by leaves, then by containers.
    """

    def __init__(self, run: Run) -> None:
        self._backward = run.tally.sum.layers.get("backward", {})
        self._flops = run.phase("backward").flops
        self._positions = {name: position for position, name in enumerate(run.tally.sum.layer_calls)}
        containers = {ancestor for name in self._positions for ancestor in _ancestors(name)}
        self._leaves = [name for name in self._positions if name not in containers]
        self.earliest = next((name for name in self._leaves if self._work_of(name).flops), None)
        uses = _uses(run.model.layers, self._positions, containers)
        self.uses = sorted(uses, key=lambda use: (use.in_container, use.position))

    def _work_of(self, layer: str) -> Work:
        return self._backward.get(layer, Work())

    def parameter_to_blame(self, layer: str) -> _Use | None:
        """The parameter that makes backward reach this layer; None if an input that requires a gradient does."""
        for use in self.uses:
            if use.position <= self._positions[layer]:
                return use
        if not self.uses:
            return None
        # The input is to blame only if it adds much to what the first parameter needs anyway.
        first = self.uses[0]
        for_the_input = sum(self._work_of(name).flops for name in list(self._positions)[: first.position])
        return first if for_the_input < _SHARE_OF_BACKWARD * self._flops else None

    def later_use_of(self, tied: _Use) -> _Use | None:
        return next((use for use in self.uses if use.home == tied.home and use.position > tied.position), None)

    def trains_only_before(self, layer: str) -> bool:
        return all(use.in_container or use.position < self._positions[layer] for use in self.uses)

    def extent_from(self, layer: str) -> str:
        count = len(self._leaves)
        spanned = count - self._leaves.index(layer)
        return f"Backward spans {'all' if spanned == count else f'the last {spanned} of'} {count} layers"

    def flops_alone(self, layer: str) -> int:
        """Backward's FLOPs if it stopped at this layer's weights; 0 if its matmuls do not tell."""
        own = self._work_of(layer).weight_grad_flops
        if not own:
            return 0
        later = list(self._positions)[self._positions[layer] + 1 :]
        return own + sum(self._work_of(name).flops for name in later)


def _advice_for(cause: _Use, only_the_input_trains: bool) -> str:
    if only_the_input_trains:
        return (
            "What trains at the input, such as a soft prompt or an embedding, needs all of that. Activation "
            "checkpointing saves memory; only a method that starts later, such as adapters on late layers, is faster."
        )
    if "lora" in cause.name.lower() or "adapter" in cause.name.lower():
        return "Put the adapters on later layers only (in peft, layers_to_transform) to shorten it and to save memory."
    return "Train only later layers to shorten it and to save fewer activations."


def _frozen(layers: dict[str, Layer]) -> set[str]:
    """The modules whose parameters, with their children's, are mostly frozen: a trainable bias has no FLOPs.

    One that has none of its own, such as an attention core or a head with a tied weight, is like the module around it.
    """
    outermost_first = sorted(layers, key=len)
    parents = {name: next((module for module in _ancestors(name) if module in layers), None) for name in layers}
    params = {name: layer.params for name, layer in layers.items()}
    trainable = {name: layer.trainable_params for name, layer in layers.items()}
    for name in reversed(outermost_first):
        if (parent := parents[name]) is not None:
            params[parent] += params[name]
            trainable[parent] += trainable[name]
    frozen = set()
    for name in outermost_first:
        if params[name]:
            is_frozen = params[name] > 2 * trainable[name]
        else:
            is_frozen = parents[name] in frozen and not layers[name].trainable
        if is_frozen:
            frozen.add(name)
    return frozen


def _ancestors(name: str) -> Iterator[str]:
    while name:
        name = name.rpartition(".")[0]
        yield name


def _uses(layers: dict[str, Layer], positions: dict[str, int], containers: set[str]) -> Iterator[_Use]:
    """Parameters of a module that is never called, such as a ParameterList, are used by the module around it."""
    for name, layer in layers.items():
        if layer.trainable_params and not layer.grad_bytes:  # backward never got there
            continue
        for attribute, home in layer.trainable.items():
            user = next((module for module in (name, *_ancestors(name)) if module in positions), None)
            full_name = f"{name}.{attribute}" if name else attribute
            if user is None:
                yield _Use(True, -1, name, full_name, home)
            else:
                yield _Use(user in containers, positions[user], user, full_name, home)
