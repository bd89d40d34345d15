"""Running a program under Nsight Systems: the ``nsys profile`` command, and saving its kernels in the profile."""

import ctypes
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats import nvtx_names, saved_profile
from lightning_gpuprof.formats.sources import read_ranks
from lightning_gpuprof.nsight import tools
from lightning_gpuprof.nsight.query import ask
from lightning_gpuprof.schema.records import Header, Step

_LONG_FLAGS = {
    "-t": "--trace",
    "-c": "--capture-range",
    "-p": "--nvtx-capture",
    "-s": "--sample",
    "-b": "--backtrace",
    "-o": "--output",
}
_TIMEOUT_S = 60
_BACKTRACE_FLAGS = {
    "--sample": "process-tree",
    "--cudabacktrace": "kernel:1,memory:1,sync:1",  # the default of 80 microseconds would skip ordinary launches
    "--python-backtrace": "cuda",
}


@dataclass(frozen=True, kw_only=True)
class NsysRequest:
    """What the user asks nsys to record."""

    workers: bool = True
    memory: bool = False
    backtraces: bool = False
    flags: tuple[str, ...] = ()  # the user's own, which take the place of ours


class NsysCommand(NamedTuple):
    words: list[str]  # up to the program
    warnings: list[str]  # what this nsys or this machine cannot do


def build(nsys: Path, folder: Path, request: NsysRequest) -> NsysCommand:
    """Build the command from what this nsys offers and this machine can do.

    An unknown flag is fatal to nsys, so each one is looked up in its help.
    """
    help_text = _help_of(nsys)
    theirs = _checked_flags(request.flags, help_text)
    gpu = has_gpu()
    warnings = list(_machine_warnings(nsys, request, gpu))
    trigger = theirs.get("--capture-range", "cudaProfilerApi" if gpu else "nvtx")
    ours = {
        "--output": str(folder / "capture").replace("%", "%%"),
        "--export": "sqlite",
        "--trace": "cuda,nvtx",
        "--cuda-graph-trace": "node",
        "--sample": "none",
        "--cpuctxsw": "none",
        **_capture_flags(trigger, help_text),
        "--kill": "none",
    }
    if trigger != "none" and ours.get("--capture-range-end") != "repeat":
        warnings.append("This nsys is too old to repeat a capture, so it records only the first window.")
    for what, flags in _extras(request).items():
        if missing := [flag for flag in flags if not _offers(help_text, flag)]:
            warnings.append(f"This nsys has no {missing[0]}, so it cannot record {what}. Install a newer one.")
        else:
            ours |= flags
    chosen = ours | theirs
    if chosen["--sample"] != "none":
        del ours["--cpuctxsw"]  # sampling sets it
    if "nvtx" not in chosen["--trace"] or "cuda" not in chosen["--trace"]:
        warnings.append("The layer table needs both cuda and nvtx in --trace.")
    kept = [f"{flag}={value}" for flag, value in ours.items() if flag not in theirs and _offers(help_text, flag)]
    return NsysCommand([str(nsys), "profile", *kept, *request.flags], warnings)


def runs_in(folder: Path) -> list[Path]:
    """The profiles that the program saved, one for each fit, test and so on, oldest first."""
    started = {}
    for run in filter(Path.is_dir, folder.iterdir()):
        if files := saved_profile.rank_files(run):
            started[run] = min(file.stat().st_mtime for file in files)
    return sorted(started, key=started.__getitem__)


def keep_kernels(run: Path) -> None:
    """Save the joined steps in the profile, so that it can be shared without the report and its environment."""
    with tempfile.TemporaryDirectory(dir=run) as scratch:
        for stream in read_ranks(run):
            header, *records = stream
            if isinstance(header, Header) and any(isinstance(record, Step) and record.timed for record in records):
                saved_profile.Writer(Path(scratch), header).write(*records)
        for file in Path(scratch).iterdir():
            os.replace(file, run / file.name)


def _help_of(nsys: Path) -> str:
    help_text = ask([nsys, "profile", "--help"], _TIMEOUT_S).output
    if not _offers(help_text, "--capture-range"):
        start = " ".join(help_text.split())[:200]
        raise InputError(f"{nsys} does not work as Nsight Systems: 'nsys profile --help' gave {start!r}.")
    return help_text


def _offers(help_text: str, flag: str) -> bool:
    return re.search(rf"^\s*(-\w, )?{re.escape(flag)}(?![\w-])", help_text, re.MULTILINE) is not None


def _checked_flags(words: tuple[str, ...], help_text: str) -> dict[str, str]:
    """The user's own flags by their long names, with their values."""
    flags = {}
    for word, following in zip(words, (*words[1:], ""), strict=False):
        if word.startswith("--"):
            name, _, value = word.partition("=")
            flags[name] = value or following
        elif word[:2] in _LONG_FLAGS:
            flags[_LONG_FLAGS[word[:2]]] = word[2:].removeprefix("=") or following
    if unknown := [flag for flag in flags if not _offers(help_text, flag)]:
        raise InputError(f"{unknown[0]} is neither our option nor in 'nsys profile --help'. See our --help.")
    if words and not words[0].startswith("-"):
        raise InputError(f"{words[0]!r} is not a flag. The command to profile goes after '--'.")
    if "--output" in flags:
        raise InputError("the reports go beside the profile, so that the two can be joined. Use --dirpath, not -o.")
    return flags


def _capture_flags(trigger: str, help_text: str) -> dict[str, str]:
    """The flags that start and end a capture. By default, its end would kill the program."""
    flags = {"--capture-range": trigger}
    if trigger == "none":
        return flags
    if trigger == "nvtx":
        flags["--nvtx-capture"] = f"{nvtx_names.WINDOW}@{nvtx_names.DOMAIN}"
    if _offers(help_text, "--capture-range-end"):
        flags["--capture-range-end"] = "repeat" if "'repeat" in help_text else "stop"
    else:
        flags["--stop-on-range-end"] = "true"
    return flags


def _extras(request: NsysRequest) -> dict[str, dict[str, str]]:
    """What is to be recorded beyond kernels and ranges, with the flags that each needs."""
    extras = {}
    if request.workers:
        extras["ranges of forked DataLoader workers"] = {"--trace-fork-before-exec": "true"}
    if request.memory:
        extras["GPU memory usage"] = {"--cuda-memory-usage": "true"}
    if request.backtraces:
        extras["Python backtraces"] = _BACKTRACE_FLAGS
    return extras


def _machine_warnings(nsys: Path, request: NsysRequest, gpu: bool) -> Iterator[str]:
    if not gpu:
        yield "No NVIDIA GPU answers here, so the capture will have ranges and no kernels."
        if request.memory:
            yield "--memory will record nothing, as there is no GPU."
        if request.backtraces:
            yield "--backtraces will record nothing: they are taken at CUDA calls, and there is no GPU."
    if request.backtraces:
        status = ask([nsys, "status", "--environment"], _TIMEOUT_S).output
        if re.search(r"Environment[^\n:]*(?<!\(system-wide\)): Fail", status):
            yield tools.CPU_SAMPLING


def has_gpu() -> bool:
    """Whether the driver has a GPU. We do not ask torch: its import takes seconds, and the program may have another."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0
