"""The loss of each run of a comparison, as lines in one plot."""

from math import isfinite
from typing import NamedTuple

from lightning_gpuprof.analysis.comparison.loss_curves import stretches
from lightning_gpuprof.analysis.comparison.ratios import RunComparison
from lightning_gpuprof.reports.comparison.figures import mean_text
from lightning_gpuprof.reports.html.lines import REACH, Curve, Plot, columns_of, plot_of, reach_of, step_ticks
from lightning_gpuprof.reports.html.memory_chart import Band
from lightning_gpuprof.reports.run.whole_run import loss_value

_MOST_COLUMNS = 200
_LINE_STYLES = 10  # in comparison.css
_MARGIN = 0.06  # of the losses' range, above and below it
_LEAST_RANGE = 0.05  # of the largest loss; the ticks of a narrower one would read alike at three digits


class LossChart(NamedTuple):
    plot: Plot
    columns: list[Band]
    ticks: list[tuple[float, str]]  # of steps
    broken: list[str]  # the runs with a loss that is not finite
    missing: list[str]  # the runs with no loss


def loss_chart(comparison: RunComparison) -> LossChart | None:
    """None where no run has a loss to draw."""
    spans = stretches(comparison.loss_curves, _MOST_COLUMNS)
    means = {
        run.name: [curve.mean(steps) for steps in spans]
        for run, curve in zip(comparison.runs, comparison.loss_curves, strict=True)
    }
    curves = [
        Curve(f"line-{place % _LINE_STYLES}", name, [_drawn(mean) for mean in values])
        for place, (name, values) in enumerate(means.items())
    ]
    known = [values for curve in curves if (values := [value for value in curve.values if value is not None])]
    if not known:
        return None

    def figures(place: int) -> list[str]:
        return [f"{name}: {mean_text(values[place])}" for name, values in means.items() if values[place] is not None]

    columns = columns_of(spans, figures)
    return LossChart(
        plot=plot_of(curves, columns, _limits(known), loss_value),
        columns=columns,
        ticks=step_ticks(spans),
        broken=[run.name for run in comparison.runs if run.diverged],
        missing=[run.name for run in comparison.runs if not run.loss_curve],
    )


def _drawn(mean: float | None) -> float | None:
    return mean if mean is not None and isfinite(mean) else None


def _limits(runs: list[list[float]]) -> tuple[float, float]:
    """They need not hold 0, as the differences matter. A run that explodes is cut off, and flattens no other."""
    calmest = min(filter(None, map(reach_of, runs)), default=0)
    reach = max(calmest, *(REACH * abs(losses[0]) for losses in runs))
    shown = [loss for losses in runs for loss in losses if abs(loss) <= reach]
    low, high = min(shown), max(shown)
    least = _LEAST_RANGE * (max(high, -low) or 1)
    margin = max(_MARGIN * (high - low), (least - (high - low)) / 2)
    return (max(0, low - margin) if low >= 0 else low - margin), high + margin
