"""Keeping a script from changing a remote file system through fsspec. It can read back a file that it has written."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from lightning_gpuprof.isolation import ending, layout, patching

# These keep their files on this machine, or in another file system of fsspec's.
_LOCAL = {"file", "local", "memory", "dir", "zip", "tar", "simplecache", "filecache", "asyncwrapper", "async_wrapper"}
_CHANGERS = (
    *("mkdir", "mkdirs", "makedir", "makedirs", "touch", "pipe", "pipe_file", "put", "put_file", "upload"),
    *("rm", "rm_file", "rmdir", "delete", "mv", "mv_file", "move", "rename", "copy", "cp", "cp_file", "chmod"),
)


def _guard_remote_files(folder: str) -> None:
    written = f"{folder}/{layout.TEMPORARY}"
    patching.route("fsspec.spec", "AbstractFileSystem.__init__", functools.partial(_made_read_only, written))


def _made_read_only(written: str, initialize: Callable[..., None], system: Any, /, *args: Any, **kwargs: Any) -> None:
    initialize(system, *args, **kwargs)
    protocols = [system.protocol] if isinstance(system.protocol, str) else system.protocol
    if not _LOCAL.isdisjoint(protocols):
        return
    system.open = functools.partial(_open, written, system, system.open)
    for name in _CHANGERS:
        setattr(system, name, lambda *_args, **_kwargs: None)
        if system.async_impl:
            setattr(system, f"_{name}", _do_nothing)  # fsspec's name for the coroutine
    if system.async_impl:
        system.open_async = functools.partial(_open_async, system.open_async)


async def _do_nothing(*_args: Any, **_kwargs: Any) -> None:
    pass


def _writes(mode: str) -> bool:
    return not set(mode).isdisjoint("wax+")


def _open(
    written: str,
    system: Any,
    open_remote: Callable[..., Any],
    /,
    path: Any,
    mode: str = "rb",
    *args: Any,
    **kwargs: Any,
) -> Any:
    import hashlib

    name = f"{system.protocol} {str(path).rpartition('://')[2].strip('/')}"
    local = f"{written}/remote-{hashlib.sha256(os.fsencode(name)).hexdigest()}"
    if _writes(mode) or os.path.exists(local):
        return sys.modules["fsspec"].filesystem("file").open(local, mode, *args, **kwargs)
    return open_remote(path, mode, *args, **kwargs)


def _open_async(open_remote: Callable[..., Any], /, path: Any, mode: str = "rb", **kwargs: Any) -> Any:
    if _writes(mode):
        ending.stop_before_writing(path)
    return open_remote(path, mode, **kwargs)
