"""The models of timm and torchvision, and the denoisers of diffusers, each with its training step."""

import difflib
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from lightning_gpuprof.errors import InputError, imported
from lightning_gpuprof.planning.named_models.common import PLAN_A_SCRIPT, ModelRequest, shape_text, without_weights
from lightning_gpuprof.planning.workload import Workload
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.torch_internals.tensors import tensors_in

TIMM_SOURCES = ("hf-hub:", "hf_hub:", "local-dir:")
_CLIP_FRAMES = 16
_CLIP_FRAMES_OF_SWIN = 32
_FLUX = "FluxTransformer2DModel"
# The denoisers whose inputs we know, with the length to which their pipelines pad a prompt.
_PROMPT_TOKENS = {
    "UNet2DModel": 0,
    "DiTTransformer2DModel": 0,
    "UNet2DConditionModel": 77,
    "SD3Transformer2DModel": 77 + 256,
    _FLUX: 512,
}
_FLUX_LATENT_SIZE = 128  # of an image of 1,024 pixels
_FLUX_PATCH = 2
_SDXL_TIME_IDS = 6
_DENOISER_ONLY = Note(
    "denoiser_only",
    "The plan is for the denoiser alone, on inputs that are already encoded. A VAE and text encoders that stay on the "
    "GPU are left out. To include them, plan your script.",
)


def of_timm(request: ModelRequest, name: str, config: dict[str, Any]) -> Workload:
    """Build a classifier of timm's. `config` is that of a repository or a folder, if the name came from one."""
    timm = imported("timm", needed_for=request.name)
    if not timm.is_model(name):
        raise _unknown("timm", name, timm.list_models())
    arguments = {key: config[key] for key in ("num_classes",) if key in config} | config.get("model_args", {})
    arguments |= {"pretrained": False, "checkpoint_path": None}
    model = without_weights(request.name, lambda: timm.create_model(name, **arguments))
    own = tuple((model.pretrained_cfg | config.get("pretrained_cfg", {}))["input_size"])
    request.refuse_tokens(own)
    shape = request.shape_like(own, fixed_axes=())
    changes: dict[str, Any] = {"in_chans": shape[0]} if shape[0] != own[0] else {}
    if shape[1:] != own[1:] and model.pretrained_cfg.get("fixed_input_size"):
        changes["img_size"] = shape[1] if shape[1] == shape[2] else shape[1:]
    if changes:
        model = without_weights(request.name, lambda: timm.create_model(name, **arguments | changes))
    return _classifying(request, model, shape)


def of_torchvision(request: ModelRequest, name: str) -> Workload:
    """Build a model of torchvision's, for the input size of its default weights."""
    models = imported("torchvision", needed_for=request.name).models
    name = name.lower()
    if name not in models.list_models():
        raise _unknown("torchvision", name, models.list_models())
    task = models.get_model_builder(name).__module__.split(".")[2]
    if task in ("detection", "optical_flow", "quantization"):
        raise InputError(
            f"{request.name} cannot be planned by name: only torchvision's models for classification, segmentation and "
            "video can. Measure a script that trains it: lightning-gpuprof run -- python train.py"
        )
    preset = models.get_model_weights(name).DEFAULT.transforms.keywords
    size = preset.get("crop_size") or preset["resize_size"]
    own = (3, size, size) if isinstance(size, int) else (3, *size)
    if task == "video":
        own = (3, _CLIP_FRAMES_OF_SWIN if name.startswith("swin") else _CLIP_FRAMES, *own[1:])
    request.refuse_tokens(own)
    shape = request.shape_like(own)
    arguments: dict[str, Any] = {"weights_backbone": None} if task == "segmentation" else {}
    if task == "vision_transformer":
        arguments["image_size"] = shape[-1]
    model = without_weights(request.name, lambda: models.get_model(name, weights=None, **arguments))
    return _classifying(request, model, shape)


