"""The models of timm and torchvision."""

import difflib
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from lightning_gpuprof.errors import InputError, imported
from lightning_gpuprof.planning.named_models.common import ModelRequest, shape_text, without_weights
from lightning_gpuprof.planning.workload import Workload
from lightning_gpuprof.torch_internals.tensors import tensors_in

TIMM_SOURCES = ("hf-hub:", "hf_hub:", "local-dir:")
_CLIP_FRAMES = 16
_CLIP_FRAMES_OF_SWIN = 32


def of_timm(wanted: ModelRequest, name: str, config: dict[str, Any]) -> Workload:
    """`config` is that of a repository or a folder, if the name came from one."""
    timm = imported("timm", needed_for=wanted.name)
    if not timm.is_model(name):
        raise _unknown("timm", name, timm.list_models())
    arguments = {key: config[key] for key in ("num_classes",) if key in config} | config.get("model_args", {})
    arguments |= {"pretrained": False, "checkpoint_path": None}
    model = without_weights(wanted.name, lambda: timm.create_model(name, **arguments))
    own = tuple((model.pretrained_cfg | config.get("pretrained_cfg", {}))["input_size"])
    wanted.refuse_tokens(own)
    shape = wanted.shape_like(own, fixed_axes=())
    changes: dict[str, Any] = {"in_chans": shape[0]} if shape[0] != own[0] else {}
    if shape[1:] != own[1:] and model.pretrained_cfg.get("fixed_input_size"):
        changes["img_size"] = shape[1] if shape[1] == shape[2] else shape[1:]
    if changes:
        model = without_weights(wanted.name, lambda: timm.create_model(name, **arguments | changes))
    return _classifying(wanted, model, shape)


def of_torchvision(wanted: ModelRequest, name: str) -> Workload:
    models = imported("torchvision", needed_for=wanted.name).models
    name = name.lower()
    if name not in models.list_models():
        raise _unknown("torchvision", name, models.list_models())
    task = models.get_model_builder(name).__module__.split(".")[2]
    if task in ("detection", "optical_flow", "quantization"):
        raise InputError(
            f"{wanted.name} cannot be planned by name: only torchvision's models for classification, segmentation and "
            "video can. Measure a script that trains it: lightning-gpuprof run -- python train.py"
        )
    preset = models.get_model_weights(name).DEFAULT.transforms.keywords
    size = preset.get("crop_size") or preset["resize_size"]
    own = (3, size, size) if isinstance(size, int) else (3, *size)
    if task == "video":
        own = (3, _CLIP_FRAMES_OF_SWIN if name.startswith("swin") else _CLIP_FRAMES, *own[1:])
    wanted.refuse_tokens(own)
    shape = wanted.shape_like(own)
    arguments: dict[str, Any] = {"weights_backbone": None} if task == "segmentation" else {}
    if task == "vision_transformer":
        arguments["image_size"] = shape[-1]
    model = without_weights(wanted.name, lambda: models.get_model(name, weights=None, **arguments))
    return _classifying(wanted, model, shape)


def _classifying(wanted: ModelRequest, model: nn.Module, shape: tuple[int, ...]) -> Workload:
    def step(batch: int) -> Any:
        first, *auxiliary = map(_cross_entropy, tensors_in(model(torch.zeros(batch, *shape))))
        return sum(auxiliary, first)

    return Workload(name=wanted.name, model=model, step=step, sample=shape_text(shape))


def _cross_entropy(logits: torch.Tensor) -> torch.Tensor:
    """With a class for each sample, or for each pixel."""
    return nn.functional.cross_entropy(logits, torch.zeros(len(logits), *logits.shape[2:], dtype=torch.long))


def _unknown(library: str, name: str, known: Iterable[str]) -> InputError:
    near = difflib.get_close_matches(name, list(known), n=3)
    lister = "timm.list_models()" if library == "timm" else "torchvision.models.list_models()"
    hint = f"Did you mean {' or '.join(near)}?" if near else f"{lister} gives the names."
    return InputError(f"{library} has no model {name!r}. {hint}")
