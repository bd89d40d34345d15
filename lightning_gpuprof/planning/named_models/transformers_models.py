"""Building a model of transformers from its config, with a training step for it.

The step's inputs follow from the signature of the model's ``forward``, and its labels from the task in its class name.
"""

import copy
import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lightning_gpuprof.errors import InputError, imported
from lightning_gpuprof.planning.named_models.common import PLAN_A_SCRIPT, ModelRequest, shape_text, without_weights
from lightning_gpuprof.planning.workload import Workload
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.torch_internals.tensors import tensors_in

_DEFAULT_TOKENS = 2048
_IMAGE_SIZE = 224
_DETECTION_IMAGE_SIZE = 800
_AUDIO_SAMPLES = 160_000  # ten seconds at 16 kHz
_AUDIO_FRAMES = 1000  # the same as a spectrogram
_MEDIA_ARGUMENTS = ("pixel_values", "pixel_values_videos", "input_features", "input_values")
_POSITION_LIMITS = (
    "max_decoder_position_embeddings",
    "max_position_embeddings",
    "max_target_positions",
    "n_positions",
    "max_seq_len",
)
_TOKEN_TASKS = ("ForMaskedLM", "ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForTokenClassification")
_TEXT_ONLY = Note(
    "text_only",
    "The samples are text alone. The other encoders' weights count, but not their activations, gradients or optimizer "
    "state. To include images or audio, plan your script.",
)
_STAND_IN_LOSS = Note(
    "stand_in_loss", "The loss is the mean of the model's outputs. The memory and time of your own loss are left out."
)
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


def of_transformers(request: ModelRequest, settings: dict[str, Any]) -> Workload:
    """Build the model that a ``config.json`` describes. Its own code runs only with ``trust_remote_code``."""
    transformers = imported("transformers", needed_for=request.name)
    is_known = str(settings.get("model_type")) in transformers.CONFIG_MAPPING
    own_code = settings.get("auto_map") if request.trust_remote_code else None
    if not is_known and not own_code:
        raise _unknown_type(request.name, settings, transformers.__version__)

    def build() -> Any:
        classes = own_code or {}
        if "AutoConfig" in classes:
            config_class = _remote_class(request.name, classes["AutoConfig"])
        else:
            config_class = transformers.CONFIG_MAPPING[settings["model_type"]]
        config = config_class.from_dict(copy.deepcopy(settings))
        _prepare(config, request.trust_remote_code)
        reference = _remote_reference(classes, config)
        model_class = _remote_class(request.name, reference) if reference else _library_class(transformers, config)
        return model_class._from_config(config, dtype=torch.float32)

    return _workload_for(request, without_weights(request.name, build))


def _library_class(transformers: Any, config: Any) -> Any:
    """The class that the config names, or else the first of the auto classes that knows its type."""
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


def _remote_reference(classes: dict[str, str], config: Any) -> str | None:
    """The reference, such as ``modeling_x.XForCausalLM``, that the config's ``auto_map`` gives for the model."""
    named = [each for each in classes.values() if str(each).rpartition(".")[2] in (config.architectures or ())]
    return next(iter(named + [classes[name] for name in _AUTO_CLASSES if name in classes]), None)


def _remote_class(name: str, reference: str) -> Any:
    """Import a class from the model's folder or repository. This runs the model's own code."""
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


def _workload_for(request: ModelRequest, model: Any) -> Workload:
    arguments = _arguments(model)
    media = _media_argument(model)
    if media is None and "input_ids" not in arguments:
        raise InputError(
            f"{request.name} is a {type(model).__name__}, whose inputs are not text, images or audio. "
            f"Instead, {PLAN_A_SCRIPT}"
        )
    if media is None and request.shape is not None:
        raise InputError(f"{request.name} is planned on text. In place of --input, give --tokens N.")
    tokens = _token_count(request, model) if arguments.keys() & {"input_ids", "decoder_input_ids"} else 0
    own, fixed_axes = _own_shape(model, media) if media else ((), ())
    if not tokens:
        request.refuse_tokens(own)
    shape = request.shape_like(own, fixed_axes)
    settings = {"interpolate_pos_encoding": True} if shape != own and "interpolate_pos_encoding" in arguments else {}
    if "return_loss" in arguments:
        settings["return_loss"] = True
    label_names = _label_names(model)
    has_loss = bool(label_names) or "return_loss" in arguments

    def step(batch: int) -> Any:
        inputs: dict[str, Any] = {media: torch.zeros(batch, *shape)} if media else {}
        ids = _token_ids(model, batch, tokens) if tokens else None
        if "input_ids" in arguments:
            inputs["input_ids"] = ids
        if label_names:
            labels = ids if _labels_each_token(model) else _class_labels(model, batch, shape)
            inputs |= dict.fromkeys(label_names, labels)
        elif "decoder_input_ids" in arguments:
            inputs["decoder_input_ids"] = ids
        output = model(**inputs, **settings)
        return output.loss if has_loss else sum(each.mean() for each in tensors_in(output) if each.requires_grad)

    notes = [] if has_loss else [_STAND_IN_LOSS]
    if media is None and arguments.keys() & set(_MEDIA_ARGUMENTS):
        notes.append(_TEXT_ONLY)
    sample = " and ".join(filter(None, [shape_text(shape), f"{tokens:,} tokens" if tokens else ""]))
    if "input_ids" in arguments and model.config.is_encoder_decoder:
        sample += f" in and {tokens:,} out"  # rates count both
    return Workload(name=request.name, model=model, step=step, sample=sample, notes=tuple(notes))


