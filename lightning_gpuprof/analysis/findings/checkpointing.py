"""Activation checkpointing in a run that has the memory to do without it."""

from collections.abc import Iterator

from lightning_gpuprof.analysis.findings.evidence import has_compiled_code, recorded_busy_s, time_per_step_s
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.rollup import around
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


def needless_checkpointing(summary: Summary, run: RankRun) -> Iterator[Finding]:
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
    """The recomputation that one switch ends. A library's leaves the user's own, such as that of a chunked loss."""
    rows = run.tally.sum.layers.get("recompute", {})
    of_libraries = {name: work for name, work in rows.items() if _switch_for(run, name) in _SWITCHES.values()}
    return of_libraries or {name: work for name, work in rows.items() if _switch_for(run, name)}


def _switch_for(run: RankRun, name: str) -> str | None:
    """None where a library recomputes and we know of no switch, as in reversible layers."""
    layers = run.model.layers
    libraries = [layer.library for layer in around(layers, name)]
    if switch := next((_SWITCHES[library] for library in libraries if library in _SWITCHES), None):
        return switch
    if name in layers:
        libraries.append(layers[name].library)
    return _OWN_SWITCH if set(libraries) <= {"", "torch", "torchvision"} else None


def _largest_batch_ratio(memory: Memory, run: RankRun) -> float:
    """How many times a recorded step's activations the largest step of the run may have."""
    ratio = 1.0
    recorded = [step.load.size for step in run.tally.steps if step.load and step.load.size]
    others = [cycle.load.size / cycle.steps for cycle in run.cycles if cycle.load and cycle.load.size]
    if recorded and len({*recorded, *others}) > 1:
        ratio = _UNSEEN_BATCH * max(*recorded, *others) * len(recorded) / sum(recorded)
    lasting = sum(size or 0 for size in (memory.param_bytes, memory.grad_bytes, memory.optimizer_bytes))
    if memory.run_peak_bytes and memory.peak_bytes and memory.peak_bytes > lasting:
        ratio = max(ratio, (memory.run_peak_bytes - lasting) / (memory.peak_bytes - lasting))
    return ratio
