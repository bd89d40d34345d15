"""What a method has made of a model, in few names, so that a report can print code that does the same."""

import glob
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import nn

from lightning_gpuprof.estimation.model_structure import repeated_blocks
from lightning_gpuprof.methods import Method, activation_checkpointing, adapters, parts
from lightning_gpuprof.schema.plan import Recipe


def recipe_of(method: Method, model: nn.Module, has_unused_weights: bool = False) -> Recipe:
    """Describe the model as the method has left it. Call it while the method, and its checkpointing, are applied."""
    adapted = list(parts.outermost(model, adapters.is_adapted))  # peft adapts an attention's projection by itself
    names = {module: name for name, module in model.named_modules()}
    own_modules = {_plain(name) for name in names.values() if ".lora_" not in name}
    trains = {_plain(name): each.requires_grad for name, each in model.named_parameters() if ".lora_" not in name}
    trained = [name for name in trains if trains[name]]
    blocks = repeated_blocks(model)
    packages = {each.__module__.partition(".")[0] for each in type(model).__mro__}
    return Recipe(
        trained=_cover(trained, trains, _patterns),
        trained_modules=list(dict.fromkeys(name.rpartition(".")[0] for name in trained)) if adapted else [],
        adapted=_cover([names[layer] for layer in adapted], own_modules, _endings),
        adapts_convolutions=any(isinstance(layer.get_base_layer(), parts.CONVOLUTIONS) for layer in adapted),
        with_experts=next((names[part] for part in parts.with_fused_experts(model)), None),
        rank=method.rank,
        blocks=_paths(blocks, model),
        recomputed=_paths(filter(activation_checkpointing.is_wrapped, blocks), model),
        switches={
            names[part]: activation_checkpointing.switch_name(part)
            for part in activation_checkpointing.switched_on(model)
        },
        blocks_in_backward=_blocks_in_backward(model, blocks),
        has_unused_weights=has_unused_weights or _drops_layers(model),
        has_running_stats=any(getattr(module, "track_running_stats", False) for module in model.modules()),
        is_pretrained_model=parts.is_of_transformers(model),
        has_cache=parts.is_of_transformers(model) and _can_cache(model),
        lightning="pytorch_lightning" if "pytorch_lightning" in packages else "lightning.pytorch",
    )


def _blocks_in_backward(model: nn.Module, blocks: list[nn.Module]) -> int:
    """Count the blocks from the first weight that trains onward, in the order in which they are declared."""

    def is_frozen(module: nn.Module) -> bool:
        return not any(weight.requires_grad for weight in module.parameters(recurse=False))

    before = set(itertools.takewhile(is_frozen, model.modules()))
    return sum(not before.issuperset(block.modules()) for block in blocks)


def _drops_layers(model: nn.Module) -> bool:
    """Whether the model skips layers at random, as wav2vec 2.0 does. A plan is for the step that skips none."""
    configs = [module.config for module in model.modules() if parts.is_of_transformers(module)]
    return any(rate for config in configs for name, rate in vars(config).items() if name.endswith("layerdrop"))


def _can_cache(model: Any) -> bool:
    return hasattr(model.config.get_text_config(), "use_cache")


def _plain(name: str) -> str:
    """A layer's name as it was before peft wrapped the layer."""
    return name.replace(".base_layer", "")


def _cover(chosen: list[str], names: Collection[str], forms: Callable[[str], list[str]]) -> list[str]:
    """Pick few patterns that match all the chosen names and none of the others. `forms` gives a name's patterns."""
    taken = {form for name in set(names) - set(chosen) for form in forms(name)}
    free = [[form for form in forms(name) if form not in taken] or forms(name)[-1:] for name in chosen]
    matches = Counter(form for own in free for form in own)
    return list(dict.fromkeys(max(own, key=matches.__getitem__) for own in free))


def _endings(name: str) -> list[str]:
    """The ways in which a dotted name ends, from its last word to the whole name."""
    words = name.split(".")
    return [".".join(words[start:]) for start in reversed(range(len(words)))]


def _patterns(name: str) -> list[str]:
    """The ``fnmatch`` patterns for a name: by its start, by its end, and the whole name."""
    name = glob.escape(name)
    words = name.split(".")
    starts = [".".join([*words[:end], "*"]) for end in range(len(words))]
    return [*starts, *(f"*.{ending}" for ending in _endings(name)[:-1]), name]


def _paths(modules: Iterable[nn.Module], model: nn.Module) -> list[str]:
    """The modules' paths, with ``parent.*`` where all children of a parent are among them."""
    names = {module: name for name, module in model.named_modules()}
    chosen = dict.fromkeys(modules)
    paths = []
    for module in chosen:
        parent = names[module].rpartition(".")[0]
        has_all_siblings = all(child in chosen for child in model.get_submodule(parent).children())
        paths.append(f"{parent}.*" if has_all_siblings else names[module])
    return list(dict.fromkeys(paths))
