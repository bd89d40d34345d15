"""What only Linux does for an isolated program: Landlock makes files read-only, and orphans stay in the family."""

import contextlib
import ctypes
import os
import stat
import struct
import sys
from collections.abc import Iterable, Iterator

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # system calls, alike on every architecture
_ASK_FOR_VERSION = _PATH_BENEATH = 1
_SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVILEGES = 36, 38
_WRITE, _TRUNCATE = 1 << 1, 1 << 14
_CHANGE_NAMES = sum(1 << bit for bit in range(4, 14))  # to remove, make, link or rename a file of any kind
_FIRST_USABLE = 2  # the first version forbids every rename from one folder to another
_FIRST_WITH_TRUNCATE = 3

_libc = ctypes.CDLL(None, use_errno=True)


def _call_libc(function: str, *arguments: int | bytes | None) -> int:
    result: int = getattr(_libc, function)(
        *(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    )
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def landlock_version() -> int:
    """0 where the kernel lacks it, or a container forbids it."""
    try:
        return _call_libc("syscall", _CREATE_RULESET, None, 0, _ASK_FOR_VERSION) if sys.platform == "linux" else 0
    except OSError:
        return 0


@contextlib.contextmanager
def read_only_but(writable: Iterable[str]) -> Iterator[int | None]:
    """The rules for `confine`, or None without Landlock."""
    version = landlock_version()
    if version < _FIRST_USABLE:
        yield None
        return
    on_files = _WRITE | (_TRUNCATE if version >= _FIRST_WITH_TRUNCATE else 0)
    handled = struct.pack("=Q", on_files | _CHANGE_NAMES)
    rules = _call_libc("syscall", _CREATE_RULESET, handled, len(handled), 0)
    try:
        for path in writable:
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # it is not there, or it is a pipe
                stack.callback(os.close, place := os.open(path, os.O_PATH))
                rights = on_files | (_CHANGE_NAMES if stat.S_ISDIR(os.fstat(place).st_mode) else 0)
                _call_libc("syscall", _ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, place), 0)
        yield rules
    finally:
        os.close(rules)


def confine(rules: int | None) -> None:
    """In a child, before it runs its program. The rules then hold for all of its descendants."""
    if sys.platform == "linux":
        _call_libc("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if rules is not None:
        _call_libc("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
        _call_libc("syscall", _RESTRICT_SELF, rules, 0)
