"""What we need of torch's private parts, feature by feature.

A private name may be gone in any release. So nothing here imports one: a module declares a `Feature` with the names
that it needs, and asks whether it is available. If not, that feature is off, and the run's report gets a note.
"""

import contextlib
import ctypes
import functools
import logging
import os
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from lightning_gpuprof.schema.records import Note

ALL: list["Feature"] = []
_missed: dict["Feature", str] = {}


class Feature:
    """Something that we can do only with private names of torch.

    Args:
        needs: Python names such as ``torch.autograd:_get_sequence_nr``, or C++ symbols such as ``libc10.so:_ZN3c10``.
        without: What the user loses if one is missing.
        note_id: The id of the note that says so.
    """

    def __init__(self, *needs: str, without: str, note_id: str = "torch-internals") -> None:
        self.needs, self.without, self.note_id = needs, without, note_id
        ALL.append(self)

    def available(self) -> bool:
        """Whether torch has all that it needs. Ask only when the feature is wanted, as a no leaves a note."""
        missing = next((name for name in self.needs if find(name) is None), None)
        if missing is not None:
            _missed[self] = missing
        return missing is None

    @contextlib.contextmanager
    def attempted(self) -> Iterator[None]:
        """For code that relies on more of torch than names can show. If it fails, that leaves the same note."""
        try:
            yield
        except Exception as error:
            logging.getLogger("lightning_gpuprof").debug(self.without, exc_info=True)
            _missed[self] = repr(error)

    def note(self) -> Note:
        return Note(self.note_id, f"{self.without}: torch {torch.__version__} lacks a private API that this needs.")


def find(name: str) -> Any:
    """The object or the C++ function of this name; None if it is missing."""
    home, _, attribute = name.partition(":")
    try:
        if home.endswith(".so"):
            return _library(home)[attribute]
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, OSError):
        return None


@functools.cache
def _library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name), os.RTLD_NOLOAD)


def take_notes() -> list[Note]:
    """A note for each feature that was wanted and missing since the last call."""
    notes = [feature.note() for feature in _missed]
    _missed.clear()
    return notes
