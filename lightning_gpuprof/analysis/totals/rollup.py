"""Adds up the rows of a finished summary for a table: by depth in the module tree, by type, and for one step.

A summary has a row for each layer's own work, as a total over the recorded steps. Layers are named as in
``named_modules()``, so the dots in a name give its place in the tree.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from operator import attrgetter
from typing import Any, NamedTuple

from lightning_gpuprof.schema.compiled import common_ancestor
from lightning_gpuprof.schema.records import Layer
from lightning_gpuprof.schema.summary import LAYER_COSTS, LAYER_SIZES, Cost, LayerRow, NamedCost, PhaseCost, Summary

# The (row, phase) pairs in which a fused kernel does some of the work, but is timed in another row.
FusedRows = set[tuple[str, str]]

_ADDITIVE = ("flops", "executed_flops", "time_s", "counted_time_s", "kernels", "moved_bytes", "net_bytes")
_additive_figures = attrgetter(*_ADDITIVE)
_ROUNDING_S = 1e-9


def by_depth(rows: Sequence[LayerRow], depth: int) -> list[LayerRow]:
    """Folds everything below `depth` into its ancestor there. The rows still add up to their phases."""
    named = {row.name: row for row in rows}
    groups = _grouped(rows, lambda row: ".".join(row.name.split(".")[:depth]))
    return [_fold(name, named.get(name), group) for name, group in groups.items()]


def by_type(rows: Sequence[LayerRow]) -> list[LayerRow]:
    """One row for each module class, named after it."""
    return [
        add_rows(name, group[0].type, sum(row.calls for row in group), group)
        for name, group in _grouped(rows, lambda row: row.type or "").items()
    ]


def subtrees(rows: Sequence[LayerRow]) -> list[LayerRow]:
    """A row for each module with all that is below it, parents before their children."""
    named = {row.name: row for row in rows}
    children = _children_of(rows)
    folded: dict[str, LayerRow] = {}
    for name in reversed(children):  # children first, so that each row is added once however deep it lies
        own = [named[name]] if name in named else []
        folded[name] = _fold(name, named.get(name), own + [folded[child] for child in children[name]])
    return [folded[name] for name in children]


def _grouped(rows: Sequence[LayerRow], key: Callable[[LayerRow], str]) -> dict[str, list[LayerRow]]:
    """Groups the modules' rows by `key`. A row that is no module's stays by itself."""
    groups: dict[str, list[LayerRow]] = {}
    for row in rows:
        groups.setdefault(row.name if row.type is None else key(row), []).append(row)
    return groups


def _children_of(rows: Sequence[LayerRow]) -> dict[str, list[str]]:
    """The tree of names, each parent before its children. It includes ancestors that have no row."""
    children: dict[str, list[str]] = {}
    for row in rows:
        new_names = list(takewhile(lambda name: name not in children, _lineage(row)))
        parent = next((name for name in _lineage(row) if name in children), None)
        for new_name in reversed(new_names):
            children[new_name] = []
            if parent is not None:
                children[parent].append(new_name)
            parent = new_name
    return children


def _lineage(row: LayerRow) -> Iterator[str]:
    """The row's name, and then its ancestors'.

    A row with no type is no module, so the dots in its name are only text.
    """
    name = row.name
    yield name
    while row.type is not None and "." in name:
        name = name.rpartition(".")[0]
        yield name


def _fold(name: str, head: LayerRow | None, group: Sequence[LayerRow]) -> LayerRow:
    """Adds a group of rows up under one name. `head` is the row of that name itself, if it has one."""
    if len(group) == 1 and group[0] is head:
        return head
    calls = (head.calls if head else 0) or max(row.calls for row in group)
    folded = add_rows(name, head.type if head else "Module", calls, group)
    folded.dtype = max(group, key=lambda row: (row.forward.flops or 0, row is head)).dtype
    folded.input_shapes = head.input_shapes if head else []
    return folded


def add_rows(name: str, module_type: str | None, calls: int, rows: Sequence[LayerRow]) -> LayerRow:
    """One row with the sums of these rows' costs and sizes. A size is unknown if that of any row is."""
    figures: dict[str, Any] = {phase: add_costs([getattr(row, phase) for row in rows]) for phase in LAYER_COSTS}
    for size in LAYER_SIZES:
        sizes = [getattr(row, size.key) for row in rows]
        figures[size.key] = None if None in sizes or not sizes else sum(sizes)
    return LayerRow(name=name, type=module_type, calls=calls, **figures)


