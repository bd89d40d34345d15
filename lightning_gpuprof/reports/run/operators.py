"""The tables of operators, of kernels, and of work that has no FLOP formula."""

import re

from lightning_gpuprof.analysis.totals.rollup import own_rows
from lightning_gpuprof.reports.cell import PerStep
from lightning_gpuprof.reports.document import Columns, Table
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.schema.summary import Cost, NamedCost, Summary

_ROWS = 6
_BOILERPLATE = re.compile(r"^void |at::native::|\(anonymous namespace\)::")


def operators(summary: Summary, view: View) -> Table | None:
    per_step = PerStep(summary)
    columns: Columns[Cost] = {"time": per_step.time, "FLOPs": per_step.flops, "FLOP/s": per_step.rate}
    if summary.phases["forward"].time_s is None:
        columns = {"FLOPs": per_step.flops}
    elif not any(row.cost.flops for row in summary.operators):
        columns = {"time": per_step.time}
    return _costliest("operator", summary.operators, columns, summary, view)


def kernels(summary: Summary, view: View) -> Table | None:
    per_step = PerStep(summary)
    columns: Columns[Cost] = {"time": per_step.time, "launches": lambda cost: per_step.count(cost.kernels)}
    return _costliest("kernel", summary.kernels, columns, summary, view)


def shows_operators(summary: Summary, view: View) -> bool:
    """A trace's report has these tables. In that of a live run the layers say more, so they come only with --top."""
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


def uncounted(summary: Summary, view: View) -> Table:
    shown = view.first(summary.uncounted, default=_ROWS)
    return Table(
        "Uncounted: work with no FLOP formula, per step",
        ["operator", "time"],
        [[row.op, PerStep(summary).seconds(row.time_s)] for row in shown],
        hidden=len(summary.uncounted) - len(shown),
    )
