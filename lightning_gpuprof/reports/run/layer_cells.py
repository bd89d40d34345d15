"""Every figure of a layer. The terminal, Markdown, CSV, and the page's table and charts each pick from these."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from lightning_gpuprof.analysis.totals.rollup import shared_times
from lightning_gpuprof.reports.cell import BYTES, COUNT, SECONDS, SHARE, Cell, PerStep, cell, peak_share_cell, rate_cell
from lightning_gpuprof.reports.view import View, enclosing, pass_flops, pass_time
from lightning_gpuprof.schema.compiled import common_ancestor
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import LAYER_SIZES, LayerRow, RangeRow, Summary
from lightning_gpuprof.units import UNKNOWN

FusedRows = set[tuple[str, str]]  # by row and pass: a fused kernel does some of the work, and is timed in another row


class LayerColumn(NamedTuple):
    key: str  # its heading in CSV
    group: str  # a pass, or the words that stand above several columns
    label: str
    unit: str
    read: Callable[[Any], Cell]  # of a layer's row; a pass's columns read a range's too


def fused_rows(summary: Summary, view: View) -> FusedRows:
    """Among the rows of a view."""
    return shared_times(summary, view.row_of(summary.layers)).lower_bounds


def fused_subtrees(summary: Summary) -> FusedRows:
    """Among rows that each include all that is below them."""
    return {
        (name, entry.phase)
        for entry in summary.fused
        if entry.time_s
        for layer in entry.layers
        for name in (layer, *enclosing(layer))
        if len(name) > len(common_ancestor(entry.layers))
    }


def layer_columns(summary: Summary, fused: FusedRows) -> dict[str, LayerColumn]:
    """By their keys."""
    of_passes = [column for phase in PASSES for column in _pass(summary, phase, fused)]
    return {column.key: column for column in (_share(summary, fused), *of_passes, *_memory(summary))}


def _pass(summary: Summary, phase: str, fused: FusedRows) -> Iterator[LayerColumn]:
    per_step = PerStep(summary)

    def time(row: LayerRow | RangeRow) -> Cell:
        return cell(per_step.value(getattr(row, phase).time_s), SECONDS, is_lower_bound=(row.name, phase) in fused)

    def bound(row: LayerRow | RangeRow) -> Cell:
        name = getattr(row, phase).bound
        return Cell(name, name or UNKNOWN)

    def count(field: str) -> Callable[[LayerRow | RangeRow], Cell]:
        return lambda row: cell(per_step.value(getattr(getattr(row, phase), field)))

    yield LayerColumn(f"{phase}_time_s", phase, "time", SECONDS, time)
    yield LayerColumn(f"{phase}_flops", phase, "FLOPs", COUNT, lambda row: per_step.flops_cell(getattr(row, phase)))
    yield LayerColumn(f"{phase}_flops_per_s", phase, "FLOP/s", COUNT, lambda row: rate_cell(getattr(row, phase)))
    yield LayerColumn(f"{phase}_bound", phase, "bound", COUNT, bound)
    yield LayerColumn(f"{phase}_peak_share", phase, "of peak", SHARE, lambda row: peak_share_cell(getattr(row, phase)))
    yield LayerColumn(f"{phase}_kernels", phase, "kernels", COUNT, count("kernels"))
    yield LayerColumn(f"{phase}_executed_flops", phase, "executed FLOPs", COUNT, count("executed_flops"))


def _share(summary: Summary, fused: FusedRows) -> LayerColumn:
    """Of the passes' time, or of their FLOPs where nothing was timed."""
    is_timed = any(map(pass_time, summary.layers))
    weigh = pass_time if is_timed else pass_flops
    whole = sum(map(weigh, summary.layers))

    def read(row: LayerRow) -> Cell:
        is_fused = bool(fused) and any((row.name, phase) in fused for phase in PASSES)
        return cell(weigh(row) / whole if whole else None, SHARE, is_lower_bound=is_timed and is_fused)

    return LayerColumn("share", "share", "of time" if is_timed else "of FLOPs", SHARE, read)


def _memory(summary: Summary) -> Iterator[LayerColumn]:
    per_step = PerStep(summary)

    def size(key: str, unit: str) -> Callable[[LayerRow], Cell]:
        return lambda row: cell(getattr(row, key), unit)

    def net_bytes(phase: str) -> Callable[[LayerRow], Cell]:
        return lambda row: cell(per_step.value(getattr(row, phase).net_bytes), BYTES)

    for key, label, unit, _, of_module in LAYER_SIZES:
        yield LayerColumn(
            key, "parameters and state" if of_module else "activations", label.lower(), unit, size(key, unit)
        )
    for phase in ("forward", "backward"):
        yield LayerColumn(f"{phase}_net_bytes", "net allocation", phase, BYTES, net_bytes(phase))
