"""Fine-tuning methods: which parameters train, with which adapters, and whether under checkpointing.

The way in is `apply`, which changes a model for real training, or `applied`, which changes it for an estimate and
undoes that. `parts` finds the model's head and the parameters that a method trains beside it, `adapters` adds peft's
layers, and `activation_checkpointing` turns that on or off.

A new method that trains some of the model's own parameters needs its name in `schema.method`, and a row in
`parts._TRAINED_BY_KIND`. ``plan``, the code that it prints and ``compare --methods`` follow from those.
"""

import contextlib
from collections.abc import Iterator

from torch import nn

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.methods import adapters, parts
from lightning_gpuprof.methods.activation_checkpointing import is_checkpointed, set_checkpointing
from lightning_gpuprof.schema.method import Method, parse
from lightning_gpuprof.torch_internals.module_parts import attributes_kept

__all__ = [
    "Method",
    "applied",
    "apply",
    "check_parts",
    "checkpointing",
    "is_checkpointed",
    "parse",
    "set_checkpointing",
]


def apply(method: Method, model: nn.Module) -> None:
    """Change the model in place for real training. Call it before the optimizer is made."""
    if method.quantize and not any(type(module).__name__ == "Linear4bit" for module in model.modules()):
        raise InputError(
            f"{method} trains a model that is loaded in 4 bits. Load it with "
            "quantization_config=BitsAndBytesConfig(load_in_4bit=True), or use lora."
        )
    _apply(method, model, on_meta=False)


def check_parts(method: Method, model: nn.Module) -> None:
    """Refuse a model that lacks the head or the blocks which the method names. This changes nothing."""
    if not (method.has_adapters or parts.chosen_parameters(method, model) or parts.head_of(model)):
        raise parts.nothing_to_train(method, model)
    if method.checkpointing:
        with checkpointing(model, on=True):
            pass


@contextlib.contextmanager
def applied(method: Method, model: nn.Module) -> Iterator[None]:
    """Change the model for estimates, and undo it. Adapters are on the meta device, and no weight's values are read."""
    with _restored(model):
        _apply(method, model, on_meta=True)
        yield


@contextlib.contextmanager
def checkpointing(model: nn.Module, on: bool) -> Iterator[None]:
    """Inside, the model's activation checkpointing is on or off. Afterwards it is as it was."""
    with _restored(model):
        set_checkpointing(model, on)
        yield


def _apply(method: Method, model: nn.Module, on_meta: bool) -> None:
    """Start from the base model, freeze it, and then let the method's parameters train."""
    adapters.remove(model)
    head, companions = parts.head_of(model), parts.companions(model)
    frozen = {parameter for companion in companions for parameter in companion.parameters()}
    trained = [parameter for layer in head for parameter in layer.parameters()]
    if method.has_adapters:
        if parts.predicts_tokens(model, head):  # a language model's head stays frozen
            trained = []
        trained += adapters.add(method, model, [*head, *companions], on_meta)
    else:
        trained += [parameter for parameter in parts.chosen_parameters(method, model) if parameter not in frozen]
    if not trained:
        raise parts.nothing_to_train(method, model)
    model.requires_grad_(False)
    for parameter in trained:
        parameter.requires_grad_(parameter.is_floating_point() or parameter.is_complex())
    if method.checkpointing:
        set_checkpointing(model, True)


@contextlib.contextmanager
def _restored(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has the children, attributes and hooks that it had, and the same parameters train."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(attributes_kept(module))
        for parameter in model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
        yield