def _arguments(model: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(model.forward).parameters


def _media_argument(model: Any) -> str | None:
    """The argument for an image, a clip or a recording, unless the model is a language model that can do without."""
    arguments = _arguments(model)
    for name in _MEDIA_ARGUMENTS:
        if name in arguments:
            is_required = arguments[name].default is inspect.Parameter.empty
            is_contrastive = "return_loss" in arguments  # as CLIP is
            if is_required or is_contrastive or "input_ids" not in arguments:
                return name
    return None


def _own_shape(model: Any, media: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape of one sample, and the axes whose sizes the weights fix."""
    config = model.config
    for inner in ("vision_config", "audio_config", "encoder"):
        config = getattr(config, inner, None) or config
    bins = getattr(config, "num_mel_bins", None)
    if media == "input_values":
        return ((config.max_length, bins), (0, 1)) if bins else ((_AUDIO_SAMPLES,), ())
    if media == "input_features":
        if bins and hasattr(config, "max_source_positions"):
            return (bins, 2 * config.max_source_positions), (0, 1)
        return (_AUDIO_FRAMES, bins or getattr(config, "feature_projection_input_dim", 80)), (1,)
    is_detector = type(model).__name__.endswith("ForObjectDetection")
    size = getattr(config, "image_size", None) or (_DETECTION_IMAGE_SIZE if is_detector else _IMAGE_SIZE)
    image = (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    frames = getattr(config, "num_frames", None) or getattr(config, "frames_per_clip", None)
    return ((frames, *image), (1,)) if frames else (image, (0,))


def _token_count(request: ModelRequest, model: Any) -> int:
    """The length of a sample. It may pass the config's limit unless the model has a table of positions."""
    config = model.config.get_text_config()
    limit = next((value for name in _POSITION_LIMITS if (value := getattr(config, name, None)) and value > 0), None)
    if limit is None:
        return request.tokens or _DEFAULT_TOKENS
    tables = [table for table in _position_tables(model) if table.num_embeddings >= limit]
    if tables and tables[0].padding_idx is not None:  # RoBERTa's positions start after its padding token
        limit = min(limit, tables[0].num_embeddings - tables[0].padding_idx - 1)
    has_fixed_angles = any(name.endswith("embed_positions") for name, _ in model.named_buffers())  # as in GPT-J
    if (tables or has_fixed_angles) and (request.tokens or 0) > limit:
        raise InputError(f"{request.name} has positions for {limit:,} tokens. Give --tokens {limit} or less.")
    return request.tokens or min(_DEFAULT_TOKENS, int(limit))


def _position_tables(model: Any) -> list[torch.nn.Embedding]:
    """The embeddings of the text's absolute positions. Rotary and relative positions need none."""
    tables = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Embedding)}
    return [table for name, table in tables.items() if re.search("pos|wpe", name) and not re.search("rel_|vis", name)]


def _token_ids(model: Any, batch: int, tokens: int) -> torch.Tensor:
    ids = torch.zeros(batch, tokens, dtype=torch.long)
    if model.config.is_encoder_decoder and type(model).__name__.endswith("ForSequenceClassification"):
        ids[:, -1] = model.config.eos_token_id  # whose state is classified
    return ids


def _labels_each_token(model: Any) -> bool:
    return bool(model.can_generate()) or type(model).__name__.endswith(_TOKEN_TASKS)


def _label_names(model: Any) -> tuple[str, ...]:
    """The arguments that take labels. A model has none if it has no loss, or one that needs values, as a detector's."""
    name = type(model).__name__
    arguments = _arguments(model)
    if "start_positions" in arguments:
        return ("start_positions", "end_positions")
    has_known_labels = _labels_each_token(model) or name.endswith(("Classification", "SemanticSegmentation"))
    return ("labels",) if has_known_labels and "labels" in arguments else ()


def _class_labels(model: Any, batch: int, shape: tuple[int, ...]) -> torch.Tensor:
    config, name = model.config, type(model).__name__
    if name.endswith("SemanticSegmentation"):
        return torch.zeros(batch, *shape[1:], dtype=torch.long)
    has_one_class_each = config.num_labels > 1 and config.problem_type in (None, "single_label_classification")
    if name.endswith("Classification") and not has_one_class_each:
        return torch.zeros(batch, config.num_labels)
    return torch.zeros(batch, dtype=torch.long)
