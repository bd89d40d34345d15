"""The script's side: what each Python of an isolated program does as it starts, and how it ends."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from lightning_gpuprof.isolation import ending, layout, library_files, patching, trackers
from lightning_gpuprof.isolation.ending import wait_to_be_killed
from lightning_gpuprof.isolation.python_files import FileFunctions
from lightning_gpuprof.isolation.view import OURS, WRITABLE, FileView

# MERGED
# What an isolated Python's children need: other programs see no view, and killed ones free no shared memory.


_OF_COMPILERS = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR")


def _prepare_children(files: FileFunctions, folder: str) -> None:
    patching.route("subprocess", "Popen.__init__", functools.partial(_start, files))
    patching.route("multiprocessing.resource_tracker", "register", functools.partial(_note_memory, folder))
    # Sockets and compilers need real folders, whichever the script names.
    patching.when_imported("tempfile", lambda module: setattr(module, "tempdir", files.view.temporary))
    _keep_compilers_writing(files)
    if os.environ.get(layout.UNGUARDED):
        os.system = patching.Builtin(os.system, functools.partial(_run_in_a_shell, os.system))


def _keep_compilers_writing(files: FileFunctions) -> None:
    """A cache that is not writable gives way to a temporary one, also if the script names it later."""
    kind: Any = type(os.environ)
    assign = kind.__setitem__

    def set_variable(variables: Any, name: Any, value: Any) -> None:
        if name in _OF_COMPILERS and not _is_writable(files, value):
            value = f"{files.view.temporary}/{name}"
        assign(variables, name, value)

    kind.__setitem__ = set_variable
    os.environ.update({name: os.environ[name] for name in _OF_COMPILERS if name in os.environ})


def _is_writable(files: FileFunctions, folder: str) -> bool:
    folder = os.path.abspath(folder)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return files.find(folder).owner == WRITABLE


def _check(command: Sequence[Any]) -> None:
    from lightning_gpuprof.isolation import shells

    if reason := shells.refusal(list(map(os.fsdecode, command))):
        ending.stop(reason)


def _run_in_a_shell(system: Callable[[Any], int], command: Any) -> int:
    _check(["sh", "-c", command])
    return system(command)


def _start(
    files: FileFunctions, start: Callable[..., None], process: Any, /, args: Any, *others: Any, **options: Any
) -> None:
    is_one_word = isinstance(args, str | bytes | os.PathLike)
    words = [args] if is_one_word else list(args)
    if words and os.environ.get(layout.UNGUARDED):
        _check(["sh", "-c", *words] if options.get("shell") else words)
    folder = options.get("cwd") or "."
    if options.get("cwd"):
        options["cwd"] = files.view.for_others(files.find(folder))
    if not is_one_word:
        args = [_as_written(files, folder, word) for word in words]
    start(process, args, *others, **options)


def _as_written(files: FileFunctions, folder: Any, word: Any) -> Any:
    """A word that names a file which the script has written becomes that file's path in the shadow."""
    with contextlib.suppress(OSError, TypeError, ValueError):
        name = os.fsdecode(word)
        path = os.path.join(os.fsdecode(folder), name)
        if ("." in name or "/" in name) and os.path.isfile(path) and (entry := files.find(path)).owner == OURS:
            return entry.actual
    return word


def _note_memory(folder: str, register: Callable[[str, str], None], name: str, rtype: str) -> None:
    """For the keeper, as the process that would have freed it is killed too."""
    with open(f"{folder}/{layout.SHARED_MEMORY}", "ab") as file:
        file.write(os.fsencode(("sem." if rtype == "semaphore" else "") + name.lstrip("/") + "\0"))
    register(name, rtype)


__all__ = ["enter", "wait_to_be_killed"]


def enter() -> None:
    """From here on, this process changes no file of the user's and reports to no tracker."""
    folder = os.environ[layout.VARIABLE]
    files = FileFunctions(FileView(folder))
    files.install()
    library_files.install(files)
    _prepare_children(files, folder)
    library_files._guard_remote_files(folder)
    trackers.install()
