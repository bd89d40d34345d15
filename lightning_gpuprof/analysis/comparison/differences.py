"""The layers, operators and kernels of several runs, matched by name, with each one's difference from the baseline."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from lightning_gpuprof.analysis.totals.rollup import FusedRows, per_step
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import LAYER_SIZES, LayerRow, NamedCost

Figures = dict[str, float | None]  # of one step, by key; None is unknown

_COMPARED_SIZES = tuple(size.key for size in LAYER_SIZES if size.compared)
LAYER_KEYS = (*(f"{phase}_{field}" for field in ("flops", "time_s") for phase in PASSES), *_COMPARED_SIZES)
_layer_totals = attrgetter(*(f"{phase}.{field}" for field in ("flops", "time_s") for phase in PASSES))
_layer_sizes = attrgetter(*_COMPARED_SIZES)
_OPERATOR_KEYS = ("time_s", "kernels")
_LEAST_TIME_S = 1e-8  # less is rounding, and would be written as 0.00 us


class FiguresInRun(Struct, gc=False):
    """The figures of a layer, an operator or a kernel in one run."""

    per_step: Figures
    difference: Figures  # from the baseline


class LayerInRun(FiguresInRun, gc=False):
    """A layer's figures in one run."""

    lower_bounds: list[str]  # keys that miss work with no FLOP formula, time in fused kernels, or saved tensors


class ComparedLayer(Struct):
    """A layer, with its figures in each run."""

    name: str
    type: str | None
    runs: list[LayerInRun]


class ComparedOperator(Struct):
    """An operator or a kernel, over all phases: two traces need not mark the same ones."""

    name: str
    runs: list[FiguresInRun]


class LayerTable(NamedTuple):
    """One run's rows of layers, ready to be compared."""

    rows: dict[str, LayerRow]  # by name
    steps: int
    fused: FusedRows
    absent: Figures  # of a layer that only other runs have
    partial_sizes: tuple[str, ...]  # the keys of the sizes that are lower bounds


def compare_layers(tables: Sequence[LayerTable], baseline_index: int) -> list[ComparedLayer]:
    """A row for each layer that any run has. The runs must be aligned, so that a layer has one name in all."""
    layers = []
    for name in dict.fromkeys(name for table in tables for name in table.rows):
        rows = [table.rows.get(name) for table in tables]
        figures = [
            _layer_figures(row, table.steps) if row else table.absent for row, table in zip(rows, tables, strict=True)
        ]
        runs = [
            LayerInRun(run.per_step, run.difference, _layer_lower_bounds(row, table) if row else [])
            for run, row, table in zip(_with_differences(figures, baseline_index), rows, tables, strict=True)
        ]
        layers.append(ComparedLayer(name, next(row.type for row in rows if row), runs))
    return layers


def absent_layer(rows: Sequence[LayerRow]) -> Figures:
    """The figures of a layer that this run lacks: 0 in whatever the run measured, and unknown in the rest."""
    measured: Figures = dict.fromkeys(LAYER_KEYS)
    for key, *values in zip(LAYER_KEYS, *(_layer_totals(row) + _layer_sizes(row) for row in rows), strict=True):
        measured[key] = 0 if any(value is not None for value in values) else None
    return measured


def _layer_figures(row: LayerRow, steps: int) -> Figures:
    values = [per_step(value, steps) for value in _layer_totals(row)]
    return dict(zip(LAYER_KEYS, (*values, *_layer_sizes(row)), strict=True))


def _layer_lower_bounds(row: LayerRow, table: LayerTable) -> list[str]:
    keys = [f"{phase}_flops" for phase in PASSES if not (cost := getattr(row, phase)).complete and cost.flops]
    if table.fused:
        keys += [f"{phase}_time_s" for phase in PASSES if (row.name, phase) in table.fused]
    return keys + [key for key in table.partial_sizes if getattr(row, key)]


def compare_operators(
    tables: Sequence[list[NamedCost]], steps: Sequence[int], baseline_index: int
) -> list[ComparedOperator]:
    """Compares each run's operators, or its kernels. The largest change in time comes first.

    `steps` has the number of each run's recorded steps.
    """
    totals = [{key: _totals_by_name(table, key) for key in _OPERATOR_KEYS} for table in tables]
    compared = []
    for name in dict.fromkeys(row.name for table in tables for row in table):
        figures = [_operator_figures(name, run, count) for run, count in zip(totals, steps, strict=True)]
        compared.append(ComparedOperator(name, _with_differences(figures, baseline_index)))
    return sorted(compared, key=lambda row: max(abs(run.difference["time_s"] or 0) for run in row.runs), reverse=True)


def _totals_by_name(table: list[NamedCost], key: str) -> dict[str, float]:
    """Adds one figure up over the phases. It is empty where the run's timer does not measure that figure."""
    totals: dict[str, float] = {}
    for row in table:
        if value := getattr(row.cost, key):
            totals[row.name] = totals.get(row.name, 0) + value
    return totals


def _operator_figures(name: str, totals: dict[str, dict[str, float]], steps: int) -> Figures:
    """An operator that a run lacks costs it nothing, in whatever that run measured."""
    return {key: per_step(by_name.get(name, 0), steps) if by_name else None for key, by_name in totals.items()}


def _with_differences(figures: Sequence[Figures], baseline_index: int) -> list[FiguresInRun]:
    """Adds to each run's figures their differences from the baseline's."""
    baseline = figures[baseline_index]
    return [
        FiguresInRun(own, {key: _minus(key, value, baseline[key]) for key, value in own.items()}) for own in figures
    ]


def _minus(key: str, value: float | None, base: float | None) -> float | None:
    if value is None or base is None:
        return None
    return 0 if key.endswith("time_s") and abs(value - base) < _LEAST_TIME_S else value - base
