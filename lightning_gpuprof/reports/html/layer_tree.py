"""The data behind a page's table of layers, which ``templates/page.js`` sorts, searches and folds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from lightning_gpuprof.analysis.side_by_side.ratios import ComparedLayer, LayerInRun, SideBySide
from lightning_gpuprof.analysis.totals import rollup
from lightning_gpuprof.reports.view import View, fitting_depth, pass_flops, pass_time
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import LayerRow, Summary

_OPEN_ROWS = 8
_Row = tuple[str | None, list[str]]  # type and cells


class _Column(NamedTuple):
    tab: str
    group: str
    label: str
    unit: str  # "s", "B", "%" or "" for a count
    bar: str = ""  # the CSS class of a bar under the value
    differences: bool = False


def run_tree(summary: Summary, view: View) -> dict[str, Any]:
    steps = len(summary.steps)
    timed = any(map(pass_time, summary.layers))
    weigh = pass_time if timed else pass_flops
    whole = sum(map(weigh, summary.layers))

    def of_pass(phase: str, field: str) -> Callable[[LayerRow], str]:
        def read(row: LayerRow) -> str:
            cost = getattr(row, phase)
            value: float | None = getattr(cost, field)
            if field == "flops_per_s":
                value = value or None
            elif value:
                value /= steps
            return _number(value) + "+" * bool(value and field.startswith("flops") and not cost.complete)

        return read

    def size(field: str) -> Callable[[LayerRow], str]:
        return lambda row: _number(getattr(row, field))

    readers: dict[_Column, Callable[[LayerRow], str]] = {}
    readers[_Column("Compute", "Share", "of time" if timed else "of FLOPs", "%", "share")] = lambda row: _number(
        weigh(row) / whole if whole else None
    )
    for phase in PASSES:
        group = phase.capitalize()
        readers[_Column("Compute", group, "time", "s", phase)] = of_pass(phase, "time_s")
        readers[_Column("Compute", group, "FLOPs", "", "" if timed else phase)] = of_pass(phase, "flops")
        if phase != "recompute":
            readers[_Column("Compute", group, "FLOP/s", "")] = of_pass(phase, "flops_per_s")
    readers[_Column("Memory", "Activations", "saved for backward", "B", "saved")] = size("saved_bytes")
    readers[_Column("Memory", "Parameters", "trainable", "")] = size("trainable_params")
    for label, kind in (("weights", "param"), ("gradients", "grad"), ("optimizer state", "optimizer")):
        readers[_Column("Memory", "Parameters", label, "B", kind)] = size(f"{kind}_bytes")
    for phase in ("forward", "backward"):
        readers[_Column("Memory", "Net allocation", phase, "B")] = of_pass(phase, "net_bytes")
    readers = {column: read for column, read in readers.items() if _any(map(read, summary.layers))}

    def rows(layers: list[LayerRow]) -> dict[str, _Row]:
        return {row.name: (row.type, [read(row) for read in readers.values()]) for row in layers}

    tables = (rows(roll_up(summary.layers)) for roll_up in _ROLL_UPS)
    return _tree(list(readers), *tables, view=view, layers=summary.layers)


_MEASURES = (
    ("All FLOPs", tuple(f"{phase}_flops" for phase in PASSES), "", "share"),
    *((f"{phase.capitalize()} FLOPs", (f"{phase}_flops",), "", phase) for phase in PASSES),
    *((f"{phase.capitalize()} time", (f"{phase}_time_s",), "s", phase) for phase in ("forward", "backward")),
    ("Saved bytes", ("saved_bytes",), "B", "saved"),
    ("Trainable", ("trainable_params",), "", "param"),
)
_ROLL_UPS: tuple[Callable[[list[LayerRow]], list[LayerRow]], ...] = (list, rollup.subtrees, rollup.by_type)


def comparison_tree(runs: SideBySide, view: View) -> dict[str, Any]:
    own, *others = (runs.layers(roll_up) for roll_up in _ROLL_UPS)
    measures = [it for it in _MEASURES if any(run.per_step[key] for row in own for run in row.runs for key in it[1])]
    columns = [
        _Column(tab, "", run.name, unit, bar, differences=index > 0)
        for tab, _, unit, bar in measures
        for index, run in enumerate(runs.runs)
    ]

    def cell(run: LayerInRun, keys: tuple[str, ...]) -> str:
        parts = ([figures[key] for key in keys] for figures in (run.per_step, run.difference))
        value, change = (None if None in part else sum(filter(None, part)) for part in parts)
        return _number(value, 3) + (f":{_number(change, 3)}" if change else "")  # as many digits as the page shows

    def values(layer: ComparedLayer) -> list[str]:
        return [cell(run, keys) for _, keys, *_ in measures for run in layer.runs]

    tables = ({layer.name: (layer.type, values(layer)) for layer in layers} for layers in (own, *others))
    return _tree(columns, *tables, view=view, layers=max(runs.aligned, key=len))


def _tree(
    columns: Sequence[_Column],
    own: Mapping[str, _Row],
    subtrees: Mapping[str, _Row],
    types: Mapping[str, _Row],
    *,
    view: View,
    layers: list[LayerRow],
) -> dict[str, Any]:
    """A row is [parent's index or -1, last part of its name, type, cells]. With no name, it is its parent's own cost.

    The cells are one string, to keep the page small. Each is ``-`` for unknown, or ``VALUE[+][:DIFFERENCE]``.
    """
    rows: list[list[object]] = []
    places: dict[str, int] = {}
    parents = {name.rpartition(".")[0] for name, (kind, _) in subtrees.items() if kind is not None}
    for name, (kind, values) in subtrees.items():
        if name:
            parent, _, segment = name.rpartition(".") if kind is not None else ("", "", name)
            places[name] = len(rows)
            rows.append([places.get(parent, -1), segment, kind, " ".join(values)])
    for name, (kind, values) in own.items():
        if (name in parents or not name) and _any(values):
            rows.append([places.get(name, -1), None if name else "(root)", kind, " ".join(values)])
    return {
        "columns": [column._asdict() for column in columns],
        "layers": rows,
        "types": [[-1, name, None, " ".join(values)] for name, (_, values) in types.items() if _any(values)],
        "depth": fitting_depth(layers, _OPEN_ROWS) if view.depth is None else view.depth,
        "view": "types" if view.by_type else "tree",
    }


def _number(value: float | None, digits: int = 6) -> str:
    if not value:
        return "-" if value is None else "0"
    mantissa, _, exponent = f"{value:.{digits - 1}e}".partition("e")
    return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"


def _any(cells: Iterable[str]) -> bool:
    return any(cell not in ("-", "0") for cell in cells)
