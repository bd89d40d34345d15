"""``lightning-gpuprof doctor``. Any check that touches a driver runs in another process, with a time limit."""

import argparse
import json
import os
import platform
import re
import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from lightning_gpuprof.analysis.flops.known_gpus import peaks_of
from lightning_gpuprof.cli import parsing, streams
from lightning_gpuprof.config import VARIABLE, read_environment
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats.nsight_executables import find_tool
from lightning_gpuprof.nsight import tools
from lightning_gpuprof.nsight.query import QueryResult, ask
from lightning_gpuprof.reports.text.cells import printable
from lightning_gpuprof.reports.text.terminal import prose_columns

_OK, _PROBLEM, _SKIPPED = "ok", "problem", "skipped"
_TOOL_TIMEOUT_S = 20
_TORCH_TIMEOUT_S = 120  # importing torch from a network disk is slow
DRIVER_PARAMETERS = Path("/proc/driver/nvidia/params")

_OLDEST = {"torch": (2, 6), "lightning": (2, 4), "nvtx": (0, 2, 12), "torchmetrics": (1, 6)}
_ONE_KERNEL = "import torch; torch.ones(1, device='cuda').item()"
_EVENTS = "Until then, timer='auto' falls back to CUDA events, which give layer times but no kernel times."


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser = parsing.add_command(
        commands,
        "doctor",
        help="check that this machine can profile, and say how to fix what fails",
        description="Check the installed versions, the GPU and its driver, CUPTI, nsys and ncu, and say how to fix "
        "each problem. This changes no setting, and exits with 0 whatever it finds.",
    )
    return parser


def run(arguments: argparse.Namespace) -> int:

    problems = []
    for check in _checks():
        _say(f"{check.name:<14}{check.status:<9}", check.found)
        for fix in check.fixes:
            _say(f"{'':<14}{'fix':<9}", fix)
        if check.status == _PROBLEM:
            problems.append(check.name)
    streams.write(f"\nProblems with: {', '.join(problems)}.\n" if problems else "\nNo problem found.\n")
    return 0


def _say(lead: str, text: str) -> None:
    """Print one check at once, so that the user sees which one is slow."""
    indent = " " * len(lead)
    lines = textwrap.fill(
        printable(text), prose_columns(), initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False
    )
    streams.write(f"{lines}\n")


class _Check(NamedTuple):
    name: str
    status: str
    found: str
    fixes: tuple[str, ...] = ()


def _checks() -> Iterator[_Check]:
    yield _versions()
    yield _variable()
    driver = _driver()
    yield driver
    probe = ask([sys.executable, "-m", "lightning_gpuprof.cli.doctor_probe"], _TORCH_TIMEOUT_S)
    facts: dict[str, Any] = {}
    for line in re.findall(r"^FACTS (\{.*\})\s*$", probe.output, re.MULTILINE):
        facts |= json.loads(line)
    yield _gpu(facts, probe, has_driver=driver.status == _OK)
    yield _peak(facts.get("gpus", []))
    yield _cupti(facts, probe)
    nsys, ncu = find_tool("nsys"), find_tool("ncu")
    nsys_check = _tool("nsys", nsys, "Nsight Systems")
    yield nsys_check
    yield _sampling(nsys if nsys_check.status == _OK else None)
    ncu_check = _tool("ncu", ncu, "Nsight Compute")
    yield ncu_check
    yield _counters(ncu if ncu_check.status == _OK else None, has_gpu=bool(facts.get("gpus") and facts.get("cuda")))


def _failed(name: str, what: str, answer: QueryResult, fix: str) -> _Check:
    """Report a program that did not work, with its most telling line. `fix` is for errors that we do not know."""
    lines = [line.strip() for line in answer.output.splitlines() if line.strip() and not line.startswith("FACTS ")]
    errors = [line for line in lines if line.startswith("==ERROR==")]
    found = f"{what} {answer.failure or 'did not work'}"
    if lines:
        telling_line = errors[0] if errors else lines[-1]
        found += f": {telling_line[:200]}"
    return _Check(name, _PROBLEM, found, tuple(tools.explain(answer.output)) or (fix,))


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except (metadata.PackageNotFoundError, OSError, ValueError):
        return None


def _versions() -> _Check:
    versions = {package: _version(package) for package in ("lightning-gpuprof", *_OLDEST)}
    needed = [
        f"'{package}>={'.'.join(map(str, oldest))}'"
        for package, oldest in _OLDEST.items()
        if tuple(map(int, re.findall(r"\d+", versions[package] or "")[:3])) < oldest
    ]
    listed = ", ".join(f"{package} {version or 'missing'}" for package, version in versions.items())
    fixes = (f"Run: pip install {' '.join(needed)}",) if needed else ()
    return _Check("Versions", _PROBLEM if needed else _OK, f"Python {platform.python_version()}, {listed}", fixes)


def _variable() -> _Check:
    try:
        given = read_environment()
    except InputError as error:
        return _Check("Variable", _PROBLEM, str(error), (f"Correct or unset {VARIABLE}: every Trainer reads it.",))
    if not metadata.entry_points(group="lightning.pytorch.callbacks_factory", name="lightning_gpuprof"):
        found = f"Lightning does not know this package, so {VARIABLE} and the nsys and ncu commands do nothing"
        return _Check("Variable", _PROBLEM, found, ("Install lightning-gpuprof with pip, not through PYTHONPATH.",))
    if given is None:
        return _Check("Variable", _OK, f"{VARIABLE} is not set; set it to 1 to profile an unchanged script")
    return _Check("Variable", _OK, f"{VARIABLE}={os.environ[VARIABLE]}")


