"""The mean error of a set of rows."""

from statistics import fmean

from benchmarks.measure import Result

_WORST = 3
Errors = dict[str, float]  # predicted over measured, less 1, by the row's name


def mean_error(what: str, errors: Errors, target: float | None) -> Result:
    worst = sorted(errors, key=lambda name: -abs(errors[name]))[:_WORST]
    detail = f"{len(errors)} rows; the worst: {'; '.join(f'{name} {errors[name]:+.1%}' for name in worst)}"
    return Result(f"{what}, mean error", fmean(map(abs, errors.values())), target, detail)
