"""What steps that were not recorded have done, from their sizes and from what the recorded steps show."""

from collections.abc import Sequence
from itertools import combinations
from math import dist, hypot, isclose
from statistics import linear_regression

from lightning_gpuprof.analysis.totals.rank_run import StepDigest
from lightning_gpuprof.schema.records import Load

_EXACT_WITHIN = 1e-3
_STEEPEST = 2  # times the slope of a line through zero
_MOST_TERMS = 3
_SINGULAR_BELOW = 1e-10


def extrapolated(amounts: Sequence[int], loads: Sequence[Load], steady: Load, steps: int, measure: str) -> float:
    """In proportion, unless the recorded steps show exactly that a part of each sample's amount is fixed."""
    has_samples = steady.samples and all(load.samples for load in loads)
    counts = [load.samples or 1 if has_samples else 1 for load in loads]
    sizes = [getattr(load, measure) for load in loads]
    proportion = sum(amounts) / sum(sizes)
    xs, ys = ([value / count for value, count in zip(values, counts, strict=True)] for values in (sizes, amounts))
    if not isclose(min(xs), max(xs), rel_tol=_EXACT_WITHIN):
        slope, fixed = linear_regression(xs, ys)
        is_exact = all(isclose(slope * x + fixed, y, rel_tol=_EXACT_WITHIN) for x, y in zip(xs, ys, strict=True))
        if is_exact and 0 <= slope <= _STEEPEST * proportion:
            return float(slope * getattr(steady, measure) + fixed * (steady.samples or 0 if has_samples else steps))
    return float(proportion * getattr(steady, measure))


def flops_range(recorded: Sequence[StepDigest], steady: Load) -> tuple[float, float] | None:
    """The least and the most FLOPs that the recorded steps allow for a load of several parts; None for any other.

    A token of the source and one of the target cost unlike amounts, and a few steps may not tell them apart.
    """
    loads = [step.load for step in recorded if step.load and len(step.load.parts or ()) == len(steady.parts or ())]
    if not (steady.parts and steady.part_pairs and loads) or len(loads) < len(recorded):
        return None
    linear = _allowed(
        [step.flops - step.attention_flops for step in recorded], [load.parts or [] for load in loads], steady.parts
    )
    attention = _allowed(
        [step.attention_flops for step in recorded], [load.part_pairs or [] for load in loads], steady.part_pairs
    )
    return min(linear) + min(attention), max(linear) + max(attention)


def _allowed(amounts: list[int], sizes: list[list[int]], steady: list[int]) -> list[float]:
    """The steady amount by each choice of terms that fits as well as any. No term has a negative cost."""
    columns, fits = list(zip(*sizes, strict=True)), [(hypot(*amounts), 0.0)]
    for count in range(1, min(len(amounts), _MOST_TERMS) + 1):
        for terms in combinations(range(len(columns)), count):
            costs = _least_squares([columns[term] for term in terms], amounts)
            if costs is not None and min(costs) >= 0:
                *fitted, predicted = (_dot(costs, [row[term] for term in terms]) for row in (*sizes, steady))
                fits.append((dist(fitted, amounts), predicted))
    tolerance = min(fits)[0] + _EXACT_WITHIN * hypot(*amounts)
    return [predicted for error, predicted in fits if error <= tolerance]


def _least_squares(columns: Sequence[Sequence[float]], values: Sequence[float]) -> list[float] | None:
    """By elimination in the normal equations. None where one column follows from the others."""
    rows = [[_dot(column, other) for other in (*columns, values)] for column in columns]
    for index, column in enumerate(columns):
        pivot = rows[index][index]
        if pivot <= _SINGULAR_BELOW * _dot(column, column):
            return None
        unit = [value / pivot for value in rows[index]]
        rows = [[value - row[index] * other for value, other in zip(row, unit, strict=True)] for row in rows]
        rows[index] = unit
    return [row[-1] for row in rows]


def _dot(left: Sequence[float], right: Sequence[float]) -> float:
    return sum(one * other for one, other in zip(left, right, strict=True))
