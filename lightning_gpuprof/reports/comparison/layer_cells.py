"""Each layer's figures in each run. The largest differences and the page's table of layers both show these cells."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

from lightning_gpuprof.analysis.comparison.ratios import ComparedLayer, LayerInRun, RunComparison
from lightning_gpuprof.reports.cell import BYTES, COUNT, SECONDS, Cell
from lightning_gpuprof.reports.comparison.figures import amount, change
from lightning_gpuprof.reports.run.layers import fused_rows
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.schema.records import PASSES

BLOCKS = 12  # about so many rows, where no depth was asked for
RANKED_DIGITS = 3  # differences that are written alike rank alike, and so keep the model's order
UNSURE_MEANING = "? marks a difference between figures of which one is a lower bound."


class LayerMeasure(NamedTuple):
    """The sum of some figures of a layer."""

    name: str
    keys: tuple[str, ...]
    unit: str
    bar: str  # the CSS class of its colour

    @property
    def tab(self) -> str:
        return self.name[0].upper() + self.name[1:]

    def value(self, run: LayerInRun) -> Cell:
        mark = "+" if run.lower_bounds and self._is_lower_bound(run) else ""
        return _summed(amount, self.keys[0], mark, *map(run.per_step.__getitem__, self.keys))

    def difference(self, run: LayerInRun, baseline: LayerInRun) -> Cell:
        has_bounds = run.lower_bounds or baseline.lower_bounds
        mark = "?" if has_bounds and (self._is_lower_bound(run) or self._is_lower_bound(baseline)) else ""
        return _summed(change, self.keys[0], mark, *map(run.difference.__getitem__, self.keys))

    def _is_lower_bound(self, run: LayerInRun) -> bool:
        return any(key in run.lower_bounds for key in self.keys)


@lru_cache(maxsize=4096, typed=True)  # most layers share most of their figures with others
def _summed(write: Callable[[str, float | None], str], key: str, mark: str, *parts: float | None) -> Cell:
    if None in parts:
        return Cell(None, write(key, None))
    total = sum(filter(None, parts))
    return Cell(total, write(key, total) + mark, is_lower_bound=mark == "+")


ALL_FLOPS = LayerMeasure("all FLOPs", tuple(f"{phase}_flops" for phase in PASSES), COUNT, "share")
FLOPS = [LayerMeasure(f"{phase} FLOPs", (f"{phase}_flops",), COUNT, phase) for phase in PASSES]
TIMES = [LayerMeasure(f"{phase} time", (f"{phase}_time_s",), SECONDS, phase) for phase in PASSES]
SAVED = LayerMeasure("saved bytes", ("saved_bytes",), BYTES, "saved")
MEASURES = (ALL_FLOPS, *FLOPS, *TIMES, SAVED, LayerMeasure("trainable", ("trainable_params",), COUNT, "param"))


def in_blocks(comparison: RunComparison, view: View) -> View:
    """The view at the one depth that all of a comparison's tables of layers have."""
    return view.with_depth(max((run.layers for run in comparison.aligned), key=len), BLOCKS)


def compared_layers(comparison: RunComparison, view: View) -> list[ComparedLayer]:
    return comparison.layers(view.rows, partial(fused_rows, view=view))


def labels(comparison: RunComparison, view: View) -> dict[str, str]:
    return view.labels([row for run in comparison.aligned for row in view.rows(run.layers)])
