"""The data behind a page's table of layers, which ``templates/layer_table.js`` sorts, searches and folds.

A row is ``[parent's index or -1, last part of its name, type, cells]``, and then its dtype and input shapes if they are
known. With no name, it is its parent's own cost.
The cells are one string, to keep the page small. Each is ``-`` for unknown, or ``VALUE[+][:DIFFERENCE]``.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from lightning_gpuprof.analysis.side_by_side.operators import Figures, InRun
from lightning_gpuprof.analysis.side_by_side.ratios import SideBySide
from lightning_gpuprof.analysis.totals import rollup
from lightning_gpuprof.reports.view import View, dtype_and_shapes, label, pass_flops, pass_time
from lightning_gpuprof.schema.layer_sizes import LAYER_SIZES, LayerSize
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import LayerRow, Summary

_OPEN_ROWS = 8
_NO_PARENT = -1


class _Column(NamedTuple):
    tab: str
    group: str
    label: str
    unit: str = ""  # "s", "B", "%", or "" for a count
    bar: str = ""  # the CSS class of a bar under the value
    differences: bool = False


class _Row(NamedTuple):
    name: str
    type: str | None
    cells: list[str]
    inputs: str = ""


class _Measure(NamedTuple):
    """A tab of a comparison: the sum of some figures, with a column for each run."""

    tab: str
    keys: tuple[str, ...]
    unit: str
    bar: str


_Reader = Callable[[LayerRow], str]
_RollUp = Callable[[list[LayerRow]], list[LayerRow]]


def run_tree(summary: Summary, view: View) -> dict[str, Any]:
    every_column = (*_compute_columns(summary), *_memory_columns(summary))
    readers = {column: read for column, read in every_column if _has_value(map(read, summary.layers))}

    def written(row: LayerRow) -> _Row:
        return _Row(row.name, row.type, [read(row) for read in readers.values()], dtype_and_shapes(row))

    own_rows = {id(row): written(row) for row in summary.layers}  # a roll-up leaves most of them as they are

    def rows(roll_up: _RollUp) -> list[_Row]:
        return [own_rows.get(id(row)) or written(row) for row in roll_up(summary.layers)]

    return _tree(list(readers), rows, view.with_depth(summary.layers, _OPEN_ROWS))


def _compute_columns(summary: Summary) -> Iterator[tuple[_Column, _Reader]]:
    steps = len(summary.steps)
    timed = any(map(pass_time, summary.layers))
    weigh = pass_time if timed else pass_flops
    if whole := sum(map(weigh, summary.layers)):
        share = _Column("Compute", "Share", "of time" if timed else "of FLOPs", unit="%", bar="share")
        yield share, lambda row: _number(weigh(row) / whole)
    for phase in PASSES:
        group = phase.capitalize()
        yield _Column("Compute", group, "time", unit="s", bar=phase), _per_step(phase, "time_s", steps)
        yield _Column("Compute", group, "FLOPs", bar="" if timed else phase), _per_step(phase, "flops", steps)
        if phase != "recompute":
            yield _Column("Compute", group, "FLOP/s"), _rate(phase)


def _memory_columns(summary: Summary) -> Iterator[tuple[_Column, _Reader]]:
    for size in LAYER_SIZES:
        group = "Parameters and state" if size.of_module else "Activations"
        bar = size.key.removesuffix("_bytes") if size.unit == "B" else ""
        yield _Column("Memory", group, size.label.lower(), unit=size.unit, bar=bar), _size(size)
    for phase in ("forward", "backward"):
        yield _Column("Memory", "Net allocation", phase, unit="B"), _per_step(phase, "net_bytes", len(summary.steps))


def _per_step(phase: str, field: str, steps: int) -> _Reader:
    def read(row: LayerRow) -> str:
        cost = getattr(row, phase)
        value = rollup.per_step(getattr(cost, field), steps)
        return _number(value, lower_bound=field == "flops" and not cost.complete)

    return read


def _rate(phase: str) -> _Reader:
    def read(row: LayerRow) -> str:
        cost = getattr(row, phase)
        return _number(cost.flops_per_s or None, lower_bound=not cost.complete)

    return read


def _size(size: LayerSize) -> _Reader:
    return lambda row: _number(getattr(row, size.key))


_MEASURES = (
    _Measure("All FLOPs", tuple(f"{phase}_flops" for phase in PASSES), "", "share"),
    *(_Measure(f"{phase.capitalize()} FLOPs", (f"{phase}_flops",), "", phase) for phase in PASSES),
    *(_Measure(f"{phase.capitalize()} time", (f"{phase}_time_s",), "s", phase) for phase in ("forward", "backward")),
    _Measure("Saved bytes", ("saved_bytes",), "B", "saved"),
    _Measure("Trainable", ("trainable_params",), "", "param"),
)


def comparison_tree(comparison: SideBySide, view: View) -> dict[str, Any]:
    figures = [run.per_step for layer in comparison.layers() for run in layer.runs]
    measures = [measure for measure in _MEASURES if any(row[key] for row in figures for key in measure.keys)]
    columns = [
        _Column(measure.tab, "", run.name, unit=measure.unit, bar=measure.bar, differences=index > 0)
        for measure in measures
        for index, run in enumerate(comparison.runs)
    ]

    def rows(roll_up: _RollUp) -> list[_Row]:
        return [
            _Row(layer.name, layer.type, [_compared(run, measure) for measure in measures for run in layer.runs])
            for layer in comparison.layers(roll_up)
        ]

    return _tree(columns, rows, view.with_depth(max(comparison.aligned, key=len), _OPEN_ROWS))


def _compared(run: InRun, measure: _Measure) -> str:
    """With as many digits as the page shows."""

    def total(figures: Figures) -> float | None:
        parts = [figures[key] for key in measure.keys]
        return None if None in parts else sum(filter(None, parts))

    value, difference = _number(total(run.per_step), digits=3), total(run.difference)
    return f"{value}:{_number(difference, digits=3)}" if difference else value


def _tree(columns: Sequence[_Column], rows: Callable[[_RollUp], list[_Row]], view: View) -> dict[str, Any]:
    types = [row for row in rows(rollup.by_type) if _has_value(row.cells)]
    return {
        "columns": [column._asdict() for column in columns],
        "layers": _nested(rows(rollup.subtrees), own=rows(list)),
        "types": [[_NO_PARENT, row.name, None, " ".join(row.cells)] for row in types],
        "depth": view.depth,
        "view": "types" if view.by_type else "tree",
    }


def _nested(subtrees: list[_Row], own: list[_Row]) -> list[list[object]]:
    """Each module with all that is below it, and then the own cost of those that have children."""
    nested: list[list[object]] = []
    index_of: dict[str, int] = {}
    parents = set()
    for row in subtrees:
        if not row.name:
            continue
        is_module = row.type is not None  # the dots in any other row's name are only text
        parent, _, last_part = row.name.rpartition(".") if is_module else ("", "", row.name)
        parents.add(parent)
        index_of[row.name] = len(nested)
        nested.append(_packed(row, index_of.get(parent, _NO_PARENT), last_part))
    for row in own:
        if not _has_value(row.cells):
            continue
        if not row.name:
            nested.append(_packed(row, _NO_PARENT, label(row.name)))
        elif row.name in parents:
            nested.append(_packed(row, index_of[row.name], None))
    return nested


def _packed(row: _Row, parent: int, last_part: str | None) -> list[object]:
    packed: list[object] = [parent, last_part, row.type, " ".join(row.cells)]
    return [*packed, row.inputs] if row.inputs else packed


def _number(value: float | None, *, digits: int = 6, lower_bound: bool = False) -> str:
    """The shortest text that JavaScript reads back as the value."""
    if not value:
        return "-" if value is None else "0"
    mantissa, _, exponent = f"{value:.{digits - 1}e}".partition("e")
    text = f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"
    return f"{text}+" if lower_bound else text


def _has_value(cells: Iterable[str]) -> bool:
    return any(cell not in ("-", "0") for cell in cells)
