"""The parts of a model that methods name: its head, its last blocks, its norms and its biases.

No model declares these, so they are told from the conventions of transformers, timm and diffusers, and otherwise from
names and order. `_TRAINED_BY_KIND`, at the end, says which parameters each method trains.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.estimation.model_structure import children_with_parameters, repeated_blocks
from lightning_gpuprof.schema.method import Method

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_HEAD_NAME = re.compile(r"(\w+_)?(heads?|classifier)|head_\w+|conv_out|proj_out")
_AUXILIARY_HEAD_NAME = re.compile(r"AuxLogits|aux\d")
_COMPANION_NAME = re.compile(r"(^|_)(teacher|ema|ref|reference|target|momentum|vae|text_encoder)(_|$)", re.IGNORECASE)
_UP_PATH = re.compile(r"(^|\.)(up_blocks|ups|up\d+)$")
_LOSS_OR_METRIC = re.compile(r"Loss$|^Metric(Collection)?$")
_IN_PYTHON = "Choose what trains in Python: model.requires_grad_(False), then part.requires_grad_(True) for each part."


def head_of(model: nn.Module) -> list[nn.Module]:
    """The layers that turn features into the model's output. An encoder has none."""
    return _head_in(model, set(repeated_blocks(model)))


def _head_in(module: Any, blocks: set[nn.Module]) -> list[nn.Module]:
    """Find the head by the library's own means if there are any, then by its name, and then as the last layer."""
    children = {name: each for name, each in children_with_parameters(module).items() if not is_loss_or_metric(each)}
    named = [child for name, child in children.items() if _HEAD_NAME.fullmatch(name)]
    if is_of_transformers(module):
        if output_embeddings := _output_embeddings(module):
            return output_embeddings
        if module.base_model is not module:
            return [child for child in children.values() if child is not module.base_model]
        return named or [child for child in children.values() if isinstance(child, nn.Linear)]  # CLIP's projections
    if hasattr(type(module), "get_classifier"):  # timm's, which gives two layers for a distilled model
        layers = module.get_classifier()
        return [each for each in (layers if isinstance(layers, tuple) else [layers]) if list(each.parameters())]
    auxiliary = [child for name, child in children.items() if _AUXILIARY_HEAD_NAME.fullmatch(name)]
    declared_early = [child for name, child in children.items() if name in ("fc", "out", "output")]
    return auxiliary + (named or _last_layer(list(children.values()), blocks) or declared_early)


def _last_layer(children: list[nn.Module], blocks: set[nn.Module]) -> list[nn.Module]:
    # What is frozen beside a part that trains is a teacher, an average of the weights or a backbone.
    for child in reversed(list(filter(_trains, children)) or children):
        if isinstance(child, (nn.Linear, *CONVOLUTIONS)):
            return [child]
        if child in blocks and not isinstance(child, nn.Sequential):
            break
        if children_with_parameters(child):
            return _head_in(child, blocks)
    return []


def _output_embeddings(model: nn.Module) -> list[nn.Module]:
    """The first output layer that a model of transformers names. A captioning model leaves that to its decoder."""
    models: Iterator[Any] = filter(is_of_transformers, model.modules())
    return [layer for each in models if isinstance(layer := each.get_output_embeddings(), nn.Module)][:1]


def predicts_tokens(model: nn.Module, head: list[nn.Module]) -> bool:
    """Whether this is a language model's head, with an output for each row of the token embedding."""
    if head and any(_output_embeddings(each) == head for each in outermost(model, is_of_transformers)):
        return True
    tables = [module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)]
    vocabularies = {tables[0], max(tables)} if tables else set()  # the others hold positions or segments
    layers = (layer for part in head for layer in part.modules() if isinstance(layer, nn.Linear))
    return any(layer.out_features in vocabularies for layer in layers)


def companions(model: nn.Module) -> list[nn.Module]:
    """Frozen networks beside the one that trains: a teacher, an average of the weights, or a diffusion's encoders.

    They stay frozen under every method. A frozen backbone must not count as one, so they are known by their names, or
    by having the same parameter names and shapes as a part that trains.
    """
    found, children = [], children_with_parameters(model)
    trained = [_layout(child) for child in children.values() if _trains(child)]
    for name, child in children.items():
        if _trains(child):
            found += companions(child)
        elif trained and children_with_parameters(child):
            is_a_copy = _layout(child) in trained and not any(map(str.isdigit, name))  # and no block of a row
            found += [child] if is_a_copy or _COMPANION_NAME.search(name) else []
    return found


