"""The rows of a summary's tables: layers, ranges, operators and kernels."""

from itertools import chain
from typing import Any

from lightning_gpuprof.analysis.totals.costs import CostCalculator
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.sizes import sizes_by_layer
from lightning_gpuprof.schema.collectives import Traffic
from lightning_gpuprof.schema.compiled import split_layers
from lightning_gpuprof.schema.records import PASSES, Work, WorkTable, total
from lightning_gpuprof.schema.summary import (
    LAYER_COSTS,
    Collective,
    Cost,
    Fused,
    LayerRow,
    NamedCost,
    RangeRow,
    Uncounted,
)


def layer_rows(run: RankRun, meter: CostCalculator) -> list[LayerRow]:
    """A row for each module, and then one for each kind of work outside modules."""
    summed, modules = run.tally.sum, run.model.layers
    works = {phase: summed.layers.get(phase, {}) for phase in LAYER_COSTS}
    sizes = sizes_by_layer(run)
    others = sorted({*chain(*works.values()), *(summed.saved_bytes or ())} - modules.keys())
    rows = []
    for name in (*modules, *others):
        figures: dict[str, Any] = {phase: meter.cost(by_layer.get(name)) for phase, by_layer in works.items()}
        for key, by_layer in sizes.items():
            figures[key] = None if by_layer is None else by_layer.get(name, 0)
        module_type = modules[name].type if name in modules else None
        if name in modules:
            figures["dtype"] = _main_dtype(works["forward"].get(name)) or modules[name].input_dtype
            figures["input_shapes"] = modules[name].input_shapes
        rows.append(LayerRow(name=name, type=module_type, calls=summed.layer_calls.get(name, 0), **figures))
    return rows


def _main_dtype(work: Work | None) -> str | None:
    """That of most of the FLOPs."""
    flops = {} if work is None else work.dtype_flops
    return max(flops.keys() - {"unknown"}, key=lambda dtype: (flops[dtype], dtype), default=None)


def range_rows(run: RankRun, meter: CostCalculator) -> list[RangeRow]:
    table = run.tally.sum.ranges
    rows = []
    for name, calls in run.tally.sum.range_calls.items():
        passes = {phase: meter.cost(table.get(phase, {}).get(name)) for phase in PASSES}
        rest = total(works[name] for phase, works in table.items() if phase not in PASSES and name in works)
        rows.append(RangeRow(name=name, calls=calls, **passes, other=meter.cost(rest)))
    return rows


def operator_rows(run: RankRun, meter: CostCalculator) -> list[NamedCost]:
    entries = _longest_first(run.tally.sum.operators)
    return [NamedCost(name, phase, meter.cost(work)) for name, phase, work in entries if work.time_ns or work.flops]


def kernel_rows(run: RankRun) -> list[NamedCost]:
    """FLOPs belong to operators, so a kernel has only its time."""
    return [
        NamedCost(name, phase, Cost(time_s=work.time_ns / 1e9, kernels=work.kernels))
        for name, phase, work in _longest_first(run.tally.sum.kernels)
    ]


def fused_rows(run: RankRun, meter: CostCalculator) -> list[Fused]:
    return [
        Fused(layers=list(split_layers(names)), phase=phase, time_s=meter.seconds(work.time_ns))
        for names, phase, work in _longest_first(run.tally.sum.fused)
    ]


def uncounted_rows(run: RankRun, meter: CostCalculator) -> list[Uncounted]:
    longest_first = sorted(run.tally.sum.uncounted_ns.items(), key=lambda entry: -entry[1])
    return [Uncounted(name, meter.seconds(time_ns or None)) for name, time_ns in longest_first]


def collective_rows(run: RankRun) -> list[Collective]:
    """The longest first."""
    rows = [
        Collective(
            name=name,
            count=traffic.count,
            bytes=None if traffic.unsized else traffic.bytes,
            time_s=traffic.time_ns / 1e9,
            bus_gb_per_s=_bus_gb_per_s(traffic),
        )
        for name, traffic in run.tally.sum.collectives.items()
    ]
    return sorted(rows, key=lambda row: -row.time_s)


def _bus_gb_per_s(traffic: Traffic) -> float | None:
    is_known = traffic.bus_bytes and traffic.time_ns and not traffic.unrated
    return traffic.bus_bytes / traffic.time_ns if is_known else None


def _longest_first(table: WorkTable) -> list[tuple[str, str, Work]]:
    entries = [(name, phase, work) for phase, rows in table.items() for name, work in rows.items()]
    return sorted(entries, key=lambda entry: (-entry[2].time_ns, -entry[2].flops))
