"""The tables below the level of layers: operators, kernels, fused kernels, collectives, and work with no formula."""

import re

from lightning_gpuprof.analysis.totals.rollup import own_rows
from lightning_gpuprof.reports.cell import PerStep
from lightning_gpuprof.reports.document import Columns, Table, cells_of, known_columns
from lightning_gpuprof.reports.view import View, layer_name
from lightning_gpuprof.schema.compiled import common_ancestor
from lightning_gpuprof.schema.summary import Collective, Cost, Fused, NamedCost, Summary
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.units import scaled

_BUS = "bus\nbandwidth"
_BUS_MEANING = "Bus bandwidth: as nccl-tests defines it. Waits for slower ranks, and small messages, lower it."
_PREDICTED_BUS_MEANING = "Bus bandwidth: as nccl-tests defines it. Small messages lower it."

_ROWS = 6
_BOILERPLATE = re.compile(r"^void |at::native::|\(anonymous namespace\)::")


def operator_table(summary: Summary, view: View) -> Table | None:
    """The table of the costliest operators, with the columns that this run has figures for."""
    per_step = PerStep(summary)
    columns: Columns[Cost] = {"time": per_step.time, "FLOPs": per_step.flops, "FLOP/s": per_step.rate}
    if summary.phases["forward"].time_s is None:
        columns = {"FLOPs": per_step.flops}
    elif not any(row.cost.flops for row in summary.operators):
        columns = {"time": per_step.time}
    return _costliest("operator", summary.operators, columns, summary, view)


def kernel_table(summary: Summary, view: View) -> Table | None:
    """The table of the costliest kernels."""
    per_step = PerStep(summary)
    columns: Columns[Cost] = {"time": per_step.time, "launches": lambda cost: per_step.count(cost.kernels)}
    return _costliest("kernel", summary.kernels, columns, summary, view)


def shows_operators(summary: Summary, view: View) -> bool:
    """Whether the report has the tables of operators and kernels.

    A trace's report has them. In that of a live run the layers say more, so they come only with ``--top``.
    """
    return summary.trainable_params is None or view.top is not None


def _costliest(what: str, rows: list[NamedCost], columns: Columns[Cost], summary: Summary, view: View) -> Table | None:
    if not shows_operators(summary, view):
        return None
    ranked = own_rows(summary, rows)
    shown = view.first(ranked, default=_ROWS)
    return Table(
        f"Costliest {what}s, per step",
        [what, "phase", *columns],
        [[plain_name(row.name), row.phase, *(cell(row.cost) for cell in columns.values())] for row in shown],
        text_columns=2,
        hidden=len(ranked) - len(shown),
        keep_start=True,
    )


def plain_name(name: str) -> str:
    """A C++ kernel's name without the words that nearly all of them have."""
    return _BOILERPLATE.sub("", name)


def uncounted_table(summary: Summary, view: View) -> Table:
    """The table of the operators that have no FLOP formula."""
    shown = view.first(summary.uncounted, default=_ROWS)
    return Table(
        "Uncounted: work with no FLOP formula, per step",
        ["operator", "time"],
        [[row.op, PerStep(summary).seconds(row.time_s)] for row in shown],
        hidden=len(summary.uncounted) - len(shown),
    )


def fused_table(summary: Summary, view: View) -> Table:
    """The table of compiled kernels that serve several layers, with the layer in which each is timed."""
    per_step, shown = PerStep(summary), view.first(summary.fused, default=_ROWS)
    columns: Columns[Fused] = {
        "timed in": lambda entry: layer_name(common_ancestor(entry.layers)),
        "for": _served,
        "phase": lambda entry: entry.phase,
        "time": lambda entry: per_step.seconds(entry.time_s),
    }
    return Table(
        "Fused: compiled kernels that serve several layers, per step",
        list(columns),
        cells_of(columns, shown),
        text_columns=3,
        hidden=len(summary.fused) - len(shown),
    )


def _served(entry: Fused) -> str:
    """The layers, named from their common ancestor."""
    ancestor = common_ancestor(entry.layers)
    return ", ".join("itself" if name == ancestor else name.removeprefix(f"{ancestor}.") for name in entry.layers)


def collective_table(summary: Summary, view: View) -> Table:
    """The table of collectives by kind."""
    per_step = PerStep(summary)
    columns: Columns[Collective] = {
        "collective": lambda row: row.name,
        "calls": lambda row: per_step.count(row.count),
        "size": lambda row: scaled(per_step.value(row.bytes), "B"),
        "time": lambda row: per_step.seconds(row.time_s),
        _BUS: lambda row: scaled(row.bus_gb_per_s and row.bus_gb_per_s * 1e9, "B/s"),
    }
    columns = known_columns(columns, summary.collectives)
    rows = cells_of(columns, summary.collectives)
    meaning = _BUS_MEANING if measures_of(summary.timer).ran else _PREDICTED_BUS_MEANING
    return Table("Collectives, per step", list(columns), rows, footer=meaning if _BUS in columns else "")
