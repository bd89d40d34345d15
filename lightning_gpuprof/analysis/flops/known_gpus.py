"""The dense peak rates and the sizes of known GPUs, from ``gpu_table.csv``. ``docs/numbers.md`` names its sources.

The RTX 3090's 16-bit rate is derived, as twice its float32 rate. A card's memory moves a little with the driver.
"""

import csv
import difflib
import functools
import re
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct, field, structs

from lightning_gpuprof.errors import InputError

DTYPES = ("float32", "tf32", "float16", "bfloat16", "float8")
_BRANDS = {"NVIDIA", "TESLA", "GEFORCE", "RTX", "AMD", "INSTINCT"}
_VARIANTS = {"TI", "SUPER", "D", "VF"}  # a short name without one of these means another GPU
_MISSING_SPACE = re.compile(r"(?<=rtx)(?=\w)|(?<=\d{4})(?=ti\b|super\b|d\b)", re.IGNORECASE)  # as in "RTX4060Ti"
_MODEL = re.compile(r"(RTX (PRO )?)?\w*\d\w*( Ti\b)?", re.IGNORECASE)  # such as "H100" or "RTX 4060 Ti"


class Peaks(Struct, frozen=True):
    """A GPU's highest rates of arithmetic and of memory traffic."""

    flops_per_s: dict[str, float] = field(default_factory=dict)  # by dtype; "any" is the user's override
    bytes_per_s: float | None = None

    def for_dtype(self, dtype: str) -> float | None:
        """The peak in FLOP/s for arithmetic in this dtype; None if it is unknown."""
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


class Gpu(Struct, frozen=True, kw_only=True):
    """One row of the device table."""

    name: str
    architecture: str  # such as "sm89" or "gfx942"
    peaks: Peaks
    memory_bytes: int  # 0 where the name does not tell
    sms: int  # streaming multiprocessors, or AMD's compute units
    cache_bytes: int  # of the last level
    link: str = "pcie4"  # how several are joined in their usual machine
    aliases: tuple[str, ...] = ()
    unconfirmed: tuple[str, ...] = ()  # the columns that no source confirms


def peaks_of(device: str | None, override_tflops: float | None = None) -> Peaks:
    """The peaks of the GPU with this name, which are empty for an unknown one. An override holds for every dtype."""
    gpu = gpu_named(device or "")
    known = gpu.peaks if gpu else Peaks()
    return Peaks({"any": override_tflops * 1e12}, known.bytes_per_s) if override_tflops else known


def gpu_named(name: str) -> Gpu | None:
    """The GPU with just this name, as a driver gives it. A Ti, a laptop part or a MIG slice is another device."""
    return _by_words().get(_words(name))


def find_gpu(name: str, if_unknown: str = "") -> Gpu:
    """The GPU that a user means by a full name, or by a short one such as "rtx 4090" that fits only one.

    `if_unknown` is the caller's advice on a GPU that the table lacks, which ends the error's message.
    """
    sized = {words: gpu for words, gpu in _by_words().items() if gpu.memory_bytes}
    wanted = _words(_MISSING_SPACE.sub(" ", name))
    if wanted in sized:
        return sized[wanted]
    matches = {gpu.name: gpu for words, gpu in sized.items() if wanted and words & _VARIANTS <= wanted <= words}
    first = next(iter(matches.values()), None)
    if first and all(differs_only_in_link(gpu, first) for gpu in matches.values()):
        return first
    if matches:
        raise InputError(f"the device {name!r} fits several GPUs. Choose from {_quoted(matches)}.")
    raise InputError(f"the device {name!r} is no GPU that we know. {_suggestions(name)} {if_unknown}".rstrip())


def _suggestions(name: str) -> str:
    """A sentence with the known models that are nearest to an unknown name, or with all of them if none is near."""
    found = (_MODEL.search(gpu.name) for gpu in known_gpus() if gpu.memory_bytes)
    models = {_spelling(model[0]): model[0] for model in found if model}
    if nearest := difflib.get_close_matches(_spelling(name), models, n=5):
        return f"The nearest names are {_quoted(models[spelling] for spelling in nearest)}."
    return f"Choose from {', '.join(models.values())}."


def _spelling(name: str) -> str:
    """The model within a name, in a form that is fit for comparing."""
    model = _MODEL.search(_MISSING_SPACE.sub(" ", name))
    return (model[0] if model else name).upper().replace(" ", "")


def _quoted(names: Iterable[str]) -> str:
    """The names, each ready to be pasted into a shell or into Python."""
    return ", ".join(f'"{name}"' for name in names)


def differs_only_in_link(gpu: Gpu, other: Gpu) -> bool:
    """Whether these are the same GPU, perhaps once as a module and once as a card, like the A100 with 40 GB."""
    return gpu is other or (gpu.link != other.link and structs.replace(gpu, name=other.name, link=other.link) == other)


@functools.cache
def known_gpus() -> tuple[Gpu, ...]:
    lines = Path(__file__).with_name("gpu_table.csv").read_text(encoding="utf-8").splitlines()
    return tuple(_read_row(row) for row in csv.DictReader(lines))


def _read_row(row: dict[str, str]) -> Gpu:
    name, *aliases = row["names"].split("|")
    rates = {dtype: float(row[dtype]) * 1e12 for dtype in DTYPES if row[dtype]}
    return Gpu(
        name=name,
        architecture=row["architecture"],
        peaks=Peaks(rates, float(row["gb_per_s"]) * 1e9 if row["gb_per_s"] else None),
        memory_bytes=int(row["memory_mib"] or 0) * 2**20,
        sms=int(row["sms"]),
        cache_bytes=int(row["cache_mib"]) * 2**20,
        link=row["link"],
        aliases=tuple(aliases),
        unconfirmed=tuple(row["unconfirmed"].split()),
    )


@functools.cache
def _by_words() -> dict[frozenset[str], Gpu]:
    return {_words(name): gpu for gpu in known_gpus() for name in (gpu.name, *gpu.aliases)}


def _words(name: str) -> frozenset[str]:
    return frozenset(re.findall(r"[A-Z0-9]+", name.upper())) - _BRANDS
