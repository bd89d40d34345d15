"""Numbers with units, and users' text made safe for a terminal."""

import math
import unicodedata

UNKNOWN = "-"
TIMERS = {
    "kernels": "GPU kernel durations",
    "nsight": "GPU kernel durations from Nsight",
    "events": "time between CUDA events, gaps included",
    "cpu": "operator time on the CPU",
    "none": "an estimate, nothing was timed",
}


def _digits(value: float) -> str:
    """Three significant digits, never in exponent form."""
    size = abs(value)
    return f"{value:.{0 if size >= 99.95 or size == 0 else 1 if size >= 9.995 else 2}f}"


def scaled(value: float | None, unit: str = "") -> str:
    """With an SI prefix: ``1.20 GFLOP``. Bytes are decimal too."""
    if value is None:
        return UNKNOWN
    power = min(6, max(0, int(math.log10(abs(value) / 0.9995) // 3))) if value else 0
    number = _digits(value / 1000**power) if power or value != int(value) else str(int(value))
    return f"{number} {' kMGTPE'[power].strip()}{unit}".rstrip()


def seconds(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if value == 0:
        return "0"
    factor, unit = (1, "s") if value >= 0.9995 else (1e3, "ms") if value >= 0.0009995 else (1e6, "us")
    return f"{_digits(value * factor)} {unit}"


def percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    return f"{share:.0%}" if share >= 0.0995 or share == 0 else f"{share:.1%}" if share >= 0.0005 else "<0.1%"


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
