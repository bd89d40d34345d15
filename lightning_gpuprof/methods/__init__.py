"""Ways to fine-tune a model: which parameters train, with which adapters, and whether under checkpointing."""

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
    head = parts.head_of(model)
    if not (method.has_adapters or head or _chosen_parameters(method, model, head)):
        raise parts.nothing_to_train(method, model)
    if method.kind == "last":
        parts.last_blocks(method, model, head)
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
    with _restored(model):
        set_checkpointing(model, on)
        yield


def _apply(method: Method, model: nn.Module, on_meta: bool) -> None:
    adapters.remove(model)
    head, companions = parts.head_of(model), parts.companions(model)
    frozen = {parameter for companion in companions for parameter in companion.parameters()}
    trained = [parameter for parameter in _chosen_parameters(method, model, head) if parameter not in frozen]
    if not (method.has_adapters and parts.predicts_tokens(model, head)):
        trained += [parameter for layer in head for parameter in layer.parameters()]
    if method.has_adapters:
        trained += adapters.add(method, model, [*head, *companions], on_meta)
    if not trained:
        raise parts.nothing_to_train(method, model)
    model.requires_grad_(False)
    for parameter in trained:
        parameter.requires_grad_(parameter.is_floating_point() or parameter.is_complex())
    if method.checkpointing:
        set_checkpointing(model, True)


def _chosen_parameters(method: Method, model: nn.Module, head: list[nn.Module]) -> list[nn.Parameter]:
    """Those of the model's own that train beside the head."""
    if method.kind == "full":
        return list(model.parameters())
    if method.kind == "last":
        return [parameter for block in parts.last_blocks(method, model, head) for parameter in block.parameters()]
    if method.kind == "norm":
        return parts.norm_parameters(model)
    if method.kind == "bias":
        return parts.biases(model)
    return []


@contextlib.contextmanager
def _restored(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has the children, attributes and hooks that it had, and the same parameters train."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(attributes_kept(module))
        for parameter in model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
        yield
