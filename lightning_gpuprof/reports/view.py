"""Which rows a report shows, and what they are called."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import TypeVar

from lightning_gpuprof.analysis.totals import rollup
from lightning_gpuprof.analysis.totals.rollup import ancestors, label, pass_flops, pass_time
from lightning_gpuprof.reports.document import LayerName
from lightning_gpuprof.schema.summary import LayerRow
from lightning_gpuprof.units import UNKNOWN

_Item = TypeVar("_Item")
OWN = "(own)"  # after the name of a row that leaves the module's children out


@dataclass(frozen=True, kw_only=True)
class View:
    """What the user asked to see: the flags ``--depth``, ``--by`` and ``--top``."""

    depth: int | None = None  # None: whatever fits
    by_type: bool = False
    top: int | None = None  # rows in each table; None: whatever fits, 0: all

    def rows(self, layers: list[LayerRow]) -> list[LayerRow]:
        """Folds a summary's rows by type or by depth, as asked. With neither, they stay as they are."""
        if self.by_type:
            return rollup.by_type(layers)
        return layers if self.depth is None else rollup.by_depth(layers, self.depth)

    def row_of(self, layers: list[LayerRow]) -> Callable[[str], str]:
        """A function from a layer's name to the name of the row that it is folded into."""
        if self.by_type:
            types = {row.name: row.type for row in layers}
            return lambda name: types.get(name) or name
        return lambda name: ".".join(name.split(".")[: self.depth])

    def labels(self, rows: list[LayerRow]) -> dict[str, str]:
        """What each of this view's `rows` is called. Pass all of them: a parent is known by its children's rows."""
        if self.by_type:
            return {row.name: label(row.name) for row in rows}
        parents: set[str] = set()
        for row in rows:
            if row.type is not None:
                parents.update(takewhile(lambda name: name not in parents, enclosing(row.name)))
        return {
            row.name: LayerName(row.name, f"{row.name} {OWN}" if row.name in parents else label(row.name))
            for row in rows
        }

    def first(self, items: list[_Item], default: int) -> list[_Item]:
        """The first items, as many as a table is to show. `default` holds where ``--top`` is not given."""
        if self.top == 0:
            return items
        return items[: default if self.top is None else self.top]

    def with_depth(self, layers: list[LayerRow], rows: int) -> "View":
        """This view, with a depth that gives about so many rows if none was asked for."""
        return self if self.depth is not None else replace(self, depth=_fitting_depth(layers, rows))


def layer_name(name: str | None, labels: Mapping[str, str] | None = None) -> str:
    """The cell that names a layer, or a dash for None.

    With `View.labels`, a parent's name is marked as its own code.
    """
    if name is None:
        return UNKNOWN
    return (labels or {}).get(name) or LayerName(name, label(name))


def enclosing(name: str) -> Iterator[str]:
    """A layer's ancestors, without the model itself."""
    return filter(None, ancestors(name))


def shapes(row: LayerRow) -> str:
    """A layer's input shapes: ``8x512, 8``."""
    return ", ".join("x".join(map(str, shape)) or "scalar" for shape in row.input_shapes)


def dtype_and_shapes(row: LayerRow) -> str:
    """A layer's dtype and input shapes, such as ``bfloat16 8x512``."""
    return " ".join(filter(None, (row.dtype, shapes(row))))


def has_modules(layers: list[LayerRow]) -> bool:
    """Whether any row is a module's. A trace may name none, and then has only rows such as "(outside modules)"."""
    return any(row.type for row in layers)


def has_cost(row: LayerRow) -> bool:
    """Whether the row has anything to show: time, FLOPs, saved bytes, or work with no FLOP formula."""
    return bool(pass_time(row) or pass_flops(row) or row.saved_bytes or not row.forward.complete)


def _fitting_depth(layers: list[LayerRow], rows: int) -> int:
    """The shallowest depth that gives at least `rows` rows with a cost, or else the full depth."""
    costly = {row.name for row in layers if row.type is not None and has_cost(row)}
    with_ancestors = set(costly)
    for name in costly:
        with_ancestors.update(takewhile(lambda parent: parent not in with_ancestors, enclosing(name)))
    costly_at, all_at = (Counter(name.count(".") + 1 for name in names) for names in (costly, with_ancestors))
    deepest, rows_above = max(all_at, default=1), 0
    for depth in range(1, deepest):
        if rows_above + all_at[depth] >= rows:
            return depth
        rows_above += costly_at[depth]
    return deepest
