"""Building the ``nsys profile`` command from what the installed nsys offers and what the machine can do."""

import ctypes
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats import nvtx_names
from lightning_gpuprof.nsight import messages
from lightning_gpuprof.nsight.query import ask

_SHORT = {
    "-t": "--trace",
    "-c": "--capture-range",
    "-p": "--nvtx-capture",
    "-s": "--sample",
    "-b": "--backtrace",
    "-o": "--output",
}
_PATIENCE_S = 60


@dataclass(frozen=True, kw_only=True)
class Wishes:
    workers: bool = True
    memory: bool = False
    backtraces: bool = False
    flags: tuple[str, ...] = ()  # the user's own, which take the place of ours


@dataclass
class Plan:
    command: list[str]
    warnings: list[str] = field(default_factory=list)


def plan(nsys: Path, folder: Path, wishes: Wishes) -> Plan:
    """The command up to the program. An unknown flag is fatal to nsys, so each one is looked up in its help."""
    offered = ask([nsys, "profile", "--help"], _PATIENCE_S).output
    if not _offers(offered, "--capture-range"):
        said = " ".join(offered.split())[:200]
        raise InputError(f"{nsys} does not work as Nsight Systems: 'nsys profile --help' gave {said!r}.")
    theirs = _flags_of(wishes.flags)
    if unknown := [flag for flag in theirs if not _offers(offered, flag)]:
        raise InputError(f"{unknown[0]} is neither our option nor in 'nsys profile --help'. See our --help.")
    if wishes.flags and not wishes.flags[0].startswith("-"):
        raise InputError(f"{wishes.flags[0]!r} is no flag. The command to profile goes after '--'.")
    if "--output" in theirs:
        raise InputError("the reports go beside the profile, so that the two can be joined. Use --dirpath, not -o.")
    gpu, warnings = has_gpu(), []
    trigger = theirs.get("--capture-range", "cudaProfilerApi" if gpu else "nvtx")
    ours = {
        "--output": str(folder / "capture").replace("%", "%%"),
        "--export": "sqlite",
        "--trace": "cuda,nvtx",
        "--cuda-graph-trace": "node",
        "--sample": "none",
        "--cpuctxsw": "none",
        "--capture-range": trigger,
    }
    if not gpu:
        warnings.append("No NVIDIA GPU answers here, so the capture will hold ranges and no kernels.")
    if trigger == "nvtx":
        ours["--nvtx-capture"] = f"{nvtx_names.WINDOW}@{nvtx_names.DOMAIN}"
    if trigger != "none":
        ours["--capture-range-end"] = "repeat" if "'repeat" in offered else "stop"  # the default kills the program
        if not _offers(offered, "--capture-range-end") or "'repeat" not in offered:
            warnings.append("This nsys is too old to repeat a capture, so it records only the first window.")
        if not _offers(offered, "--capture-range-end"):
            ours["--stop-on-range-end"] = "true"
    ours["--kill"] = "none"
    wanted = {}
    if wishes.workers:
        wanted["ranges of forked DataLoader workers"] = {"--trace-fork-before-exec": "true"}
    if wishes.memory:
        wanted["GPU memory usage"] = {"--cuda-memory-usage": "true"}
        if not gpu:
            warnings.append("--memory will record nothing, as there is no GPU.")
    if wishes.backtraces:
        # The default threshold of 80 microseconds would skip ordinary launches.
        flags = {
            "--sample": "process-tree",
            "--cudabacktrace": "kernel:1,memory:1,sync:1",
            "--python-backtrace": "cuda",
        }
        wanted["Python backtraces"] = flags
        if not gpu:
            warnings.append("--backtraces will record nothing: they are taken at CUDA calls, and there is no GPU.")
        if re.search(
            r"Environment[^\n:]*(?<!\(system-wide\)): Fail", ask([nsys, "status", "--environment"], _PATIENCE_S).output
        ):
            warnings.append(messages.CPU_SAMPLING)
    for what, flags in wanted.items():
        if missing := [flag for flag in flags if not _offers(offered, flag)]:
            warnings.append(f"This nsys has no {missing[0]}, so it cannot record {what}. Install a newer one.")
        else:
            ours |= flags
    if theirs.get("--sample", ours["--sample"]) != "none":
        del ours["--cpuctxsw"]  # sampling sets it
    if "nvtx" not in theirs.get("--trace", "nvtx") or "cuda" not in theirs.get("--trace", "cuda"):
        warnings.append("The layer table needs both cuda and nvtx in --trace.")
    flags_given = [f"{flag}={value}" for flag, value in ours.items() if flag not in theirs and _offers(offered, flag)]
    return Plan([str(nsys), "profile", *flags_given, *wishes.flags], warnings)


def _offers(text: str, flag: str) -> bool:
    return re.search(rf"^\s*(-\w, )?{flag}(?![\w-])", text, re.MULTILINE) is not None


def _flags_of(words: tuple[str, ...]) -> dict[str, str]:
    found = {}
    for word, following in zip(words, (*words[1:], ""), strict=False):
        if word.startswith("--"):
            name, _, value = word.partition("=")
            found[name] = value or following
        elif word[:2] in _SHORT:
            found[_SHORT[word[:2]]] = word[2:].removeprefix("=") or following
    return found


def has_gpu() -> bool:
    """Ask the driver itself: importing torch takes seconds, and the program may use another Python."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0
