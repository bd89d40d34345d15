"""What a reader must know to take the figures rightly, and why any of them is unknown."""

from collections.abc import Iterator

from lightning_gpuprof.analysis.findings.compile_notes import on_compiled_code
from lightning_gpuprof.analysis.findings.peak_notes import on_peak
from lightning_gpuprof.analysis.findings.step_time_notes import on_steady_steps
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.selection import format_numbers
from lightning_gpuprof.units import percent

_PROFILE_WITH_US = "Profile the run with GPUProfiler or profile() to get more."
_LOSSES = {
    "replay": "Kernels of a replayed CUDA graph have no record, as happens on ROCm before 7.2.2.",
    "end": "The profiler's buffers filled up, and the kernels from then until the step's end have no record.",
}
_SAVED_BY_LIFETIME = (
    "saved-bytes-partly",
    "Saved bytes are what forward allocates and backward frees, by the layer that allocates it, as torch did not show "
    "what the autograd graph holds. They leave out the batch, and outputs that your code keeps.",
)


def notes_for(summary: Summary, run: RankRun) -> list[Finding]:
    recorded = [(note.id, note.message) for note in run.notes]
    if summary.memory.saved_bytes is not None:  # the graph was out of sight, but the allocations were not
        recorded = [_SAVED_BY_LIFETIME if key == "no-saved-bytes" else (key, message) for key, message in recorded]
    rules = (
        _on_steps,
        on_steady_steps,
        _on_gpus,
        _on_times,
        _on_flops,
        _on_an_unexplained_peak,
        on_compiled_code,
        on_peak,
        _on_what_a_trace_lacks,
    )
    said = {note.id for note in run.notes}  # whoever recorded a note knew the cause better
    derived = [(key, message) for rule in rules for key, message in rule(summary, run) if key not in said]
    return [Finding(key, message, "note") for key, message in recorded + derived]


def _on_steps(summary: Summary, run: RankRun) -> Iterator[tuple[str, str]]:
    live = run.model.measured and run.measures.ran
    if summary.partial:
        yield (
            "partial",
            f"Partial: the run ended inside the selection. Recorded: steps {format_numbers(summary.steps)}.",
        )
    if live and summary.stage == "fit" and not run.tally.sum.updates:
        yield "no-update", "No optimizer update fell in the selected steps, so its cost is missing. Select more steps."
    if live and summary.step_time_s is None:
        yield "no-step-time", "Step time is unknown: no whole update cycle ran unprofiled."
    has_rates = summary.samples_per_s or summary.tokens_per_s
    if len(summary.job.ranks) < summary.job.world_size:
        cover = f"the job figures cover only rank {format_numbers(summary.job.ranks)}"
        effect = ", so its samples and tokens a second are unknown" if has_rates else ""
        yield "ranks-missing", f"Of {summary.job.world_size} ranks, {cover}{effect}."
    elif summary.job.world_size > 1 and has_rates:
        yield from _on_job_rates(summary, run.tally.sum.ranks_per_batch)
    lacks_rate = summary.job.flops is not None and summary.job.flops_per_s is None
    if len(summary.job.ranks) > 1 and lacks_rate and run.measures.times:
        yield "no-job-rate", "The job's rate is unknown: the ranks did not all time the same number of steps."


def _on_job_rates(summary: Summary, ranks_per_batch: int | None) -> Iterator[tuple[str, str]]:
    if ranks_per_batch is None:
        yield (
            "shared-batches",
            "The job's samples and tokens a second are unknown: ranks exchange activations, so several may work on "
            "one batch. Multiply this rank's rates by the number of ranks that get different batches.",
        )
    elif not (summary.job.samples_per_s or summary.job.tokens_per_s):
        yield "ranks-missing", "The job's samples and tokens a second are unknown, as those of some ranks are."
    elif ranks_per_batch > 1:
        message = f"{ranks_per_batch} ranks work on each batch, by tensor parallelism. The job's rates count it once."
        yield "shared-batches", message


def _on_gpus(summary: Summary, run: RankRun) -> Iterator[tuple[str, str]]:
    if (count := run.header.gpu_count) == 1:
        return
    if run.measures.kernels:
        times = "Kernel times are of all of them, and the step is idle only while none works."
    else:
        times = "CUDA events time only the first: the others' work counts where it waits for them."
    yield "several-gpus", f"The model lies on {count} GPUs, and MFU is against {count} times one's peak. {times}"


