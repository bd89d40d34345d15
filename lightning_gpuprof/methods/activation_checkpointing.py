"""Turning a model's activation checkpointing on or off. It is never reentrant.

A model of transformers, timm or diffusers has a switch for it, and we use that. In any other, we wrap the ``forward``
of each repeated block.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.estimation.model_structure import repeated_blocks
from lightning_gpuprof.methods.parts import is_of_transformers, outermost

_FLAGS = ("gradient_checkpointing", "grad_checkpointing")  # of transformers and diffusers, and of timm
_SWITCHES = (
    *("activation_checkpointing_enable", "gradient_checkpointing_enable"),  # of transformers, which renamed it
    *("set_grad_checkpointing", "enable_gradient_checkpointing"),  # of timm, and of diffusers
)


def set_checkpointing(model: nn.Module, on: bool) -> None:
    """Turn it on or off for good. Raises InputError if the model has neither a switch nor repeated blocks."""
    if on == is_checkpointed(model):
        return
    if on:
        _turn_on(model)
    else:
        _turn_off(model)


def is_checkpointed(model: nn.Module) -> bool:
    """Whether a library's switch or our wrapper is on. A model's own calls of ``checkpoint`` are not seen."""
    return any(is_wrapped(module) or _flags_on(module) for module in model.modules())


def switched_on(model: nn.Module) -> list[nn.Module]:
    """The parts that are checkpointed by their library's own switch."""
    return [part for part in outermost(model, _has_switch) if any(map(_flags_on, part.modules()))]


def switch_name(part: nn.Module) -> str:
    """The name of the method that turns on this part's checkpointing."""
    return next((name for name in _SWITCHES if hasattr(part, name)), _SWITCHES[-1])


def is_wrapped(module: nn.Module) -> bool:
    """Whether `set_checkpointing` has wrapped this module's ``forward``."""
    return getattr(vars(module).get("forward"), "func", None) is _checkpointed


def _turn_on(model: nn.Module) -> None:
    switched = [part for part in outermost(model, _has_switch) if _switch_on(part)]
    covered = {module for part in switched for module in part.modules()}
    for block in repeated_blocks(model):
        if covered.isdisjoint(block.modules()):
            vars(block)["forward"] = functools.partial(_checkpointed, block.forward)
    if not is_checkpointed(model):
        raise InputError(
            f"checkpointing needs repeated blocks, and {type(model).__name__} has none. In its forward, call the "
            "parts to recompute as torch.utils.checkpoint.checkpoint(part, x, use_reentrant=False)."
        )


def _turn_off(model: nn.Module) -> None:
    for module in model.modules():
        for flag in _flags_on(module):
            setattr(module, flag, False)
        if is_wrapped(module):
            vars(module)["forward"] = vars(module)["forward"].args[0]
    for part in outermost(model, is_of_transformers):
        part.disable_input_require_grads()  # its switch makes the embeddings' output need a gradient


def _has_switch(module: nn.Module) -> bool:
    switches = ("supports_gradient_checkpointing", "_supports_gradient_checkpointing", "set_grad_checkpointing")
    return any(getattr(type(module), name, False) for name in switches)


def _switch_on(part: nn.Module) -> bool:
    """Use a part's own switch, and say whether that worked."""
    arguments = [{"use_reentrant": False}] if is_of_transformers(part) else []
    try:
        getattr(part, switch_name(part))(*arguments)
    except (AssertionError, NotImplementedError, ValueError):  # some models have a switch only to refuse it
        return False
    if is_of_transformers(part) and not part.training:  # as from_pretrained leaves it, where the switch does nothing
        part.train()
    return is_checkpointed(part)


def _checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)


def _flags_on(module: nn.Module) -> list[str]:
    return [flag for flag in _FLAGS if vars(module).get(flag) is True]
