"""A finished ncu run: its counters by phase and layer, beside the FLOPs that the callback counted."""

import difflib
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct

from lightning_gpuprof.analysis.attribution.places import Place
from lightning_gpuprof.analysis.attribution.sweep import is_collective
from lightning_gpuprof.analysis.totals.rank_run import Run, known_flops
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats import saved_profile
from lightning_gpuprof.formats.ncu_csv import Kernel, read_kernels
from lightning_gpuprof.formats.nvtx_names import DOMAIN, PREFIXES, ROOT
from lightning_gpuprof.nsight.ncu import metrics as ncu_metrics
from lightning_gpuprof.nsight.ncu.command import PHASES as MARKS
from lightning_gpuprof.nsight.ncu.command import Request
from lightning_gpuprof.schema.records import PASSES, PHASES, Step, Work, total
from lightning_gpuprof.schema.trace import Kind

REPORT, TABLE, REQUEST = "counters.ncu-rep", "counters.csv", "request.json"
_OVERHEAD = ("compile", "profiler")
_FORWARD, _BACKWARD = PREFIXES[Kind.LAYER], PREFIXES[Kind.LAYER_BACKWARD]


class Row(Struct):
    """Totals over the recorded steps. None is unknown."""

    name: str
    phase: str
    flops: int | None  # our count
    complete: bool  # False: some of the work has no formula
    tensor_flops: int | None
    scalar_flops: int | None
    dram_bytes: int | None
    kernels: int


class Counters(Struct):
    name: str
    device: str | None
    rank: int | None
    steps: list[int]
    phases: list[Row]
    layers: list[Row]
    ranges: list[Row]
    notes: list[str]


def export(ncu: Path, report: Path, table: Path) -> None:
    """Have ncu print its report as a table, which we can read again where there is no ncu."""
    command = [str(ncu), "--import", str(report), "--csv", "--page", "raw", "--print-units", "base"]
    try:
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, env=os.environ | {"LC_ALL": "C"})
        if done.returncode:
            said = " ".join((done.stdout + done.stderr).decode(errors="replace").split())[-300:]
            raise InputError(f"ncu cannot read {report}: {said}")
        table.write_bytes(done.stdout)
    except OSError as error:
        raise InputError(f"cannot export {report}: {error}.") from None


def read_request(folder: Path) -> Request:
    try:
        return msgspec.json.decode((folder / REQUEST).read_bytes(), type=Request)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {folder / REQUEST}: {error}.") from None


def read_runs(folder: Path, request: Request) -> list[Run]:
    """What the callback saved: a run for each stage and Trainer, and again for each pass of application replay."""
    files = [file for child in sorted(folder.iterdir()) if child.is_dir() for file in saved_profile.rank_files(child)]
    runs = [Run.from_records(saved_profile.read_records(file)) for file in files if file.stat().st_size]
    runs = sorted((run for run in runs if run.tally.steps), key=lambda run: run.header.created_ns)
    if request.replay_mode == "application":
        return list({(run.header.name, run.header.stage, run.header.rank): run for run in runs}.values())
    return runs


def unknown_layers(request: Request, runs: list[Run]) -> list[str]:
    """A sentence for each selected layer that the model lacks."""
    known = [name for run in runs for name in run.model.layers]
    sentences = []
    for name in request.layers:
        if known and name != ROOT and name not in known:
            close = [it for it in known if it.endswith(f".{name}")] or difflib.get_close_matches(name, known, n=1)
            sentences.append(f"The model has no layer {name!r}." + (f" Did you mean {close[0]!r}?" if close else ""))
    return sentences


