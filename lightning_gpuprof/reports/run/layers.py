"""The tables of layers and of the user's ranges, with the cost of each pass."""

from collections.abc import Callable
from itertools import takewhile

from lightning_gpuprof.reports.document import Columns, Table, cells_of, known_columns, more_rows
from lightning_gpuprof.reports.run.fused import shared_between_rows
from lightning_gpuprof.reports.run.per_step import PerStep
from lightning_gpuprof.reports.view import View, has_cost, has_modules, label, pass_flops, pass_time, shapes
from lightning_gpuprof.schema.layer_sizes import LAYER_COSTS
from lightning_gpuprof.schema.summary import Cost, LayerRow, RangeRow, Summary
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.units import UNKNOWN, percent, scaled

_LAYER_ROWS, _RANGE_ROWS = 12, 6
_LONG_NAME = 22
_PASS_HEADINGS = {"forward": "fwd", "backward": "bwd", "recompute": "recomp."}
_INPUT_COLUMNS: Columns[LayerRow] = {
    "dtype": lambda row: row.dtype or UNKNOWN,
    "inputs": lambda row: shapes(row) or UNKNOWN,
}


def layers(summary: Summary, view: View) -> Table | None:
    if not has_modules(summary.layers):
        return None
    fitted = view.with_depth(summary.layers, _LAYER_ROWS)
    ranked = sorted(filter(has_cost, fitted.rows(summary.layers)), key=_cost, reverse=True)
    shown = view.first(ranked, default=_LAYER_ROWS if view.depth is None else len(ranked))
    names: Columns[LayerRow]
    if view.by_type:
        title, prefix = "Layers by type", ""
        names = {"type": lambda row: label(row.name)}
    else:
        title, prefix = f"Costliest layers at depth {fitted.depth}", _shared_prefix(shown)
        names = {"layer": lambda row: label(row.name).removeprefix(prefix), "type": lambda row: row.type or ""}
    if prefix:
        title += f" in {prefix.removesuffix('.')}"
    columns = names | _layer_columns(summary, fitted)
    if not view.by_type:
        columns |= known_columns(_INPUT_COLUMNS, shown)
    return Table(
        f"{title}, per {'predicted step' if measures_of(summary.timer).predicts else 'step'}",
        list(columns),
        cells_of(columns, shown),
        text_columns=len(names),
        footer=more_rows(len(ranked) - len(shown), "The report command takes --top 0, --depth N and --by type."),
        optional=[] if view.by_type else _least_telling_first(shown),
        other_names=[row.name.removeprefix(prefix) for row in ranked[len(shown) :]],
    )


def _least_telling_first(rows: list[LayerRow]) -> list[str]:
    """The columns that a narrow terminal may drop."""
    dtypes_differ = len({row.dtype for row in rows if row.dtype}) > 1
    return ["inputs", "type", "dtype"] if dtypes_differ else ["inputs", "dtype", "type"]


def _cost(row: LayerRow) -> tuple[float, int]:
    return pass_time(row), pass_flops(row)


def _layer_columns(summary: Summary, view: View) -> Columns[LayerRow]:
    columns: Columns[LayerRow] = {**_pass_columns(summary)}
    per_step, lower_bounds = PerStep(summary), shared_between_rows(summary, view).lower_bounds

    def time_of(phase: str) -> Callable[[LayerRow], str]:
        return lambda row: per_step.time(getattr(row, phase)) + ("+" if (row.name, phase) in lower_bounds else "")

    for phase, short in _PASS_HEADINGS.items():
        if f"{short}\ntime" in columns:
            columns[f"{short}\ntime"] = time_of(phase)
    if whole := sum(map(pass_time, summary.layers)):
        columns["share\nof time"] = lambda row: percent(pass_time(row) / whole)
    if summary.memory.saved_bytes:
        columns["saved\nbytes"] = lambda row: scaled(row.saved_bytes)
    return columns


def _shared_prefix(rows: list[LayerRow]) -> str:
    """What long names all start with, to be said once. Each keeps its last two parts."""
    names = [row.name for row in rows if row.type is not None]
    if max(map(len, names), default=0) <= _LONG_NAME:
        return ""
    levels = zip(*(name.split(".")[:-2] for name in names), strict=False)
    return "".join(f"{parts[0]}." for parts in takewhile(lambda parts: len(set(parts)) == 1, levels))


def ranges(summary: Summary, view: View) -> Table:
    def time_s(row: RangeRow) -> float:
        return sum(getattr(row, cost).time_s or 0 for cost in LAYER_COSTS)

    per_step = PerStep(summary)
    shown = view.first(sorted(summary.ranges, key=time_s, reverse=True), default=_RANGE_ROWS)
    columns: Columns[RangeRow] = {
        "range": lambda row: row.name,
        "calls": lambda row: per_step.count(row.calls),
        **_pass_columns(summary),
    }
    if any(row.other.time_s for row in shown):
        columns["other\ntime"] = lambda row: per_step.time(row.other)
    footer = more_rows(len(summary.ranges) - len(shown))
    return Table("Ranges, per step", list(columns), cells_of(columns, shown), footer=footer)


def _pass_columns(summary: Summary) -> Columns[LayerRow | RangeRow]:
    """For each pass that ran, what is known of it."""

    def of_pass(phase: str, cell: Callable[[Cost], str]) -> Callable[[LayerRow | RangeRow], str]:
        return lambda row: cell(getattr(row, phase))

    return {
        f"{short}\n{heading}": of_pass(phase, cell)
        for phase, short in _PASS_HEADINGS.items()
        for heading, cell in _figures_of_pass(summary, phase).items()
    }


def _figures_of_pass(summary: Summary, phase: str) -> Columns[Cost]:
    per_step, cost = PerStep(summary), summary.phases[phase]
    if phase != "forward" and not (cost.time_s or cost.flops):
        return {}
    if cost.time_s is None:
        return {"FLOPs": per_step.flops}
    if phase == "recompute" or not any(getattr(row, phase).flops for row in summary.layers):
        return {"time": per_step.time}
    if cost.bound is not None:
        return {"time": per_step.time, "FLOPs": per_step.flops, "bound": lambda cost: cost.bound or UNKNOWN}
    return {"time": per_step.time, "FLOPs": per_step.flops, "FLOP/s": per_step.rate}
