"""The sizes of `schema.layer_sizes`, for each layer and for the whole model."""

from typing import Any

from lightning_gpuprof.analysis.totals.history import memory_samples
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.schema.summary import LAYER_SIZES, LayerSize, Memory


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
