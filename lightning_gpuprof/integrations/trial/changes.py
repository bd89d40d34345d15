"""The speed-ups that ``tune`` tries. Each is proposed as an edit of the script, and applied just as that edit would be.

The first trial profiles the script and calls `proposals`. Each later trial gets some of those back, and applies them.

To add a speed-up, write its two functions here, give it a row in `SPEEDUPS` at the end of this file, and add its id to
`schema.trial.CHANGES`, from which the command line knows it without importing torch. ``tests/gpu/test_tune.py`` then
asks for its edit, and ``tests/support/tunable.py`` for a way to see that it is in effect.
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

# The smallest share of a step, or of its FLOPs, at which a change is worth a trial.
_WAIT_SHARE, _COPY_SHARE, _RECOMPUTE_SHARE = 0.05, 0.02, 0.05
_OPTIMIZER_SHARE, _OPTIMIZER_SHARE_ON_A_CPU = 0.03, 0.25
_FLOPS_SHARE, _SMALL_KERNELS_SHARE = 0.1, 0.15

_FEWEST_WORKERS, _WORKERS_ON_FEW_CORES, _MOST_WORKERS = 2, 4, 16  # waiting for a disk needs no core
_SPARE_SUPPLY = 2  # the workers should keep up even when other changes shorten the step
_STEPS_FOR_EACH_WORKER = 4  # with fewer, a trial would end before the prefetched batches are used up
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
    """Raised by a function that proposes a change, if this script cannot take it. The message says why."""


@dataclass
class _ProfiledScript:
    """What a proposal is based on: the notes on the script, and the summary of its profile."""

    script: ScriptWatch
    summary: Summary
    steps: int  # the length of each trial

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

    def doubt_on_a_gpu(self, doubt: str) -> str:
        """Return `doubt` on a GPU. A CPU's profile says nothing about such a change, so there it is always in doubt."""
        return doubt if self.summary.device.gpu else "It is meant for a GPU."


# Wording an edit


def _edit(text: str, lines: Sequence[SourceLine], doubt: str) -> Proposal:
    """A proposal to edit these lines. With a `doubt`, it is tried only if ``--only`` names it."""
    if any(line.is_configured for line in lines):
        text += " This line builds it from a config or from flags, so set it there."
    return Proposal(edit=text, sources=list(dict.fromkeys(each.source for each in lines if each.source)), doubt=doubt)


def _doubt_if_below(share: float, least: float, sentence: str) -> str:
    """No doubt if `share` is large enough, or else `sentence` with that share in its ``{}``."""
    return "" if share >= least else sentence.format(percent(share))


def _setting_edit(script: ScriptWatch, setting: str, doubt: str) -> Proposal:
    """Propose an argument for the Trainer, its TrainingArguments, Fabric or the Accelerator."""
    if (settings := script.settings.get(script.loop)) is None:  # in a spawned rank
        return _edit(f"Set {setting} in `Trainer`.", [], doubt)
    return _edit(f"Set {setting} in `{settings.owner}`.", [settings.line], doubt)


def _statement_edit(script: ScriptWatch, statements: Iterable[str], doubt: str) -> Proposal:
    """Propose to add statements before the training starts."""
    before = "this line" if script.loop in ("lightning", "transformers") else "the loop that runs this line"
    code = " and ".join(f"`{statement}`" for statement in dict.fromkeys(statements))
    return _edit(f"Add {code} before {before if script.start.source else 'training'}.", [script.start], doubt)


# Applying an edit


def _took_effect(proposal: Proposal) -> None:
    """Tell the launcher that the change was applied. A trial without this counts as failed."""
    run_status.raise_flag(proposal.id)


def _set_in_training_arguments(proposal: Proposal, **settings: Any) -> None:
    """Apply a change by setting fields of the Hugging Face Trainer's arguments."""

    def finish(original: Callable[[Any], None], arguments: Any) -> None:
        vars(arguments).update(settings)
        original(arguments)
        _took_effect(proposal)

    patches.route_once_imported(["transformers.training_args"], "TrainingArguments.__post_init__", finish)


