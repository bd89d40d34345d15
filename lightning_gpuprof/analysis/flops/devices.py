"""Dense peak rates of known devices. ``docs/numbers.md`` names the sources behind ``gpu_table.csv``."""

import csv
import functools
import re
from pathlib import Path

from msgspec import Struct, field

_DTYPES = ("float32", "tf32", "float16", "bfloat16", "float8")
_BRANDS = {"NVIDIA", "TESLA", "GEFORCE", "AMD", "INSTINCT"}


class Peaks(Struct, frozen=True):
    flops_per_s: dict[str, float] = field(default_factory=dict)  # by dtype; "any" is the user's override
    bytes_per_s: float | None = None

    def for_dtype(self, dtype: str) -> float | None:
        rates = self.flops_per_s
        if dtype == "tf32" and dtype not in rates:  # allowed, but the device has none
            dtype = "float32"
        return rates.get("any") or rates.get("float8" if dtype.startswith("float8") else dtype)

    def ideal_time_s(self, dtype_flops: dict[str, int]) -> float | None:
        """How long this work takes with each dtype at its peak; None if any peak is unknown."""
        seconds = 0.0
        for dtype, flops in dtype_flops.items():
            peak = self.for_dtype(dtype)
            if peak is None:
                return None
            seconds += flops / peak
        return seconds or None


def peaks_of(device: str | None, override_tflops: float | None = None) -> Peaks:
    """Only the whole name matches: a Ti, a laptop part or a MIG slice is another device."""
    known = _table().get(_tokens(device or ""), Peaks())
    return Peaks({"any": override_tflops * 1e12}, known.bytes_per_s) if override_tflops else known


def _tokens(name: str) -> frozenset[str]:
    return frozenset(re.findall(r"[A-Z0-9]+", name.upper())) - _BRANDS


@functools.cache
def _table() -> dict[frozenset[str], Peaks]:
    table: dict[frozenset[str], Peaks] = {}
    for row in csv.DictReader(Path(__file__).with_name("gpu_table.csv").read_text(encoding="utf-8").splitlines()):
        rates = {dtype: float(row[dtype]) * 1e12 for dtype in _DTYPES if row[dtype]}
        peaks = Peaks(rates, float(row["gb_per_s"]) * 1e9 if row["gb_per_s"] else None)
        table.update((_tokens(name), peaks) for name in row["names"].split("|"))
    return table
