"""The tables of layers and of the user's ranges, and every figure that a layer can show.

This is where a kernel's time ends up. The view folds the summary's rows to one depth, and a `LayerColumn` reads a cell
from each folded row. The terminal, Markdown, CSV, and the page's table and charts all pick from `layer_columns`.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from operator import attrgetter
from typing import Any, NamedTuple

from lightning_gpuprof.analysis.totals.rollup import FusedRows, pass_flops, pass_time, shared_times
from lightning_gpuprof.reports.cell import BYTES, COUNT, SECONDS, SHARE, Cell, PerStep, cell, peak_share_cell, rate_cell
from lightning_gpuprof.reports.document import Columns, Table, cells_of, known_columns
from lightning_gpuprof.reports.view import OWN, View, enclosing, has_cost, has_modules, shapes
from lightning_gpuprof.schema.compiled import common_ancestor
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import LAYER_COSTS, LAYER_SIZES, Cost, LayerRow, RangeRow, Summary
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.units import UNKNOWN

_LAYER_ROWS, _RANGE_ROWS = 12, 6
_LONG_NAME = 22  # characters, beyond which the names' shared start moves to the title
_SHORT_GROUPS = {"forward": "fwd", "backward": "bwd", "recompute": "recomp."}
_INPUT_COLUMNS: Columns[LayerRow] = {
    "dtype": lambda row: row.dtype or UNKNOWN,
    "inputs": lambda row: shapes(row) or UNKNOWN,
}
OWN_MEANING = f"{OWN}: a module's cost without that of its children."
FUSED_MEANING = "A time with + leaves out fused kernels, which are timed in a row above the layers that they serve."


class LayerColumn(NamedTuple):
    """One figure that a table of layers can show.

    To add one, yield it from a function that `layer_columns` calls, and name its key where it is to appear: in
    `_figure_columns` for the terminal, in ``html/layer_table.py`` for the page, and in ``spreadsheet.py`` for CSV.
    """

    key: str  # its heading in CSV
    group: str  # a pass, or the words that stand above several columns
    label: str
    unit: str
    read: Callable[[Any], Cell]  # gives the cell of a layer's row; a pass's columns can read a range's row too


def layer_table(summary: Summary, view: View) -> Table | None:
    """The table of the costliest layers. None for a trace that names no modules."""
    if not has_modules(summary.layers):
        return None
    fitted = at_table_depth(summary, view)
    rows, fused = fitted.rows(summary.layers), fused_rows(summary, fitted)
    labels = fitted.labels(rows)
    ranked = sorted(filter(has_cost, rows), key=_time_then_flops, reverse=True)
    shown = view.first(ranked, default=_LAYER_ROWS if view.depth is None else len(ranked))
    names: Columns[LayerRow]
    if view.by_type:
        title, prefix = "Layers by type", ""
        names = {"type": lambda row: labels[row.name]}
    else:
        title, prefix = f"Costliest layers at depth {fitted.depth}", _shared_prefix(shown)
        names = {"layer": lambda row: labels[row.name].removeprefix(prefix), "type": lambda row: row.type or ""}
    if prefix:
        title += f" in {prefix.removesuffix('.')}"
    columns = names | _figure_columns(summary, layer_columns(summary, fused))
    if not view.by_type:
        columns |= known_columns(_INPUT_COLUMNS, shown)
    marks = {
        OWN_MEANING: any(labels[row.name].endswith(OWN) for row in shown),
        FUSED_MEANING: any((row.name, phase) in fused for row in shown for phase in PASSES),
    }
    return Table(
        f"{title}, per {'predicted step' if measures_of(summary.timer).predicts else 'step'}",
        list(columns),
        cells_of(columns, shown),
        text_columns=len(names),
        footer=" ".join(meaning for meaning, is_used in marks.items() if is_used),
        hidden=len(ranked) - len(shown),
        hint="The report command takes --top 0, --depth N and --by type.",
        optional=[] if view.by_type else _least_telling_first(shown),
        other_names=[labels[row.name].removeprefix(prefix) for row in ranked[len(shown) :]],
    )


def range_table(summary: Summary, view: View) -> Table:
    """The table of the ranges that the user's code opened, the longest first."""

    def time_s(row: RangeRow) -> float:
        return sum(getattr(row, cost).time_s or 0 for cost in LAYER_COSTS)

    per_step, figures = PerStep(summary), layer_columns(summary, fused=set())
    shown = view.first(sorted(summary.ranges, key=time_s, reverse=True), default=_RANGE_ROWS)
    columns: Columns[RangeRow] = {
        "range": lambda row: row.name,
        "calls": lambda row: per_step.count(row.calls),
        **as_text(figures[key] for key in _keys_of_passes(summary)),
    }
    if any(row.other.time_s for row in shown):
        columns["other\ntime"] = lambda row: per_step.time(row.other)
    hidden = len(summary.ranges) - len(shown)
    return Table("Ranges, per step", list(columns), cells_of(columns, shown), hidden=hidden)


