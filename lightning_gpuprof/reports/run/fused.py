"""The table of compiled kernels that serve several layers."""

from lightning_gpuprof.reports.cell import PerStep
from lightning_gpuprof.reports.document import Table
from lightning_gpuprof.reports.view import View, layer_name
from lightning_gpuprof.schema.compiled import common_ancestor
from lightning_gpuprof.schema.summary import Fused, Summary

_FUSED_ROWS = 6


def fused(summary: Summary, view: View) -> Table:
    shown = view.first(summary.fused, default=_FUSED_ROWS)
    return Table(
        "Fused: compiled kernels that serve several layers, per step",
        ["timed in", "for", "phase", "time"],
        [
            [
                layer_name(common_ancestor(entry.layers)),
                _served(entry),
                entry.phase,
                PerStep(summary).seconds(entry.time_s),
            ]
            for entry in shown
        ],
        text_columns=3,
        hidden=len(summary.fused) - len(shown),
    )


def _served(entry: Fused) -> str:
    """The layers, named from their common ancestor."""
    ancestor = common_ancestor(entry.layers)
    return ", ".join("itself" if name == ancestor else name.removeprefix(f"{ancestor}.") for name in entry.layers)
