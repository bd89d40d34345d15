"""Sends Python's own file functions through the view. pathlib, shutil, glob, tempfile and imports all use those."""

import errno
import functools
import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from typing import Any

from lightning_gpuprof.isolation import patching
from lightning_gpuprof.isolation.view import ORIGINAL, FileView, ViewEntry, fail, mode_of, real

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_LINK_READERS = ("lstat", "readlink")
_READERS = ("stat", "access", "statvfs", "pathconf", "getxattr", "listxattr")
_CHANGERS = ("chmod", "chown", "utime", "chflags", "setxattr", "removexattr", "fchmod", "fchown")
_LINK_CHANGERS = ("lchmod", "lchown", "lchflags")
_CREATORS = ("mkdir", "mkfifo", "mknod")
_KEEP_FUNCTIONS_IN_CLASSES = ("pathlib", "glob")  # in Python 3.10 and 3.13
_LONGEST_PATH = 1024  # on macOS
_open, _FileIO = io.open, io.FileIO


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(_LONGEST_PATH)).rstrip(b"\0"))
    os.fstat(descriptor)  # which fails as it should for one that is closed
    return str(real.readlink(f"/proc/self/fd/{descriptor}"))


def with_script_paths(error: OSError, *paths: Any) -> OSError:
    """Put the paths that the script gave into an error, in place of those in the shadow."""
    for attribute, path in zip(("filename", "filename2"), paths, strict=False):
        setattr(error, attribute, path if isinstance(path, int) else os.fspath(path))
    return error


