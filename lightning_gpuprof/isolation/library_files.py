"""Guards the files that libraries reach without Python's own file functions.

A library that opens files in native code is handed the path that the view gives. To cover another one, add its
functions to `_FUNCTIONS`. A remote file system of fsspec's becomes read-only: a file that the script writes there is
kept locally, so that it can be read back.
"""

import functools
import os
import stat
import sys
from collections.abc import Callable
from typing import Any

from lightning_gpuprof.isolation import ending, layout, patching
from lightning_gpuprof.isolation.python_files import FileFunctions, with_script_paths
from lightning_gpuprof.isolation.view import ORIGINAL, mode_of, real

_READ, _UPDATE, _WRITE = os.O_RDONLY, os.O_RDWR | os.O_CREAT, os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_BY_MODE = {"r": _READ, "rb": _READ, "w": _WRITE, "wb": _WRITE, False: _READ}  # any other mode updates
_BY_MODE_OR_SHARED = None  # the argument after the path says what is done

# By module and function: the position of the path, its keyword, and what is done to the file.
_FUNCTIONS: dict[str, dict[str, tuple[int, str, int | None]]] = {
    "torch": {
        "PyTorchFileWriter.__init__": (1, "file_name", _WRITE),  # for torch.save, torch.export and torch.package
        "PyTorchFileReader.__init__": (1, "file_name", _READ),
        "ScriptModule.save": (1, "filename", _WRITE),
        "ScriptFunction.save": (1, "filename", _WRITE),
        "jit.load": (0, "f", _READ),
        "from_file": (0, "filename", _BY_MODE_OR_SHARED),
        "UntypedStorage.from_file": (0, "filename", _BY_MODE_OR_SHARED),  # for torch.load with mmap
        "autograd.profiler.profile.export_chrome_trace": (1, "path", _WRITE),
        "distributed.FileStore.__init__": (1, "file_name", _UPDATE),
    },
    "torchvision.io.image": {
        "read_file": (0, "path", _READ),
        "write_file": (0, "filename", _WRITE),
    },
    "safetensors": {
        "serialize_file": (1, "filename", _WRITE),
        "safe_open": (0, "filename", _READ),
    },
    "tokenizers": {
        "Tokenizer.save": (1, "path", _WRITE),
        "Tokenizer.from_file": (0, "path", _READ),
        "models.Model.save": (1, "folder", _UPDATE),
    },
    "huggingface_hub.file_download": {"xet_get": (0, "incomplete_path", _UPDATE)},
    "pyarrow": {
        "memory_map": (0, "path", _BY_MODE_OR_SHARED),
        "OSFile": (0, "path", _BY_MODE_OR_SHARED),
        "input_stream": (0, "source", _READ),
        "output_stream": (0, "source", _WRITE),
        "ipc.open_file": (0, "source", _READ),
        "ipc.RecordBatchFileWriter.__init__": (1, "sink", _WRITE),
        "ipc.RecordBatchStreamWriter.__init__": (1, "sink", _WRITE),
    },
    "pyarrow.parquet": {
        "read_table": (0, "source", _READ),
        "ParquetFile.__init__": (1, "source", _READ),
        "ParquetWriter.__init__": (1, "where", _WRITE),
    },
    "h5py": {"File.__init__": (1, "name", _BY_MODE_OR_SHARED)},
    "cv2": {"imread": (0, "filename", _READ), "imwrite": (0, "filename", _WRITE)},
}
_SQLITE_JOURNALS = ("-wal", "-journal")  # which may hold a database's last changes

# These keep their files on this machine, or in another file system of fsspec's.
_LOCAL_PROTOCOLS = {
    "file",
    "local",
    "memory",
    "dir",
    "zip",
    "tar",
    "simplecache",
    "filecache",
    "asyncwrapper",
    "async_wrapper",
}
_FSSPEC_WRITERS = (
    *("mkdir", "mkdirs", "makedir", "makedirs", "touch", "pipe", "pipe_file", "put", "put_file", "upload"),
    *("rm", "rm_file", "rmdir", "delete", "mv", "mv_file", "move", "rename", "copy", "cp", "cp_file", "chmod"),
)


