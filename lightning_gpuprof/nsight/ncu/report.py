"""Rendering hardware counters. There is no time and no rate here: ncu distorts both."""

from lightning_gpuprof.formats.nvtx_names import ROOT
from lightning_gpuprof.nsight.ncu.counters import CounterRow, Counters
from lightning_gpuprof.reports import to_json
from lightning_gpuprof.reports.document import Document, Table, Text
from lightning_gpuprof.reports.text.markdown import to_markdown
from lightning_gpuprof.reports.text.terminal import to_terminal
from lightning_gpuprof.selection import format_numbers
from lightning_gpuprof.units import UNKNOWN, scaled

_ROWS = 20
_HEADER = ["Our\nFLOPs", "Tensor\nFLOPs", "Scalar\nFLOPs", "GPU /\nours", "DRAM\nbytes", "Kernels"]
_READING = [
    "Tensor and scalar FLOPs are the GPU's own counts. They include elementwise work and the padding of tiles, which "
    "we do not count; fast convolutions and causal attention do less than we count.",
    "DRAM bytes are reads and writes, with the caches emptied before each kernel. Collectives are not measured.",
    "ncu runs kernels alone and repeatedly, so its times say nothing of throughput. Use 'lightning-gpuprof nsys'.",
]


def render(counters: Counters, form: str, top: int | None = None) -> str:
    """The counters as "json", "markdown" or a table for the terminal, with the `top` layers; 0 shows all."""
    if form == "json":
        return to_json(counters)
    document = _document(counters, _ROWS if top is None else top)
    return to_markdown(document) if form == "markdown" else to_terminal(document)


def _document(counters: Counters, top: int) -> Document:
    steps = len(counters.steps) or 1
    facts = [f"{counters.device}, rank {counters.rank}, steps {format_numbers(counters.steps)}. Figures are per step."]
    document: Document = [
        Text(facts if counters.steps else [], f"{counters.name}: hardware counters from Nsight Compute"),
        Table("Phases", ["Phase", *_HEADER], [[row.phase, *_cells(row, steps)] for row in counters.phases]),
    ]
    if counters.layers:
        ranked = sorted(counters.layers, key=_size, reverse=True)
        shown = ranked[: top or None]
        document.append(_table("Layer", shown, steps, hidden=len(ranked) - len(shown)))
    if counters.ranges:
        document.append(_table("Range", counters.ranges, steps))
    notes = list(counters.notes)
    if any(map(_is_lower_bound, counters.phases + counters.ranges)):
        notes.append("> marks a count that lacks some work with no formula.")
    return [*document, Text(notes + _READING, "Notes", bullets=True)]


def _table(what: str, rows: list[CounterRow], steps: int, hidden: int = 0) -> Table:
    cells = [[row.name or ROOT, row.phase, *_cells(row, steps)] for row in rows]
    return Table(f"{what}s", [what, "Phase", *_HEADER], cells, text_columns=2, hidden=hidden)


def _size(row: CounterRow) -> tuple[int, int]:
    return _hardware(row) or row.flops or 0, row.dram_bytes or 0


def _is_lower_bound(row: CounterRow) -> bool:
    return bool(row.flops) and not row.complete


def _hardware(row: CounterRow) -> int | None:
    return None if row.tensor_flops is None or row.scalar_flops is None else row.tensor_flops + row.scalar_flops


def _cells(row: CounterRow, steps: int) -> list[str]:
    def each(value: int | None, unit: str = "") -> str:
        return scaled(None if value is None else value / steps, unit)

    hardware = _hardware(row)
    return [
        (">" if _is_lower_bound(row) else "") + each(row.flops),
        each(row.tensor_flops),
        each(row.scalar_flops),
        f"{hardware / row.flops:.2f}" if hardware is not None and row.flops and row.complete else UNKNOWN,
        each(row.dram_bytes, "B"),
        each(row.kernels),
    ]
