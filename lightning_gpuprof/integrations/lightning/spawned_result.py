"""Getting a result back from a spawned process, whose callback is only a copy of the user's."""

import contextlib
import os
import secrets
import tempfile
import weakref
from pathlib import Path


class SpawnedResult:
    """The copy leaves the run's folder in a temporary file that only the two of them can name."""

    def __init__(self) -> None:
        self._name = f"lightning-gpuprof-{secrets.token_hex(16)}"
        self._pid = os.getpid()
        weakref.finalize(self, _remove, self._name, self._pid)

    def leave(self, folder: Path) -> None:
        if os.getpid() != self._pid:
            with contextlib.suppress(OSError):
                descriptor, written = tempfile.mkstemp()
                with open(descriptor, "wb") as file:
                    file.write(os.fsencode(folder))
                os.replace(written, _path(self._name))

    def take(self) -> Path | None:
        if os.getpid() != self._pid:
            return None
        try:
            folder = Path(os.fsdecode(_path(self._name).read_bytes()))
        except OSError:
            return None
        _remove(self._name, self._pid)
        return folder


def _path(name: str) -> Path:
    return Path(tempfile.gettempdir(), name)


def _remove(name: str, pid: int) -> None:
    if os.getpid() == pid:
        with contextlib.suppress(OSError):
            _path(name).unlink()