def install(files: FileFunctions, folder: str) -> None:
    """Patch each library as soon as the script imports it. `folder` is the program's private folder."""
    for module, functions in _FUNCTIONS.items():
        for path, use in functions.items():
            patching.route(module, path, functools.partial(_call_with_diverted_path, files, *use))
    for module in ("sqlite3", "sqlite3.dbapi2"):
        patching.route(module, "connect", functools.partial(_connect_to_sqlite, files))
    written = f"{folder}/{layout.TEMPORARY}"
    patching.route("fsspec.spec", "AbstractFileSystem.__init__", functools.partial(_make_read_only, written))


# Native code


def _call_with_diverted_path(
    files: FileFunctions,
    position: int,
    keyword: str,
    flags: int | None,
    function: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if flags is _BY_MODE_OR_SHARED:
        mode = args[position + 1] if len(args) > position + 1 else kwargs.get("mode", kwargs.get("shared"))
        flags = _BY_MODE.get(mode or False, _UPDATE)
    if len(args) > position:
        args = (*args[:position], _diverted(files, args[position], flags), *args[position + 1 :])
    elif keyword in kwargs:
        kwargs[keyword] = _diverted(files, kwargs[keyword], flags)
    return function(*args, **kwargs)


def _diverted(files: FileFunctions, path: Any, flags: int) -> Any:
    """The path that native code must open in place of the script's `path`. A file object is returned as it is."""
    if not isinstance(path, str | bytes | os.PathLike) or hasattr(path, "read"):
        return path
    if flags == _READ and not os.path.exists(path) and not real.access(path, os.F_OK):
        return path  # it is a URL, or a key in a bucket, or the library has its own way to say that it is missing
    if "://" in os.fsdecode(path):
        ending.stop_before_writing(path)
    try:
        entry, view = files.find(path), files.view
    except OSError as error:
        raise with_script_paths(error, path) from None
    if flags != _READ:
        actual = view.to_write(entry, flags)
    elif entry.owner == ORIGINAL and entry.actual != entry.path and stat.S_ISREG(mode_of(entry)):
        actual = view.copy_up(
            entry
        ).actual  # the library may look at it with Python too, for which the old name is gone
    else:
        actual = view.path_for_native_code(entry)
    kind: Any = type(path) if hasattr(path, "with_suffix") else str
    return kind(actual)


def _connect_to_sqlite(
    files: FileFunctions, connect: Callable[..., Any], /, database: Any, *args: Any, **kwargs: Any
) -> Any:
    """Divert a database together with its journals. It may be named by a path or by a ``file:`` URI."""
    from urllib.parse import quote, unquote, urlsplit

    name = os.fsdecode(database)
    uri = urlsplit(name) if name.startswith("file:") else None
    path, options = (name, "") if uri is None else (unquote(uri.path), uri.query)
    if path in ("", ":memory:") or "mode=memory" in options:
        return connect(database, *args, **kwargs)
    flags = _READ if "mode=ro" in options or "immutable=1" in options else _UPDATE
    for journal in _SQLITE_JOURNALS:
        if files.find(path).owner == ORIGINAL and os.path.exists(path + journal):
            _diverted(files, path + journal, flags)
    actual = _diverted(files, path, flags)
    return connect(actual if uri is None else f"file:{quote(actual)}?{options}", *args, **kwargs)


# Remote file systems


def _make_read_only(written: str, initialize: Callable[..., None], system: Any, /, *args: Any, **kwargs: Any) -> None:
    """Run around the constructor of each fsspec file system. `written` is the folder for the local copies."""
    initialize(system, *args, **kwargs)
    protocols = [system.protocol] if isinstance(system.protocol, str) else system.protocol
    if not _LOCAL_PROTOCOLS.isdisjoint(protocols):
        return
    system.open = functools.partial(_open_remote_or_copy, written, system, system.open)
    for name in _FSSPEC_WRITERS:
        setattr(system, name, lambda *_args, **_kwargs: None)
        if system.async_impl:
            setattr(system, f"_{name}", _do_nothing)  # fsspec's name for the coroutine
    if system.async_impl:
        system.open_async = functools.partial(_open_async, system.open_async)


async def _do_nothing(*_args: Any, **_kwargs: Any) -> None:
    pass


def _writes(mode: str) -> bool:
    return not set(mode).isdisjoint("wax+")


def _open_remote_or_copy(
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
