"""The tables of a summary, from the sum of the recorded steps: layers, memory, operators, kernels and idle time."""

from itertools import chain
from typing import Any

from msgspec import structs

from lightning_gpuprof.analysis.totals.costs import CostCalculator
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.schema.collectives import Traffic
from lightning_gpuprof.schema.compiled import split_layers
from lightning_gpuprof.schema.diagnosis import Stretch
from lightning_gpuprof.schema.records import PASSES, Copies, Work, WorkTable, total
from lightning_gpuprof.schema.summary import (
    LAYER_COSTS,
    LAYER_SIZES,
    Collective,
    CopyRow,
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


def layer_rows(run: RankRun, costs: CostCalculator) -> list[LayerRow]:
    """A row for each module in the model's order, and then one for each kind of work outside modules.

    A row has the layer's own work, without its children's, as a total over the recorded steps.
    """
    summed, modules = run.summed, run.model.layers
    work_by_phase = {phase: summed.layers.get(phase, {}) for phase in LAYER_COSTS}
    sizes = _sizes_by_layer(run)
    outside_modules = sorted({*chain(*work_by_phase.values()), *(summed.saved_bytes or ())} - modules.keys())
    rows = []
    for name in (*modules, *outside_modules):
        figures: dict[str, Any] = {phase: costs.of(by_layer.get(name)) for phase, by_layer in work_by_phase.items()}
        for key, size_by_layer in sizes.items():
            figures[key] = None if size_by_layer is None else size_by_layer.get(name, 0)
        module = modules.get(name)
        if module is not None:
            figures["dtype"] = _main_dtype(work_by_phase["forward"].get(name)) or module.input_dtype
            figures["input_shapes"] = module.input_shapes
        module_type = None if module is None else module.type
        rows.append(LayerRow(name=name, type=module_type, calls=summed.layer_calls.get(name, 0), **figures))
    return rows


def _main_dtype(work: Work | None) -> str | None:
    """The dtype in which most of the FLOPs run."""
    flops = {} if work is None else work.dtype_flops
    return max(flops.keys() - {"unknown"}, key=lambda dtype: (flops[dtype], dtype), default=None)


def total_sizes(run: RankRun) -> dict[str, int | None]:
    """Each size of `LAYER_SIZES` for the whole model. A total is unknown as soon as one layer's part is."""
    totals: dict[str, int | None] = {}
    for key, by_layer in _sizes_by_layer(run).items():
        known = [size for size in (by_layer or {}).values() if size is not None]
        totals[key] = sum(known) if by_layer is not None and len(known) == len(by_layer) else None
    return totals


def _sizes_by_layer(run: RankRun) -> dict[str, dict[str, int | None] | None]:
    """For each size, its value in each layer that has any; None for a size that the run did not measure."""
    return {size.key: _one_size_by_layer(run, size) for size in LAYER_SIZES}


def _one_size_by_layer(run: RankRun, size: LayerSize) -> dict[str, int | None] | None:
    if not size.of_module:
        of_step: dict[str, int | None] | None = getattr(run.summed, size.key)
        return of_step
    estimate_without_optimizer = not run.measures.ran and not run.summed.updates
    if not run.model.measured or (size.key == "optimizer_bytes" and estimate_without_optimizer):
        return None
    if size.key == "grad_bytes" and run.has_note("no-gradient-sizes"):
        return None
    by_layer = {name: getattr(layer, size.key) for name, layer in run.model.layers.items()}
    return None if set(by_layer.values()) == {None} else by_layer


def memory_of(run: RankRun) -> Memory:
    """The model's sizes, the peaks, and what was alive at the highest recorded one if that is known."""
    totals: dict[str, Any] = {key: size for key, size in total_sizes(run).items() if key in Memory.__struct_fields__}
    summed, peak = run.summed, run.summed.peak
    memory = Memory(
        **totals,
        peak_bytes=max(summed.peak_bytes.values(), default=None),
        reserved_bytes=summed.reserved_bytes,
        capacity_bytes=peak.capacity_bytes if peak else None,
        gpus=summed.gpus,
        run_peak_bytes=max((sample.peak_bytes for sample in run.memory_samples() if sample.peak_bytes), default=None),
    )
    memory.fits = _fits(run, memory)
    if peak is not None and peak.moment.total_bytes == memory.peak_bytes:
        memory.at_peak, memory.largest = peak.moment, peak.largest
        memory.timeline, memory.savings = peak.timeline, peak.savings
    return memory


def _fits(run: RankRun, memory: Memory) -> bool | None:
    """Whether what the allocator reserves fits each GPU. None where a level or a capacity is unknown."""
    if run.has_note("out-of-memory") and run.header.gpu:
        return False
    if memory.gpus:
        limits = [(gpu.reserved_bytes, gpu.capacity_bytes) for gpu in memory.gpus]
    else:
        needed = None if memory.reserved_bytes is None else max(memory.reserved_bytes, memory.run_peak_bytes or 0)
        limits = [(needed, memory.capacity_bytes)]
    verdicts = [used <= limit for used, limit in limits if used is not None and limit is not None]
    return all(verdicts) if len(verdicts) == len(limits) else None


def range_rows(run: RankRun, costs: CostCalculator) -> list[RangeRow]:
    """A row for each range that the user's code opened."""
    table = run.summed.ranges
    rows = []
    for name, calls in run.summed.range_calls.items():
        passes = {phase: costs.of(table.get(phase, {}).get(name)) for phase in PASSES}
        rest = total(works[name] for phase, works in table.items() if phase not in PASSES and name in works)
        rows.append(RangeRow(name=name, calls=calls, **passes, other=costs.of(rest)))
    return rows


def operator_rows(run: RankRun, costs: CostCalculator) -> list[NamedCost]:
    """A row for each operator in each phase, the longest first."""
    entries = _longest_first(run.summed.operators)
    return [NamedCost(name, phase, costs.of(work)) for name, phase, work in entries if work.time_ns or work.flops]


def kernel_rows(run: RankRun) -> list[NamedCost]:
    """A row for each kernel in each phase, the longest first. FLOPs belong to operators, so a kernel has none."""
    return [
        NamedCost(name, phase, Cost(time_s=work.time_ns / 1e9, kernels=work.kernels))
        for name, phase, work in _longest_first(run.summed.kernels)
    ]


def fused_rows(run: RankRun, costs: CostCalculator) -> list[Fused]:
    """A row for each set of layers that compiled kernels serve together, the longest first."""
    return [
        Fused(layers=list(split_layers(names)), phase=phase, time_s=costs.seconds(work.time_ns))
        for names, phase, work in _longest_first(run.summed.fused)
    ]


def uncounted_rows(run: RankRun, costs: CostCalculator) -> list[Uncounted]:
    """A row for each operator that has no FLOP formula, the longest first."""
    longest_first = sorted(run.summed.uncounted_ns.items(), key=lambda entry: -entry[1])
    return [Uncounted(name, costs.seconds(time_ns or None)) for name, time_ns in longest_first]


def _longest_first(table: WorkTable) -> list[tuple[str, str, Work]]:
    entries = [(name, phase, work) for phase, rows in table.items() for name, work in rows.items()]
    return sorted(entries, key=lambda entry: (-entry[2].time_ns, -entry[2].flops))


def collective_rows(run: RankRun) -> list[Collective]:
    """A row for each kind of collective, the longest first."""
    rows = [
        Collective(
            name=name,
            count=traffic.count,
            bytes=None if traffic.unsized else traffic.bytes,
            time_s=traffic.time_ns / 1e9,
            bus_gb_per_s=_bus_gb_per_s(traffic),
        )
        for name, traffic in run.summed.collectives.items()
    ]
    return sorted(rows, key=lambda row: -row.time_s)


def _bus_gb_per_s(traffic: Traffic) -> float | None:
    is_known = traffic.bus_bytes and traffic.time_ns and not traffic.unrated
    return traffic.bus_bytes / traffic.time_ns if is_known else None


def copy_rows(run: RankRun) -> list[CopyRow]:
    """A row for each direction. Where one step copies the batches of a whole update, each step is given one batch."""
    rows = []
    for direction, copies in run.summed.copies.items():
        if direction == "to_device" and (fetched := run.summed.fetched_batches):
            copies = Copies(*(figure * len(run.steps) // fetched for figure in structs.astuple(copies)))
        rows.append(
            CopyRow(
                direction=direction,
                count=copies.count,
                time_s=copies.time_ns / 1e9,
                bytes=copies.bytes or None,
                pageable=None if copies.maybe_pageable else copies.pageable,
                overlapped_s=copies.overlapped_ns / 1e9,
            )
        )
    return rows


def stall_rows(run: RankRun) -> list[Stall]:
    """The GPU's idle time, with a row for each cause and place, the longest first."""
    rows: dict[object, Stall] = {}
    for stall in run.summed.stalls if run.sees_gaps else ():
        site = stall.site
        place = (site.layer, site.source, site.between)
        row = rows.setdefault((site.cause, place), Stall(site.cause, 0, 0, *place))
        row.idle_s += stall.idle_ns / 1e9
        row.count += stall.count
    return sorted((row for row in rows.values() if row.count or row.idle_s), key=lambda row: -row.idle_s)


def timeline_of(run: RankRun) -> Timeline | None:
    """The timeline of the recorded step of median length, preferring steps that have an update."""
    timelines = list(run.recorded.timelines)
    if not timelines or not run.sees_gaps:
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
