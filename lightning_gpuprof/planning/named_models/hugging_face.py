"""Building a model of transformers from its config."""

import copy
from pathlib import Path
from typing import Any

import torch

from lightning_gpuprof.errors import InputError, imported
from lightning_gpuprof.planning.named_models.common import ModelRequest, without_weights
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


def of_transformers(wanted: ModelRequest, settings: dict[str, Any]) -> Workload:
    transformers = imported("transformers", needed_for=wanted.name)
    is_known = str(settings.get("model_type")) in transformers.CONFIG_MAPPING
    own_code = settings.get("auto_map") if wanted.trust_remote_code else None
    if not is_known and not own_code:
        raise _unknown_type(wanted.name, settings, transformers.__version__)

    def build() -> Any:
        classes = own_code or {}
        if "AutoConfig" in classes:
            config_class = _own_class(wanted.name, classes["AutoConfig"])
        else:
            config_class = transformers.CONFIG_MAPPING[settings["model_type"]]
        config = config_class.from_dict(copy.deepcopy(settings))
        _prepare(config, wanted.trust_remote_code)
        reference = _own_model(classes, config)
        model_class = _own_class(wanted.name, reference) if reference else _library_class(transformers, config)
        return model_class._from_config(config, dtype=torch.float32)

    return workload_for(wanted, without_weights(wanted.name, build))


def _library_class(transformers: Any, config: Any) -> Any:
    for name in config.architectures or ():
        if hasattr(getattr(transformers, name, None), "_from_config"):
            return getattr(transformers, name)
    is_decoder = getattr(config, "is_decoder", False)
    for name in ("AutoModelForCausalLM", *_AUTO_CLASSES) if is_decoder else _AUTO_CLASSES:
        classes = getattr(transformers, name)._model_mapping
        if type(config) in classes:
            found = classes[type(config)]
            return found[0] if isinstance(found, tuple | list) else found
    raise ValueError(f"transformers has no model for the type {config.model_type}, and architectures names none")


def _own_model(classes: dict[str, str], config: Any) -> str | None:
    """The reference, such as ``modeling_x.XForCausalLM``, that the config's ``auto_map`` gives for the model."""
    named = [each for each in classes.values() if str(each).rpartition(".")[2] in (config.architectures or ())]
    return next(iter(named + [classes[name] for name in _AUTO_CLASSES if name in classes]), None)


def _own_class(name: str, reference: str) -> Any:
    """Runs the model's own code."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    path = Path(name).expanduser()
    return get_class_from_dynamic_module(reference, path.parent if path.is_file() else path if path.is_dir() else name)


def _prepare(config: Any, trust_remote_code: bool) -> None:
    """Set the config, and those inside it, as for training."""
    for setting in ("use_cache", "use_pretrained_backbone"):
        if getattr(config, setting, False):
            setattr(config, setting, False)
    for token in ("pad_token_id", "decoder_start_token_id"):  # which a script would take from its tokenizer
        if getattr(config, token, None) is None:
            setattr(config, token, 0)
    if not trust_remote_code:
        vars(config).pop("auto_map", None)  # or transformers would ask whether to run the code of a part
    for inner in vars(config).values():
        if hasattr(inner, "model_type"):
            _prepare(inner, trust_remote_code)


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