def _driver() -> _Check:
    if not (smi := shutil.which("nvidia-smi")):
        return _Check("Driver", _SKIPPED, "no nvidia-smi on PATH")
    answer = ask([smi, "--query-gpu=driver_version", "--format=csv,noheader"], _TOOL_TIMEOUT_S)
    version = re.search(r"^\d+\.[\d.]+", answer.output, re.MULTILINE)
    if answer.failure or not version:
        return _failed("Driver", "nvidia-smi", answer, "Reboot if the driver was just updated; else reinstall it.")
    return _Check("Driver", _OK, f"NVIDIA {version[0]}" + (" under WSL" if "microsoft" in platform.release() else ""))


def _gpu(facts: dict[str, Any], probe: QueryResult, has_driver: bool) -> _Check:
    if "gpus" not in facts:
        what = "running a kernel" if facts else "importing torch"
        return _failed("GPU", what, probe, "Install a build of torch that suits this GPU and its driver.")
    build = f"ROCm {facts['rocm']}" if facts["rocm"] else f"CUDA {facts['cuda']}"
    if facts["gpus"]:
        names = ", ".join(f"{count} x {name}" for name, count in Counter(facts["gpus"]).items())
        return _Check("GPU", _OK, f"{names}, with {build}")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not (facts["cuda"] or facts["rocm"]):
        fixes = ["This torch is a CPU build. Install a CUDA or ROCm build."]
    elif visible is not None:
        fixes = [f"CUDA_VISIBLE_DEVICES is {visible!r}. Unset it, or name a GPU that exists."]
    elif has_driver:
        fixes = tools.explain(probe.output) or [f"Install a driver that supports {build}, or an older torch build."]
    else:
        fixes = ["If the machine has a GPU, install its driver; start a container with --gpus all."]
    return _Check("GPU", _PROBLEM, "torch sees none; FLOPs and memory are still counted, with CPU times", tuple(fixes))


def _peak(gpus: list[str]) -> _Check:
    if not gpus:
        return _Check("Peak rate", _SKIPPED, "needs a GPU")
    if unknown := [name for name in gpus if not peaks_of(name).flops_per_s]:
        fix = "Set peak_tflops to the dense rate of your precision, from the GPU's data sheet."
        return _Check(
            "Peak rate", _PROBLEM, f"{unknown[0]} is not in our table, so reports give no share of it", (fix,)
        )
    return _Check("Peak rate", _OK, "in our table")


def _cupti(facts: dict[str, Any], probe: QueryResult) -> _Check:
    if not facts.get("gpus"):
        return _Check("CUPTI", _SKIPPED, "needs a GPU")
    if "cupti" not in facts:
        return _failed("CUPTI", "torch's profiler", probe, "Set timer='events', which needs no CUPTI.")
    if facts["cupti"]:
        return _Check("CUPTI", _OK, "torch's profiler sees kernels")
    fixes = tools.explain(facts["log"] + "\n" + probe.output) or ["Update the driver, and use torch's own wheel."]
    found = "torch's profiler sees no kernels" + (f": {facts['log'][:200]}" if facts["log"] else "")
    return _Check("CUPTI", _PROBLEM, found, (*fixes, _EVENTS))


def _tool(name: str, path: Path | None, product: str) -> _Check:
    fix = f"Install NVIDIA {product} and put {name} on PATH. Only 'lightning-gpuprof {name}' needs it."
    if path is None:
        return _Check(name, _PROBLEM, "not on PATH, nor in the usual install folders", (fix,))
    answer = ask([path, "--version"], _TOOL_TIMEOUT_S)
    version = re.search(r"\b20\d\d\.\d+[\d.]*", answer.output)
    if answer.failure or not version:
        return _failed(name, f"{path} --version", answer, fix)
    return _Check(name, _OK, f"{version[0]} at {path}")


def _sampling(nsys: Path | None) -> _Check:
    name = "CPU sampling"
    if nsys is None:
        return _Check(name, _SKIPPED, "needs nsys")
    answer = ask([nsys, "status", "--environment"], _TOOL_TIMEOUT_S)
    verdict = re.search(r"(?:Environment \(process-tree\)|Sampling Environment): *(\w+)", answer.output)
    if not verdict:
        return _failed(name, "nsys status", answer, "Run 'nsys status --environment' to see why.")
    if verdict[1] == "OK":
        return _Check(name, _OK, "nsys can record backtraces")
    return _Check(name, _PROBLEM, "nsys cannot sample this user's processes", (tools.CPU_SAMPLING,))


def _counters(ncu: Path | None, has_gpu: bool) -> _Check:
    name = "GPU counters"
    if ncu is not None and has_gpu:
        offered = ask([ncu, "--help"], _TOOL_TIMEOUT_S).output
        hands_off = {"--clock-control": "none", "--pipeline-boost-state": "dynamic", "--config-file": "off"}
        flags = [word for flag, value in hands_off.items() if flag in offered for word in (flag, value)]
        metric = "sm__cycles_elapsed.sum"
        answer = ask([ncu, *flags, "--metrics", metric, sys.executable, "-c", _ONE_KERNEL], _TORCH_TIMEOUT_S)
        if answer.failure or not re.search(rf"{metric}\s+\S+\s+\d", answer.output):
            return _failed(name, "ncu on one kernel", answer, "Use the ncu that came with this driver's CUDA version.")
        return _Check(name, _OK, "ncu read a counter of one kernel")
    try:
        restricted = re.search(r"RmProfilingAdminOnly: *1", DRIVER_PARAMETERS.read_text(errors="replace"))
    except OSError:
        restricted = None
    if restricted and os.geteuid() != 0:
        return _Check(name, _PROBLEM, "the driver reserves them for administrators", (tools.COUNTER_PERMISSION,))
    return _Check(name, _SKIPPED, "needs ncu" if has_gpu else "needs an NVIDIA GPU")
