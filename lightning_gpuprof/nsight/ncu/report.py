"""Rendering hardware counters. There is no time and no rate here: ncu distorts both."""

from lightning_gpuprof.formats.nvtx_names import ROOT
from lightning_gpuprof.nsight.ncu.result import Counters, Row
from lightning_gpuprof.reports import to_json
from lightning_gpuprof.reports.text.document import Document, Table, Text, to_markdown, to_terminal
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
    if form == "json":
        return to_json(counters)
    return (to_markdown if form == "markdown" else to_terminal)(_document(counters, _ROWS if top is None else top))


def _document(counters: Counters, top: int) -> Document:
    steps = len(counters.steps) or 1
    facts = [f"{counters.device}, rank {counters.rank}, steps {format_numbers(counters.steps)}. Figures are per step."]
    layers = sorted(counters.layers, key=lambda row: (-(_hardware(row) or row.flops or 0), -(row.dram_bytes or 0)))
    shown = layers[: top or None]
    hidden = f"{len(layers) - len(shown)} more rows; --top 0 shows all." if len(shown) < len(layers) else ""
    document: Document = [
        Text(facts if counters.steps else [], f"{counters.name}: hardware counters from Nsight Compute"),
        Table("Phases", ["Phase", *_HEADER], [[row.phase, *_cells(row, steps)] for row in counters.phases]),
    ]
    for title, rows, footer in (("Layer", shown, hidden), ("Range", counters.ranges, "")):
        if rows:
            cells = [[row.name or ROOT, row.phase, *_cells(row, steps)] for row in rows]
            document.append(Table(f"{title}s", [title, "Phase", *_HEADER], cells, 2, footer))
    bounded = any(row.flops and not row.complete for row in counters.phases + counters.ranges)
    bound = ["> marks a count that lacks some work with no formula."] if bounded else []
    return [*document, Text(counters.notes + bound + _READING, "Notes", bullets=True)]


def _hardware(row: Row) -> int | None:
    return None if row.tensor_flops is None or row.scalar_flops is None else row.tensor_flops + row.scalar_flops


def _cells(row: Row, steps: int) -> list[str]:
    def each(value: int | None, unit: str = "") -> str:
        return scaled(None if value is None else value / steps, unit)

    hardware = _hardware(row)
    return [
        (">" if row.flops and not row.complete else "") + each(row.flops),
        each(row.tensor_flops),
        each(row.scalar_flops),
        f"{hardware / row.flops:.2f}" if hardware is not None and row.flops and row.complete else UNKNOWN,
        each(row.dram_bytes, "B"),
        each(row.kernels),
    ]