def _with_keywords(proposal: Proposal, **keywords: Any) -> Callable[..., Any]:
    """A wrapper for `patches.route` that applies a change by overriding keyword arguments."""

    def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _took_effect(proposal)
        return original(*args, **kwargs | keywords)

    return call


def _before_training(proposal: Proposal, script: ScriptWatch, action: Callable[[], None]) -> None:
    """Apply a change by a statement that runs before the first step."""
    script.before_training += [action, lambda: _took_effect(proposal)]


def _change_models(proposal: Proposal, script: ScriptWatch, change: Callable[[nn.Module], object]) -> None:
    """Apply a change to each model before its first call."""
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
    lines = [loader.line for loader in loaders]
    if script.loop == "transformers" and all(loader.line.library in _HUGGING_FACE for loader in loaders):
        proposal = _setting_edit(script, f"`dataloader_{setting}`", doubt)
    else:
        proposal = _edit(f"Set `{setting}` in the training DataLoader.", lines, doubt)
    return structs.replace(proposal, loaders=[line.source for line in lines])


def _change_loaders(proposal: Proposal, script: ScriptWatch, change: Callable[[Any], None]) -> None:
    """Apply a change to the proposal's DataLoaders before each of their epochs."""

    def before_epoch(loader: Any, source: str | None) -> None:
        if source in proposal.loaders:
            change(loader)
            _took_effect(proposal)

    script.loaders.before_epoch.append(before_epoch)


