"""The sections of a comparison's report: what decides, warnings, the other figures, and what differs most."""

import textwrap
from typing import Literal

from lightning_gpuprof.analysis.comparison.ratios import RunComparison
from lightning_gpuprof.reports.comparison.differences import layer_differences, operator_differences
from lightning_gpuprof.reports.comparison.figures import FigureTable, RunHeading, figure_tables, loss_table
from lightning_gpuprof.reports.comparison.layers import compilation_gains, shortfalls
from lightning_gpuprof.reports.document import Document, Table, Text, without_empty
from lightning_gpuprof.reports.run.headline import model_name
from lightning_gpuprof.reports.run.operators import shows_operators
from lightning_gpuprof.reports.text.cells import printable, shorten, width
from lightning_gpuprof.reports.text.terminal import fits
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.schema.timers import measures_of

_RatioPlace = Literal["brackets", "beside", "below"]
_HEADING_LINES = 4


def comparison_document(comparison: RunComparison, view: View, *, terminal: bool) -> Document:
    """The report of a comparison. For a terminal, its tables of figures are laid out to fit the width."""
    facts = shared_facts(comparison)
    if comparison.others:
        title = f"Comparison of {len(comparison.runs)} runs; the baseline is {comparison.baseline.name}"
        setting = f"All runs: {', '.join(facts)}. " if facts else ""
    else:
        title = f"Only {comparison.baseline.name} ran, so there is nothing to compare it with"
        setting = f"Its run: {', '.join(facts)}. " if facts else ""
    deciding, details = map(_for_the_terminal if terminal else _for_markdown, figure_tables(comparison))
    return without_empty(
        [
            Text([f"{setting}A multiply-add is 2 FLOPs."], title),
            Text([f"{run.name}: {run.reason}" for run in comparison.failed], "Failed", bullets=True),
            deciding,
            loss_table(comparison) if comparison.trials else None,
            Text([warning.message for warning in comparison.warnings], "Warnings", bullets=True),
            details,
            *shortfalls(comparison, view),
            *compilation_gains(comparison, view),
            layer_differences(comparison, view),
            *(operator_differences(comparison, view) if leads_to_operators(comparison, view) else ()),
        ]
    )


def shared_model(comparison: RunComparison) -> str | None:
    """The model's name, if it is the same in all runs."""
    models = set(map(model_name, comparison.summaries))
    return models.pop() if len(models) == 1 else None


def shared_facts(comparison: RunComparison) -> list[str]:
    """What all the runs have in common; the warnings tell the rest."""
    facts = [
        (model_name(run), run.device.name, run.precision, measures_of(run.timer).description)
        for run in comparison.summaries
    ]
    return [values[0] for values in zip(*facts, strict=True) if values[0] and len(set(values)) == 1]


def leads_to_operators(comparison: RunComparison, view: View) -> bool:
    """Whether the operators' differences are worth showing at once, as for traces."""
    return any(shows_operators(summary, view) for summary in comparison.summaries)


def _for_markdown(figures: FigureTable) -> Table:
    return _laid_out(figures, [f"{name} ({mark})" if mark else name for name, mark in figures.headings], "brackets")


def _for_the_terminal(figures: FigureTable) -> Table:
    """The roomiest layout that fits: names break over lines, and then ratios move below their values."""

    def table(name_columns: int, ratio_place: _RatioPlace) -> Table:
        return _laid_out(figures, [_stacked(heading, name_columns) for heading in figures.headings], ratio_place)

    usual = table(13, "beside")
    return next(filter(fits, (table(36, "beside"), usual, table(13, "below"), table(9, "below"))), usual)


def _stacked(heading: RunHeading, columns: int) -> str:
    """A run's heading, broken into lines of so many columns."""
    name = shorten(printable(heading.name), _HEADING_LINES * columns)
    has_wide_characters = width(name) != len(name)
    if len(name) > columns:  # a method's name breaks best there
        name = name.replace("+checkpointing", "+ checkpointing")
    lines = textwrap.wrap(name, columns // 2 if has_wide_characters else columns)
    return "\n".join(lines + textwrap.wrap(f"({heading.mark})" if heading.mark else "", columns + 1))


def _laid_out(figures: FigureTable, headings: list[str], ratio_place: _RatioPlace) -> Table:
    ratio_widths = [max(len(cell.ratio) for cell in column) for column in zip(*figures.rows.values(), strict=True)]
    rows = []
    for figure, cells in figures.rows.items():
        texts = [cell.value for cell in cells]
        for column, (cell, size) in enumerate(zip(cells, ratio_widths, strict=True)):
            if ratio_place == "brackets" and cell.ratio:
                texts[column] += f" ({cell.ratio})"
            elif ratio_place == "beside" and size:
                texts[column] += f" {cell.ratio:>{size}}"
        rows.append([figure.label, *texts])
        if ratio_place == "below" and any(cell.ratio for cell in cells):
            rows.append(["", *(cell.ratio for cell in cells)])
    return Table(figures.title, ["", *headings], rows, footer=figures.footer)
