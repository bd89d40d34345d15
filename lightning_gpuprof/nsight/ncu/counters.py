"""A finished ncu run: its counters by phase and layer, beside the FLOPs that the callback counted."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from lightning_gpuprof.analysis.attribution.kernel_names import is_collective
from lightning_gpuprof.analysis.attribution.places import Place
from lightning_gpuprof.analysis.totals.rank_run import RankRun, known_flops
from lightning_gpuprof.formats.nvtx_names import DOMAIN, PREFIXES, ROOT
from lightning_gpuprof.nsight.ncu.command import PHASES as MARKS
from lightning_gpuprof.nsight.ncu.command import NcuRequest, dram_bytes, scalar_flops, tensor_flops
from lightning_gpuprof.nsight.ncu.run_folder import MeasuredKernel, read_kernels
from lightning_gpuprof.schema.records import PASSES, PHASES, Step, Work, encodable, total
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.units import plural

_OVERHEAD = ("compile", "profiler")
_FORWARD, _BACKWARD = PREFIXES[Kind.LAYER], PREFIXES[Kind.LAYER_BACKWARD]


class CounterRow(Struct):
    """The totals of one phase, layer or range over the recorded steps. None means unknown."""

    name: str
    phase: str
    flops: int | None  # our count
    complete: bool  # False: some of the work has no formula
    tensor_flops: int | None
    scalar_flops: int | None
    dram_bytes: int | None
    kernels: int


class Counters(Struct):
    """What ``ncu --show --format json`` prints."""

    name: str
    device: str | None
    rank: int | None
    steps: list[int]
    phases: list[CounterRow]
    layers: list[CounterRow]
    ranges: list[CounterRow]
    notes: list[str]


class _PhaseAndLayer(NamedTuple):
    """One layer in one phase."""

    phase: str
    layer: str


def join(table: Path, request: NcuRequest, runs: list[RankRun], name: str) -> Counters:
    """Set the kernels in ncu's table beside our count. `name` labels the result where there is no run."""
    kernels = list(read_kernels(table))
    notes = unknown_layers(request, runs)
    mismatch = _why_not_comparable(kernels, request, runs)
    if mismatch:
        notes.append(f"Our count is left out: {mismatch}.")
    rows = _CounterTable(kernels, request, _sum_of_steps(runs), comparable=mismatch is None)
    layers = rows.layers()
    header = runs[0].header if runs else None
    return Counters(
        name=header.name if header else encodable(name),
        device=header.device if header else None,
        rank=header.rank if header else None,
        steps=[step.step for run in runs for step in run.steps],
        phases=rows.phases(),
        layers=layers,
        ranges=rows.ranges(),
        notes=notes + _layers_without_kernels(layers) + _missing_counters(kernels),
    )


class _CounterTable:
    """The measured kernels and our counted work, matched by phase and layer."""

    def __init__(self, kernels: list[MeasuredKernel], request: NcuRequest, counted: Step, *, comparable: bool) -> None:
        self._request = request
        self._counted = counted
        self._comparable = comparable
        self._kernels: dict[_PhaseAndLayer, list[MeasuredKernel]] = {}
        for kernel in kernels:
            place = _place(kernel, counted)
            if request.selects(place.mark, place.layer):
                self._kernels.setdefault(_PhaseAndLayer(place.phase, place.row), []).append(kernel)
        if self._kernels and not request.ranges:
            for cell in self._selected_cells_with_flops():
                self._kernels.setdefault(cell, [])

    def phases(self) -> list[CounterRow]:
        return [self._row_of(phase, phase, cells) for phase in PHASES if (cells := self._cells_in(phase))]

    def layers(self) -> list[CounterRow]:
        cells = [cell for cell in self._kernels if cell.phase in (*PASSES, "other")]
        return [self._row_of(cell.layer, cell.phase, [cell]) for cell in cells]

    def ranges(self) -> list[CounterRow]:
        """The ranges that were asked for, or, where all kernels were measured, every range of the user's."""
        if self._request.phases or self._request.layers:
            return []
        rows = []
        for label in self._request.ranges or self._counted.range_calls:
            for phase in PHASES:
                inside = [kernel for kernel in self._kernels_of(self._cells_in(phase)) if _is_inside(kernel, label)]
                if inside:
                    rows.append(_row(label, phase, self._work_in_range(label, phase), inside))
        return rows

    def _selected_cells_with_flops(self) -> list[_PhaseAndLayer]:
        return [
            _PhaseAndLayer(phase, layer)
            for phase in PASSES
            for layer, work in self._counted.layers.get(phase, {}).items()
            if work.flops and self._request.selects(phase, layer)
        ]

    def _cells_in(self, phase: str) -> list[_PhaseAndLayer]:
        return [cell for cell in self._kernels if cell.phase == phase]

    def _kernels_of(self, cells: list[_PhaseAndLayer]) -> list[MeasuredKernel]:
        return [kernel for cell in cells for kernel in self._kernels[cell]]

    def _row_of(self, name: str, phase: str, cells: list[_PhaseAndLayer]) -> CounterRow:
        work = None
        if self._comparable and not self._request.ranges:  # a layer may run outside a selected range too
            work = total(self._counted.layers.get(phase, {}).get(cell.layer, Work()) for cell in cells)
        return _row(name, phase, work, self._kernels_of(cells))

    def _work_in_range(self, label: str, phase: str) -> Work | None:
        """Our count for a range, but only in forward.

        In backward we count the work that it caused, not what ran in it.
        """
        if phase != "forward" or not self._comparable:
            return None
        return self._counted.ranges.get(phase, {}).get(label)