def of_diffusers(request: ModelRequest, settings: dict[str, Any]) -> Workload:
    """Build a denoiser, which trains on latents and prompt embeddings that were computed beforehand."""
    kind = str(settings["_class_name"])
    if kind not in _PROMPT_TOKENS:
        raise InputError(
            f"{request.name} is a {kind}, and of diffusers only {', '.join(_PROMPT_TOKENS)} are planned by name. "
            f"Instead, {PLAN_A_SCRIPT}"
        )
    diffusers = imported("diffusers", needed_for=request.name)
    model = without_weights(request.name, lambda: getattr(diffusers, kind).from_config(settings))
    own = _latent_shape(model.config, kind)
    if not _PROMPT_TOKENS[kind]:
        request.refuse_tokens(own)
    shape, tokens = request.shape_like(own), request.tokens or _PROMPT_TOKENS[kind]

    def step(batch: int) -> Any:
        latents = torch.zeros(batch, *shape)
        if kind == _FLUX:
            latents = latents.view(batch, -1, model.config.in_channels)
        conditions = _conditions(model, kind, latents, tokens)
        predicted = model(latents, timestep=torch.zeros(batch, dtype=torch.long), **conditions).sample.float()
        return torch.nn.functional.mse_loss(predicted, torch.zeros_like(predicted))

    sample = shape_text(shape) + (f" and {tokens:,} tokens" if tokens else "")
    return Workload(name=request.name, model=model, step=step, sample=sample, notes=(_DENOISER_ONLY,))


def _classifying(request: ModelRequest, model: nn.Module, shape: tuple[int, ...]) -> Workload:
    def step(batch: int) -> Any:
        first, *auxiliary = map(_cross_entropy, tensors_in(model(torch.zeros(batch, *shape))))
        return sum(auxiliary, first)

    return Workload(name=request.name, model=model, step=step, sample=shape_text(shape))


def _cross_entropy(logits: torch.Tensor) -> torch.Tensor:
    """The loss with one class for each sample, or for each pixel."""
    return nn.functional.cross_entropy(logits, torch.zeros(len(logits), *logits.shape[2:], dtype=torch.long))


def _unknown(library: str, name: str, known: Iterable[str]) -> InputError:
    near = difflib.get_close_matches(name, list(known), n=3)
    lister = "timm.list_models()" if library == "timm" else "torchvision.models.list_models()"
    hint = f"Did you mean {' or '.join(near)}?" if near else f"{lister} gives the names."
    return InputError(f"{library} has no model {name!r}. {hint}")


def _latent_shape(config: Any, kind: str) -> tuple[int, ...]:
    if kind == _FLUX:
        return config.in_channels // _FLUX_PATCH**2, _FLUX_LATENT_SIZE, _FLUX_LATENT_SIZE
    size = config.sample_size or 64
    return config.in_channels, *((size, size) if isinstance(size, int) else size)


def _conditions(model: Any, kind: str, latents: torch.Tensor, tokens: int) -> dict[str, Any]:
    """The denoiser's inputs beside the latents and the time step, as far as its config asks for them."""
    config, batch = model.config, len(latents)
    conditions: dict[str, Any] = {}
    if tokens:
        width = config.get("joint_attention_dim") or config.get("encoder_hid_dim") or config.cross_attention_dim
        conditions["encoder_hidden_states"] = torch.zeros(batch, tokens, width)
    if config.get("pooled_projection_dim"):
        conditions["pooled_projections"] = torch.zeros(batch, config.pooled_projection_dim)
    if config.get("num_class_embeds") or kind == "DiTTransformer2DModel":
        conditions["class_labels"] = torch.zeros(batch, dtype=torch.long)
    if config.get("addition_embed_type") == "text_time":
        pooled = config.projection_class_embeddings_input_dim - _SDXL_TIME_IDS * config.addition_time_embed_dim
        added = {"text_embeds": torch.zeros(batch, pooled), "time_ids": torch.zeros(batch, _SDXL_TIME_IDS)}
        conditions["added_cond_kwargs"] = added
    if config.get("guidance_embeds"):
        conditions["guidance"] = torch.zeros(batch)
    if kind == _FLUX:
        conditions |= {"img_ids": torch.zeros(latents.shape[1], 3), "txt_ids": torch.zeros(tokens, 3)}
    return conditions
