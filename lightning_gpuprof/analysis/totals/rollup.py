"""Adding layer rows up: by depth in the module tree, or by type."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

from lightning_gpuprof.schema.summary import Cost, LayerRow

_ADDING = attrgetter("flops", "time_s", "counted_time_s", "kernels", "moved_bytes", "net_bytes")


def per_step(total: float | None, steps: int) -> float | None:
    """A count stays a whole number where it can."""
    if total is None:
        return None
    return total // steps if isinstance(total, int) and total % steps == 0 else total / steps


def add_costs(costs: Sequence[Cost]) -> Cost:
    if len(costs) < 2:
        return costs[0] if costs else Cost(None, None, None, None, None)
    complete = all(cost.complete for cost in costs)
    flops, time_s, counted_time_s, kernels, moved_bytes, net_bytes = map(_sum, zip(*map(_ADDING, costs), strict=True))
    if not flops and not complete:
        flops = None
    working = [cost for cost in costs if cost.flops]
    rated = time_s and flops is not None and all(cost.flops_per_s is not None for cost in working if cost.time_s)
    shared = rated and working and all(cost.peak_share is not None for cost in working)
    return Cost(
        flops,
        time_s,
        flops / time_s if rated and flops is not None and time_s else None,
        counted_time_s,
        kernels,
        complete,
        sum((cost.peak_share or 0) * (cost.time_s or 0) for cost in working) / time_s if shared and time_s else None,
        moved_bytes if all(cost.moved_bytes for cost in working) else None,
        net_bytes,
    )


def add_rows(name: str, kind: str | None, calls: int, rows: Sequence[LayerRow]) -> LayerRow:
    costs = (
        add_costs([getattr(row, field) for row in rows]) for field in ("forward", "backward", "recompute", "other")
    )
    sizes = ("saved_bytes", "trainable_params", "param_bytes", "grad_bytes", "optimizer_bytes")
    return LayerRow(name, kind, calls, *costs, *(_sum(getattr(row, field) for row in rows) for field in sizes))  # type: ignore[arg-type,misc]


def depth_of(row: LayerRow) -> int:
    return row.name.count(".") + 1 if row.name and row.type is not None else 0


def by_depth(rows: Sequence[LayerRow], depth: int) -> list[LayerRow]:
    """Fold everything below `depth` into its ancestor there. The rows still add up to their phases."""
    named = {row.name: row for row in rows}
    groups = _grouped(rows, lambda row: ".".join(row.name.split(".")[:depth]))
    return [_fold(name, named.get(name), group) for name, group in groups.items()]


def subtrees(rows: Sequence[LayerRow]) -> list[LayerRow]:
    """Each module with all that is below it, parents before their children."""
    named = {row.name: row for row in rows}
    groups: dict[str, list[LayerRow]] = {}
    for row in rows:
        segments = row.name.split(".")
        for name in [".".join(segments[: count + 1]) for count in range(depth_of(row))] or [row.name]:
            groups.setdefault(name, []).append(row)
    return [_fold(name, named.get(name), group) for name, group in groups.items()]


def _fold(name: str, head: LayerRow | None, group: Sequence[LayerRow]) -> LayerRow:
    if len(group) == 1 and group[0] is head:
        return head
    calls = (head.calls if head else 0) or max(row.calls for row in group)
    return add_rows(name, head.type if head else "Module", calls, group)


def by_type(rows: Sequence[LayerRow]) -> list[LayerRow]:
    """One row for each module class, named after it."""
    return [
        add_rows(name, group[0].type, sum(row.calls for row in group), group)
        for name, group in _grouped(rows, lambda row: row.type or "").items()
    ]


def _grouped(rows: Sequence[LayerRow], key: Callable[[LayerRow], str]) -> dict[str, list[LayerRow]]:
    groups: dict[str, list[LayerRow]] = {}
    for row in rows:
        groups.setdefault(row.name if row.type is None else key(row), []).append(row)
    return groups


def _sum(values: Iterable[float | None]) -> Any:
    known = [value for value in values if value is not None]
    return sum(known) if known else None
