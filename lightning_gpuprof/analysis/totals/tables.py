"""The rows of a summary's tables: layers, ranges, operators and kernels."""

from itertools import chain
from typing import Any

from lightning_gpuprof.analysis.totals.costs import CostCalculator
from lightning_gpuprof.analysis.totals.history import memory_samples
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.schema.collectives import Traffic
from lightning_gpuprof.schema.compiled import split_layers
from lightning_gpuprof.schema.diagnosis import Stretch
from lightning_gpuprof.schema.records import PASSES, Work, WorkTable, total
from lightning_gpuprof.schema.summary import (
    LAYER_COSTS,
    LAYER_SIZES,
    Collective,
    Cost,
    Fused,
    Gap,
    Interval,
    LayerRow,
    LayerSize,
    Memory,
    NamedCost,
    RangeRow,
    Stall,
    Timeline,
    Uncounted,
)

# MERGED
# The sizes of `schema.layer_sizes`, for each layer and for the whole model.


def sizes_by_layer(run: RankRun) -> dict[str, dict[str, int | None] | None]:
    """For each size, its value in each layer that has any; None for a size that the run did not measure."""
    return {size.key: _by_layer(run, size) for size in LAYER_SIZES}


def total_sizes(run: RankRun) -> dict[str, int | None]:
    """A total is unknown as soon as one layer's part is."""
    totals: dict[str, int | None] = {}
    for key, by_layer in sizes_by_layer(run).items():
        known = [size for size in (by_layer or {}).values() if size is not None]
        totals[key] = sum(known) if by_layer is not None and len(known) == len(by_layer) else None
    return totals


def memory_of(run: RankRun) -> Memory:
    totals: dict[str, Any] = {key: size for key, size in total_sizes(run).items() if key in Memory.__struct_fields__}
    summed = run.tally.sum
    reserved, capacity = summed.reserved_bytes, summed.peak.capacity_bytes if summed.peak else None
    memory = Memory(
        **totals,
        peak_bytes=max(summed.peak_bytes.values(), default=None),
        reserved_bytes=reserved,
        capacity_bytes=capacity,
        gpus=summed.gpus,
        run_peak_bytes=max((sample.peak_bytes for sample in memory_samples(run) if sample.peak_bytes), default=None),
    )
    needed = None if reserved is None else max(reserved, memory.run_peak_bytes or 0)
    limits = [(gpu.reserved_bytes, gpu.capacity_bytes) for gpu in summed.gpus] or [(needed, capacity)]
    verdicts = [used <= limit for used, limit in limits if used is not None and limit is not None]
    memory.fits = all(verdicts) if len(verdicts) == len(limits) else None
    if run.has_note("out-of-memory") and run.header.gpu:
        memory.fits = False
    if (peak := summed.peak) is not None and peak.moment.total_bytes == memory.peak_bytes:
        memory.at_peak, memory.largest = peak.moment, peak.largest
        memory.timeline, memory.savings = peak.timeline, peak.savings
    return memory


def _by_layer(run: RankRun, size: LayerSize) -> dict[str, int | None] | None:
    if not size.of_module:
        of_step: dict[str, int | None] | None = getattr(run.tally.sum, size.key)
        return of_step
    estimate_without_optimizer = not run.measures.ran and not run.tally.sum.updates
    if not run.model.measured or (size.key == "optimizer_bytes" and estimate_without_optimizer):
        return None
    if size.key == "grad_bytes" and run.has_note("no-gradient-sizes"):
        return None
    by_layer = {name: getattr(layer, size.key) for name, layer in run.model.layers.items()}
    return None if set(by_layer.values()) == {None} else by_layer


# MERGED
# The device's idle time in a summary: the stalls of all recorded steps, and the timeline of one.


def sees_gaps(run: RankRun) -> bool:
    return bool(run.timed.steps) and run.measures.kernels and run.measures.ran and not run.timed.sum.losses


def stall_rows(run: RankRun) -> list[Stall]:
    """The longest first."""
    rows: dict[object, Stall] = {}
    for stall in run.tally.sum.stalls if sees_gaps(run) else ():
        site = stall.site
        place = (site.layer, site.source, site.between)
        row = rows.setdefault((site.cause, place), Stall(site.cause, 0, 0, *place))
        row.idle_s += stall.idle_ns / 1e9
        row.count += stall.count
    return sorted((row for row in rows.values() if row.count or row.idle_s), key=lambda row: -row.idle_s)


def timeline_of(run: RankRun) -> Timeline | None:
    """That of the median step, among those with an update if there are any."""
    timelines = list(run.tally.timelines)
    if not timelines or not sees_gaps(run):
        return None
    with_host = [timeline for timeline in timelines if timeline.host] or timelines  # it may have finished long before
    whole = [timeline for timeline in with_host if timeline.updated] or with_host
    saved = sorted(whole, key=lambda timeline: timeline.duration_ns)[(len(whole) - 1) // 2]
    return Timeline(
        step=saved.step,
        duration_s=saved.duration_ns / 1e9,
        host=list(map(_interval, saved.host)),
        device=list(map(_interval, saved.device)),
        gaps=list(map(_gap, saved.gaps)),
    )


def _interval(stretch: Stretch) -> Interval:
    return Interval(stretch.name, stretch.start_ns / 1e9, stretch.duration_ns / 1e9, stretch.idle_ns / 1e9)


def _gap(gap: Stretch) -> Gap:
    return Gap(gap.name, gap.start_ns / 1e9, gap.duration_ns / 1e9, gap.layer, gap.source, gap.between)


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
