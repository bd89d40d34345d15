"""Notes: what a reader must know to read the figures rightly, and why any of them is unknown."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from lightning_gpuprof.analysis.totals.costs import CostCalculator
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.rollup import label
from lightning_gpuprof.analysis.totals.steady_steps import ENOUGH_STEPS, steady_cycles, steps_in
from lightning_gpuprof.analysis.totals.throughput import Throughput
from lightning_gpuprof.schema.records import CUPTI_REMEDY, PASSES, PHASES, Work, WorkTable, total
from lightning_gpuprof.schema.summary import LAYER_COSTS, Cost, Finding, Summary
from lightning_gpuprof.selection import format_numbers
from lightning_gpuprof.units import percent, plural, seconds

_Notes = Iterator[tuple[str, str]]  # the id and the message of each

_NOTABLE_WAIT_SHARE = 0.05  # of a step

_NAMES_SHOWN = 3
_FOR_A_LIVE_RUN = (
    "For a row for each layer, use the default back end, Inductor, and start the profiler before the model's first "
    "call, or call torch.compiler.reset() as it starts. Otherwise compile blocks one by one."
)
_FOR_A_TRACE = "Profile the run with GPUProfiler or profile() to get a row for each layer."

_PROFILE_WITH_US = "Profile the run with GPUProfiler or profile() to get more."
_LOST_KERNELS = {
    "replay": "Kernels of a replayed CUDA graph have no record, as happens on ROCm before 7.2.2.",
    "end": "The profiler's buffers filled up, and the kernels from then until the step's end have no record.",
}
_ALL_ROWS = (
    "Grouped matmuls are counted with all their rows. If their offsets leave some out, executed FLOPs and shares of "
    "peak are too high."
)
_ALL_BLOCKS = (
    "The FLOPs of flex_attention are of all its blocks, and no trace tells which of them its mask skips. So executed "
    "FLOPs, shares of peak, MFU and HFU are unknown wherever it has more than a few percent of the FLOPs."
)
_SAVED_BY_LIFETIME = (
    "saved-bytes-partly",
    "Saved bytes are what forward allocates and backward frees, by the layer that allocates it, as torch did not show "
    "what the autograd graph holds. They leave out the batch, and outputs that your code keeps.",
)


def notes_for(summary: Summary, run: RankRun) -> list[Finding]:
    """The notes that capture saved, and then those that follow from the figures."""
    recorded = [(note.id, note.message) for note in run.notes]
    if summary.memory.saved_bytes is not None:  # the graph was out of sight, but the allocations were not
        recorded = [_SAVED_BY_LIFETIME if key == "no-saved-bytes" else (key, message) for key, message in recorded]
    rules = (
        _on_steps,
        _on_steady_steps,
        _on_gpus,
        _on_times,
        _on_flops,
        _on_an_unexplained_peak,
        _on_compiled_code,
        _on_peak_shares,
        _on_what_a_trace_lacks,
    )
    said = {note.id for note in run.notes}  # whoever recorded a note knew the cause better
    derived = [(key, message) for rule in rules for key, message in rule(summary, run) if key not in said]
    return [Finding(key, message, "note") for key, message in recorded + derived]


def _on_steps(summary: Summary, run: RankRun) -> _Notes:
    """Notes on which steps and ranks the figures cover."""
    live = run.model.measured and run.measures.ran
    if summary.partial:
        yield (
            "partial",
            f"Partial: the run ended inside the selection. Recorded: steps {format_numbers(summary.steps)}.",
        )
    if live and summary.stage == "fit" and not run.summed.updates:
        yield "no-update", "No optimizer update fell in the selected steps, so its cost is missing. Select more steps."
    if live and summary.step_time_s is None:
        yield "no-step-time", "Step time is unknown: no whole update cycle ran unprofiled."
    has_rates = summary.samples_per_s or summary.tokens_per_s
    if len(summary.job.ranks) < summary.job.world_size:
        cover = f"the job figures cover only rank {format_numbers(summary.job.ranks)}"
        effect = ", so its samples and tokens a second are unknown" if has_rates else ""
        yield "ranks-missing", f"Of {summary.job.world_size} ranks, {cover}{effect}."
    elif summary.job.world_size > 1 and has_rates:
        yield from _on_job_rates(summary, run.summed.ranks_per_batch)
    lacks_rate = summary.job.flops is not None and summary.job.flops_per_s is None
    if len(summary.job.ranks) > 1 and lacks_rate and run.measures.times:
        yield "no-job-rate", "The job's rate is unknown: the ranks did not all time the same number of steps."


def _on_job_rates(summary: Summary, ranks_per_batch: int | None) -> _Notes:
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


def _on_steady_steps(summary: Summary, run: RankRun) -> _Notes:
    """Notes on the step time, and on the figures that are taken over it."""
    if not run.periods:  # a trace, an estimate or a profile of format 1
        return
    if run.progress.is_running:
        last = run.periods[-1].first_step + run.periods[-1].steps - 1
        yield "unfinished", f"The run is still going, or was killed. Its history is saved up to step {last:,}."
    yield from _on_a_short_run(run)
    yield from _on_cupti(run)
    yield from _on_data(summary, run)
    throughput = Throughput(run, CostCalculator(run))
    if throughput.work_differs:
        yield (
            "work-differs",
            "The recorded steps do other work than the rest of the run, as when layers are unfrozen or the model "
            "changes, so MFU and the idle share are unknown. Record steps all through the run, with 'every'.",
        )
    elif throughput.work_is_unknown:
        yield (
            "work-differs",
            "The model's inputs vary in size, each by itself, and the recorded steps do not tell what each costs. "
            "So MFU and the idle share are unknown. Record more steps.",
        )


def _on_a_short_run(run: RankRun) -> _Notes:
    steps, prefetched = steps_in(steady_cycles(run)), run.progress.prefetched
    enough = max(ENOUGH_STEPS, 2 * prefetched)
    if steps >= enough or not (steps or prefetched):
        return
    if steps:
        what = f"The step time is of only {plural(steps, 'unprofiled step')}"
    else:
        what = f"The unprofiled steps may all have lived off the {prefetched} batches that were prefetched"
    advice = f"Let it run {2 * enough} steps past the selected ones."
    yield "short-run", f"The run is too short for a steady step time. {what}. {advice}"


def _on_cupti(run: RankRun) -> _Notes:
    if (slowdown := run.progress.slowdown) is None or not (cycles := steady_cycles(run)):
        return
    cost_ns = slowdown.after_ns - slowdown.before_ns
    if cycles[0].with_cupti:
        counted = "are of later steps with that share taken off, as those before it are too few to stand for the run"
    else:
        counted = f"are of {plural(steps_in(cycles), 'step')} before it"
    yield (
        "cupti-attached",
        f"torch leaves CUPTI attached, and steps after the window were {percent(cost_ns / slowdown.before_ns)} "
        f"({seconds(cost_ns / 1e9)}) slower. The step time and the rates {counted}. {CUPTI_REMEDY}",
    )


def _on_data(summary: Summary, run: RankRun) -> _Notes:
    step_s, wait_s, fetched = summary.step_time_s, summary.data_wait_s, run.summed.fetched_batches
    if step_s and wait_s is None:
        yield (
            "data-wait-inferred",
            "The batches come from no DataLoader, and an evaluation or a checkpoint follows each update. "
            "The wait for them is unknown, and the step time may lack it.",
        )
    elif step_s and wait_s and not run.progress.has_loader and wait_s > _NOTABLE_WAIT_SHARE * step_s:
        message = "The batches come from no DataLoader, so the data wait is all the time between two steps."
        yield "data-wait-inferred", message
    if fetched is not None and fetched != len(summary.steps):
        held = f"{fetched}, and a step is given the time of one" if fetched else "none, so their time is unknown"
        yield (
            "fetched-ahead",
            "The Trainer fetches and copies the batches of a whole update in its first step. "
            f"The recorded steps hold {held}.",
        )


def _on_gpus(summary: Summary, run: RankRun) -> _Notes:
    if (count := run.header.gpu_count) == 1:
        return
    if run.measures.kernels:
        times = "Kernel times are of all of them, and the step is idle only while none works."
    else:
        times = "CUDA events time only the first: the others' work counts where it waits for them."
    yield "several-gpus", f"The model lies on {count} GPUs, and MFU is against {count} times one's peak. {times}"


def _on_times(summary: Summary, run: RankRun) -> _Notes:
    """Notes on kernels that have no record, or no place."""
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
    elif losses := [_LOST_KERNELS[loss] for loss in run.summed.losses if loss in _LOST_KERNELS]:
        effect = " So times are low, and rates and idle time are unknown." if run.timed.steps else ""
        yield "kernels-missing", f"{' '.join(losses)}{effect} timer='events' needs no such records."
    elif run.timed.steps and (missing_kernels := run.timed.summed.lost_kernels):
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


def _on_flops(summary: Summary, run: RankRun) -> _Notes:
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


def _on_an_unexplained_peak(summary: Summary, run: RankRun) -> _Notes:
    if run.model.measured and run.summed.peak is not None and summary.memory.at_peak is None:
        yield (
            "peak-unexplained",
            "What the peak holds is unknown: a step that was recorded lightly went higher than the one that it "
            "repeats. With keep_trace, every step is recorded in full.",
        )


def _on_compiled_code(summary: Summary, run: RankRun) -> _Notes:
    """Notes on how to read the rows of compiled code."""
    summed = run.summed
    if summed.compiled:
        remedy = _FOR_A_LIVE_RUN if run.model.layers else _FOR_A_TRACE
        yield "compiled", f"A compiled region is one row here: {_listed(summed.compiled)}. {remedy}"
    if any(entry.time_s for entry in summary.fused):
        yield (
            "fused",
            "A compiled kernel that serves several layers is timed in the layer that holds them all. The times of "
            "those layers themselves are lower bounds, and their rates upper bounds.",
        )
    if summed.unsplit_replays:
        if run.measures.kernels and run.measures.operators:
            cause = "its kernels could not be matched with the launches that it captured"
        else:
            cause = "only the kernels timer sees into a replay"
        yield (
            "cuda-graphs",
            f"The FLOPs and time of a whole CUDA graph are in the row of {_listed(summed.unsplit_replays)}, "
            f"as {cause}. For a row for each layer, profile once without CUDA graphs: they run the same kernels.",
        )


def _listed(rows: Sequence[str]) -> str:
    names = ", ".join(map(label, rows[:_NAMES_SHOWN]))
    return names + (" and others" if len(rows) > _NAMES_SHOWN else "")


def _on_peak_shares(summary: Summary, run: RankRun) -> _Notes:
    """Notes on shares of the device's peak rate: why one is missing, may be too high, or is above 100%."""
    unrated = [dtype for dtype in summary.device.dtype_flops if dtype not in summary.device.peak_flops_per_s]
    if summary.device.gpu and unrated and run.timed.steps:
        what = "the trace has no dtypes" if "unknown" in unrated else f"no {unrated[0]} peak is known for this device"
        option = "report --peak-tflops" if run.measures.predicts else "peak_tflops (or --peak-tflops)"
        yield "no-peak", f"No share of peak: {what}. Set {option} to get one."
    whole = total(map(run.phase, PHASES))
    counted_whole = {_ALL_ROWS: whole.upper_bounds, _ALL_BLOCKS: whole.block_masked_flops}
    if any(counted_whole.values()):
        yield "upper-bound", " ".join(sentence for sentence, applies in counted_whole.items() if applies)
    highest = max(_peak_shares(summary, run), key=attrgetter("share"), default=None)
    if highest is not None and highest.share > 1:
        reasons = "; or ".join(_reasons_for_more_than_peak(highest, summary, run))
        yield "above-peak", f"{highest.what} is at {percent(highest.share)} of the peak. Likely reason: {reasons}."


