"""Numbers with their units, as every report and message writes them."""

import math

UNKNOWN = "-"

_PREFIXES = ("", "k", "M", "G", "T", "P", "E")
_ROUNDS_TO_ONE = 0.9995  # at three digits
_MINUTE_S, _HOUR_S = 60, 3600


def _three_digits(value: float) -> str:
    """Three significant digits, never in exponent form."""
    size = abs(value)
    if size == 0 or size >= 99.95:
        return f"{value:.0f}"
    return f"{value:.1f}" if size >= 9.995 else f"{value:.2f}"


def scaled(value: float | None, unit: str = "") -> str:
    """With an SI prefix: ``1.20 GFLOP``. Bytes are decimal too."""
    if value is None:
        return UNKNOWN
    thousands = int(math.log10(abs(value) / _ROUNDS_TO_ONE) // 3) if value else 0
    power = min(max(thousands, 0), len(_PREFIXES) - 1)
    is_small_count = power == 0 and value == int(value)
    number = str(int(value)) if is_small_count else _three_digits(value / 1000**power)
    return f"{number} {_PREFIXES[power]}{unit}".rstrip()


def gibibytes(size: float | None) -> str:
    """In the units of nvidia-smi and of torch's errors: ``22.4 GiB``, or ``512 MiB``."""
    if size is None:
        return UNKNOWN
    return f"{_three_digits(size / 2**30)} GiB" if size >= 2**30 else f"{_three_digits(size / 2**20)} MiB"


def seconds(value: float | None) -> str:
    """In seconds, milliseconds or microseconds: ``12.5 ms``."""
    if value is None:
        return UNKNOWN
    if value == 0:
        return "0"
    for factor, unit in ((1, "s"), (1e3, "ms")):
        if abs(value) >= _ROUNDS_TO_ONE / factor:
            return f"{_three_digits(value * factor)} {unit}"
    return f"{_three_digits(value * 1e6)} us"


def duration(time_s: float) -> str:
    """As `seconds`, and in minutes or hours where that is long: ``12.5 min``."""
    if time_s >= 2 * _HOUR_S:
        return f"{_three_digits(time_s / _HOUR_S)} h"
    return f"{_three_digits(time_s / _MINUTE_S)} min" if time_s >= 2 * _MINUTE_S else seconds(time_s)


def percent(share: float | None) -> str:
    """Two digits of a share: ``42%``, ``4.2%`` or ``<0.1%``."""
    if share is None:
        return UNKNOWN
    if share == 0 or share >= 0.0995:
        return f"{share:.0%}"
    return f"{share:.1%}" if share >= 0.0005 else "<0.1%"


def times(ratio: float) -> str:
    """A ratio: ``1.25x``."""
    if ratio < 0.0005:
        return "<0.001x"
    return f"{ratio:.3f}x" if ratio < 0.0995 else f"{_three_digits(ratio)}x"


def plural(count: int, noun: str) -> str:
    """``1 row`` or ``3 rows``."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