def _on_times(summary: Summary, run: RankRun) -> Iterator[tuple[str, str]]:
    if run.timed.steps and run.untimed.steps:
        missing = format_numbers(step.step for step in run.untimed.steps)
        yield (
            "steps-without-kernels",
            f"No kernels were recorded for steps {missing}, so they are left out: "
            f"every figure is of steps {format_numbers(summary.steps)}.",
        )
    elif not run.timed.steps and run.measures.times:
        yield "no-kernels", "No kernels were recorded, so times and rates are unknown."
    if run.measures.on_host and summary.device.gpu:
        yield (
            "host-time-only",
            "The work ran on a GPU, but no kernels were recorded: times are the host's, and rates are unknown."
            + ("" if run.model.measured else " Record with ProfilerActivity.CUDA among the activities."),
        )
    elif losses := [_LOSSES[loss] for loss in run.tally.sum.losses if loss in _LOSSES]:
        effect = " So times are low, and rates and idle time are unknown." if run.timed.steps else ""
        yield "kernels-missing", f"{' '.join(losses)}{effect} timer='events' needs no such records."
    elif run.timed.steps and (missing_kernels := run.timed.sum.lost_kernels):
        yield "kernels-missing", f"{missing_kernels:,} launches have no kernel record, so times are low and rates high."
    lost = summary.phases["unattributed"]
    if lost.kernels and lost.time_s:
        share = lost.time_s / sum(cost.time_s or 0 for cost in summary.phases.values())
        step_time = "" if run.has_note("no-steps") else ", and the step time leaves out the earlier ones"
        yield (
            "unattributed",
            f"{lost.kernels:,} kernels ({percent(share)} of all kernel time) are unattributed: they were launched "
            f"before the first step, or their launch has no record. They are in no rate{step_time}.",
        )


def _on_flops(summary: Summary, run: RankRun) -> Iterator[tuple[str, str]]:
    if any(run.phase(phase).unknown for phase in PASSES):
        yield (
            "no-shapes",
            "FLOPs are unknown where operators were recorded without the shapes or arguments that their formulas "
            "need. Record with record_shapes=True (under nsys, inside emit_nvtx), or with the GPUProfiler callback.",
        )
    if summary.uncounted:
        yield (
            "uncounted",
            "Some work has no FLOP formula, so figures marked + are lower bounds. register_flops adds a formula.",
        )
    if summary.memory.saved_bytes is not None and summary.device.gpu and summary.memory.peak_bytes is None:
        yield "no-peak-memory", "Peak memory is unknown: only the kernels timer records the device's allocations."


def _on_an_unexplained_peak(summary: Summary, run: RankRun) -> Iterator[tuple[str, str]]:
    if run.model.measured and run.tally.sum.peak is not None and summary.memory.at_peak is None:
        yield (
            "peak-unexplained",
            "What the peak holds is unknown: a step that was recorded lightly went higher than the one that it "
            "repeats. With keep_trace, every step is recorded in full.",
        )


def _on_what_a_trace_lacks(summary: Summary, run: RankRun) -> Iterator[tuple[str, str]]:
    """For another profiler's file: each missing part, with the way to record it."""
    if run.model.measured or run.cycles:
        return
    from_nsys = not run.measures.operators
    if summary.stage == "inference":
        yield "no-backward", "The trace has no backward pass and no optimizer step, so it is shown as inference."
    elif run.timed.steps and not run.phase("backward").time_ns and not run.tally.sum.updates:
        how = "inside emit_nvtx" if from_nsys else "with ProfilerActivity.CPU too"
        yield "no-backward", f"The trace marks no backward pass, so any that ran is in the phase other. Record {how}."
    if not run.model.layers:
        how = "Record with 'lightning-gpuprof nsys'." if from_nsys else "Record with with_stack=True."
        yield "no-layers", f"No layer table: the trace has no module events. {how}"
    if summary.memory.peak_bytes is None and summary.device.gpu:
        how = "Only torch.profiler records them," if from_nsys else "Record"
        yield "no-peak-memory", f"Peak memory is unknown: the trace has no allocations. {how} with profile_memory=True."
    yield (
        "trace-only",
        "A trace has no unprofiled step time, no rates that follow from it, and no sizes of parameters or saved "
        f"activations. {_PROFILE_WITH_US}",
    )