def layer_columns(summary: Summary, fused: FusedRows) -> dict[str, LayerColumn]:
    """Every column that this run's layers have, by its key. The times in `fused` are marked as lower bounds."""
    of_passes = [column for phase in PASSES for column in _pass_columns(summary, phase, fused)]
    return {column.key: column for column in (_share_column(summary, fused), *of_passes, *_memory_columns(summary))}


def _pass_columns(summary: Summary, phase: str, fused: FusedRows) -> Iterator[LayerColumn]:
    """The columns of one pass. A row's cost is a total over the recorded steps, and its cell is that of one step."""
    per_step = PerStep(summary)
    cost_of: Callable[[LayerRow | RangeRow], Cost] = attrgetter(phase)

    def time(row: LayerRow | RangeRow) -> Cell:
        return cell(per_step.value(cost_of(row).time_s), SECONDS, is_lower_bound=(row.name, phase) in fused)

    def bound(row: LayerRow | RangeRow) -> Cell:
        name = cost_of(row).bound
        return Cell(name, name or UNKNOWN)

    def column(figure: str, label: str, unit: str, read: Callable[[LayerRow | RangeRow], Cell]) -> LayerColumn:
        return LayerColumn(f"{phase}_{figure}", phase, label, unit, read)

    yield column("time_s", "time", SECONDS, time)
    yield column("flops", "FLOPs", COUNT, lambda row: per_step.flops_cell(cost_of(row)))
    yield column("flops_per_s", "FLOP/s", COUNT, lambda row: rate_cell(cost_of(row)))
    yield column("bound", "bound", COUNT, bound)
    yield column("peak_share", "of peak", SHARE, lambda row: peak_share_cell(cost_of(row)))
    yield column("kernels", "kernels", COUNT, lambda row: cell(per_step.value(cost_of(row).kernels)))
    yield column(
        "executed_flops", "executed FLOPs", COUNT, lambda row: cell(per_step.value(cost_of(row).executed_flops))
    )


def _share_column(summary: Summary, fused: FusedRows) -> LayerColumn:
    """A row's share of the passes' time, or of their FLOPs where nothing was timed."""
    is_timed = any(map(pass_time, summary.layers))
    weigh = pass_time if is_timed else pass_flops
    whole = sum(map(weigh, summary.layers))

    def read(row: LayerRow) -> Cell:
        is_fused = bool(fused) and any((row.name, phase) in fused for phase in PASSES)
        return cell(weigh(row) / whole if whole else None, SHARE, is_lower_bound=is_timed and is_fused)

    return LayerColumn("share", "share", "of time" if is_timed else "of FLOPs", SHARE, read)


