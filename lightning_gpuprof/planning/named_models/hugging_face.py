"""Building a model of transformers from its config."""

from pathlib import Path
from typing import Any

import torch

from lightning_gpuprof.errors import InputError, imported
from lightning_gpuprof.planning.named_models.common import Wanted, building
from lightning_gpuprof.planning.named_models.tasks import workload_for
from lightning_gpuprof.planning.workload import Workload

# For a config that names no class, the first of these that has its type. BERT is both a masked and a causal model.
_AUTO_CLASSES = (
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForSeq2SeqLM",
    "AutoModelForImageTextToText",
    "AutoModelForMaskedLM",
    "AutoModelForCausalLM",
    "AutoModelForZeroShotImageClassification",
    "AutoModelForObjectDetection",
    "AutoModelForImageClassification",
    "AutoModelForVideoClassification",
    "AutoModelForCTC",
    "AutoModel",
)


def of_transformers(wanted: Wanted, settings: dict[str, Any]) -> Workload:
    transformers = imported("transformers", needed_for=wanted.name)
    is_known = str(settings.get("model_type")) in transformers.CONFIG_MAPPING
    has_code = bool(settings.get("auto_map"))
    if not is_known and not (has_code and wanted.trust_remote_code):
        raise _unknown_type(wanted.name, settings, transformers.__version__)
    with building(wanted.name):
        if has_code and wanted.trust_remote_code:
            model = _from_own_code(transformers, wanted.name, settings)
        else:
            config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
            model = _from_library(transformers, _for_training(config))
        model.tie_weights()
    return workload_for(wanted, model)


def _from_library(transformers: Any, config: Any) -> Any:
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)._from_config(config, dtype=torch.float32)
    is_decoder = getattr(config, "is_decoder", False)
    for name in ("AutoModelForCausalLM", *_AUTO_CLASSES) if is_decoder else _AUTO_CLASSES:
        auto_class = getattr(transformers, name)
        if type(config) in auto_class._model_mapping:
            return auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
    raise ValueError(f"transformers has no model for the type {config.model_type}, and architectures names none")


def _from_own_code(transformers: Any, name: str, settings: dict[str, Any]) -> Any:
    source = str(Path(name).parent) if Path(name).is_file() else name
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=True)
    classes = {auto: str(path).rpartition(".")[2] for auto, path in settings["auto_map"].items()}
    named = [auto for auto, own in classes.items() if own in (config.architectures or ())]
    offered = [auto for auto in (*_AUTO_CLASSES, *named) if auto in classes]
    if not offered:
        return _from_library(transformers, _for_training(config))
    auto_class = getattr(transformers, next((auto for auto in offered if auto in named), offered[0]))
    return auto_class.from_config(_for_training(config), dtype=torch.float32, trust_remote_code=True)


def _for_training(config: Any) -> Any:
    """No cache of keys and values, and no weights for a backbone, in the config or in those inside it."""
    for setting in ("use_cache", "use_pretrained_backbone"):
        if getattr(config, setting, False):
            setattr(config, setting, False)
    for inner in vars(config).values():
        if hasattr(inner, "model_type"):
            _for_training(inner)
    return config


def _unknown_type(name: str, settings: dict[str, Any], version: str) -> InputError:
    if settings.get("auto_map"):
        return InputError(
            f"{name} is built by code of its own, which would run on this machine. "
            "Read that code, and add --trust-remote-code to allow it."
        )
    if "model_type" not in settings:
        return InputError(f'the config of {name} has no model_type. Add one, as in "model_type": "llama".')
    return InputError(
        f"transformers {version} has no model of the type {settings['model_type']!r}, which {name} has. "
        "Check the config, or run: pip install --upgrade transformers"
    )
