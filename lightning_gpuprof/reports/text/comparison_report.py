"""The report of a comparison: warnings, the methods side by side, and the layers that differ most. All per step."""

import textwrap
from dataclasses import replace
from typing import Literal

from lightning_gpuprof.analysis.side_by_side.ratios import ComparedLayer, ComparedRun, Figures, SideBySide
from lightning_gpuprof.reports.compared_figures import change, legend, ratio_of, shown_figures, value_of
from lightning_gpuprof.reports.text.cells import TIMERS, more_rows, printable, shorten, width
from lightning_gpuprof.reports.text.document import Document, Table, Text, fits
from lightning_gpuprof.reports.view import View, fitting_depth
from lightning_gpuprof.schema.records import PASSES

_LAYER_ROWS = 12
_NAME_COLUMNS = 13
_DIFFERENCES = {
    "forward_flops": "fwd\nFLOPs",
    "backward_flops": "bwd\nFLOPs",
    "recompute_flops": "recomp.\nFLOPs",
    "forward_time_s": "fwd\ntime",
    "backward_time_s": "bwd\ntime",
    "saved_bytes": "saved for\nbackward",
}


def comparison_document(runs: SideBySide, view: View, terminal: bool) -> Document:
    shared = f"All runs: {', '.join(facts)}. " if (facts := setting(runs)) else ""
    blocks: Document = [
        Text(
            [f"{shared}A multiply-add is 2 FLOPs."],
            f"Comparison of {len(runs.runs)} runs; the baseline is {runs.runs[0].name}",
        ),
        Text([warning.message for warning in runs.warnings], "Warnings", bullets=True),
        _narrow_methods(runs.runs) if terminal else _methods(runs.runs, [run.name for run in runs.runs], "brackets"),
        _layers(runs, view),
    ]
    return [block for block in blocks if (block.rows if isinstance(block, Table) else block.lines)]


def setting(runs: SideBySide) -> list[str]:
    """What all the runs have in common; the warnings tell the rest."""
    devices, precisions, timers = (
        {getattr(it, field) for it in runs.runs} for field in ("device", "precision", "timer")
    )
    common = [values.pop() for values in (devices, precisions) if len(values) == 1]
    if len(timers) == 1:
        timer = timers.pop()
        common.append("estimates, nothing was timed" if timer == "none" else TIMERS.get(timer, timer))
    return list(filter(None, common))


def _methods(runs: list[ComparedRun], names: list[str], layout: Literal["brackets", "beside", "below"]) -> Table:
    """`layout` says where the ratios go."""
    figures = shown_figures(runs)
    ratios = [["", *(ratio_of(run, figure.key) for run in runs[1:])] for figure in figures]
    sizes = [max(map(len, column)) for column in zip(*ratios, strict=True)]
    rows = []
    for figure, line in zip(figures, ratios, strict=True):
        values = [value_of(run, figure.key) for run in runs]
        cells = zip(values, line, sizes, strict=True)
        if layout == "below":
            rows += [[figure.label, *values], *([["", *line]] if any(line) else [])]
        elif layout == "beside":
            rows.append([figure.label, *(f"{it} {ratio:>{size}}" if size else it for it, ratio, size in cells)])
        else:
            rows.append([figure.label, *(f"{it} ({ratio})" if ratio else it for it, ratio, _ in cells)])
    return Table("Per step, with ratios to the baseline", ["", *names], rows, footer=legend(runs))


def _narrow_methods(runs: list[ComparedRun]) -> Table:
    """The roomiest layout that fits: names break over lines, and then ratios move below their values."""

    def names(columns: int) -> list[str]:
        return [_heading(run.name, columns) for run in runs]

    tables = [_methods(runs, names(columns), "beside") for columns in (36, _NAME_COLUMNS)]
    tables += [_methods(runs, names(columns), "below") for columns in (_NAME_COLUMNS, 9)]
    return next(filter(fits, tables), tables[1])


def _heading(name: str, columns: int) -> str:
    name = shorten(printable(name), 4 * columns)
    if width(name) != len(name):
        columns //= 2
    return "\n".join(textwrap.wrap(name, columns))


def _layers(runs: SideBySide, view: View) -> Table:
    asked = view.depth is not None or view.by_type
    if not asked:
        view = replace(view, depth=fitting_depth(max(runs.aligned, key=len), _LAYER_ROWS))
    layers = runs.layers(view.rows)
    count = view.top if view.top is not None else 0 if asked else max(2, _LAYER_ROWS // (len(runs.runs) - 1))
    chosen: list[tuple[str, str, Figures]] = []
    hidden = 0
    for index, run in enumerate(runs.runs[1:], 1):
        ranked = _by_difference(layers, index, runs.runs[0], run)
        shown = ranked[: count or None]
        hidden += len(ranked) - len(shown)
        chosen += [(run.name, layer.name or "(root)", layer.runs[index].difference) for layer in shown]
    keys = [key for key in _DIFFERENCES if any(figures[key] for _, _, figures in chosen)]
    names = ["type" if view.by_type else "layer", *(["run"] if runs.runs[2:] else [])]
    rows = [[*(name, run)[: len(names)], *(change(key, it[key]) for key in keys)] for run, name, it in chosen]
    grouping = "by type" if view.by_type else f"by layer at depth {view.depth}"
    return Table(
        f"Largest differences from the baseline, {grouping}",
        [*names, *(_DIFFERENCES[key] for key in keys)],
        rows,
        text_columns=len(names),
        footer=more_rows(hidden, "The compare command takes --top 0, --depth N and --by type."),
    )


def _by_difference(
    layers: list[ComparedLayer], index: int, baseline: ComparedRun, run: ComparedRun
) -> list[ComparedLayer]:
    """Counts and bytes are exact, so they rank the layers; times, which are noisy, only break ties."""

    def share(layer: ComparedLayer, keys: list[str]) -> float:
        whole = max(sum(it.per_step[key] or 0 for key in keys) for it in (baseline, run))
        return sum(abs(layer.runs[index].difference[key] or 0) for key in keys) / whole if whole else 0

    def weight(layer: ComparedLayer) -> tuple[float, float]:
        exact = share(layer, [f"{phase}_flops" for phase in PASSES]) + share(layer, ["saved_bytes"])
        return exact, share(layer, ["forward_time_s", "backward_time_s"])

    return sorted((layer for layer in layers if any(weight(layer))), key=weight, reverse=True)
