"""The user's line behind a call, and that line's name for a model."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from torch import nn

from lightning_gpuprof.capture.user_code import OURS, frames_from, library_of, users_line
from lightning_gpuprof.torch_internals import module_parts

_BUILD_FROM_CONFIGS = ("jsonargparse", "hydra._internal.instantiate", "lightning.pytorch.cli", "pytorch_lightning.cli")
_BUILDS_FROM_FLAGS = "transformers.hf_argparser"


class SourceLine(NamedTuple):
    source: str | None = None  # the user's line
    library: str = ""  # the one that acts for that line, if any
    is_configured: bool = False  # the arguments come from a config file or from flags, and are not on that line


def _stack() -> Iterator[FrameType]:
    """Up to the user's frame. A dataclass's generated ``__init__`` has no file, and is not the user's."""
    for frame in frames_from(sys._getframe(1)):
        code = frame.f_code
        if (code.co_name, code.co_filename) != ("__init__", "<string>"):
            yield frame
            if library_of(code.co_filename) is None:
                return


def current_line() -> SourceLine:
    frames = list(_stack())
    modules = (str(frame.f_globals.get("__name__")) for frame in frames)
    is_configured = any(module.startswith((*_BUILD_FROM_CONFIGS, _BUILDS_FROM_FLAGS)) for module in modules)
    return SourceLine(*users_line((frame.f_code.co_filename, frame.f_lineno) for frame in frames), is_configured)


def checkpoint_caller() -> SourceLine:
    """For a route around ``checkpoint``. torch's own wrapper of modules counts as a library."""
    for frame in _stack():
        library = library_of(frame.f_code.co_filename)
        if library not in (None, OURS) and frame.f_globals.get("__name__") != "torch.utils.checkpoint":
            return SourceLine(library=library or "")
    return SourceLine(current_line().source)


def name_of(module: nn.Module) -> str:
    """The shortest expression for it on the user's running line, such as ``self.net.blocks[0]``."""
    *_, frame = _stack()
    names = []
    for variable, value in (frame.f_globals | dict(frame.f_locals)).items():
        holders = {variable: value}
        if variable in ("self", "trainer") and not isinstance(value, nn.Module):
            holders = {f"{variable}.{key}": part for key, part in getattr(value, "__dict__", {}).items()}
        for name, holder in holders.items():
            if issubclass(type(holder), nn.Module) and module_parts.is_built(holder):
                names += [name + _as_python(path) for path, part in holder.named_modules() if part is module]
    return min(names, key=lambda name: (name.count(".") + name.count("["), len(name)), default="model")


def _as_python(path: str) -> str:
    return "".join(f"[{part}]" if part.isdecimal() else f".{part}" for part in path.split(".") if part)
