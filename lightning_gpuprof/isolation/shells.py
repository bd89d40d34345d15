"""Reading shell commands."""

import contextlib
from collections.abc import Sequence


def lines_of_scripts(command: Sequence[str]) -> list[str]:
    """Those of the shell scripts that a command names."""
    lines = []
    for word in command:
        if word.endswith(".sh"):
            with contextlib.suppress(OSError), open(word, errors="replace") as file:
                lines += file.read().splitlines()
    return lines
