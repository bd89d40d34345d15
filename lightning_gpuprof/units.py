"""Numbers with their units, as every report and message writes them."""

import math

UNKNOWN = "-"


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
