"""A step that fills the GPU, and the cheapest way down."""

from collections.abc import Iterator

from lightning_gpuprof.analysis.totals.history import memory_samples
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.schema.memory import (
    GpuMemory,
    Moment,
    Saving,
    describe_cost,
    describe_kinds,
    describe_place,
    describe_ways,
    listed_savings,
)
from lightning_gpuprof.schema.summary import Finding, Memory, Summary
from lightning_gpuprof.units import percent, scaled

_TIGHT_SHARE = 0.8  # of the memory that torch can have
_USEFUL_SHARE = 0.1  # of the peak


def tight_memory(summary: Summary, run: RankRun) -> Iterator[Finding]:
    memory = summary.memory
    if memory.gpus:
        yield from _fullest_gpu(memory.gpus)
        return
    used, capacity = memory.highest_bytes, memory.capacity_bytes
    if not used or not capacity:
        return
    excess = 0 if run.measures.ran else max(used, memory.reserved_bytes or 0) - capacity
    if used < _TIGHT_SHARE * capacity and excess <= 0:
        return
    of_capacity = f"{percent(used / capacity)} of the {scaled(capacity, 'B')} that torch can have on this GPU"
    if memory.peaks_outside_recording:
        yield _tight_outside_recording(memory, run, of_capacity)
        return
    if memory.at_peak is None:
        return
    sentences = [f"Memory peaks at {scaled(used, 'B')} {describe_place(memory.at_peak)}, {of_capacity}."]
    needed = excess if excess > 0 else _USEFUL_SHARE * used
    savings = listed_savings(memory.savings)
    sentences += _ways_down(savings, needed)
    if all(saving.bytes < needed for saving in savings):
        if savings and excess > 0:
            sentences.append("That is not enough to fit.")
        sentences.append(_beyond_savings(memory.at_peak))
    yield Finding("memory-tight", " ".join(sentences), layer=memory.at_peak.layer)


def _tight_outside_recording(memory: Memory, run: RankRun, of_capacity: str) -> Finding:
    """The ways down are those of the recorded steps, and may free nothing at this peak."""
    samples = memory_samples(run)
    reached = next(index for index, sample in enumerate(samples) if sample.peak_bytes == memory.run_peak_bytes)
    last = samples[reached].step
    first = min(last, samples[reached - 1].step + 1) if reached else run.periods[0].first_step
    when = f"around step {last:,}" if first == last else f"between steps {first:,} and {last:,}"
    recorded = f" The recorded steps reach only {scaled(memory.peak_bytes, 'B')}." if memory.peak_bytes else ""
    return Finding(
        "memory-tight",
        f"Memory peaks at {scaled(memory.run_peak_bytes, 'B')} {when}, {of_capacity}.{recorded} If the run evaluates "
        "there, use a smaller batch for that. Otherwise cap the length of a batch, or record that part of the run to "
        "see what fills the GPU.",
    )


def _fullest_gpu(gpus: list[GpuMemory]) -> Iterator[Finding]:
    """The ways down are those of all GPUs together, and may free nothing on the one that is full."""
    shares = [(gpu.peak_bytes / gpu.capacity_bytes, gpu) for gpu in gpus if gpu.capacity_bytes]
    shares.sort(key=lambda pair: pair[0])
    if not shares or shares[-1][0] < _TIGHT_SHARE:
        return
    (lowest, emptiest), (share, fullest) = shares[0], shares[-1]
    if lowest < _TIGHT_SHARE:
        advice = f"GPU {emptiest.index} peaks at {percent(lowest)}: move layers there, as with device_map's max_memory."
    else:
        advice = "No other GPU has room. Use a smaller batch, checkpoint more of the model, or train fewer parameters."
    yield Finding(
        "memory-tight",
        f"Memory on GPU {fullest.index} peaks at {scaled(fullest.peak_bytes, 'B')}, {percent(share)} of the "
        f"{scaled(fullest.capacity_bytes, 'B')} that torch can have there. {advice}",
    )


def _ways_down(savings: list[Saving], needed: float) -> Iterator[str]:
    """The cheapest. Where that frees too little, also the first that frees enough, or else the most."""
    if not savings:
        return
    cheapest, most = savings[0], max(savings, key=lambda saving: saving.bytes)
    chosen = next((saving for saving in savings if saving.bytes >= needed), most)
    yield f"The cheapest way down is {describe_ways(cheapest)}: about {scaled(cheapest.bytes, 'B')} less."
    yield describe_cost(cheapest)
    if chosen is not cheapest:
        yield f"For more room, use {describe_ways(chosen)}: about {scaled(chosen.bytes, 'B')} less."
        yield describe_cost(chosen)


def _beyond_savings(peak: Moment) -> str:
    of_model = sum(peak.bytes.get(kind) or 0 for kind in ("parameters", "gradients", "optimizer"))
    if 2 * of_model > peak.total_bytes:
        advice = "Train fewer parameters, quantize the frozen ones, or shard the model."
    else:
        advice = "Use a smaller batch with gradient accumulation, or checkpoint more of the model."
    return f"The peak holds {describe_kinds(peak.bytes)}. {advice}"
