"""A copy-on-write view of the file system, which the processes of a program share.

What the program writes lies in a shadow tree, under its absolute path. A folder that the program has made is a plain
folder there. One that stands for a folder of the user's has notes: which folder shows through it, and which of that
one's names are gone. A user's file that has been moved is a marked link, so that moving copies nothing. Each change is
one system call on the shadow, or is prepared aside and then put in place, so the processes need no lock.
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

# Whose a file is. The user's are only read. Ours are in the shadow. Those in a writable place are changed for real.
USERS, OURS, WRITABLE, SYSTEM = range(4)
_OF_THE_SYSTEM = ("/dev", "/proc", "/sys")  # whose links, such as /dev/stdout, only the kernel can follow
_SHARED_MEMORY = "/dev/shm"  # where people keep data sets
_NOTES = ".lightning-gpuprof-notes"
_BASE, _GONE = f"/{_NOTES}/base", f"/{_NOTES}/gone"
_MOVED = "/dev/null/moved"  # begins the target of a marked link, so that nothing can be written through it
_MOST_LINKS = 40
_MOST_COPIED_BYTES = 2**30
_BLOCK_BYTES = 2**20


class ViewEntry(NamedTuple):
    """A name in the view. There may be no file of that name."""

    path: str  # absolute and without links; the root's is empty
    actual: str  # where the kernel has it
    owner: int


class _Folder(NamedTuple):
    entry: ViewEntry
    base: str | None  # the user's folder whose files show in it


def fail(number: int) -> NoReturn:
    raise OSError(number, os.strerror(number))


def mode_of(entry: ViewEntry) -> int:
    """0 if there is no such file."""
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

    def is_plain(self, path: object) -> bool:
        """Whether the kernel can be asked directly. A script's imports, which ask very often, come before it writes."""
        return not self._changes[0] and type(path) is str and not path.startswith(self.temporary)

    def outside_shadow(self, path: str) -> str:
        """A path in the shadow, such as that of a working folder which the program has made, as the view has it."""
        return path[len(self._shadow) :] if path.startswith(self._shadow + "/") else path

    def find(self, path: str, follow: bool = True, links: int = 0) -> ViewEntry:
        """`path` is absolute. Fails as the kernel would if a folder on the way is missing."""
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
            entry = ViewEntry("", self._shadow, OURS) if _exists(self._shadow) else ViewEntry("", "/", USERS)
        if not stat.S_ISDIR(real.stat(entry.actual).st_mode):
            fail(errno.ENOTDIR)
        base = _target_of(entry.actual + _BASE) if entry.owner == OURS else entry.actual
        known[path] = folder = _Folder(entry, base and base.rstrip("/"))
        return folder

    def _entry_in(self, folder: _Folder, name: str) -> ViewEntry:
        above, owner = folder.entry.path, folder.entry.owner
        path = f"{above}/{name}"
        if path in self._owners:
            return ViewEntry(path, path, self._owners[path])
        if path == _SHARED_MEMORY:
            return (
                ViewEntry(path, self._shadow + path, OURS)
                if _exists(self._shadow + path)
                else ViewEntry(path, path, USERS)
            )
        if above == self.temporary and _exists(users := f"{self._users_temporary}/{name}"):
            # A cluster's job keeps its data there. The link is for the programs that are then given this path.
            with contextlib.suppress(FileExistsError):
                real.symlink(users, path)
            return self._entry_in(self._folder(self._users_temporary), name)
        if owner != OURS:
            return ViewEntry(path, path, owner)
        ours = self._shadow + path
        try:
            target = real.readlink(ours)
        except FileNotFoundError:
            if folder.base is None or real.access(f"{folder.entry.actual}{_GONE}/{name}", os.F_OK):
                return ViewEntry(path, ours, OURS)
            entry = ViewEntry(path, f"{folder.base}/{name}", USERS)
            # The kernel must name a folder as the view does, since it may become a descriptor or the working folder.
            is_moved_folder = folder.base != above and stat.S_ISDIR(mode_of(entry))
            return self.own(entry) if is_moved_folder else entry
        except OSError:  # it is there, and is no link
            return ViewEntry(path, ours, OURS)
        return (
            ViewEntry(path, target[len(_MOVED) :], USERS) if target.startswith(_MOVED) else ViewEntry(path, ours, OURS)
        )

    def names_in(self, entry: ViewEntry) -> list[str]:
        names: list[str] = real.listdir(entry.actual)
        if entry.path == self._private:  # a walk that went into the shadow would never end
            return [name for name in names if name != layout.SHADOW]
        if entry.owner != OURS or _NOTES not in names:
            return names
        hidden = {*names, *real.listdir(entry.actual + _GONE)}
        names.remove(_NOTES)
        return [name for name in real.listdir(real.readlink(entry.actual + _BASE)) if name not in hidden] + names

    def is_as_it_looks(self, entry: ViewEntry) -> bool:
        """Whether the kernel would list this folder as the view does."""
        return entry.owner != OURS and entry.path != self._private

    def for_others(self, entry: ViewEntry) -> str:
        """The best path for code that does not see the view. In a folder of the user's, it misses the changes."""
        if entry.owner == OURS and _target_of(entry.actual + _BASE) == (entry.path or "/"):
            return entry.path or "/"
        return entry.actual

    # Changing

    def _note_change(self) -> None:
        self._changes[1:] = os.urandom(layout.CHANGES_BYTES - 1)

    def _draft(self) -> str:
        return f"{self._private}/draft-{os.urandom(8).hex()}"

    def _parent(self, entry: ViewEntry) -> _Folder:
        return self._folder(entry.path.rpartition("/")[0])

    def _room_for(self, entry: ViewEntry) -> str:
        """Its path in the shadow, where its folder then exists."""
        if entry.path:
            self.own(self._parent(entry).entry if entry.path != _SHARED_MEMORY else ViewEntry("/dev", "/dev", USERS))
        return self._shadow + entry.path

    def _check_folder_is_writable(self, entry: ViewEntry) -> None:
        """A script may try one folder, and fall back on another."""
        base = self._parent(entry).base
        if base is not None and not real.access(base or "/", os.W_OK):
            fail(errno.EACCES)

    def own(self, entry: ViewEntry, keep_content: bool = True) -> ViewEntry:
        """Give one of the user's files, folders or links a copy in the shadow, which takes its place."""
        if entry.owner != USERS:
            return entry
        found, draft = real.lstat(entry.actual), self._draft()
        self._changes[0] = True
        if stat.S_ISDIR(found.st_mode):
            for folder in (draft, f"{draft}/{_NOTES}", draft + _GONE):
                real.mkdir(folder)
            real.symlink(entry.actual, draft + _BASE)
            real.chmod(draft, stat.S_IMODE(found.st_mode) | stat.S_IRWXU)
        elif stat.S_ISREG(found.st_mode):
            _copy(entry, found, draft, keep_content)
        else:
            real.symlink(real.readlink(entry.actual), draft)
        real.utime(draft, ns=(found.st_atime_ns, found.st_mtime_ns), follow_symlinks=False)
        ours = self._room_for(entry)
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
        return ViewEntry(entry.path, ours, OURS)

    def to_write(self, entry: ViewEntry, flags: int) -> str:
        """The path to open with these flags."""
        if entry.owner != USERS:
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
        return self.own(entry, keep_content=not flags & os.O_TRUNC).actual

    def to_create(self, entry: ViewEntry) -> str:
        """The path at which to make a new file of any kind."""
        if entry.owner != USERS:
            return entry.actual
        if mode_of(entry):
            fail(errno.EEXIST)
        self._check_folder_is_writable(entry)
        return self._room_for(entry)

    def link(self, source: ViewEntry, new: ViewEntry) -> None:
        """A hard link to a user's file would let a write through, so it is marked as a move is."""
        if source.owner != USERS:
            real.link(source.actual, self.to_create(new), follow_symlinks=False)
        elif stat.S_ISDIR(real.lstat(source.actual).st_mode):
            fail(errno.EPERM)
        elif new.owner in (USERS, OURS):
            real.symlink(_MOVED + source.actual, self.to_create(new))
        else:
            real.link(self.own(source).actual, new.actual, follow_symlinks=False)

    def remove(self, entry: ViewEntry, is_folder: bool) -> None:
        if entry.owner in (USERS, OURS):
            self._check_kind(entry, is_folder)
            self._hide(entry)
            self._drop_ours(entry)
        elif is_folder and entry.path in self._owners:
            self._check_kind(entry, is_folder)  # it stays, as it could not be made again
        else:
            (real.rmdir if is_folder else real.unlink)(entry.actual)
        self._note_change()

    def _check_kind(self, entry: ViewEntry, is_folder: bool) -> None:
        """For one that is to be removed or replaced."""
        if stat.S_ISDIR(real.lstat(entry.actual).st_mode) != is_folder:
            fail(errno.ENOTDIR if is_folder else errno.EISDIR)
        if is_folder and any(f"{entry.path}/{name}" not in self._owners for name in self.names_in(entry)):
            fail(errno.ENOTEMPTY)

    def _hide(self, entry: ViewEntry) -> None:
        """Keep the user's file of this name, if there is one, from showing through."""
        base, name = self._parent(entry).base, entry.path.rpartition("/")[2]
        if base is not None and _exists(f"{base}/{name}"):
            self._check_folder_is_writable(entry)
            folder = self._room_for(entry).rpartition("/")[0]
            real.close(real.open(f"{folder}{_GONE}/{name}", os.O_CREAT | os.O_WRONLY, 0o600))

    def _drop_ours(self, entry: ViewEntry) -> None:
        ours = ViewEntry(entry.path, self._shadow + entry.path, OURS)
        if stat.S_ISDIR(mode := mode_of(ours)):
            real.rename(ours.actual, self._draft())  # with its notes
        elif mode:
            real.unlink(ours.actual)

    def rename(self, source: ViewEntry, new: ViewEntry) -> None:
        """Fails with EXDEV where only a copy would do."""
        is_folder = stat.S_ISDIR(real.lstat(source.actual).st_mode)
        from_view, to_view = source.owner in (USERS, OURS), new.owner in (USERS, OURS)
        if source.path == new.path:
            return
        if new.path.startswith(source.path + "/"):
            fail(errno.EINVAL)
        if is_taken := mode_of(new):
            self._check_kind(new, is_folder)
        if from_view and not to_view and (is_folder or source.owner == USERS):
            fail(errno.EXDEV)
        destination = new.actual
        if to_view:
            self._check_folder_is_writable(new)
            destination = self._room_for(new)
            if is_folder and is_taken:
                self._drop_ours(new)
        if source.owner == USERS and not is_folder:
            real.symlink(_MOVED + source.actual, draft := self._draft())
            real.rename(draft, destination)
            self._drop_ours(source)
        else:
            real.rename(self.own(source).actual, destination)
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
