"""The table of collectives."""

from lightning_gpuprof.reports.cell import PerStep
from lightning_gpuprof.reports.document import Columns, Table, cells_of, known_columns
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.schema.summary import Collective, Summary
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.units import scaled

_BUS = "bus\nbandwidth"
_MEANING = "Bus bandwidth: as nccl-tests defines it. Waits for slower ranks, and small messages, lower it."
_PREDICTED_MEANING = "Bus bandwidth: as nccl-tests defines it. Small messages lower it."


def collectives(summary: Summary, view: View) -> Table:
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
    meaning = _MEANING if measures_of(summary.timer).ran else _PREDICTED_MEANING
    return Table("Collectives, per step", list(columns), rows, footer=meaning if _BUS in columns else "")
