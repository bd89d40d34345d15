"""Finding and reading a model's ``config.json``, on the disk or on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

from lightning_gpuprof.errors import InputError, imported
from lightning_gpuprof.planning.named_models.common import first_line

_CONFIG = "config.json"
_ADAPTER_CONFIG = "adapter_config.json"
_FILES = (_CONFIG, _ADAPTER_CONFIG, "transformer/config.json", "unet/config.json")  # the last two are a pipeline's
_NAMES = "Give a Hugging Face id, a folder or a config.json; timm:NAME; or torchvision:NAME."
# These may name a repository of kernels, whose code transformers would fetch and run.
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")


def read(name: str) -> dict[str, Any]:
    path = _on_disk(name) or _from_hub(name)
    try:
        config = json.loads(path.read_text(encoding="utf-8"), object_hook=_without_implementations)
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
    hub = imported("huggingface_hub", needed_for=name)
    from huggingface_hub import errors

    for file in _FILES:
        try:
            return Path(hub.hf_hub_download(name, file))
        except errors.LocalEntryNotFoundError as error:
            raise InputError(
                f"the config of {name} is not in the cache, and the Hugging Face Hub did not give it "
                f"({first_line(error)}). Check the name and the connection, or give the path of its {_CONFIG}."
            ) from None
        except errors.EntryNotFoundError:
            continue
        except errors.GatedRepoError:
            raise InputError(
                f"{name} is gated. Ask for access at https://huggingface.co/{name} and run `hf auth login`, "
                f"or give the path of its {_CONFIG}."
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise InputError(
                f"{name} is no file or folder, and no public model on the Hugging Face Hub. {_NAMES} "
                "For a private model, run `hf auth login`."
            ) from None
        except Exception as error:
            raise InputError(
                f"cannot fetch the config of {name} ({first_line(error)}). "
                f"Check the name and the connection, or give the path of its {_CONFIG}."
            ) from None
    raise InputError(f"{name} has no {_CONFIG} on the Hugging Face Hub. {_NAMES}")
