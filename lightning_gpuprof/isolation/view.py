"""A copy-on-write view of the file system, which the processes of a program share. It works much like overlayfs.

Whatever the program writes goes into a shadow tree, under its absolute path. A folder that the program has made is a
plain folder there. A shadow of one of the user's folders has metadata: a link to the base folder whose files show
through it, and a whiteout for each of those that has been deleted. A user's file that has been moved is a marked link,
so moving copies nothing. Each change is one system call on the shadow, or is prepared aside and then renamed into
place, so the processes need no lock.
"""

import contextlib
import errno
import mmap
import os
import posix
import stat
import types
from typing import Any, NamedTuple, NoReturn

from lightning_gpuprof.isolation import ending, layout

real: Any = types.SimpleNamespace(**vars(posix))  # the functions of `os`, as they were before we diverted them

# Where a file lives. The user's originals are only read, and a change goes to a shadowed copy. Files in a writable
# place, such as a cache, and those of the system are changed for real.
ORIGINAL, SHADOWED, WRITABLE, SYSTEM = range(4)
_OF_THE_SYSTEM = ("/dev", "/proc", "/sys")  # whose links, such as /dev/stdout, only the kernel can follow
_SHARED_MEMORY = "/dev/shm"  # where people keep data sets
_METADATA = ".lightning-gpuprof-notes"
_BASE, _WHITEOUTS = f"/{_METADATA}/base", f"/{_METADATA}/gone"
_MOVED = "/dev/null/moved"  # begins the target of a marked link, so that nothing can be written through it
_MOST_LINKS = 40
_MOST_COPIED_BYTES = 2**30
_BLOCK_BYTES = 2**20


class ViewEntry(NamedTuple):
    """A name in the view. There may be no file of that name."""

    path: str  # absolute and without links; the root's is empty
    actual: str  # where the kernel has it
    owner: int  # ORIGINAL, SHADOWED, WRITABLE or SYSTEM


class _Folder(NamedTuple):
    entry: ViewEntry
    base: str | None  # the user's folder whose files show in it


def fail(number: int) -> NoReturn:
    """Raise the error that the kernel would raise for this ``errno``."""
    raise OSError(number, os.strerror(number))


def mode_of(entry: ViewEntry) -> int:
    """The entry's ``st_mode`` without following a link, or 0 if there is no such file."""
    try:
        mode: int = real.lstat(entry.actual).st_mode
    except FileNotFoundError:
        return 0
    return mode


def _target_of(path: str) -> str | None:
    try:
        target: str = real.readlink(path)
    except OSError:
        return None
    return target


def _exists(path: str) -> bool:
    try:
        real.lstat(path)
    except OSError:
        return False
    return True


