"""Which layer rows a report shows."""

from dataclasses import dataclass

from lightning_gpuprof.analysis.totals import rollup
from lightning_gpuprof.schema.summary import LayerRow


@dataclass(frozen=True, kw_only=True)
class View:
    depth: int | None = None  # None: whatever fits
    by_type: bool = False
    top: int | None = None  # rows in each table; None: whatever fits, 0: all

    def rows(self, layers: list[LayerRow]) -> list[LayerRow]:
        """The rows as asked for; with nothing asked, every layer."""
        if self.by_type:
            return rollup.by_type(layers)
        return layers if self.depth is None else rollup.by_depth(layers, self.depth)


def label(row: LayerRow) -> str:
    return row.name or "(root)"


def pass_time(row: LayerRow) -> float:
    return sum(cost.time_s or 0 for cost in (row.forward, row.backward, row.recompute))


def pass_flops(row: LayerRow) -> int:
    return sum(cost.flops or 0 for cost in (row.forward, row.backward, row.recompute))


def has_cost(row: LayerRow) -> bool:
    return bool(pass_time(row) or pass_flops(row) or row.saved_bytes or not row.forward.complete)


def fitting_depth(layers: list[LayerRow], rows: int) -> int:
    """The shallowest depth that gives at least `rows` rows with a cost, or else the full depth."""
    names = [row.name.split(".") for row in layers if row.type is not None and has_cost(row)]
    deepest = max(map(len, names), default=1)
    return next((depth for depth in range(1, deepest) if len({tuple(n[:depth]) for n in names}) >= rows), deepest)
