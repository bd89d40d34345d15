"""Users' text made safe for a terminal, and shortened to fit a column."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

_CUT = ".."


def printable(text: str) -> str:
    """Show control characters as escapes, so that a name cannot move the cursor or start a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def width(text: str) -> int:
    """The columns that a terminal gives the text."""
    return len(text) if text.isascii() else sum(map(_char_width, text))


def _char_width(char: str) -> int:
    if unicodedata.combining(char):
        return 0
    return 2 if unicodedata.east_asian_width(char) in "WF" else 1


def shorten(text: str, columns: int, *, keep_start: bool = False) -> str:
    """Cut out the middle, since both ends of a layer's name tell it apart. With `keep_start`, cut off the end."""
    short = text
    for kept in range(columns - len(_CUT), 0, -1):
        if width(short) <= columns:
            break
        head = kept if keep_start else kept // 3
        tail = kept - head
        short = text[:head] + _CUT + text[max(head, len(text) - tail) :]
    return short


def shorten_distinctly(names: Iterable[str], columns: int, *, keep_start: bool = False) -> dict[str, str]:
    """A short form for each name that no other has. A name for which there is none is left out."""
    alike: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        alike.setdefault(shorten(name, columns, keep_start=keep_start), []).append(name)
    short_forms = {}
    for short, group in alike.items():
        if len(group) == 1:
            short_forms[group[0]] = short
        else:
            short_forms |= _from_first_difference(group, columns, keep_start)
    uses = Counter(short_forms.values())
    return {name: short for name, short in short_forms.items() if uses[short] == 1 or short == name}


def _from_first_difference(names: list[str], columns: int, keep_start: bool) -> dict[str, str]:
    """Short forms that skip the words which all the names start with: ``..10.input_layernorm``."""
    shared = os.path.commonprefix(names)  # noqa: RUF071 (these are no paths)
    whole_words = re.sub(r"(?<!\w)\w+$", "", shared)
    lead = shorten(shared, columns // 2, keep_start=True).removesuffix(_CUT) + _CUT if keep_start else _CUT
    room = columns - width(lead)
    return {name: lead + shorten(name[len(whole_words) :], room, keep_start=keep_start) for name in names}