def _propose_workers(profiled: _ProfiledScript) -> Proposal:
    """Twice the workers that would just keep up, within what the cores allow and a short trial can measure."""
    loaders, summary = _loaders_of(profiled.script), profiled.summary
    present, wait_s, step_s = min(loader.workers for loader in loaders), summary.data_wait_s or 0, profiled.step_s
    batch_s = present * step_s if present else wait_s
    training_s = max(step_s - wait_s, busy_s(summary) or 0, step_s / _MOST_WORKERS)
    wanted = max(_FEWEST_WORKERS, math.ceil(_SPARE_SUPPLY * batch_s / training_s))
    affordable = min(_MOST_WORKERS, max(_WORKERS_ON_FEW_CORES, _cores_of_a_rank(summary)))
    measurable = max(_FEWEST_WORKERS, profiled.steps // _STEPS_FOR_EACH_WORKER)
    lost_share = min(wait_s / step_s, 1 if summary.idle_share is None else summary.idle_share)
    if present >= min(affordable, measurable):
        limit = "this machine has cores for" if present >= affordable else "a trial of this length can measure"
        raise _CannotApply(f"The loader has {present} workers, as many as {limit}.")
    workers = min(max(wanted, present + 1), affordable, measurable)
    doubt = _doubt_if_below(lost_share, _WAIT_SHARE, "The wait for data costs {} of a step.")
    return structs.replace(_loader_edit(profiled.script, loaders, f"num_workers={workers}", doubt), workers=workers)


def _cores_of_a_rank(summary: Summary) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return cores // summary.job.world_size


def _apply_workers(proposal: Proposal, script: ScriptWatch) -> None:
    def change(loader: Any) -> None:
        loader.num_workers = proposal.workers
        loader.prefetch_factor = loader.prefetch_factor or 2  # as a DataLoader that is made with workers has it

    _change_loaders(proposal, script, change)


def _propose_pinning(profiled: _ProfiledScript) -> Proposal:
    profiled.need_a_gpu()
    summary = profiled.summary
    if not (loaders := [loader for loader in _loaders_of(profiled.script) if not loader.pins_memory]):
        raise _CannotApply("The loader pins its memory already.")
    copy_s = sum(row.time_s for row in summary.copies if row.direction == "to_device") / len(summary.steps)
    copy_share = max(copy_s / profiled.step_s, profiled.share_of_step("transfer"))
    doubt = _doubt_if_below(copy_share, _COPY_SHARE, "Copies to the GPU take {} of a step.")
    return _loader_edit(profiled.script, loaders, "pin_memory=True", doubt)


def _apply_pinning(proposal: Proposal, script: ScriptWatch) -> None:
    _change_loaders(proposal, script, lambda loader: setattr(loader, "pin_memory", True))


# Precision


def _propose_tf32(profiled: _ProfiledScript) -> Proposal:
    profiled.need_a_gpu(_AMPERE)
    profiled.need_the_loss()
    if "matmul" in cuda_tf32_allowed(rocm=False):
        raise _CannotApply("TF32 is allowed already.")
    doubt = _doubt_if_below(profiled.share_of_flops("float32"), _FLOPS_SHARE, "{} of the FLOPs run in full float32.")
    if profiled.script.loop == "transformers":
        return _setting_edit(profiled.script, "`tf32=True`", doubt)
    return _statement_edit(profiled.script, ['torch.set_float32_matmul_precision("high")'], doubt)


def _apply_tf32(proposal: Proposal, script: ScriptWatch) -> None:
    _before_training(proposal, script, lambda: torch.set_float32_matmul_precision("high"))


def _propose_bf16(profiled: _ProfiledScript) -> Proposal:
    script = profiled.script
    if script.device.type != "cpu":
        profiled.need_a_gpu(_AMPERE)
    profiled.need_the_loss()
    is_mixed = profiled.summary.precision not in (None, "32-true")
    if is_mixed or profiled.share_of_flops("float32", "tf32") < 1 - _FLOPS_SHARE:
        raise _CannotApply("The script does not train in float32.")
    doubt = profiled.doubt_on_a_gpu("")
    if script.loop == "transformers":
        return _setting_edit(script, "`bf16=True`", doubt)
    if script.loop == "accelerate":
        return _setting_edit(script, '`mixed_precision="bf16"`', doubt)
    if script.loop != "plain":
        return _setting_edit(script, '`precision="bf16-mixed"`', doubt)
    _called_models(script)
    autocast = f'with torch.autocast("{script.device.type}", dtype=torch.bfloat16):'
    names = " and ".join(f"`{model.name}`" for model in script.models)
    text = f"Call {names} under `{autocast}` and apply `.float()` to the output before the loss."
    return _edit(text, [script.start, *(SourceLine(model.line.source) for model in script.models)], doubt)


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
    """Run only the model under autocast, since some losses refuse it."""
    is_nested = torch.is_autocast_enabled(device)
    with torch.autocast(device, torch.bfloat16):
        output = forward(*args, **kwargs)
    return output if is_nested else tensors.mapped(_in_float32, output)


def _in_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype is torch.bfloat16 else tensor


# The optimizer


def _propose_fusing(profiled: _ProfiledScript) -> Proposal:
    script = profiled.script
    known = {each: line for each, line in script.optimizers.items() if type(each) in _FUSABLE.values()}
    unfused = {each: line for each, line in known.items() if not each.defaults.get("fused")}
    if not unfused:
        raise _CannotApply("The optimizer is fused already." if known else "torch has no fused form of this optimizer.")
    if script.trainer is not None and script.trainer.gradient_clip_val and "mixed" in script.trainer.precision:
        raise _CannotApply("Under mixed precision, Lightning does not clip the gradients of a fused optimizer.")
    least = _OPTIMIZER_SHARE if profiled.summary.device.gpu else _OPTIMIZER_SHARE_ON_A_CPU
    is_found = any(finding.id == "unfused-optimizer" for finding in profiled.summary.findings)
    doubt = (
        ""
        if is_found
        else _doubt_if_below(profiled.share_of_step("optimizer"), least, "The optimizer takes {} of a step.")
    )
    if script.loop == "transformers" and all(line.library in _HUGGING_FACE for line in unfused.values()):
        if any(type(each) is not torch.optim.AdamW for each in unfused):
            raise _CannotApply("The Trainer has no fused form of this optimizer.")
        return _setting_edit(script, '`optim="adamw_torch_fused"`', doubt)
    kinds = " and ".join(dict.fromkeys(f"`{type(each).__name__}`" for each in unfused))
    instead = ", in place of `foreach`" if any(each.defaults.get("foreach") is not None for each in unfused) else ""
    return _edit(f"Set `fused=True` in {kinds}{instead}.", list(unfused.values()), doubt)


def _apply_fusing(proposal: Proposal, _script: ScriptWatch) -> None:
    fused = _with_keywords(proposal, fused=True, foreach=None)

    def make(original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if type(optimizer) in _FUSABLE.values():
            fused(original, optimizer, *args, **kwargs)
        else:  # a subclass, which may not take these keywords
            original(optimizer, *args, **kwargs)

    for name in _FUSABLE:
        patches.route(torch.optim, f"{name}.__init__", make)


# Convolutions


def _doubt_of_convolutions(profiled: _ProfiledScript) -> str:
    rows = profiled.summary.layers
    flops = [(row.type or "", sum(getattr(row, phase).flops or 0 for phase in PASSES)) for row in rows]
    share = sum(count for kind, count in flops if "Conv" in kind) / (sum(count for _, count in flops) or 1)
    return profiled.doubt_on_a_gpu(_doubt_if_below(share, _FLOPS_SHARE, "Convolutions do {} of the FLOPs."))


def _layers_of(script: ScriptWatch, *kinds: type[nn.Module]) -> list[Any]:
    return [layer for model in _called_models(script) for layer in model.modules() if isinstance(layer, kinds)]


def _propose_channels_last(profiled: _ProfiledScript) -> Proposal:
    script = profiled.script
    weights = [layer.weight for layer in _layers_of(script, nn.Conv2d, nn.ConvTranspose2d)]
    if not weights:
        raise _CannotApply("The model has no 2-D convolutions.")
    if _layers_of(script, nn.Conv3d, nn.ConvTranspose3d):
        raise _CannotApply("The model has 3-D convolutions too.")
    if any(not weight.is_contiguous() for weight in weights):
        raise _CannotApply("The model has its channels last already.")
    statements = [f"{model.name}.to(memory_format=torch.channels_last)" for model in script.models]
    return _statement_edit(script, statements, _doubt_of_convolutions(profiled))


def _apply_channels_last(proposal: Proposal, script: ScriptWatch) -> None:
    _change_models(proposal, script, lambda model: model.to(memory_format=torch.channels_last))  # type: ignore[call-overload]


def _propose_benchmark(profiled: _ProfiledScript) -> Proposal:
    profiled.need_a_gpu()
    script, cudnn = profiled.script, torch.backends.cudnn
    if not _layers_of(script, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d):
        raise _CannotApply("The model has no convolutions.")
    if cudnn.benchmark:
        raise _CannotApply("cuDNN times its algorithms already.")
    if cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
        raise _CannotApply("The script asks for deterministic results.")
    if script.loop == "lightning":
        return _setting_edit(script, "`benchmark=True`", _doubt_of_convolutions(profiled))
    return _statement_edit(script, ["torch.backends.cudnn.benchmark = True"], _doubt_of_convolutions(profiled))


def _apply_benchmark(proposal: Proposal, script: ScriptWatch) -> None:
    _before_training(proposal, script, lambda: setattr(torch.backends.cudnn, "benchmark", True))


# Checkpointing and compilation


def _propose_no_checkpointing(profiled: _ProfiledScript) -> Proposal:
    script = profiled.script
    callers = [line for line in script.checkpoints if line.library in _CHECKPOINTING_EDITS]
    if not callers:
        raise _CannotApply("The script has no checkpointing that can be turned off.")
    doubt = _doubt_if_below(profiled.share_of_step("recompute"), _RECOMPUTE_SHARE, "Recomputation takes {} of a step.")
    edits = [_edit_of_checkpointing(script, caller) for caller in callers]
    text = " ".join(dict.fromkeys(edit.edit for edit in edits))
    return _edit(text, [SourceLine(source) for edit in edits for source in edit.sources], doubt)


def _edit_of_checkpointing(script: ScriptWatch, caller: SourceLine) -> Proposal:
    arguments = script.settings[script.loop].checkpointing if caller.library == script.loop == "transformers" else []
    if not arguments:
        return _edit(_CHECKPOINTING_EDITS[caller.library], [caller if caller.source else script.start], "")
    proposal = _setting_edit(script, " and ".join(f"`{name}=False`" for name in arguments), "")
    return structs.replace(proposal, edit=f"{proposal.edit} Leave out any call that turns it on as well.")


def _apply_no_checkpointing(proposal: Proposal, script: ScriptWatch) -> None:
    """Turn a library's checkpointing off by its own switch, and bypass the script's own calls of ``checkpoint``."""
    from lightning_gpuprof import methods

    parameters = inspect.signature(torch.utils.checkpoint.checkpoint).parameters
    options = {"preserve_rng_state", *parameters} - {"args", "kwargs"}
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


def _propose_compiling(profiled: _ProfiledScript) -> Proposal:
    script, summary = profiled.script, profiled.summary
    if summary.history is not None and summary.history.spent_s["compilation"]:
        raise _CannotApply("The script compiles already.")
    _called_models(script)
    counted_s = sum(summary.phases[phase].counted_time_s or 0 for phase in PASSES) / len(summary.steps)
    rest = 1 - (counted_s + (summary.data_wait_s or 0)) / profiled.step_s - profiled.share_of_step("optimizer")
    sentence = "Beside their matmuls and convolutions, the passes take {} of a step."
    doubt = profiled.doubt_on_a_gpu(_doubt_if_below(max(0, rest), _SMALL_KERNELS_SHARE, sentence))
    if script.loop == "transformers":
        return _setting_edit(script, "`torch_compile=True`", doubt)
    if script.loop == "lightning":
        return _edit(f"Give `fit` the model as `torch.compile({script.models[0].name})`.", [script.start], doubt)
    if script.loop == "fabric":
        return _edit(
            "Give this Fabric's `setup` each model as `torch.compile(model)`.",
            [script.settings["fabric"].line],
            doubt,
        )
    return _statement_edit(script, [f"{model.name}.compile()" for model in script.models], doubt)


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


# The table


class Speedup(NamedTuple):
    """One row of the table.

    Attributes:
        propose: Words the edit for this script, or raises `_CannotApply`.
        apply: Runs as a trial starts, before the script's own code. It must lead to a call of `_took_effect`.
        extra_patience_s: For a change with a one-off cost: how much longer its trial may wait for a step.
    """

    propose: Callable[[_ProfiledScript], Proposal]
    apply: Callable[[Proposal, ScriptWatch], None]
    extra_patience_s: float = 0


SPEEDUPS = {
    "workers": Speedup(_propose_workers, _apply_workers),
    "pin-memory": Speedup(_propose_pinning, _apply_pinning),
    "tf32": Speedup(_propose_tf32, _apply_tf32),
    "bf16": Speedup(_propose_bf16, _apply_bf16),
    "fused-optimizer": Speedup(_propose_fusing, _apply_fusing),
    "channels-last": Speedup(_propose_channels_last, _apply_channels_last),
    "cudnn-benchmark": Speedup(_propose_benchmark, _apply_benchmark, extra_patience_s=300),
    "no-checkpointing": Speedup(_propose_no_checkpointing, _apply_no_checkpointing),
    "compile": Speedup(_propose_compiling, _apply_compiling, extra_patience_s=1800),
}


def proposals(script: ScriptWatch, summary: Summary, steps: int) -> list[Proposal]:
    """A proposal for each speed-up. One that this script cannot take has an obstacle in place of an edit."""
    profiled, found = _ProfiledScript(script, summary, steps), []
    for name, speedup in SPEEDUPS.items():
        try:
            proposal = speedup.propose(profiled)
        except _CannotApply as obstacle:
            proposal = Proposal(obstacle=str(obstacle))
        found.append(structs.replace(proposal, id=name, loop=script.loop, extra_patience_s=speedup.extra_patience_s))
    return found
