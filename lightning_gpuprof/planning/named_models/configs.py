"""Finding and reading a model's ``config.json``, on the disk or on the Hugging Face Hub."""

import contextlib
import io
import json
from pathlib import Path
from typing import Any

from lightning_gpuprof.errors import InputError, imported
from lightning_gpuprof.planning.named_models.common import first_line

_CONFIG = "config.json"
# A model's config, an adapter's, or that of the denoiser in a diffusion pipeline.
_FILES = (_CONFIG, "adapter_config.json", "transformer/config.json", "unet/config.json")
_NAMES = "Give a Hugging Face id, a folder or a config.json; timm:NAME; or torchvision:NAME."
# These may name a repository of kernels, whose code transformers would fetch and run.
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")


def read(name: str) -> dict[str, Any]:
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
