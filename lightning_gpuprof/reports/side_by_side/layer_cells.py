"""Each layer's figures in each run. The largest differences and the page's table of layers both show these cells."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from lightning_gpuprof.analysis.side_by_side.operators import Figures
from lightning_gpuprof.analysis.side_by_side.ratios import ComparedLayer, LayerInRun, SideBySide
from lightning_gpuprof.reports.cell import BYTES, COUNT, SECONDS, Cell
from lightning_gpuprof.reports.run.layer_cells import fused_rows
from lightning_gpuprof.reports.side_by_side.figures import amount, change
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.schema.records import PASSES

BLOCKS = 12  # about so many rows, where no depth was asked for
RANKED_DIGITS = 3  # differences that are written alike rank alike, and so keep the model's order
UNSURE_MEANING = "? marks a difference between figures of which one is a lower bound."


class Measure(NamedTuple):
    """The sum of some figures of a layer."""

    name: str
    keys: tuple[str, ...]
    unit: str
    bar: str  # the CSS class of its colour

    @property
    def tab(self) -> str:
        return self.name[0].upper() + self.name[1:]

    def value(self, run: LayerInRun) -> Cell:
        return self._sum(run.per_step, amount, mark="+" if self._is_lower_bound(run) else "")

    def difference(self, run: LayerInRun, baseline: LayerInRun) -> Cell:
        is_unsure = self._is_lower_bound(run) or self._is_lower_bound(baseline)
        return self._sum(run.difference, change, mark="?" if is_unsure else "")

    def _is_lower_bound(self, run: LayerInRun) -> bool:
        return any(key in run.lower_bounds for key in self.keys)

    def _sum(self, figures: Figures, write: Callable[[str, float | None], str], mark: str) -> Cell:
        parts = [figures[key] for key in self.keys]
        if None in parts:
            return Cell(None, write(self.keys[0], None))
        total = sum(filter(None, parts))
        return Cell(total, write(self.keys[0], total) + mark, is_lower_bound=mark == "+")


ALL_FLOPS = Measure("all FLOPs", tuple(f"{phase}_flops" for phase in PASSES), COUNT, "share")
FLOPS = [Measure(f"{phase} FLOPs", (f"{phase}_flops",), COUNT, phase) for phase in PASSES]
TIMES = [Measure(f"{phase} time", (f"{phase}_time_s",), SECONDS, phase) for phase in PASSES]
SAVED = Measure("saved bytes", ("saved_bytes",), BYTES, "saved")
MEASURES = (ALL_FLOPS, *FLOPS, *TIMES, SAVED, Measure("trainable", ("trainable_params",), COUNT, "param"))


def in_blocks(comparison: SideBySide, view: View) -> View:
    """The view at the one depth that all of a comparison's tables of layers have."""
    return view.with_depth(max((run.layers for run in comparison.aligned), key=len), BLOCKS)


def compared_layers(comparison: SideBySide, view: View) -> list[ComparedLayer]:
    return comparison.layers(view.rows, partial(fused_rows, view=view))


def labels(comparison: SideBySide, view: View) -> dict[str, str]:
    return view.labels([row for run in comparison.aligned for row in view.rows(run.layers)])