def add_costs(costs: Sequence[Cost]) -> Cost:
    """The sum of some costs, with its rates worked out again."""
    if len(costs) < 2:
        return costs[0] if costs else Cost()
    is_empty = costs[0].complete and not any(_additive_figures(costs[0]))
    if is_empty and costs.count(costs[0]) == len(costs):  # as for a pass that never ran
        return costs[0]
    columns = zip(*map(_additive_figures, costs), strict=True)
    sums = dict(zip(_ADDITIVE, map(_sum_of_known, columns), strict=True))
    summed = Cost(**sums, complete=all(cost.complete for cost in costs), bound=_main_bound(costs))
    if not summed.flops and not summed.complete:  # "at least 0" says nothing
        summed.flops = summed.executed_flops = None
    with_flops = [cost for cost in costs if cost.flops]
    if any(cost.executed_flops is None for cost in with_flops):
        summed.executed_flops = None
    if not all(cost.moved_bytes for cost in with_flops):  # a part of the bytes would misplace it on the roofline
        summed.moved_bytes = None
    # A part has FLOPs and time but no rate where its time is the host's, and then the sum has none either.
    parts_have_rates = all(cost.flops_per_s is not None for cost in with_flops if cost.time_s)
    if summed.time_s and summed.flops is not None and parts_have_rates:
        summed.flops_per_s = summed.flops / summed.time_s
        summed.peak_share = _peak_share(with_flops, summed.time_s)
    return summed


def _main_bound(costs: Sequence[Cost]) -> str | None:
    """What bounds most of the predicted time of these costs."""
    time_s: dict[str, float] = {}
    for cost in costs:
        if cost.bound is not None:
            time_s[cost.bound] = time_s.get(cost.bound, 0) + (cost.time_s or 0)
    return max(time_s, key=time_s.__getitem__, default=None)


def _peak_share(with_flops: Sequence[Cost], time_s: float) -> float | None:
    """The time that the parts would take at their peaks, over the time that all took."""
    if not with_flops or any(cost.peak_share is None for cost in with_flops):
        return None
    return sum((cost.peak_share or 0) * (cost.time_s or 0) for cost in with_flops) / time_s


def _sum_of_known(values: Iterable[float | None]) -> Any:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def per_step(total: float | None, steps: int) -> float | None:
    """A total over the recorded steps, as the figure of one step. A count stays a whole number where it can."""
    if total is None:
        return None
    return total // steps if isinstance(total, int) and total % steps == 0 else total / steps


def pass_time(row: LayerRow) -> float:
    """A row's seconds in forward, backward and recompute together."""
    return (row.forward.time_s or 0) + (row.backward.time_s or 0) + (row.recompute.time_s or 0)


def pass_flops(row: LayerRow) -> int:
    """A row's FLOPs in forward, backward and recompute together."""
    return (row.forward.flops or 0) + (row.backward.flops or 0) + (row.recompute.flops or 0)


class SharedTimes(NamedTuple):
    """The seconds of fused kernels that serve more than one row of a table, by row and phase."""

    served: defaultdict[tuple[str, str], float]  # kernels that work for the row; each counts whole for each row
    held: defaultdict[tuple[str, str], float]  # kernels that are timed in the row, as it holds their layers
    lower_bounds: FusedRows


def shared_times(summary: Summary, row_of: Callable[[str], str]) -> SharedTimes:
    """Finds the fused kernels that cross a table's rows. `row_of` gives the row that each layer is folded into."""
    shared = SharedTimes(defaultdict(float), defaultdict(float), set())
    for entry in summary.fused:
        rows, holder = set(map(row_of, entry.layers)), row_of(common_ancestor(entry.layers))
        if rows != {holder} and entry.time_s:
            shared.held[holder, entry.phase] += entry.time_s
            shared.lower_bounds.update((row, entry.phase) for row in rows - {holder})
            for row in rows:
                shared.served[row, entry.phase] += entry.time_s
    return shared


def own_phases(summary: Summary) -> dict[str, PhaseCost]:
    """The phases of the recorded steps' own work.

    A trace often begins with the kernels of earlier steps, which are "unattributed". That phase is left out where the
    steps' busy time has no room for it.
    """
    attributed = {phase: cost for phase, cost in summary.phases.items() if phase != "unattributed"}
    compute_s = sum(cost.time_s or 0 for phase, cost in attributed.items() if phase != "communication")
    unattributed_s = summary.phases["unattributed"].time_s
    if summary.device.busy_s is None or not compute_s or not unattributed_s:
        return summary.phases
    room_s = summary.device.busy_s - (summary.exposed_communication_s or 0) - compute_s
    return attributed if unattributed_s > room_s + _ROUNDING_S else summary.phases


def own_rows(summary: Summary, rows: list[NamedCost]) -> list[NamedCost]:
    """Those of a summary's operators or kernels that belong to `own_phases`."""
    phases = own_phases(summary)
    return [row for row in rows if row.phase in phases]


def label(name: str) -> str:
    """A layer's name as it is shown. The model itself has an empty name."""
    return name or "(root)"


def ancestors(name: str) -> Iterator[str]:
    """The names of the modules that hold this one, from its parent up to the model's empty name."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def is_inside(name: str, ancestor: str) -> bool:
    """Whether a layer lies inside another, or is that layer itself."""
    return not ancestor or name == ancestor or name.startswith(f"{ancestor}.")


def modules_around(layers: dict[str, Layer], name: str) -> list[Layer]:
    """The modules that hold this one, the innermost first."""
    return [layers[ancestor] for ancestor in ancestors(name) if ancestor in layers]
