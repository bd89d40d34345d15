"""Skipping an evaluation that comes before training, and keeping its made-up results out of the script's files."""

import os
import sys
from typing import Any

from lightning_gpuprof.integrations.first_batch import ending


def skipped() -> dict[str, float]:
    """Gives its results. From here on, the script is ended before it writes over a file."""
    sys.addaudithook(_refuse_overwriting)
    return _NoResults()


class _NoResults(dict[str, float]):
    def __missing__(self, _key: str) -> float:
        return float("nan")


def _refuse_overwriting(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or ending.is_answering() or not isinstance(arguments[0], str | bytes | os.PathLike):
        return
    path, _, flags = arguments
    if flags & (os.O_TRUNC | os.O_APPEND) and os.path.isfile(path) and os.path.getsize(path):
        ending.refuse(
            f"plan skips evaluation, and the script then went to write to {os.fsdecode(path)}, so it was stopped. "
            "Plan it without the evaluation that comes before training."
        )
