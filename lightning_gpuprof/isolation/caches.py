"""The libraries' download and compile caches. They stay writable, or each trial would fill them anew."""

import getpass
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

# Each variable with its default, in which the earlier ones may appear.
_HOMES = {
    "XDG_CACHE_HOME": "~/.cache",
    "HF_HOME": "{XDG_CACHE_HOME}/huggingface",
    "HUGGINGFACE_HUB_CACHE": "{HF_HOME}/hub",
    "TORCH_HOME": "{XDG_CACHE_HOME}/torch",
    "TRITON_HOME": "~",
}
_DOWNLOADS = {
    "HF_HUB_CACHE": "{HUGGINGFACE_HUB_CACHE}",
    "HF_DATASETS_CACHE": "{HF_HOME}/datasets",
    "HF_MODULES_CACHE": "{HF_HOME}/modules",
    "HF_ASSETS_CACHE": "{HF_HOME}/assets",
    "HF_XET_CACHE": "{HF_HOME}/xet",
    "torch.hub": "{TORCH_HOME}/hub",  # which has no variable of its own
}
_COMPILED = {
    "inductor_default": "{temporary}/torchinductor_{user}",  # its headers go there in any case
    "TORCHINDUCTOR_CACHE_DIR": "{inductor_default}",
    "TORCH_EXTENSIONS_DIR": "{XDG_CACHE_HOME}/torch_extensions",
    "PYTORCH_KERNEL_CACHE_PATH": "{XDG_CACHE_HOME}/torch/kernels",
    "TRITON_CACHE_DIR": "{TRITON_HOME}/.triton/cache",
    "CUDA_CACHE_PATH": "~/.nv/ComputeCache",
}


def folders(environment: Mapping[str, str]) -> dict[str, Path]:
    """Each cache's folder, by its variable."""
    known = {"temporary": environment.get("TMPDIR") or tempfile.gettempdir(), "user": _user()}
    for name, default in (_HOMES | _DOWNLOADS | _COMPILED).items():
        known[name] = os.path.expanduser(environment.get(name) or default.format_map(known))
    return {name: Path(os.path.realpath(known[name])) for name in _DOWNLOADS | _COMPILED}


def _user() -> str:
    """As Inductor writes it."""
    try:
        return re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        return f"uid_{os.getuid()}"


def users_folders(command: Sequence[str]) -> list[Path]:
    """Those that no cache may hold: the working folder, the home, the temporary folder, and the script's."""
    scripts = [word for word in command if word.endswith((".py", ".sh"))]
    places = [".", os.path.expanduser("~"), "/tmp", tempfile.gettempdir(), *map(os.path.dirname, scripts)]
    return [Path(os.path.realpath(place)) for place in places]
