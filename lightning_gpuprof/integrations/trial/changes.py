"""The changes that ``tune`` tries. Each is proposed in the script's own terms, and applied as that edit would be.

A proposal is made in the trial that profiles the script. ``docs/tune.md`` lists the reasons for each.
"""

import functools
import inspect
import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from msgspec import structs
from torch import nn

from lightning_gpuprof.analysis.findings.evidence import busy_s
from lightning_gpuprof.capture.device import cuda_tf32_allowed
from lightning_gpuprof.integrations.trial.script_watch import (
    FABRICS,
    LIGHTNINGS,
    LoaderConfig,
    ScriptWatch,
    SourceLine,
    checkpoint_caller,
)
from lightning_gpuprof.launcher import run_status
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import Summary
from lightning_gpuprof.schema.trial import Proposal
from lightning_gpuprof.torch_internals import dynamo, patches, tensors
from lightning_gpuprof.units import percent

# The least that gives a reason, as a share of a step or of its FLOPs.
_WAIT_SHARE, _COPY_SHARE, _RECOMPUTE_SHARE = 0.05, 0.02, 0.05
_OPTIMIZER_SHARE, _OPTIMIZER_SHARE_ON_A_CPU = 0.03, 0.25
_FLOPS_SHARE, _SMALL_KERNELS_SHARE = 0.1, 0.15

_FEWEST_WORKERS, _WORKERS_ON_FEW_CORES, _MOST_WORKERS = 2, 4, 16  # one that waits for a disk needs no core
_SPARE_SUPPLY = 2  # for the steps that other changes shorten
_STEPS_FOR_EACH_WORKER = 4  # or a trial would end before their queue has drained
_AMPERE = (8, 0)
_FUSABLE = {"Adam": torch.optim.Adam, "AdamW": torch.optim.AdamW, "SGD": torch.optim.SGD}
_HUGGING_FACE = ("transformers", "trl")
_CHECKPOINTING_EDITS = {
    "": "Call the checkpointed function directly, without `checkpoint`.",
    "torch": "Leave out `checkpoint_wrapper`, or the setting that applies it.",
    "transformers": "Leave out each call that turns the model's checkpointing on, as `gradient_checkpointing_enable()` "
    "and peft's `prepare_model_for_kbit_training` do.",
    "diffusers": "Leave out `enable_gradient_checkpointing()`.",
    "timm": "Leave out `set_grad_checkpointing()`.",
}


class _CannotApply(Exception):
    """Its message says why."""


@dataclass
class _ProfiledScript:
    script: ScriptWatch
    summary: Summary
    steps: int  # of a trial

    @property
    def step_s(self) -> float:
        return self.summary.step_time_s or self.summary.profiled_step_time_s or math.inf

    def share_of_step(self, phase: str) -> float:
        return (self.summary.phases[phase].time_per_step_s or 0) / self.step_s

    def share_of_flops(self, *dtypes: str) -> float:
        flops = self.summary.device.dtype_flops
        return sum(flops.get(dtype, 0) for dtype in dtypes) / (sum(flops.values()) or 1)

    def need_a_gpu(self, at_least: tuple[int, int] = (0, 0)) -> None:
        device = self.script.device
        if device.type != "cuda":
            raise _CannotApply("It needs a GPU.")
        if torch.cuda.get_device_capability(device) < at_least:
            raise _CannotApply("It needs a GPU of the Ampere generation or later.")

    def need_the_loss(self) -> None:
        if self.summary.loss is None:
            raise _CannotApply("It rounds more, and the loop's loss could not be read to check that.")

    def on_a_gpu(self, doubt: str) -> str:
        """For a change of which a CPU's profile says nothing."""
        return doubt if self.summary.device.gpu else "It is meant for a GPU."


def _edit(text: str, places: Sequence[SourceLine], doubt: str) -> Proposal:
    if any(place.is_configured for place in places):
        text += " This line builds it from a config or from flags, so set it there."
    return Proposal(edit=text, sources=list(dict.fromkeys(each.source for each in places if each.source)), doubt=doubt)