class FileFunctions:
    """Replacements for the file functions of `os` and `io`. Most public methods have the name of what they replace."""

    def __init__(self, view: FileView) -> None:
        self.view = view

    def install(self) -> None:
        """Put the replacements into every loaded module that holds an original."""
        of_os: dict[str, Callable[..., Any]] = {
            **{name: self._on_a_path(name, self._to_read) for name in _READERS},
            **{name: self._on_a_path(name, self._to_read, follows=False) for name in _LINK_READERS},
            **{name: self._on_a_path(name, self._to_change) for name in _CHANGERS},
            **{name: self._on_a_path(name, self._to_change, follows=False) for name in _LINK_CHANGERS},
            **{name: self._on_a_path(name, self.view.to_create, follows=False) for name in _CREATORS},
            **{name: getattr(self, name) for name in ("open", "link", "symlink", "listdir", "scandir", "getcwd")},
            **dict.fromkeys(("remove", "unlink"), functools.partial(self.remove, False)),
            **dict.fromkeys(("rename", "replace"), self.rename),
            "rmdir": functools.partial(self.remove, True),
            "truncate": self._on_a_path("truncate", lambda entry: self.view.to_write(entry, os.O_WRONLY)),
            "chdir": self._on_a_path("chdir", self.view.path_for_native_code),
            "getcwdb": lambda: os.fsencode(self.getcwd()),
        }
        functions = {getattr(real, name): call for name, call in of_os.items() if hasattr(real, name)}
        functions[_open] = functools.partial(self._open_file, _open)
        functions[io.open_code] = lambda path: self._open_file(_open, path, "rb")
        replacements: dict[Any, Any] = {each: patching.BuiltinProxy(each, call) for each, call in functions.items()}
        replacements[_FileIO] = patching.proxy_class(_FileIO, self._open_file)
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            able.update([replacements[each] for each in able if each in replacements])
        _replace_everywhere({id(original): replacement for original, replacement in replacements.items()})

    def find(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> ViewEntry:
        """Look up in the view anything that `os` takes for a path: text, bytes, a path object or a descriptor."""
        if type(path) is not str:
            path = _path_of(path) if isinstance(path, int) else os.fsdecode(path)
        if not path:
            fail(errno.ENOENT)
        if path[0] != "/":
            path = f"{real.getcwd() if dir_fd is None else _path_of(dir_fd)}/{path}"
        return self.view.find(path, follow)

    def _on_a_path(self, name: str, locate: Callable[[ViewEntry], str], follows: bool = True) -> Callable[..., Any]:
        """Wrap the `os` function `name`, whose first argument is a path. `locate` chooses the real path to pass."""
        function: Any = getattr(real, name, None)
        only_reads, can_bypass = name in (*_READERS, *_LINK_READERS), self.view.can_bypass

        def call(path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
            if only_reads and dir_fd is None and can_bypass(path):
                return function(path, *args, **kwargs)
            if isinstance(path, int) and not (name in _CHANGERS and self._is_the_users(path)):
                return function(path, *args, **kwargs)
            try:
                actual = locate(self.find(path, dir_fd, follows and kwargs.get("follow_symlinks", True)))
                by_path = getattr(real, name[1:]) if name in ("fchmod", "fchown") else function
                is_bytes = name == "readlink" and isinstance(os.fspath(path), bytes)
                return by_path(os.fsencode(actual) if is_bytes else actual, *args, **kwargs)
            except OSError as error:
                if name == "access":
                    return False
                raise with_script_paths(error, path) from None

        return call

    def _is_the_users(self, descriptor: int) -> bool:
        """Whether a descriptor is of a user's real file. Even a read-only one can change its mode and times."""
        path = _path_of(descriptor)
        return path.startswith("/") and self.view.outside_shadow(path) == path and os.fstat(descriptor).st_nlink > 0

    @staticmethod
    def _to_read(entry: ViewEntry) -> str:
        return entry.actual

    def _to_change(self, entry: ViewEntry) -> str:
        mode = mode_of(entry)
        if entry.owner == ORIGINAL and mode and not (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode)):
            return entry.actual  # a copy of a device or a FIFO would be another one
        return self.view.copy_up(entry).actual

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        if not flags & _WRITES and self.view.can_bypass(path):
            return int(real.open(path, flags, dir_fd=dir_fd))
        follows = not flags & os.O_NOFOLLOW and not (flags & os.O_CREAT and flags & os.O_EXCL)
        try:
            entry = self.find(path, dir_fd, follows)
            descriptor: int = real.open(
                self.view.to_write(entry, flags) if flags & _WRITES else entry.actual, flags, mode
            )
        except OSError as error:
            raise with_script_paths(error, path) from None
        return descriptor

    def _opener(self, path: Any, flags: int) -> int:
        return self.open(path, flags, 0o666)

    def _open_file(self, open_file: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Open by an opener, so that the file keeps its name. A script's own opener reaches us through ``os.open``."""
        has_opener = kwargs.get("opener") is not None or len(args) > (3 if open_file is _FileIO else 7)
        return open_file(*args, **kwargs if has_opener else kwargs | {"opener": self._opener})

    def remove(self, is_folder: bool, path: Any, *, dir_fd: int | None = None) -> None:
        try:
            self.view.remove(self.find(path, dir_fd, follow=False), is_folder)
        except OSError as error:
            raise with_script_paths(error, path) from None

    def rename(self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        try:
            source, new = self.find(src, src_dir_fd, follow=False), self.find(dst, dst_dir_fd, follow=False)
            self.view.rename(source, new)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise with_script_paths(error, src, dst) from None
            _move_by_copying(source.path, new.path)

    def link(
        self,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
        follow_symlinks: bool = True,
    ) -> None:
        try:
            self.view.link(self.find(src, src_dir_fd, follow_symlinks), self.find(dst, dst_dir_fd, follow=False))
        except OSError as error:
            raise with_script_paths(error, src, dst) from None

    def symlink(self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
        try:
            real.symlink(src, self.view.to_create(self.find(dst, dir_fd, follow=False)))
        except OSError as error:
            raise with_script_paths(error, src, dst) from None

    def getcwd(self) -> str:
        return self.view.outside_shadow(real.getcwd())

    def listdir(self, path: Any = None) -> list[Any]:
        path = "." if path is None else path
        try:
            names = self.view.names_in(self.find(path))
        except OSError as error:
            raise with_script_paths(error, path) from None
        is_bytes = not isinstance(path, int) and isinstance(os.fspath(path), bytes)
        return list(map(os.fsencode, names)) if is_bytes else names

    def scandir(self, path: Any = None) -> Any:
        path = "." if path is None else path
        try:
            entry = self.find(path)
        except OSError as error:
            raise with_script_paths(error, path) from None
        if self.view.lists_natively(entry) and _is_same(path, entry.actual):
            return real.scandir(path)
        return _Scan([_DirEntry(path, name, entry.path) for name in self.listdir(path)])


def _is_same(path: Any, other: str) -> bool:
    try:
        return os.path.samestat(real.stat(path), real.stat(other))
    except OSError:
        return False


def _move_by_copying(source: str, new: str) -> None:
    """Move across file systems. The shadow may be on another one than a file that the script takes to be beside it."""
    import shutil

    if os.path.isdir(source) and not os.path.islink(source):
        shutil.copytree(source, new, symlinks=True, dirs_exist_ok=True)
        shutil.rmtree(source)
    else:
        if os.path.lexists(new):
            os.unlink(new)
        shutil.copy2(source, new, follow_symlinks=False)
        os.unlink(source)


class _DirEntry:
    """Like ``os.DirEntry``, for a folder whose real listing differs from the view's."""

    def __init__(self, folder: Any, name: Any, absolute_folder: str) -> None:
        self.name, self.path = name, name if isinstance(folder, int) else os.path.join(folder, name)
        self._absolute = f"{absolute_folder}/{os.fsdecode(name)}"

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._absolute).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._absolute) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._absolute) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self._absolute)

    def is_junction(self) -> bool:
        return False


class _Scan:
    """Like the iterator that ``os.scandir`` returns."""

    def __init__(self, entries: list[_DirEntry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[_DirEntry]:
        return self

    def __next__(self) -> _DirEntry:
        return next(self._entries)

    def __enter__(self) -> "_Scan":
        return self

    def close(self, *_error: object) -> None:
        self._entries = iter(())

    __exit__ = close


def _replace_everywhere(replacements: dict[int, Any]) -> None:
    """Swap functions, given by the original's id, in each loaded module. Later modules import the replacements."""
    for module_name, module in list(sys.modules.items()):
        if module_name == __name__ or not issubclass(type(module), type(sys)):
            continue
        names = object.__getattribute__(module, "__dict__")  # any other access would make a lazy module load
        names.update({name: replacements[id(value)] for name, value in names.items() if id(value) in replacements})
        if module_name in _KEEP_FUNCTIONS_IN_CLASSES:
            for kind in [value for value in names.values() if isinstance(value, type)]:
                for name, value in list(vars(kind).items()):
                    if id(function := getattr(value, "__func__", value)) in replacements:
                        setattr(kind, name, replacements[id(function)])
