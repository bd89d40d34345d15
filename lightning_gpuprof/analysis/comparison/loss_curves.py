"""The losses of several runs over the same stretches of steps."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from math import isfinite, nan

from msgspec import Struct

from lightning_gpuprof.schema.summary import History, Summary


class LossPoint(Struct):
    """The mean loss from this step to the next point's."""

    step: int
    loss: float | None  # None where none was seen, or it was not finite


class LossCurve:
    """A run's loss by step.

    Attributes:
        points: Empty where no loss of the run was seen.
        edges: The steps at which the points begin and end.
    """

    def __init__(self, summary: Summary) -> None:
        self._diverged = summary.loss is not None and not summary.loss.finite
        self.points: list[LossPoint] = []
        self.edges: list[int] = []
        history = summary.history
        if history and history.points and (self._diverged or any(point.loss is not None for point in history.points)):
            self.points = [LossPoint(point.step, _finite(point.loss)) for point in history.points]
            self.edges = edges_of(history)

    def mean(self, steps: range) -> float | None:
        """The mean loss of these steps, or None if they have none. It is NaN where a run that diverged has a gap."""
        total, count = 0.0, 0
        first = max(0, bisect_right(self.edges, steps.start) - 1)
        for index in range(first, min(bisect_left(self.edges, steps.stop), len(self.points))):
            loss = self.points[index].loss
            if loss is None and self._diverged:
                return nan
            if loss is not None:
                shared = min(steps.stop, self.edges[index + 1]) - max(steps.start, self.edges[index])
                total, count = total + shared * loss, count + shared
        return total / count if count else None


def edges_of(history: History) -> list[int]:
    """The first step of each point, and the step after the last."""
    starts = [point.step for point in history.points]
    return [*starts, max(starts[0] + history.steps, starts[-1] + 1)]


def _finite(loss: float | None) -> float | None:
    return loss if loss is not None and isfinite(loss) else None


def stretches(curves: Sequence[LossCurve], most: int) -> list[range]:
    """Cuts the steps of all the curves into `most` stretches of about equal length, or fewer for fewer points."""
    edges = sorted({edge for curve in curves for edge in curve.edges})
    if len(edges) > most + 1:
        first, length = edges[0], edges[-1] - edges[0]
        edges = [first + index * length // most for index in range(most + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]