class FileView:
    """Maps the paths that a script uses to real ones. `folder` is the program's private folder.

    Attributes:
        temporary: The program's ``TMPDIR``, where writes are real.
    """

    def __init__(self, folder: str) -> None:
        self._private, self._shadow = folder, f"{folder}/{layout.SHADOW}"
        self.temporary = os.path.realpath(f"{folder}/{layout.TEMPORARY}")
        self._users_temporary = os.path.realpath(f"{folder}/{layout.USERS_TEMPORARY}")
        with open(f"{folder}/{layout.WRITABLE}", "rb") as file:
            self._owners = dict.fromkeys(os.fsdecode(file.read()).split("\0"), WRITABLE)
        self._owners |= dict.fromkeys(_OF_THE_SYSTEM, SYSTEM)
        with open(f"{folder}/{layout.CHANGES}", "r+b") as changes:
            self._changes = mmap.mmap(changes.fileno(), 0)
        self._known: tuple[bytes, dict[str, _Folder]] = (b"", {})  # the folders that were found since the last change

    # Finding

    def can_bypass(self, path: object) -> bool:
        """Whether a read may skip the view, as nothing has been written yet. This keeps a script's imports fast."""
        return not self._changes[0] and type(path) is str and not path.startswith(self.temporary)

    def outside_shadow(self, path: str) -> str:
        """Turn a real path in the shadow, such as a working folder that the script has made, into the script's."""
        return path[len(self._shadow) :] if path.startswith(self._shadow + "/") else path

    def find(self, path: str, follow: bool = True, links: int = 0) -> ViewEntry:
        """Look up an absolute path. It fails as the kernel would if a folder on the way is missing."""
        above, _, name = self.outside_shadow(path).rstrip("/").rpartition("/")
        folder = self._folder(above, links)
        if name in ("", "."):
            return folder.entry
        if name == "..":
            return self._folder(folder.entry.path.rpartition("/")[0]).entry
        entry = self._entry_in(folder, name)
        if (follow or path[-1] == "/") and entry.owner != SYSTEM and (target := _target_of(entry.actual)):
            if links == _MOST_LINKS:
                fail(errno.ELOOP)
            return self.find(target if target[0] == "/" else f"{folder.entry.path}/{target}", True, links + 1)
        return entry

    def _folder(self, path: str, links: int = 0) -> _Folder:
        if self._known[0] != (changes := self._changes[:]):
            self._known = changes, {}
        known = self._known[1]
        if path in known:
            return known[path]
        if path:
            entry = self.find(path + "/", True, links)
        else:
            entry = ViewEntry("", self._shadow, SHADOWED) if _exists(self._shadow) else ViewEntry("", "/", ORIGINAL)
        if not stat.S_ISDIR(real.stat(entry.actual).st_mode):
            fail(errno.ENOTDIR)
        base = _target_of(entry.actual + _BASE) if entry.owner == SHADOWED else entry.actual
        known[path] = folder = _Folder(entry, base and base.rstrip("/"))
        return folder

    def _entry_in(self, folder: _Folder, name: str) -> ViewEntry:
        above, owner = folder.entry.path, folder.entry.owner
        path = f"{above}/{name}"
        if path in self._owners:
            return ViewEntry(path, path, self._owners[path])
        if path == _SHARED_MEMORY:
            return (
                ViewEntry(path, self._shadow + path, SHADOWED)
                if _exists(self._shadow + path)
                else ViewEntry(path, path, ORIGINAL)
            )
        if above == self.temporary and _exists(users := f"{self._users_temporary}/{name}"):
            # A cluster's job keeps its data there. The link is for the programs that are then given this path.
            with contextlib.suppress(FileExistsError):
                real.symlink(users, path)
            return self._entry_in(self._folder(self._users_temporary), name)
        if owner != SHADOWED:
            return ViewEntry(path, path, owner)
        ours = self._shadow + path
        try:
            target = real.readlink(ours)
        except FileNotFoundError:
            if folder.base is None or real.access(f"{folder.entry.actual}{_WHITEOUTS}/{name}", os.F_OK):
                return ViewEntry(path, ours, SHADOWED)
            entry = ViewEntry(path, f"{folder.base}/{name}", ORIGINAL)
            # The kernel must name a folder as the view does, since it may become a descriptor or the working folder.
            is_moved_folder = folder.base != above and stat.S_ISDIR(mode_of(entry))
            return self.copy_up(entry) if is_moved_folder else entry
        except OSError:  # it is there, and is no link
            return ViewEntry(path, ours, SHADOWED)
        return (
            ViewEntry(path, target[len(_MOVED) :], ORIGINAL)
            if target.startswith(_MOVED)
            else ViewEntry(path, ours, SHADOWED)
        )

    def names_in(self, entry: ViewEntry) -> list[str]:
        """List a folder: the user's files that still show through it, and those that the script has added."""
        names: list[str] = real.listdir(entry.actual)
        if entry.path == self._private:  # a walk that went into the shadow would never end
            return [name for name in names if name != layout.SHADOW]
        if entry.owner != SHADOWED or _METADATA not in names:
            return names
        hidden = {*names, *real.listdir(entry.actual + _WHITEOUTS)}
        names.remove(_METADATA)
        return [name for name in real.listdir(real.readlink(entry.actual + _BASE)) if name not in hidden] + names

    def lists_natively(self, entry: ViewEntry) -> bool:
        """Whether the kernel would list this folder as the view does."""
        return entry.owner != SHADOWED and entry.path != self._private

    def path_for_native_code(self, entry: ViewEntry) -> str:
        """The best real path for code that does not see the view. A user's folder then lacks the script's changes."""
        if entry.owner == SHADOWED and _target_of(entry.actual + _BASE) == (entry.path or "/"):
            return entry.path or "/"
        return entry.actual

    # Changing

    def _note_change(self) -> None:
        """Make every process drop the folders that it has cached."""
        self._changes[1:] = os.urandom(layout.CHANGES_BYTES - 1)

    def _draft(self) -> str:
        return f"{self._private}/draft-{os.urandom(8).hex()}"

    def _parent(self, entry: ViewEntry) -> _Folder:
        return self._folder(entry.path.rpartition("/")[0])

    def _prepare_shadow_path(self, entry: ViewEntry) -> str:
        """Return an entry's path in the shadow, after making the folders above it there."""
        if entry.path:
            self.copy_up(
                self._parent(entry).entry if entry.path != _SHARED_MEMORY else ViewEntry("/dev", "/dev", ORIGINAL)
            )
        return self._shadow + entry.path

    def _check_folder_is_writable(self, entry: ViewEntry) -> None:
        """Fail where the real write would have failed. A script may try one folder, and fall back on another."""
        base = self._parent(entry).base
        if base is not None and not real.access(base or "/", os.W_OK):
            fail(errno.EACCES)

    def copy_up(self, entry: ViewEntry, keep_content: bool = True) -> ViewEntry:
        """Copy one of the user's files, folders or links into the shadow, where the copy takes its place."""
        if entry.owner != ORIGINAL:
            return entry
        found, draft = real.lstat(entry.actual), self._draft()
        self._changes[0] = True
        if stat.S_ISDIR(found.st_mode):
            for folder in (draft, f"{draft}/{_METADATA}", draft + _WHITEOUTS):
                real.mkdir(folder)
            real.symlink(entry.actual, draft + _BASE)
            real.chmod(draft, stat.S_IMODE(found.st_mode) | stat.S_IRWXU)
        elif stat.S_ISREG(found.st_mode):
            _copy(entry, found, draft, keep_content)
        else:
            real.symlink(real.readlink(entry.actual), draft)
        real.utime(draft, ns=(found.st_atime_ns, found.st_mtime_ns), follow_symlinks=False)
        ours = self._prepare_shadow_path(entry)
        try:
            if stat.S_ISREG(found.st_mode) and _target_of(ours) is None:
                real.link(draft, ours)  # unlike a rename, this leaves alone a copy that another process has made
            else:
                real.rename(draft, ours)
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                raise
        with contextlib.suppress(OSError):
            real.unlink(draft)
        self._note_change()
        return ViewEntry(entry.path, ours, SHADOWED)

    def to_write(self, entry: ViewEntry, flags: int) -> str:
        """The path to open with these flags."""
        if entry.owner != ORIGINAL:
            return entry.actual
        mode = mode_of(entry)
        if not mode:
            return self.to_create(entry) if flags & os.O_CREAT else fail(errno.ENOENT)
        if flags & os.O_CREAT and flags & os.O_EXCL:
            fail(errno.EEXIST)
        if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
            return entry.actual  # a device or a FIFO holds nothing that could be lost
        if not real.access(entry.actual, os.W_OK):
            fail(errno.EACCES)
        return self.copy_up(entry, keep_content=not flags & os.O_TRUNC).actual

    def to_create(self, entry: ViewEntry) -> str:
        """The path at which to make a new file of any kind."""
        if entry.owner != ORIGINAL:
            return entry.actual
        if mode_of(entry):
            fail(errno.EEXIST)
        self._check_folder_is_writable(entry)
        return self._prepare_shadow_path(entry)

    def link(self, source: ViewEntry, new: ViewEntry) -> None:
        """Make a hard link. One to a user's file would let a write through, so that becomes a marked link."""
        if source.owner != ORIGINAL:
            real.link(source.actual, self.to_create(new), follow_symlinks=False)
        elif stat.S_ISDIR(real.lstat(source.actual).st_mode):
            fail(errno.EPERM)
        elif new.owner in (ORIGINAL, SHADOWED):
            real.symlink(_MOVED + source.actual, self.to_create(new))
        else:
            real.link(self.copy_up(source).actual, new.actual, follow_symlinks=False)

    def remove(self, entry: ViewEntry, is_folder: bool) -> None:
        if entry.owner in (ORIGINAL, SHADOWED):
            self._check_kind(entry, is_folder)
            self._hide(entry)
            self._drop_shadow_copy(entry)
        elif is_folder and entry.path in self._owners:
            self._check_kind(entry, is_folder)  # it stays, as it could not be made again
        else:
            (real.rmdir if is_folder else real.unlink)(entry.actual)
        self._note_change()

    def _check_kind(self, entry: ViewEntry, is_folder: bool) -> None:
        """Fail as the kernel would if the entry to remove or replace is of the wrong kind, or is a full folder."""
        if stat.S_ISDIR(real.lstat(entry.actual).st_mode) != is_folder:
            fail(errno.ENOTDIR if is_folder else errno.EISDIR)
        if is_folder and any(f"{entry.path}/{name}" not in self._owners for name in self.names_in(entry)):
            fail(errno.ENOTEMPTY)

    def _hide(self, entry: ViewEntry) -> None:
        """Add a whiteout, so that the user's file of this name, if there is one, no longer shows through."""
        base, name = self._parent(entry).base, entry.path.rpartition("/")[2]
        if base is not None and _exists(f"{base}/{name}"):
            self._check_folder_is_writable(entry)
            folder = self._prepare_shadow_path(entry).rpartition("/")[0]
            real.close(real.open(f"{folder}{_WHITEOUTS}/{name}", os.O_CREAT | os.O_WRONLY, 0o600))

    def _drop_shadow_copy(self, entry: ViewEntry) -> None:
        ours = ViewEntry(entry.path, self._shadow + entry.path, SHADOWED)
        if stat.S_ISDIR(mode := mode_of(ours)):
            real.rename(ours.actual, self._draft())  # with its metadata
        elif mode:
            real.unlink(ours.actual)

    def rename(self, source: ViewEntry, new: ViewEntry) -> None:
        """Rename within the view. It fails with ``EXDEV`` where only a copy would do."""
        is_folder = stat.S_ISDIR(real.lstat(source.actual).st_mode)
        from_view, to_view = source.owner in (ORIGINAL, SHADOWED), new.owner in (ORIGINAL, SHADOWED)
        if source.path == new.path:
            return
        if new.path.startswith(source.path + "/"):
            fail(errno.EINVAL)
        if is_taken := mode_of(new):
            self._check_kind(new, is_folder)
        if from_view and not to_view and (is_folder or source.owner == ORIGINAL):
            fail(errno.EXDEV)
        destination = new.actual
        if to_view:
            self._check_folder_is_writable(new)
            destination = self._prepare_shadow_path(new)
            if is_folder and is_taken:
                self._drop_shadow_copy(new)
        if source.owner == ORIGINAL and not is_folder:
            real.symlink(_MOVED + source.actual, draft := self._draft())
            real.rename(draft, destination)
            self._drop_shadow_copy(source)
        else:
            real.rename(self.copy_up(source).actual, destination)
        if from_view:
            self._hide(source)
        self._note_change()


def _copy(entry: ViewEntry, found: os.stat_result, copy: str, keep_content: bool) -> None:
    if keep_content and found.st_size > _MOST_COPIED_BYTES:
        ending.stop(
            f"the script was stopped before it could change {entry.path}, which is too large to copy for a short run. "
            "If it only reads that file, open it read-only."
        )
    with open(real.open(copy, os.O_CREAT | os.O_WRONLY, 0o600), "wb") as writer:
        if keep_content:
            with open(real.open(entry.actual, os.O_RDONLY), "rb") as reader:
                while block := reader.read(_BLOCK_BYTES):
                    writer.write(block)
    real.chmod(copy, stat.S_IMODE(found.st_mode))
