"""The table of compiled kernels that serve several layers."""

from collections.abc import Callable

from lightning_gpuprof.analysis.totals.fused import SharedTimes, shared_times
from lightning_gpuprof.reports.document import Table, more_rows
from lightning_gpuprof.reports.run.per_step import PerStep
from lightning_gpuprof.reports.view import View, label
from lightning_gpuprof.schema.compiled import common_ancestor
from lightning_gpuprof.schema.summary import Fused, Summary

_ROWS = 6


def fused(summary: Summary, view: View) -> Table:
    shown = view.first(summary.fused, default=_ROWS)
    return Table(
        "Fused: compiled kernels that serve several layers, per step",
        ["timed in", "for", "phase", "time"],
        [
            [label(common_ancestor(entry.layers)), _served(entry), entry.phase, PerStep(summary).seconds(entry.time_s)]
            for entry in shown
        ],
        text_columns=3,
        footer=more_rows(len(summary.fused) - len(shown)),
    )


def _served(entry: Fused) -> str:
    """The layers, named from their common ancestor."""
    ancestor = common_ancestor(entry.layers)
    return ", ".join("itself" if name == ancestor else name.removeprefix(f"{ancestor}.") for name in entry.layers)


def shared_between_rows(summary: Summary, view: View) -> SharedTimes:
    """For the rows of a view that has a depth, or is by type."""
    return shared_times(summary, _row_of(summary, view))


def _row_of(summary: Summary, view: View) -> Callable[[str], str]:
    if view.by_type:
        types = {row.name: row.type for row in summary.layers}
        return lambda name: types.get(name) or name
    return lambda name: ".".join(name.split(".")[: view.depth])
