"""What each Python of an isolated program does as it starts, and how it prepares the processes that it starts."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from lightning_gpuprof.isolation import ending, layout, library_files, patching, trackers
from lightning_gpuprof.isolation.python_files import FileFunctions
from lightning_gpuprof.isolation.view import SHADOWED, WRITABLE, FileView

_COMPILER_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR")


def enter() -> None:
    """From here on, this process changes no file of the user's and reports to no tracker."""
    folder = os.environ[layout.VARIABLE]
    files = FileFunctions(FileView(folder))
    files.install()
    library_files.install(files, folder)
    _prepare_children(files, folder)
    trackers.install()


def _prepare_children(files: FileFunctions, folder: str) -> None:
    """Programs other than Python do not see the view, and killed processes do not free their shared memory."""
    patching.route("subprocess", "Popen.__init__", functools.partial(_start_child, files))
    patching.route("multiprocessing.resource_tracker", "register", functools.partial(_list_shared_memory, folder))
    # Sockets and compilers need real folders, whichever the script names.
    patching.when_imported("tempfile", lambda module: setattr(module, "tempdir", files.view.temporary))
    _keep_compilers_writing(files)
    if os.environ.get(layout.UNGUARDED):
        os.system = patching.BuiltinProxy(os.system, functools.partial(_run_in_a_shell, os.system))


def _keep_compilers_writing(files: FileFunctions) -> None:
    """Replace a compile cache that is not writable by a temporary one, even if the script sets its variable later."""
    kind: Any = type(os.environ)
    assign = kind.__setitem__

    def set_variable(variables: Any, name: Any, value: Any) -> None:
        if name in _COMPILER_CACHES and not _is_writable(files, value):
            value = f"{files.view.temporary}/{name}"
        assign(variables, name, value)

    kind.__setitem__ = set_variable
    os.environ.update({name: os.environ[name] for name in _COMPILER_CACHES if name in os.environ})


def _is_writable(files: FileFunctions, folder: str) -> bool:
    folder = os.path.abspath(folder)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return files.find(folder).owner == WRITABLE


def _stop_if_it_changes_files(command: Sequence[Any]) -> None:
    """Without Landlock, this check is all that stands between another program and the user's files."""
    from lightning_gpuprof.isolation import shells

    if reason := shells.refusal(list(map(os.fsdecode, command))):
        ending.stop(reason)


def _run_in_a_shell(system: Callable[[Any], int], command: Any) -> int:
    _stop_if_it_changes_files(["sh", "-c", command])
    return system(command)


def _start_child(
    files: FileFunctions, start: Callable[..., None], process: Any, /, args: Any, *others: Any, **options: Any
) -> None:
    """Run around ``Popen.__init__``, to give the child the real paths of what the script has written in the view."""
    is_one_word = isinstance(args, str | bytes | os.PathLike)
    words = [args] if is_one_word else list(args)
    if words and os.environ.get(layout.UNGUARDED):
        _stop_if_it_changes_files(["sh", "-c", *words] if options.get("shell") else words)
    folder = options.get("cwd") or "."
    if options.get("cwd"):
        options["cwd"] = files.view.path_for_native_code(files.find(folder))
    if not is_one_word:
        args = [_shadow_path_if_written(files, folder, word) for word in words]
    start(process, args, *others, **options)


def _shadow_path_if_written(files: FileFunctions, folder: Any, word: Any) -> Any:
    """If a command's word names a file that the script has written, return that file's path in the shadow."""
    with contextlib.suppress(OSError, TypeError, ValueError):
        name = os.fsdecode(word)
        path = os.path.join(os.fsdecode(folder), name)
        if ("." in name or "/" in name) and os.path.isfile(path) and (entry := files.find(path)).owner == SHADOWED:
            return entry.actual
    return word


def _list_shared_memory(folder: str, register: Callable[[str, str], None], name: str, rtype: str) -> None:
    """Tell the keeper of a new segment, since multiprocessing's resource tracker is killed before it can free it."""
    with open(f"{folder}/{layout.SHARED_MEMORY}", "ab") as file:
        file.write(os.fsencode(("sem." if rtype == "semaphore" else "") + name.lstrip("/") + "\0"))
    register(name, rtype)
