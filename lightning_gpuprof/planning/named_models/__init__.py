"""Building a workload from a model's name. Only its config is read, and the model is built on the meta device.

The way in is `workload_of`, which finds the config on the disk or on the Hugging Face Hub, and picks the library.
`transformers_models` and `image_models` build the model and its training step, with the help of `common`.
"""

import contextlib
import dataclasses
import functools
import io
import json
from pathlib import Path
from typing import Any

from lightning_gpuprof.errors import InputError, imported
from lightning_gpuprof.planning.named_models import image_models, transformers_models
from lightning_gpuprof.planning.named_models.common import PLAN_A_SCRIPT, ModelRequest, first_line, quiet
from lightning_gpuprof.planning.workload import Workload

_CONFIG = "config.json"
# A model's config, an adapter's, or that of the denoiser in a diffusion pipeline.
_FILES = (_CONFIG, "adapter_config.json", "transformer/config.json", "unet/config.json")
_NAMES = "Give a Hugging Face id, a folder or a config.json; timm:NAME; or torchvision:NAME."
# These may name a repository of kernels, whose code transformers would fetch and run.
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")


def workload_of(
    name: str, *, tokens: int | None = None, shape: tuple[int, ...] | None = None, trust_remote_code: bool = False
) -> Workload:
    """Build the model in float32 and in train mode. Its step makes its own inputs, so that large ones can be faked.

    Args:
        name: A Hugging Face id, folder or ``config.json``; ``timm:NAME``; or ``torchvision:NAME``.
        tokens: The length of a text. By default 2,048, or the model's limit if that is less.
        shape: The shape of one image, clip or recording. By default the model's own.
        trust_remote_code: Whether code that comes with the model may run.
    """
    if tokens is not None and tokens < 1:
        raise InputError(f"--tokens must be 1 or more, not {tokens}.")
    if shape is not None and min(shape, default=0) < 1:
        raise InputError("--input must be sizes of 1 or more, such as 3x224x224.")
    with quiet():
        workload = _built(ModelRequest(name, tokens, shape, trust_remote_code))
    workload.model.float().train()
    return dataclasses.replace(workload, step=functools.partial(_step, workload))


def _built(request: ModelRequest) -> Workload:
    library, _, model_name = request.name.partition(":")
    if library == "torchvision":
        return image_models.of_torchvision(request, model_name)
    if library == "timm" and not model_name.startswith(image_models.TIMM_SOURCES):
        return image_models.of_timm(request, model_name, {})
    config = _read_config(model_name.partition(":")[2] if library == "timm" else request.name)
    if "architecture" in config and "model_type" not in config:
        return image_models.of_timm(request, str(config["architecture"]), config)
    if library == "timm":
        raise InputError(f"{request.name} is no model of timm's. Name it without timm:{model_name.partition(':')[0]}:.")
    if "_class_name" in config and "model_type" not in config:
        return image_models.of_diffusers(request, config)
    return transformers_models.of_transformers(request, config)


def _step(workload: Workload, batch: int) -> Any:
    """The user did not write this step, so its failure is explained in the terms of the command."""
    try:
        with quiet():
            return workload.step(batch)
    except Exception as error:
        raise InputError(
            f"{workload.name} fails on a batch of {batch} with samples of {workload.sample} ({first_line(error)}). "
            f"Try another size of sample or batch, or {PLAN_A_SCRIPT}"
        ) from error


def _read_config(name: str) -> dict[str, Any]:
    path = _on_disk(name) or _from_hub(name)
    try:
        config = json.loads(path.read_bytes(), object_hook=_without_implementations)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as a config ({first_line(error)}). {_NAMES}") from None
    if not isinstance(config, dict):
        raise InputError(f"{path} is no config: it holds no JSON object. {_NAMES}")
    if "peft_type" in config:
        base = config.get("base_model_name_or_path") or "its base model"
        raise InputError(f"{name} is an adapter, not a model. Plan {base} with --methods lora:{config.get('r', 16)}.")
    if config.get("quantization_config"):
        raise InputError(
            f"{name} is quantized, and a plan starts from plain weights. Name the model that it was made from, or a "
            "copy of its config.json without quantization_config. For training in 4 bits, add --methods qlora."
        )
    return config


def _without_implementations(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if not any(each in key for each in _IMPLEMENTATIONS)}


def _on_disk(name: str) -> Path | None:
    path = Path(name).expanduser()
    if path.is_dir():
        found = next((path / file for file in _FILES if (path / file).is_file()), None)
        if found is None:
            raise InputError(f"the folder {name} has no {_CONFIG}. {_NAMES}")
        return found
    if path.is_file():
        if path.suffix != ".json":
            hint = f"To plan a script, put its command last: -- python {name}" if path.suffix == ".py" else _NAMES
            raise InputError(f"{name} is no config.json. {hint}")
        return path
    if name.startswith((".", "/", "~")) or path.suffix in (".json", ".py"):
        raise InputError(f"{name} does not exist. {_NAMES}")
    return None


def _from_hub(name: str) -> Path:
    """Download the config, or take the cached one if the Hub cannot be reached."""
    hub = imported("huggingface_hub", needed_for=name, package="transformers")
    from huggingface_hub import errors

    try:
        return _downloaded(hub, name)
    except errors.HFValidationError:
        raise InputError(f"{name!r} is no file, folder or Hugging Face id. {_NAMES}") from None
    except Exception as error:
        for file in _FILES:
            if isinstance(cached := hub.try_to_load_from_cache(name, file), str):
                return Path(cached)
        raise InputError(_why_not_fetched(errors, name, error)) from None


def _downloaded(hub: Any, name: str) -> Path:
    for file in _FILES:
        with contextlib.suppress(hub.errors.EntryNotFoundError):
            hub.get_hf_file_metadata(hub.hf_hub_url(name, file))  # fails at once, where a download would keep trying
            with contextlib.redirect_stderr(io.StringIO()):  # a progress bar, for a kilobyte
                return Path(hub.hf_hub_download(name, file))
    raise FileNotFoundError


def _why_not_fetched(errors: Any, name: str, error: Exception) -> str:
    local_copy = f"or give the path of its {_CONFIG}."
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Ask for access at https://huggingface.co/{name} and run `hf auth login`, {local_copy}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{name} is no file or folder, and no public model on the Hugging Face Hub. {_NAMES} "
            "For a private model, run `hf auth login`."
        )
    if isinstance(error, FileNotFoundError):
        return f"{name} has no {_CONFIG} on the Hugging Face Hub. {_NAMES}"
    return (
        f"cannot fetch the config of {name} from the Hugging Face Hub ({first_line(error)}). "
        f"Check the name, your access and the connection, {local_copy}"
    )
