"""What we need of torch's private parts, feature by feature.

A private name may be gone in any release, or work otherwise. So a module declares a `Feature` with every such name
that it uses, and asks whether it is available. If not, that feature is off, and the run's report gets a note. A
wrapper of a private function passes on all arguments and the result as they are, whatever it makes of them.
"""

import contextlib
import inspect
import logging
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.schema.records import Note

ALL: list["Feature"] = []
_missed: dict["Feature", None] = {}  # in the order of asking
_log = logging.getLogger("lightning_gpuprof")


class Feature:
    """Something that we can do only with private names of torch.

    Args:
        needs: Names that can be looked up, such as ``torch.autograd:_get_sequence_nr``. A function whose arguments we
            read has its first parameters too, as in ``_worker_loop(_, _, _, data_queue)``, where ``_`` is any.
        without: What the user loses if one is missing.
        reads: Names that show only in use, such as an instance's attributes, or that only some releases have.
        works: A quick trial, run once, of what names cannot show. It may raise.
        note_id: The id of the note that says so.
    """

    def __init__(
        self,
        *needs: str,
        without: str,
        reads: Sequence[str] = (),
        works: Callable[[], bool] | None = None,
        note_id: str = "torch-internals",
    ) -> None:
        self.needs, self.without, self.reads, self.note_id = needs, without, reads, note_id
        self._trial, self._has_failed = works, False
        ALL.append(self)

    def available(self) -> bool:
        """Whether torch has all that it needs. Ask only when the feature is wanted, as a no leaves a note."""
        if self._has_failed or self.missing() is not None:
            _missed[self] = None
            return False
        trial, self._trial = self._trial, None
        if trial is not None and not succeeds(trial):
            self.fail()
        return not self._has_failed

    def missing(self) -> str | None:
        """The first of `needs` that is gone, or has other parameters."""
        return next((name for name in self.needs if not _is_as_declared(name)), None)

    def require(self) -> None:
        """Raise `InputError` unless it is available. This is for a feature without which no figure could be trusted."""
        if not self.available():
            raise InputError(self.note().message)

    def fail(self) -> None:
        """torch has not behaved as this feature expects, so it is off from now on."""
        _log.debug(self.without, exc_info=True)
        self._has_failed, _missed[self] = True, None

    @contextlib.contextmanager
    def attempted(self) -> Iterator[None]:
        """Enclose one use of the feature. An error in it is swallowed and leaves the note, but the feature stays on."""
        try:
            yield
        except Exception:
            _log.debug(self.without, exc_info=True)
            _missed[self] = None

    def note(self) -> Note:
        cause = f"torch {torch.__version__} lacks a private API that this needs, or has changed it"
        return Note(self.note_id, f"{self.without}: {cause}.")


def succeeds(trial: Callable[[], bool]) -> bool:
    """Whether a quick trial returns True, and does not raise."""
    try:
        return trial()
    except Exception:
        _log.debug("a trial of torch's private API failed", exc_info=True)
        return False


def _is_as_declared(name: str) -> bool:
    found, declared = find(name), name.partition("(")[2].rstrip(")")
    return found is not None and (not declared or succeeds(lambda: _begins_with(found, declared.split(", "))))


def _begins_with(function: Any, names: list[str]) -> bool:
    """Whether a function's first parameters have these names. Someone else's wrapper may show only ``*args``."""
    for name, parameter in zip(names, inspect.signature(function).parameters.values(), strict=False):
        if parameter.kind is parameter.VAR_POSITIONAL:
            return True
        if name not in (parameter.name, "_"):
            return False
    return len(inspect.signature(function).parameters) >= len(names)


def find(name: str) -> Any:
    """The object with a name such as ``torch.autograd:_get_sequence_nr``; None if it is missing."""
    try:
        return pkgutil.resolve_name(name.partition("(")[0])
    except (ImportError, AttributeError):
        return None


def take_notes() -> list[Note]:
    """A note for each feature that was wanted and missing since the last call."""
    notes = [feature.note() for feature in _missed]
    _missed.clear()
    return notes