def _unless(share: float, least: float, sentence: str) -> str:
    """The doubt that a small share leaves. `sentence` has a place for it."""
    return "" if share >= least else sentence.format(percent(share))


def _setting(script: ScriptWatch, setting: str, doubt: str) -> Proposal:
    """An argument of the Trainer, of its TrainingArguments, of Fabric or of the Accelerator."""
    if (settings := script.settings.get(script.loop)) is None:  # in a spawned rank
        return _edit(f"Set {setting} in `Trainer`.", [], doubt)
    return _edit(f"Set {setting} in `{settings.owner}`.", [settings.place], doubt)


def _statement(script: ScriptWatch, statements: Iterable[str], doubt: str) -> Proposal:
    before = "this line" if script.loop in ("lightning", "transformers") else "the loop that runs this line"
    code = " and ".join(f"`{statement}`" for statement in dict.fromkeys(statements))
    return _edit(f"Add {code} before {before if script.start.source else 'training'}.", [script.start], doubt)


def _took_effect(proposal: Proposal) -> None:
    run_status.raise_flag(proposal.id)


def _set_in_training_arguments(proposal: Proposal, **settings: Any) -> None:
    def finish(original: Callable[[Any], None], arguments: Any) -> None:
        vars(arguments).update(settings)
        original(arguments)
        _took_effect(proposal)

    patches.route_once_imported(["transformers.training_args"], "TrainingArguments.__post_init__", finish)


def _with_keywords(proposal: Proposal, **keywords: Any) -> Callable[..., Any]:
    def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _took_effect(proposal)
        return original(*args, **kwargs | keywords)

    return call


def _change_models(proposal: Proposal, script: ScriptWatch, change: Callable[[nn.Module], object]) -> None:
    script.before_first_call += [change, lambda _: _took_effect(proposal)]


def _called_models(script: ScriptWatch) -> list[nn.Module]:
    if not script.models:
        raise _CannotApply("The loop calls no model outside compiled code.")
    return [model.module for model in script.models]


# Loaders


def _loaders_of(script: ScriptWatch) -> list[LoaderConfig]:
    if not (loaders := script.loaders.of_training()):
        raise _CannotApply("The steps take their batches from no DataLoader of torch's.")
    if script.loaders.has_batches_on_a_gpu:
        raise _CannotApply("The loader's batches are on the GPU already.")
    return loaders


def _loader_edit(script: ScriptWatch, loaders: list[LoaderConfig], setting: str, doubt: str) -> Proposal:
    places = [loader.place for loader in loaders]
    if script.loop == "transformers" and all(loader.place.library in _HUGGING_FACE for loader in loaders):
        proposal = _setting(script, f"`dataloader_{setting}`", doubt)
    else:
        proposal = _edit(f"Set `{setting}` in the training DataLoader.", places, doubt)
    return structs.replace(proposal, loaders=[place.source for place in places])


def _change_loaders(proposal: Proposal, script: ScriptWatch, change: Callable[[Any], None]) -> None:
    def before_epoch(loader: Any, source: str | None) -> None:
        if source in proposal.loaders:
            change(loader)
            _took_effect(proposal)

    script.loaders.before_epoch.append(before_epoch)


