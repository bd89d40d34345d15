"""Reads shell commands and shell scripts, to guess whether they would change files."""

import contextlib
import os
import re
from collections.abc import Sequence
from itertools import pairwise

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_CHANGERS = "rm|rmdir|mv|cp|ln|tee|rsync|dd|truncate|shred|touch|mkdir|chmod|chown|unzip|tar"
_CHANGES_FILES = re.compile(
    rf"(?:^|[;&|(`'\"]|\b(?:then|do|else|sudo|xargs|exec)\s)\s*(?:\S*/)?(?:{_CHANGERS})\s"
    r"|\bsed\s.*-i\b|\bfind\s.*-delete\b|\bgit\s+(?:clean|checkout|reset|restore|stash)\b"
)
_REDIRECTS = re.compile(r">(?!>|&[\d-]|\s*/dev/(?!shm))")
_SOURCED = re.compile(r"^\s*(?:source|\.)\s+([\w./-]+)", re.MULTILINE)
_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"")


def lines_of_scripts(command: Sequence[str]) -> list[str]:
    """The lines of the shell scripts that a command names, and of the files that those source."""
    after_a_shell = [word for before, word in pairwise(command) if os.path.basename(before) in _SHELLS]
    paths, lines = list(dict.fromkeys([*after_a_shell, *(word for word in command if word.endswith(".sh"))])), []
    for path in paths:
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            text = file.read()
            lines += text.splitlines()
            paths += [name for name in _SOURCED.findall(text) if name not in paths and not _is_of_an_environment(name)]
    return lines


def _is_of_an_environment(path: str) -> bool:
    """Whether a sourced file sets up an environment. Those have lines for many cases, of which few ever run."""
    return "activate" in path or "/etc/" in path


def refusal(command: Sequence[str]) -> str | None:
    """The reason not to run this command without Landlock, or None. Only the usual ways to change a file are seen."""
    is_shell = os.path.basename(command[0]) in _SHELLS
    scripts = [line for word in command[1:] for line in word.splitlines()] if is_shell else []
    scripts += lines_of_scripts([word for line in (*command, *scripts) for word in line.split()])
    program = " ".join(re.sub(r"[^\w./=+-]", "_", word) for word in command)  # no shell reads these words
    for line in (*scripts, program):
        code = re.sub(r"(^|\s)#.*", "", line)
        if _CHANGES_FILES.search(code) or _REDIRECTS.search(_QUOTED.sub("", code)):
            return (
                f"{line.strip()!r} may change files, and without Linux's Landlock nothing can keep it from that. "
                "Leave it out, or do it with Python's own functions."
            )
    return None
