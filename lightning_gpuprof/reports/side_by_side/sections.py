"""The sections of a comparison's report: warnings, the runs side by side, and what differs most."""

import textwrap
from typing import Literal

from lightning_gpuprof.analysis.side_by_side.ratios import ComparedRun, SideBySide
from lightning_gpuprof.reports.document import Document, Table, Text, without_empty
from lightning_gpuprof.reports.run.operators import shows_operators
from lightning_gpuprof.reports.side_by_side.compilation import compilation_gains
from lightning_gpuprof.reports.side_by_side.differences import layer_differences, operator_differences
from lightning_gpuprof.reports.side_by_side.figures import legend, ratio_of, shown_figures, value_of
from lightning_gpuprof.reports.side_by_side.shortfalls import shortfalls
from lightning_gpuprof.reports.text.cells import printable, shorten, width
from lightning_gpuprof.reports.text.terminal import fits
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.schema.timers import measures_of

_RatioPlace = Literal["brackets", "beside", "below"]
_HEADING_LINES = 4


def comparison_document(comparison: SideBySide, view: View, *, terminal: bool) -> Document:
    runs = comparison.runs
    facts = shared_facts(comparison)
    setting = f"All runs: {', '.join(facts)}. " if facts else ""
    with_operators = any(shows_operators(summary, view) for summary in comparison.summaries)
    return without_empty(
        [
            Text(
                [f"{setting}A multiply-add is 2 FLOPs."],
                f"Comparison of {len(runs)} runs; the baseline is {runs[0].name}",
            ),
            Text([warning.message for warning in comparison.warnings], "Warnings", bullets=True),
            _fitting_figures(runs) if terminal else _figures(runs, [run.name for run in runs], "brackets"),
            *shortfalls(comparison, view),
            *compilation_gains(comparison, view),
            layer_differences(comparison, view),
            *(operator_differences(comparison, view) if with_operators else ()),
        ]
    )


def shared_facts(comparison: SideBySide) -> list[str]:
    """What all the runs have in common; the warnings tell the rest."""
    facts = [(run.device, run.precision, measures_of(run.timer).description) for run in comparison.runs]
    return [values[0] for values in zip(*facts, strict=True) if values[0] and len(set(values)) == 1]


def _figures(runs: list[ComparedRun], headings: list[str], ratio_place: _RatioPlace) -> Table:
    figures = shown_figures(runs)
    ratios = [["", *(ratio_of(run, figure.key) for run in runs[1:])] for figure in figures]
    ratio_widths = [max(map(len, column)) for column in zip(*ratios, strict=True)]
    rows = []
    for figure, row_ratios in zip(figures, ratios, strict=True):
        cells = [value_of(run, figure.key) for run in runs]
        for column, (ratio, size) in enumerate(zip(row_ratios, ratio_widths, strict=True)):
            if ratio_place == "brackets" and ratio:
                cells[column] += f" ({ratio})"
            elif ratio_place == "beside" and size:
                cells[column] += f" {ratio:>{size}}"
        rows.append([figure.label, *cells])
        if ratio_place == "below" and any(row_ratios):
            rows.append(["", *row_ratios])
    return Table("Per step, with ratios to the baseline", ["", *headings], rows, footer=legend(runs))


def _fitting_figures(runs: list[ComparedRun]) -> Table:
    """The roomiest layout that fits the terminal: names break over lines, and then ratios move below their values."""

    def table(name_columns: int, ratio_place: _RatioPlace) -> Table:
        return _figures(runs, [_heading(run.name, name_columns) for run in runs], ratio_place)

    usual = table(13, "beside")
    return next(filter(fits, (table(36, "beside"), usual, table(13, "below"), table(9, "below"))), usual)


def _heading(name: str, columns: int) -> str:
    name = shorten(printable(name), _HEADING_LINES * columns)
    has_wide_characters = width(name) != len(name)
    return "\n".join(textwrap.wrap(name, columns // 2 if has_wide_characters else columns))
