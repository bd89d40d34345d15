"""Rules for the GPU's memory: a step that fills it, and checkpointing where there is room to do without."""

from collections.abc import Iterator

from lightning_gpuprof.analysis.findings.evidence import has_compiled_code, recorded_busy_s, time_per_step_s
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.rollup import modules_around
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
from lightning_gpuprof.schema.records import Work
from lightning_gpuprof.schema.summary import Finding, Memory, Summary
from lightning_gpuprof.units import percent, scaled, seconds

_RECOMPUTE_SHARE = 0.05  # of the GPU's busy time
_SAFE_SHARE = 0.7  # of the capacity; the rest is for fragmentation and for workspaces
_UNSEEN_BATCH = 2  # where batches vary, a later one may be so many times the largest that was seen
_OWN_SWITCH = "call the blocks directly, without torch.utils.checkpoint"
_SWITCHES = {
    "transformers": "give the Trainer gradient_checkpointing=False (activation_checkpointing in newer releases), and "
    "leave out any call that enables it, as peft's prepare_model_for_kbit_training does by default",
    "diffusers": "leave out enable_gradient_checkpointing()",
    "timm": "call set_grad_checkpointing(False)",
}

_TIGHT_SHARE = 0.8  # of the memory that torch can have
_USEFUL_SHARE = 0.1  # of the peak: a way down should free this much


def memory_tight(summary: Summary, run: RankRun) -> Iterator[Finding]:
    """``memory-tight``: the peak is close to the GPU's capacity, or beyond it. It names the cheapest way down."""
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
    """The finding for a peak outside the recorded steps, at which their ways down may free nothing."""
    samples = run.memory_samples()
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
    """The finding for a model on several GPUs. The ways down are of all together, and may not help the full one."""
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
    """Sentences on the cheapest way. If that frees too little, also on the first that frees enough, or the largest."""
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
    """The advice where no listed way frees enough, by whether the model or its activations fill the GPU."""
    of_model = sum(peak.bytes.get(kind) or 0 for kind in ("parameters", "gradients", "optimizer"))
    if 2 * of_model > peak.total_bytes:
        advice = "Train fewer parameters, quantize the frozen ones, or shard the model."
    else:
        advice = "Use a smaller batch with gradient accumulation, or checkpoint more of the model."
    return f"The peak holds {describe_kinds(peak.bytes)}. {advice}"


def needless_checkpointing(summary: Summary, run: RankRun) -> Iterator[Finding]:
    """``needless-checkpointing``: the step recomputes activations, though they would fit with room to spare."""
    memory = summary.memory
    used, capacity = memory.highest_bytes, memory.capacity_bytes
    # A compiler plans its memory anew, and recomputes on its own account.
    if not used or not capacity or memory.fits is False or memory.gpus or has_compiled_code(run):
        return
    rows = _switchable_rows(run)
    time_s, busy = time_per_step_s(run, sum(work.time_ns for work in rows.values())), recorded_busy_s(summary)
    if not time_s or not busy or time_s < _RECOMPUTE_SHARE * busy:
        return
    kept = run.phase("recompute").net_bytes / len(summary.steps)  # what recomputation leaves behind for backward
    needed = used + kept * _largest_batch_ratio(memory, run)
    if kept <= 0 or needed > _SAFE_SHARE * capacity:
        return
    switch = _switch_for(run, max(rows, key=lambda name: rows[name].time_ns))
    message = (
        f"Checkpointing runs forward again for {seconds(time_s)}, {percent(time_s / busy)} of the GPU's work, to save "
        f"memory that is not short. The peak is {scaled(used, 'B')}, and would be at most about {scaled(needed, 'B')} "
        f"without it, of {scaled(capacity, 'B')}. Turn it off: {switch}."
    )
    yield Finding("needless-checkpointing", message, saves_s=time_s)


def _switchable_rows(run: RankRun) -> dict[str, Work]:
    """The recomputation that one switch ends, by layer.

    A library's switch leaves the user's own checkpointing on, such as that of a chunked loss.
    """
    rows = run.summed.layers.get("recompute", {})
    of_libraries = {name: work for name, work in rows.items() if _switch_for(run, name) in _SWITCHES.values()}
    return of_libraries or {name: work for name, work in rows.items() if _switch_for(run, name)}


def _switch_for(run: RankRun, name: str) -> str | None:
    """How to turn this layer's checkpointing off. None where a library has no switch, as in reversible layers."""
    layers = run.model.layers
    libraries = [layer.library for layer in modules_around(layers, name)]
    if switch := next((_SWITCHES[library] for library in libraries if library in _SWITCHES), None):
        return switch
    if name in layers:
        libraries.append(layers[name].library)
    return _OWN_SWITCH if set(libraries) <= {"", "torch", "torchvision"} else None


def _largest_batch_ratio(memory: Memory, run: RankRun) -> float:
    """How many times a recorded step's activations the largest step of the run may have."""
    ratio = 1.0
    recorded = [step.load.size for step in run.steps if step.load and step.load.size]
    others = [cycle.load.size / cycle.steps for cycle in run.cycles if cycle.load and cycle.load.size]
    if recorded and len({*recorded, *others}) > 1:
        ratio = _UNSEEN_BATCH * max(*recorded, *others) * len(recorded) / sum(recorded)
    lasting = sum(size or 0 for size in (memory.param_bytes, memory.grad_bytes, memory.optimizer_bytes))
    if memory.run_peak_bytes and memory.peak_bytes and memory.peak_bytes > lasting:
        ratio = max(ratio, (memory.run_peak_bytes - lasting) / (memory.peak_bytes - lasting))
    return ratio