def _memory_columns(summary: Summary) -> Iterator[LayerColumn]:
    per_step = PerStep(summary)

    def size(key: str, unit: str) -> Callable[[LayerRow], Cell]:
        is_partial = key in summary.partial_sizes
        return lambda row: cell(getattr(row, key), unit, is_lower_bound=is_partial and bool(getattr(row, key)))

    def net_bytes(phase: str) -> Callable[[LayerRow], Cell]:
        return lambda row: cell(per_step.value(getattr(row, phase).net_bytes), BYTES)

    for key, label, unit, _, of_module in LAYER_SIZES:
        yield LayerColumn(
            key, "parameters and state" if of_module else "activations", label.lower(), unit, size(key, unit)
        )
    for phase in ("forward", "backward"):
        yield LayerColumn(f"{phase}_net_bytes", "net allocation", phase, BYTES, net_bytes(phase))


def fused_rows(summary: Summary, view: View) -> FusedRows:
    """The rows of this view whose time is a lower bound, as a fused kernel does some of their work."""
    return shared_times(summary, view.row_of(summary.layers)).lower_bounds


def fused_subtrees(summary: Summary) -> FusedRows:
    """As `fused_rows`, for rows that each include all that is below them."""
    return {
        (name, entry.phase)
        for entry in summary.fused
        if entry.time_s
        for layer in entry.layers
        for name in (layer, *enclosing(layer))
        if len(name) > len(common_ancestor(entry.layers))
    }


def at_table_depth(summary: Summary, view: View) -> View:
    """The view with the one depth that a run's tables and charts share."""
    return view.with_depth(summary.layers, _LAYER_ROWS)


def as_text(columns: Iterable[LayerColumn]) -> Columns[Any]:
    """The columns for a table of text, under headings of two short lines."""
    return {f"{_SHORT_GROUPS.get(column.group, column.group)}\n{column.label}": _text_of(column) for column in columns}


def _text_of(column: LayerColumn) -> Callable[[Any], str]:
    return lambda row: column.read(row).text


def _figure_columns(summary: Summary, columns: dict[str, LayerColumn]) -> Columns[LayerRow]:
    """The columns of figures that are worth their room in this run's table."""
    keys = _keys_of_passes(summary)
    if any(map(pass_time, summary.layers)):
        keys.append("share")
    figures = as_text(columns[key] for key in keys)
    if summary.memory.saved_bytes:
        figures["saved"] = _text_of(columns["saved_bytes"])
    return figures


def _keys_of_passes(summary: Summary) -> list[str]:
    return [f"{phase}_{figure}" for phase in PASSES for figure in _figures_of_pass(summary, phase)]


def _figures_of_pass(summary: Summary, phase: str) -> list[str]:
    """The figures that a table shows of a pass: none if it did not run, and else those that are known."""
    cost = summary.phases[phase]
    if phase != "forward" and not (cost.time_s or cost.flops):
        return []
    if cost.time_s is None:
        return ["flops"]
    if phase == "recompute" or not any(getattr(row, phase).flops for row in summary.layers):
        return ["time_s"]
    return ["time_s", "flops", "flops_per_s" if cost.bound is None else "bound"]


def _least_telling_first(rows: list[LayerRow]) -> list[str]:
    """The columns that a narrow terminal may drop, in that order."""
    dtypes_differ = len({row.dtype for row in rows if row.dtype}) > 1
    return ["inputs", "type", "dtype"] if dtypes_differ else ["inputs", "dtype", "type"]


def _time_then_flops(row: LayerRow) -> tuple[float, int]:
    return pass_time(row), pass_flops(row)


def _shared_prefix(rows: list[LayerRow]) -> str:
    """The start that all these long names share, for the title to say once. Each name keeps its last two parts."""
    names = [row.name for row in rows if row.type is not None]
    if max(map(len, names), default=0) <= _LONG_NAME:
        return ""
    levels = zip(*(name.split(".")[:-2] for name in names), strict=False)
    return "".join(f"{parts[0]}." for parts in takewhile(lambda parts: len(set(parts)) == 1, levels))
