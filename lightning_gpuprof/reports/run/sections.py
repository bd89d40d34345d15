"""The sections of a run's report, in order: the answer first, then phases, layers and what else there is to know.

A section is a function of the summary and the view. It returns a `Text` or a `Table` of figures per step, and is left
out if that is empty or None. To add one, write it and list it here. The tables in `DETAIL_TABLES` appear on the HTML
page too; a chart needs a template of its own, which ``html/templates/run.html`` includes.
"""

from collections.abc import Callable

from lightning_gpuprof.reports.document import Document, Table, Text, without_empty
from lightning_gpuprof.reports.run import findings, headline, layers, memory, operators, phases, prediction, step_parts
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.schema.summary import Summary

DETAIL_TABLES: tuple[Callable[[Summary, View], Table | None], ...] = (
    prediction.bound_table,
    operators.collective_table,
    operators.fused_table,
    memory.largest_tensors,
    layers.range_table,
    operators.operator_table,
    operators.kernel_table,
    operators.uncounted_table,
)
_SECTIONS: tuple[Callable[[Summary, View], Text | Table | None], ...] = (
    headline.headline,
    findings.advice,
    step_parts.stall_table,
    phases.phase_table,
    phases.details,
    layers.layer_table,
    memory.peak,
    *DETAIL_TABLES,
    findings.notes,
)


def run_document(summary: Summary, view: View) -> Document:
    """The report of one run, before it is laid out for a terminal or as Markdown."""
    return without_empty(section(summary, view) for section in _SECTIONS)
