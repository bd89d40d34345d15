"""Operators and kernels of several runs, matched by name."""

from collections.abc import Sequence

from msgspec import Struct

from lightning_gpuprof.analysis.totals.rollup import per_step
from lightning_gpuprof.schema.summary import NamedCost

Figures = dict[str, float | None]

_KEYS = ("time_s", "kernels")
_LEAST_TIME_S = 1e-8  # less is rounding, and would be written as 0.00 us


class FiguresInRun(Struct, gc=False):
    """The figures of a layer, an operator or a kernel in one run."""

    per_step: Figures
    difference: Figures  # from the baseline


class ComparedOperator(Struct):
    """An operator or a kernel, over all phases: two traces need not mark the same ones."""

    name: str
    runs: list[FiguresInRun]


def with_differences(figures: Sequence[Figures], baseline_index: int) -> list[FiguresInRun]:
    """Takes each run's figures."""
    baseline = figures[baseline_index]
    return [
        FiguresInRun(own, {key: _minus(key, value, baseline[key]) for key, value in own.items()}) for own in figures
    ]


def _minus(key: str, value: float | None, base: float | None) -> float | None:
    if value is None or base is None:
        return None
    return 0 if key.endswith("time_s") and abs(value - base) < _LEAST_TIME_S else value - base


def compare_operators(
    tables: Sequence[list[NamedCost]], steps: Sequence[int], baseline_index: int
) -> list[ComparedOperator]:
    """Takes each run's operators, or its kernels, and its number of steps. The largest change in time comes first."""
    totals = [{key: _totals_by_name(table, key) for key in _KEYS} for table in tables]
    compared = []
    for name in dict.fromkeys(row.name for table in tables for row in table):
        figures = [_figures(name, run, count) for run, count in zip(totals, steps, strict=True)]
        compared.append(ComparedOperator(name, with_differences(figures, baseline_index)))
    return sorted(compared, key=lambda row: max(abs(run.difference["time_s"] or 0) for run in row.runs), reverse=True)


def _totals_by_name(table: list[NamedCost], key: str) -> dict[str, float]:
    """Empty where the run's timer does not measure this."""
    totals: dict[str, float] = {}
    for row in table:
        if value := getattr(row.cost, key):
            totals[row.name] = totals.get(row.name, 0) + value
    return totals


def _figures(name: str, totals: dict[str, dict[str, float]], steps: int) -> Figures:
    """What a run lacks costs it nothing, in whatever that run measured."""
    return {key: per_step(by_name.get(name, 0), steps) if by_name else None for key, by_name in totals.items()}