def _layout(module: nn.Module) -> list[tuple[str, tuple[int, ...]]]:
    return [(name, tuple(parameter.shape)) for name, parameter in module.named_parameters()]


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def outermost(module: nn.Module, matches: Callable[[nn.Module], bool]) -> Iterator[Any]:
    """The modules that match, without those that are inside another match."""
    if matches(module):
        yield module
    else:
        for child in module.children():
            yield from outermost(child, matches)


def is_of_transformers(module: nn.Module) -> bool:
    """Whether it is a model of transformers. The class is asked, as wrappers pass on the inner model's attributes."""
    return hasattr(type(module), "base_model_prefix")


def with_fused_experts(model: nn.Module) -> list[nn.Module]:
    """The models of transformers inside it that keep all experts of a layer in one weight."""
    parts = outermost(model, is_of_transformers)
    return [part for part in parts if any(type(module).__name__.endswith("Experts") for module in part.modules())]


def is_loss_or_metric(module: nn.Module) -> bool:
    """Whether it is a loss or a metric. These may hold a whole network, as a perceptual loss does."""
    return any(_LOSS_OR_METRIC.search(each.__name__) for each in type(module).__mro__)


def _last_blocks(method: Method, model: nn.Module) -> list[nn.Parameter]:
    """The parameters of the last blocks. They are counted back from the head, so that a teacher's are not taken."""
    head = head_of(model)
    left_out = {layer for part in (*head, *outermost(model, is_loss_or_metric)) for layer in part.modules()}
    blocks = [block for block in repeated_blocks(model) if left_out.isdisjoint(block.modules())]
    before_head = set(itertools.takewhile(lambda module: module not in head[-1:], model.modules()))
    # A head that is declared first has no blocks before it. A teacher's are then told by being frozen.
    blocks = [block for block in blocks if block in before_head] or list(filter(_trains, blocks)) or blocks
    up_path = {each for name, part in model.named_modules() if _UP_PATH.search(name) for each in part.modules()}
    blocks.sort(key=lambda block: block in up_path)  # a U-Net often declares its middle last
    name = type(model).__name__
    if not blocks:
        raise InputError(f"{method} needs repeated blocks, and {name} has none. {_IN_PYTHON}")
    if method.number is None or method.number > len(blocks):
        raise InputError(f"{method} asks for more blocks than {name} has. Use last:{len(blocks)} or less.")
    return [parameter for block in blocks[-method.number :] for parameter in block.parameters()]


def _norm_parameters(method: Method, model: nn.Module) -> list[nn.Parameter]:
    """Norms are told by their class's name, as many models define an RMSNorm of their own."""
    norms = (module for module in model.modules() if any("Norm" in each.__name__ for each in type(module).__mro__))
    return [each for norm in norms if not isinstance(norm, nn.Linear) for each in norm.parameters(recurse=False)]


def _biases(method: Method, model: nn.Module) -> list[nn.Parameter]:
    """Only vectors count, since a table of position biases is an embedding."""
    return [each for name, each in model.named_parameters() if "bias" in name.rpartition(".")[2] and each.dim() == 1]


class _TrainedPart(NamedTuple):
    """What a method without adapters trains beside the head."""

    parameters: Callable[[Method, nn.Module], list[nn.Parameter]]
    needs: str  # what a model lacks if the method finds nothing to train in it


_TRAINED_BY_KIND = {
    "full": _TrainedPart(lambda method, model: list(model.parameters()), "parameters"),
    "head": _TrainedPart(lambda method, model: [], "clear head"),
    "last": _TrainedPart(_last_blocks, "blocks or head"),
    "norm": _TrainedPart(_norm_parameters, "norms or head"),
    "bias": _TrainedPart(_biases, "biases or head"),
}


def chosen_parameters(method: Method, model: nn.Module) -> list[nn.Parameter]:
    """The parameters that a method without adapters trains beside the head."""
    return _TRAINED_BY_KIND[method.kind].parameters(method, model)


def nothing_to_train(method: Method, model: nn.Module) -> InputError:
    """The error for a model in which the method finds no parameter."""
    needs = _TRAINED_BY_KIND[method.kind].needs
    return InputError(f"{method} has nothing to train: {type(model).__name__} has no {needs}. {_IN_PYTHON}")
