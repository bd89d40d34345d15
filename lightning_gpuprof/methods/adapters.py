"""peft's LoRA and DoRA layers, put into a model in place."""

import contextlib
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from lightning_gpuprof.errors import InputError, imported
from lightning_gpuprof.methods.parts import CONVOLUTIONS, is_loss_or_metric, outermost, with_fused_experts
from lightning_gpuprof.schema.method import Method


def add(method: Method, model: nn.Module, passed_over: list[nn.Module], on_meta: bool) -> list[nn.Parameter]:
    """Adapt each layer that peft can, outside the parts `passed_over`, and return the adapters' parameters."""
    peft = imported("peft", needed_for=str(method))
    left_out = {*passed_over, *outermost(model, is_loss_or_metric)} - {model}
    layers = set(_adaptable(method, model, left_out))
    if not layers:
        raise InputError(
            f"{method} finds no linear or convolution layer to adapt in {type(model).__name__}, outside its head. "
            "Name the layers in Python, with peft.inject_adapter_in_model(LoraConfig(target_modules=[...]), model)."
        )
    own = set(model.parameters())
    with _weights_on_meta(model) if on_meta else contextlib.nullcontext(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about merging, and about settings that peft corrects by itself
        try:
            _inject(peft, method, model, layers)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"peft cannot apply {method} to {type(model).__name__}: {error} "
                "Use another method, or name the layers in Python, with peft.inject_adapter_in_model."
            ) from error
    return [parameter for parameter in model.parameters() if parameter not in own]


def remove(model: nn.Module) -> None:
    """Take out the adapters that the model came with, as a method starts from the base model."""
    if "peft" not in sys.modules:
        return
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    for name, child in list(model.named_children()):
        if isinstance(child, BaseTunerLayer):
            setattr(model, name, child.get_base_layer())
        elif isinstance(child, ModulesToSaveWrapper):
            setattr(model, name, child.original_module)
        remove(getattr(model, name))


def is_adapted(module: nn.Module) -> bool:
    """Whether it is one of peft's layers, which wrap a base layer."""
    return hasattr(type(module), "get_base_layer")


def _adaptable(method: Method, parent: nn.Module, left_out: set[nn.Module]) -> Iterator[nn.Module]:
    """The linear, convolution and attention layers that still work once peft has wrapped them."""
    is_lora = method.kind != "dora"
    for name, layer in parent.named_children():
        is_read_by_mamba = name in ("conv1d", "out_proj") and hasattr(parent, "A_log") and hasattr(parent, "D")
        if layer in left_out or is_read_by_mamba:
            continue
        if isinstance(layer, nn.MultiheadAttention):
            if is_lora and layer.in_proj_weight is not None:
                yield layer
        elif isinstance(layer, CONVOLUTIONS):
            # peft builds an adapter from the layer's own class, and shares the rank out among the groups.
            if type(layer) in CONVOLUTIONS and (layer.groups == 1 or (is_lora and method.rank % layer.groups == 0)):
                yield layer
        elif isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D":
            if not type(layer).__name__.endswith("Router"):  # it returns its choices too
                yield layer
        else:
            yield from _adaptable(method, layer, left_out)


def _inject(peft: Any, method: Method, model: nn.Module, layers: set[nn.Module]) -> None:
    def inject(part: nn.Module, **targets: str) -> None:
        peft.inject_adapter_in_model(peft.LoraConfig(r=method.rank, use_dora=method.kind == "dora", **targets), part)

    # Only for "all-linear" in a model of transformers does peft find fused experts. It has no DoRA for them.
    if method.kind != "dora":
        for part in with_fused_experts(model):
            others = (name for name, module in part.named_modules() if module not in layers)
            inject(part, target_modules="all-linear", exclude_modules=_any_of(others))
    holder = nn.ModuleList([model])  # which peft's rules for a model type do not look into
    remaining = layers - {layer.get_base_layer() for layer in _adapted_layers(model)}
    if remaining:
        inject(holder, target_modules=_any_of(name for name, module in holder.named_modules() if module in remaining))
    peft.tuners.tuners_utils.cast_adapter_dtype(model, "default")  # to float32, as `get_peft_model` does
    for layer in _adapted_layers(model):
        _show_settings(layer)


def _adapted_layers(model: nn.Module) -> list[Any]:
    return list(filter(is_adapted, model.modules()))


def _show_settings(layer: Any) -> None:
    """Copy a base layer's settings to its wrapper. Models read them, as Whisper does its convolutions' strides."""
    base = layer.get_base_layer()
    for name in getattr(base, "__constants__", ()):
        if not hasattr(layer, name):
            setattr(layer, name, getattr(base, name))


def _any_of(names: Iterable[str]) -> str:
    """A regular expression for exactly these names. peft would take the names in a list for suffixes."""
    return "|".join(map(re.escape, names))


@contextlib.contextmanager
def _weights_on_meta(model: nn.Module) -> Iterator[None]:
    """Inside, new adapters take no memory and no random numbers, and DoRA cannot read the weights for their norms."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if type(weight) is nn.Parameter and not weight.is_meta:
                    stack.callback(setattr, module, name, weight)
                    setattr(module, name, nn.Parameter(torch.empty_like(weight, device="meta"), requires_grad=False))
        stack.enter_context(torch.device("meta"))
        yield