class _PeakShare(NamedTuple):
    """A part of the run that has a share of the device's peak rate."""

    share: float  # of the peak
    what: str
    work: Work
    kinds: str  # a layer's type, or the names of the operators that it may hold
    is_layer: bool = False


def _peak_shares(summary: Summary, run: RankRun) -> Iterator[_PeakShare]:
    """Everything in a summary that has a share of the peak."""
    recorded = run.summed
    operators = " ".join(row.name for row in summary.operators if row.cost.flops)

    def of_row(table: WorkTable, name: str, phase: str, cost: Cost, kinds: str) -> _PeakShare:
        work = table.get(phase, {}).get(name, Work())
        return _PeakShare(cost.peak_share or 0, f"{label(name)} in {phase}", work, kinds, table is recorded.layers)

    for phase, cost in summary.phases.items():
        yield _PeakShare(cost.peak_share or 0, f"The phase {phase}", run.phase(phase), operators)
    for operator in summary.operators:
        yield of_row(recorded.operators, operator.name, operator.phase, operator.cost, operator.name)
    for phase in LAYER_COSTS:
        for layer in summary.layers:
            if (cost := getattr(layer, phase)).peak_share:
                yield of_row(recorded.layers, layer.name, phase, cost, layer.type or operators)
        for marked in summary.ranges:
            yield of_row(recorded.ranges, marked.name, phase, getattr(marked, phase), operators)
    yield _PeakShare(summary.hfu or summary.mfu or 0, "The whole step", total(map(run.phase, PHASES)), operators)


