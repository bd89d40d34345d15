"""Keeping a fake step from changing files. A real one may log or save at its first batch."""

import builtins
import contextlib
import io
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_gpuprof.torch_internals import patches

_CHANGE_FOLDERS = ("mkdir", "rmdir", "remove", "unlink", "rename", "replace")  # of `os`


@contextlib.contextmanager
def unwritten(model: torch.nn.Module) -> Iterator[None]:
    """Inside, nothing is written, moved or deleted."""
    pretrained = {type(module) for module in model.modules() if hasattr(type(module), "save_pretrained")}
    savers = [(torch, "save"), *((kind, "save_pretrained") for kind in pretrained)]  # which do without Python's `open`
    with contextlib.ExitStack() as stack:
        for module in (builtins, io):
            stack.enter_context(patches.wrapped(module, "open", _writing_nowhere))
        for owner, name in [*savers, *((os, name) for name in _CHANGE_FOLDERS)]:
            stack.enter_context(patches.replaced(owner, name, do_nothing))
        yield


def _writing_nowhere(open_file: Callable[..., Any]) -> Callable[..., Any]:
    def call(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not isinstance(file, int) and not set(mode).isdisjoint("wax+"):
            file, mode = os.devnull, mode.replace("x", "w")
        return open_file(file, mode, *args, **kwargs)

    return call


def do_nothing(*_args: Any, **_kwargs: Any) -> None:
    pass