def _propose_workers(evidence: _ProfiledScript) -> Proposal:
    loaders, summary = _loaders_of(evidence.script), evidence.summary
    present, wait_s, step_s = min(loader.workers for loader in loaders), summary.data_wait_s or 0, evidence.step_s
    batch_s = present * step_s if present else wait_s
    training_s = max(step_s - wait_s, busy_s(summary) or 0, step_s / _MOST_WORKERS)
    wanted = max(_FEWEST_WORKERS, math.ceil(_SPARE_SUPPLY * batch_s / training_s))
    affordable = min(_MOST_WORKERS, max(_WORKERS_ON_FEW_CORES, _cores_of_a_rank(summary)))
    measurable = max(_FEWEST_WORKERS, evidence.steps // _STEPS_FOR_EACH_WORKER)
    lost_share = min(wait_s / step_s, 1 if summary.idle_share is None else summary.idle_share)
    if present >= min(affordable, measurable):
        limit = "this machine has cores for" if present >= affordable else "a trial of this length can measure"
        raise _CannotApply(f"The loader has {present} workers, as many as {limit}.")
    workers = min(max(wanted, present + 1), affordable, measurable)
    doubt = _unless(lost_share, _WAIT_SHARE, "The wait for data costs {} of a step.")
    return structs.replace(_loader_edit(evidence.script, loaders, f"num_workers={workers}", doubt), workers=workers)


def _cores_of_a_rank(summary: Summary) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return cores // summary.job.world_size


def _apply_workers(proposal: Proposal, script: ScriptWatch) -> None:
    def change(loader: Any) -> None:
        loader.num_workers = proposal.workers
        loader.prefetch_factor = loader.prefetch_factor or 2  # as a DataLoader that is made with workers has it

    _change_loaders(proposal, script, change)


def _propose_pinning(evidence: _ProfiledScript) -> Proposal:
    evidence.need_a_gpu()
    summary = evidence.summary
    if not (loaders := [loader for loader in _loaders_of(evidence.script) if not loader.pins_memory]):
        raise _CannotApply("The loader pins its memory already.")
    copy_s = sum(row.time_s for row in summary.copies if row.direction == "to_device") / len(summary.steps)
    copy_share = max(copy_s / evidence.step_s, evidence.share_of_step("transfer"))
    doubt = _unless(copy_share, _COPY_SHARE, "Copies to the GPU take {} of a step.")
    return _loader_edit(evidence.script, loaders, "pin_memory=True", doubt)


def _apply_pinning(proposal: Proposal, script: ScriptWatch) -> None:
    _change_loaders(proposal, script, lambda loader: setattr(loader, "pin_memory", True))


# Precision


def _propose_tf32(evidence: _ProfiledScript) -> Proposal:
    evidence.need_a_gpu(_AMPERE)
    evidence.need_the_loss()
    if "matmul" in cuda_tf32_allowed(rocm=False):
        raise _CannotApply("TF32 is allowed already.")
    doubt = _unless(evidence.share_of_flops("float32"), _FLOPS_SHARE, "{} of the FLOPs run in full float32.")
    if evidence.script.loop == "transformers":
        return _setting(evidence.script, "`tf32=True`", doubt)
    return _statement(evidence.script, ['torch.set_float32_matmul_precision("high")'], doubt)


def _apply_tf32(proposal: Proposal, script: ScriptWatch) -> None:
    script.before_training += [lambda: torch.set_float32_matmul_precision("high"), lambda: _took_effect(proposal)]


def _propose_bf16(evidence: _ProfiledScript) -> Proposal:
    script = evidence.script
    if script.device.type != "cpu":
        evidence.need_a_gpu(_AMPERE)
    evidence.need_the_loss()
    is_mixed = evidence.summary.precision not in (None, "32-true")
    if is_mixed or evidence.share_of_flops("float32", "tf32") < 1 - _FLOPS_SHARE:
        raise _CannotApply("The script does not train in float32.")
    doubt = evidence.on_a_gpu("")
    if script.loop == "transformers":
        return _setting(script, "`bf16=True`", doubt)
    if script.loop == "accelerate":
        return _setting(script, '`mixed_precision="bf16"`', doubt)
    if script.loop != "plain":
        return _setting(script, '`precision="bf16-mixed"`', doubt)
    _called_models(script)
    autocast = f'with torch.autocast("{script.device.type}", dtype=torch.bfloat16):'
    names = " and ".join(f"`{model.name}`" for model in script.models)
    text = f"Call {names} under `{autocast}` and apply `.float()` to the output before the loss."
    return _edit(text, [script.start, *(SourceLine(model.place.source) for model in script.models)], doubt)


def _apply_bf16(proposal: Proposal, script: ScriptWatch) -> None:
    if proposal.loop == "transformers":
        _set_in_training_arguments(proposal, bf16=True)
    elif proposal.loop == "lightning":
        patches.route_once_imported(LIGHTNINGS, "Trainer.__init__", _with_keywords(proposal, precision="bf16-mixed"))
    elif proposal.loop == "fabric":
        patches.route_once_imported(FABRICS, "Fabric.__init__", _with_keywords(proposal, precision="bf16-mixed"))
    elif proposal.loop == "accelerate":
        mixed = _with_keywords(proposal, mixed_precision="bf16")
        patches.route_once_imported(["accelerate.accelerator"], "Accelerator.__init__", mixed)
    else:
        _change_models(proposal, script, _put_under_autocast)


def _put_under_autocast(model: nn.Module) -> None:
    vars(model)["forward"] = functools.partial(_under_autocast, next(model.parameters()).device.type, model.forward)


def _under_autocast(device: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The loss stays outside, as some refuse autocast."""
    is_nested = torch.is_autocast_enabled(device)
    with torch.autocast(device, torch.bfloat16):
        output = forward(*args, **kwargs)
    return output if is_nested else tensors.mapped(_in_float32, output)


def _in_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype is torch.bfloat16 else tensor


# The optimizer


def _propose_fusing(evidence: _ProfiledScript) -> Proposal:
    script = evidence.script
    known = {each: place for each, place in script.optimizers.items() if type(each) in _FUSABLE.values()}
    unfused = {each: place for each, place in known.items() if not each.defaults.get("fused")}
    if not unfused:
        raise _CannotApply("The optimizer is fused already." if known else "torch has no fused form of this optimizer.")
    if script.trainer is not None and script.trainer.gradient_clip_val and "mixed" in script.trainer.precision:
        raise _CannotApply("Under mixed precision, Lightning does not clip the gradients of a fused optimizer.")
    least = _OPTIMIZER_SHARE if evidence.summary.device.gpu else _OPTIMIZER_SHARE_ON_A_CPU
    is_found = any(finding.id == "unfused-optimizer" for finding in evidence.summary.findings)
    doubt = "" if is_found else _unless(evidence.share_of_step("optimizer"), least, "The optimizer takes {} of a step.")
    if script.loop == "transformers" and all(place.library in _HUGGING_FACE for place in unfused.values()):
        if any(type(each) is not torch.optim.AdamW for each in unfused):
            raise _CannotApply("The Trainer has no fused form of this optimizer.")
        return _setting(script, '`optim="adamw_torch_fused"`', doubt)
    kinds = " and ".join(dict.fromkeys(f"`{type(each).__name__}`" for each in unfused))
    instead = ", in place of `foreach`" if any(each.defaults.get("foreach") is not None for each in unfused) else ""
    return _edit(f"Set `fused=True` in {kinds}{instead}.", list(unfused.values()), doubt)


def _apply_fusing(proposal: Proposal, _script: ScriptWatch) -> None:
    fused = _with_keywords(proposal, fused=True, foreach=None)

    def make(original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        is_of_torch = type(optimizer) in _FUSABLE.values()
        (functools.partial(fused, original) if is_of_torch else original)(optimizer, *args, **kwargs)

    for name in _FUSABLE:
        patches.route(torch.optim, f"{name}.__init__", make)


# Convolutions


def _doubt_of_convolutions(evidence: _ProfiledScript) -> str:
    rows = evidence.summary.layers
    flops = [(row.type or "", sum(getattr(row, phase).flops or 0 for phase in PASSES)) for row in rows]
    share = sum(count for kind, count in flops if "Conv" in kind) / (sum(count for _, count in flops) or 1)
    return evidence.on_a_gpu(_unless(share, _FLOPS_SHARE, "Convolutions do {} of the FLOPs."))


def _layers_of(script: ScriptWatch, *kinds: type[nn.Module]) -> list[Any]:
    return [layer for model in _called_models(script) for layer in model.modules() if isinstance(layer, kinds)]


def _propose_channels_last(evidence: _ProfiledScript) -> Proposal:
    script = evidence.script
    weights = [layer.weight for layer in _layers_of(script, nn.Conv2d, nn.ConvTranspose2d)]
    if not weights:
        raise _CannotApply("The model has no 2-D convolutions.")
    if _layers_of(script, nn.Conv3d, nn.ConvTranspose3d):
        raise _CannotApply("The model has 3-D convolutions too.")
    if any(not weight.is_contiguous() for weight in weights):
        raise _CannotApply("The model has its channels last already.")
    statements = [f"{model.name}.to(memory_format=torch.channels_last)" for model in script.models]
    return _statement(script, statements, _doubt_of_convolutions(evidence))


def _apply_channels_last(proposal: Proposal, script: ScriptWatch) -> None:
    _change_models(proposal, script, lambda model: model.to(memory_format=torch.channels_last))  # type: ignore[call-overload]


def _propose_benchmark(evidence: _ProfiledScript) -> Proposal:
    evidence.need_a_gpu()
    script, cudnn = evidence.script, torch.backends.cudnn
    if not _layers_of(script, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d):
        raise _CannotApply("The model has no convolutions.")
    if cudnn.benchmark:
        raise _CannotApply("cuDNN times its algorithms already.")
    if cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
        raise _CannotApply("The script asks for deterministic results.")
    if script.loop == "lightning":
        return _setting(script, "`benchmark=True`", _doubt_of_convolutions(evidence))
    return _statement(script, ["torch.backends.cudnn.benchmark = True"], _doubt_of_convolutions(evidence))


def _apply_benchmark(proposal: Proposal, script: ScriptWatch) -> None:
    script.before_training += [lambda: setattr(torch.backends.cudnn, "benchmark", True), lambda: _took_effect(proposal)]


# Checkpointing and compilation


def _propose_no_checkpointing(evidence: _ProfiledScript) -> Proposal:
    script = evidence.script
    callers = [place for place in script.checkpoints if place.library in _CHECKPOINTING_EDITS]
    if not callers:
        raise _CannotApply("The script has no checkpointing that can be turned off.")
    doubt = _unless(evidence.share_of_step("recompute"), _RECOMPUTE_SHARE, "Recomputation takes {} of a step.")
    edits = [_edit_of_checkpointing(script, caller) for caller in callers]
    text = " ".join(dict.fromkeys(edit.edit for edit in edits))
    return _edit(text, [SourceLine(source) for edit in edits for source in edit.sources], doubt)


def _edit_of_checkpointing(script: ScriptWatch, caller: SourceLine) -> Proposal:
    arguments = script.settings[script.loop].checkpointing if caller.library == script.loop == "transformers" else []
    if not arguments:
        return _edit(_CHECKPOINTING_EDITS[caller.library], [caller if caller.source else script.start], "")
    proposal = _setting(script, " and ".join(f"`{name}=False`" for name in arguments), "")
    return structs.replace(proposal, edit=f"{proposal.edit} Leave out any call that turns it on as well.")


def _apply_no_checkpointing(proposal: Proposal, script: ScriptWatch) -> None:
    """A library's checkpointing goes by its own switch, and the script's own calls are bypassed."""
    from lightning_gpuprof import methods

    options = {"preserve_rng_state", *inspect.signature(torch.utils.checkpoint.checkpoint).parameters} - {
        "args",
        "kwargs",
    }
    took_effect = functools.cache(lambda: _took_effect(proposal))

    def switch_off(model: nn.Module) -> None:
        if methods.is_checkpointed(model):
            methods.set_checkpointing(model, False)
            took_effect()

    def bypass(checkpoint: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            if checkpoint_caller().library not in ("", "torch"):
                return checkpoint(function, *args, **kwargs)
            took_effect()
        return function(*args, **{key: value for key, value in kwargs.items() if key not in options})

    script.before_first_call.append(switch_off)
    patches.route(torch.utils.checkpoint, "checkpoint", bypass)
    dynamo.trace_into_checkpoint(took_effect)


def _propose_compiling(evidence: _ProfiledScript) -> Proposal:
    script, summary = evidence.script, evidence.summary
    if summary.history is not None and summary.history.spent_s["compilation"]:
        raise _CannotApply("The script compiles already.")
    _called_models(script)
    counted_s = sum(summary.phases[phase].counted_time_s or 0 for phase in PASSES) / len(summary.steps)
    rest = 1 - (counted_s + (summary.data_wait_s or 0)) / evidence.step_s - evidence.share_of_step("optimizer")
    sentence = "Beside their matmuls and convolutions, the passes take {} of a step."
    doubt = evidence.on_a_gpu(_unless(max(0, rest), _SMALL_KERNELS_SHARE, sentence))
    if script.loop == "transformers":
        return _setting(script, "`torch_compile=True`", doubt)
    if script.loop == "lightning":
        return _edit(f"Give `fit` the model as `torch.compile({script.models[0].name})`.", [script.start], doubt)
    if script.loop == "fabric":
        return _edit(
            "Give this Fabric's `setup` each model as `torch.compile(model)`.",
            [script.settings["fabric"].place],
            doubt,
        )
    return _statement(script, [f"{model.name}.compile()" for model in script.models], doubt)


def _apply_compiling(proposal: Proposal, script: ScriptWatch) -> None:
    def compiling(method: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The model comes first, or by the name that Lightning or Fabric has for it."""
        model, *others = args or [kwargs.pop("model" if "model" in kwargs else "module")]
        _took_effect(proposal)
        return method(owner, torch.compile(model), *others, **kwargs)

    if proposal.loop == "transformers":
        _set_in_training_arguments(proposal, torch_compile=True)
    elif proposal.loop == "lightning":
        patches.route_once_imported(LIGHTNINGS, "Trainer.fit", compiling)
    elif proposal.loop == "fabric":
        patches.route_once_imported(FABRICS, "Fabric.setup", compiling)
        patches.route_once_imported(FABRICS, "Fabric.setup_module", compiling)
    else:
        _change_models(proposal, script, lambda model: model.compile())


class Speedup(NamedTuple):
    propose: Callable[[_ProfiledScript], Proposal]
    apply: Callable[[Proposal, ScriptWatch], None]


CHANGES = {
    "workers": Speedup(_propose_workers, _apply_workers),
    "pin-memory": Speedup(_propose_pinning, _apply_pinning),
    "tf32": Speedup(_propose_tf32, _apply_tf32),
    "bf16": Speedup(_propose_bf16, _apply_bf16),
    "fused-optimizer": Speedup(_propose_fusing, _apply_fusing),
    "channels-last": Speedup(_propose_channels_last, _apply_channels_last),
    "cudnn-benchmark": Speedup(_propose_benchmark, _apply_benchmark),
    "no-checkpointing": Speedup(_propose_no_checkpointing, _apply_no_checkpointing),
    "compile": Speedup(_propose_compiling, _apply_compiling),
}


def proposals(script: ScriptWatch, summary: Summary, steps: int) -> list[Proposal]:
    """One for each change."""
    evidence, found = _ProfiledScript(script, summary, steps), []
    for name, change in CHANGES.items():
        try:
            proposal = change.propose(evidence)
        except _CannotApply as obstacle:
            proposal = Proposal(obstacle=str(obstacle))
        found.append(structs.replace(proposal, id=name, loop=script.loop))
    return found
