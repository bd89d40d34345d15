"""The runs' losses in words: the table of a terminal, and the cells that the page's chart shares with it."""

from math import isfinite

from lightning_gpuprof.analysis.comparison.loss_curves import stretches
from lightning_gpuprof.analysis.comparison.ratios import RunComparison
from lightning_gpuprof.reports.document import Table
from lightning_gpuprof.reports.run.whole_run import NOT_FINITE, loss_value
from lightning_gpuprof.units import UNKNOWN

_STRETCHES = 6


def loss_table(comparison: RunComparison) -> Table | None:
    """A row for each run. None where no run has a loss."""
    spans = stretches(comparison.loss_curves, _STRETCHES)
    if not spans:
        return None
    rows = [
        [run.name, *(mean_text(curve.mean(steps)) for steps in spans)]
        for run, curve in zip(comparison.runs, comparison.loss_curves, strict=True)
    ]
    headings = [f"{steps[0]}-{steps[-1]}" if len(steps) > 1 else str(steps[0]) for steps in spans]
    footer = "The mean loss of each stretch of steps."
    if any(UNKNOWN in row[1:] for row in rows):
        footer += f" {UNKNOWN} no loss was seen."
    return Table("Loss", ["steps", *headings], rows, footer=footer)


def mean_text(mean: float | None) -> str:
    if mean is None:
        return UNKNOWN
    return loss_value(mean) if isfinite(mean) else NOT_FINITE
