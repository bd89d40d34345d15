"""Users' text made safe for a terminal."""

import unicodedata

TIMERS = {
    "kernels": "GPU kernel durations",
    "nsight": "GPU kernel durations from Nsight",
    "events": "time between CUDA events, gaps included",
    "cpu": "operator time on the CPU",
    "none": "an estimate, nothing was timed",
}


def more_rows(hidden: int, hint: str = "--top 0 shows all.") -> str:
    return f"{hidden} more row{'s' * (hidden > 1)}. {hint}" if hidden else ""


def printable(text: str) -> str:
    """Show control characters as escapes, so that a name cannot move the cursor or start a line."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def width(text: str) -> int:
    """The columns that a terminal gives the text."""
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF") for char in text)


def shorten(text: str, columns: int) -> str:
    """Cut out the middle: both ends of a layer's name tell it apart."""
    keep = columns - 2
    short = text
    while width(short) > columns and keep > 0:
        short = f"{text[: keep // 3]}..{text[-(keep - keep // 3) :]}"
        keep -= 1
    return short