def _sum_of_steps(runs: list[RankRun]) -> Step:
    summed = Step(0)
    for run in runs:
        summed.add(run.summed)
    return summed


def unknown_layers(request: NcuRequest, runs: list[RankRun]) -> list[str]:
    """A sentence for each selected layer that the model lacks."""
    known = [name for run in runs for name in run.model.layers]
    sentences = []
    for name in request.layers:
        if known and name != ROOT and name not in known:
            same_ending = [layer for layer in known if layer.endswith(f".{name}")]
            close = same_ending or difflib.get_close_matches(name, known, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            sentences.append(f"The model has no layer {name!r}.{hint}")
    return sentences


def _why_not_comparable(kernels: list[MeasuredKernel], request: NcuRequest, runs: list[RankRun]) -> str | None:
    if not runs:
        return "no profile of the callback lies beside this report, so the figures are totals, not per step"
    if request.narrowed:
        return "the flags in --ncu-args select only some of the kernels"
    if any(run.progress.partial for run in runs):
        return "the run ended inside the selection, so ncu may have measured part of a step that we did not count"
    if len({run.header.rank for run in runs}) > 1 or len({kernel.process for kernel in kernels}) > len(runs):
        return "the counters are the sum of several processes"
    return None


def _place(kernel: MeasuredKernel, counted: Step) -> Place:
    """The phase and layer that the NVTX ranges around a kernel's launch name."""
    if is_collective(kernel.name):
        return Place("communication", None, ())
    mark, layer = "", None
    for domain, name in kernel.stack:
        if domain != DOMAIN or (mark and name in counted.range_calls):  # the user's own may be called like a phase
            continue
        if name in _OVERHEAD:
            return Place("overhead", None, ())
        if name in MARKS:
            if name != mark:  # two threads may each show a backward range
                mark, layer = name, None
        elif name.startswith(_BACKWARD):
            mark, layer = "backward", name.removeprefix(_BACKWARD)
        elif name.startswith(_FORWARD):
            layer = name.removeprefix(_FORWARD)
            if mark == "backward":
                mark = "recompute"
    return Place(mark, "" if layer == ROOT else layer, ())


def _is_inside(kernel: MeasuredKernel, label: str) -> bool:
    return any(name == label for _, name in kernel.stack + kernel.spans)


def _row(name: str, phase: str, work: Work | None, kernels: list[MeasuredKernel]) -> CounterRow:
    return CounterRow(
        name=name,
        phase=phase,
        flops=None if work is None else known_flops(work),
        complete=work is not None and not (work.uncounted or work.unknown),
        tensor_flops=_sum(tensor_flops, kernels),
        scalar_flops=_sum(scalar_flops, kernels),
        dram_bytes=_sum(dram_bytes, kernels),
        kernels=len(kernels),
    )


def _sum(measure: Callable[[Mapping[str, float]], int | None], kernels: Iterable[MeasuredKernel]) -> int | None:
    """One measure over all these kernels; None if there is no kernel, or if any lacks its counters."""
    values = [measure(kernel.counters) for kernel in kernels]
    if not values or None in values:
        return None
    return sum(filter(None, values))


def _layers_without_kernels(layers: list[CounterRow]) -> list[str]:
    silent = [row for row in layers if not row.kernels]
    if not silent:
        return []
    first, *others = silent
    more = f" (nor in {plural(len(others), 'more row')})" if others else ""
    return [
        f"ncu saw no kernel in the {first.phase} of {first.name or ROOT}{more}, where we count FLOPs. "
        "That work ran on the CPU, or its kernels are in another row."
    ]


def _missing_counters(kernels: list[MeasuredKernel]) -> list[str]:
    reasons = {
        tensor_flops: "tensor-core counters: the GPU has no tensor cores, or this ncu cannot count them",
        scalar_flops: "instruction counters: they were not collected, or ncu could not read them",
        dram_bytes: "DRAM counters: a GPU that shares the host's memory has none",
    }
    notes = []
    for measure, reason in reasons.items():
        if lacking := [kernel for kernel in kernels if measure(kernel.counters) is None]:
            notes.append(f"{len(lacking)} of {len(kernels)} kernels lack {reason}.")
    return notes