def _reasons_for_more_than_peak(rated: _PeakShare, summary: Summary, run: RankRun) -> Iterator[str]:
    if run.measures.predicts and not run.header.peak_tflops:
        yield "its predicted time is too short"
        return
    if run.summed.lost_kernels or run.summed.losses:
        yield "some kernels have no record, so their time is missing"
    if summary.fused and rated.is_layer:
        yield "a fused kernel's time is in the row above the layers that have its FLOPs"
    if rated.work.upper_bounds:
        yield "the offsets of a grouped matmul leave out rows that are counted"
    if rated.work.attention_flops:
        yield "attention skips more than its recorded arguments tell"
    if "conv" in rated.kinds.lower():
        yield "Winograd and FFT convolutions need fewer multiplications than are counted"
    if run.header.peak_tflops:
        yield "peak_tflops is too low for some dtype"
    elif "float32" in summary.device.dtype_flops:
        yield "float32 matmuls ran on tensor cores, as with NVIDIA_TF32_OVERRIDE"
    else:
        yield "this device is faster than our table says, which peak_tflops corrects"


def _on_what_a_trace_lacks(summary: Summary, run: RankRun) -> _Notes:
    """For another profiler's file, a note on each missing part, with the way to record it."""
    if run.model.measured or run.cycles:
        return
    from_nsys = not run.measures.operators
    if summary.stage == "inference":
        yield "no-backward", "The trace has no backward pass and no optimizer step, so it is shown as inference."
    elif run.timed.steps and not run.phase("backward").time_ns and not run.summed.updates:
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