def join(table: Path, request: Request, runs: list[Run], name: str) -> Counters:
    summed = Step(0)
    for run in runs:
        summed.add(run.tally.sum)
    kernels = list(read_kernels(table))
    notes = unknown_layers(request, runs)
    if doubt := _why_not_comparable(kernels, request, runs):
        notes.append(f"Our count is left out: {doubt}.")
    measured: dict[tuple[str, str], list[Kernel]] = {}
    for kernel in kernels:
        place = _place(kernel, summed)
        if request.selects(place.mark, place.layer):
            measured.setdefault((place.phase, place.row), []).append(kernel)
    counted = {
        (phase, row): work
        for phase in PASSES
        for row, work in summed.layers.get(phase, {}).items()
        if request.selects(phase, row) and not request.ranges
    }
    places = list(dict.fromkeys([*measured, *(key for key, work in counted.items() if work.flops and measured)]))
    for key in places:
        counted.setdefault(key, summed.layers.get(key[0], {}).get(key[1], Work()))

    def row(label: str, phase: str, keys: list[tuple[str, str]]) -> Row:
        work = None if doubt or request.ranges else total(counted[key] for key in keys)
        return _row(label, phase, work, [kernel for key in keys for kernel in measured.get(key, ())])

    by_phase = {phase: [key for key in places if key[0] == phase] for phase in PHASES}
    layers = [row(key[1], key[0], [key]) for key in places if key[0] in (*PASSES, "other")]
    if silent := [it for it in layers if not it.kernels]:
        more = f" (nor in {len(silent) - 1} more rows)" if silent[1:] else ""
        notes.append(
            f"ncu saw no kernel in the {silent[0].phase} of {silent[0].name or ROOT}{more}, where we count FLOPs. That "
            "work ran on the CPU, or its kernels stand in another row."
        )
    ranges = []
    for label in request.ranges or (() if request.phases or request.layers else summed.range_calls):
        for phase, keys in by_phase.items():
            inside = [it for key in keys for it in measured.get(key, ()) if _is_inside(it, label)]
            # Our count of a range's backward is of the work that it caused, not of what ran inside it.
            work = summed.ranges.get(phase, {}).get(label) if phase == "forward" and not doubt else None
            ranges += [_row(label, phase, work, inside)] if inside else []
    header = runs[0].header if runs else None
    return Counters(
        header.name if header else name,
        header.device if header else None,
        header.rank if header else None,
        [step.step for run in runs for step in run.tally.steps],
        [row(phase, phase, keys) for phase, keys in by_phase.items() if keys],
        layers,
        ranges,
        notes + _missing_counters(kernels),
    )


def _why_not_comparable(kernels: list[Kernel], request: Request, runs: list[Run]) -> str | None:
    if not runs:
        return "no profile of the callback lies beside this report, so the figures are totals, not per step"
    if request.narrowed:
        return "the flags in --ncu-args select only some of the kernels"
    if any(run.progress.partial for run in runs):
        return "the run ended inside the selection, so ncu may have measured part of a step that we did not count"
    if len({run.header.rank for run in runs}) > 1 or len({kernel.process for kernel in kernels}) > len(runs):
        return "the counters are the sum of several processes"
    return None


def _place(kernel: Kernel, summed: Step) -> Place:
    if is_collective(kernel.name):
        return Place("communication", None, ())
    mark, layer = "", None
    for domain, name in kernel.stack:
        if domain != DOMAIN or (mark and name in summed.range_calls):  # the user's own may be called like a phase
            continue
        if name in _OVERHEAD:
            return Place("overhead", None, ())
        if name in MARKS:
            if name != mark:  # two threads may each show a backward range
                mark, layer = name, None
        elif name.startswith(_BACKWARD):
            mark, layer = "backward", name.removeprefix(_BACKWARD)
        elif name.startswith(_FORWARD):
            mark, layer = "recompute" if mark == "backward" else mark, name.removeprefix(_FORWARD)
    return Place(mark, "" if layer == ROOT else layer, ())


def _is_inside(kernel: Kernel, label: str) -> bool:
    return any(name == label for _, name in kernel.stack + kernel.spans)


def _row(name: str, phase: str, work: Work | None, kernels: list[Kernel]) -> Row:
    tensor, scalar, dram = (
        _sum(measure(kernel.counters) for kernel in kernels)
        for measure in (ncu_metrics.tensor_flops, ncu_metrics.scalar_flops, ncu_metrics.dram_bytes)
    )
    flops, complete = (known_flops(work), not (work.uncounted or work.unknown)) if work else (None, False)
    return Row(name, phase, flops, complete, tensor, scalar, dram, len(kernels))


def _sum(values: Iterable[int | None]) -> int | None:
    listed = list(values)
    return None if not listed or None in listed else sum(value or 0 for value in listed)


def _missing_counters(kernels: list[Kernel]) -> list[str]:
    reasons = {
        ncu_metrics.tensor_flops: "tensor-core counters: the GPU has no tensor cores, or this ncu cannot count them",
        ncu_metrics.scalar_flops: "instruction counters: they were not collected, or ncu could not read them",
        ncu_metrics.dram_bytes: "DRAM counters: a GPU that shares the host's memory has none",
    }
    return [
        f"{missing} of {len(kernels)} kernels lack {reason}."
        for measure, reason in reasons.items()
        if (missing := sum(measure(kernel.counters) is None for kernel in kernels))
    ]
