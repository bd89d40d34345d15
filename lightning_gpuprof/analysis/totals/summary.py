"""Puts a run's `Summary` together, which is all that reports and comparisons read."""

from lightning_gpuprof.analysis.findings.notes import notes_for
from lightning_gpuprof.analysis.findings.rules import findings_for
from lightning_gpuprof.analysis.totals import tables
from lightning_gpuprof.analysis.totals.costs import CostCalculator, phase_cost
from lightning_gpuprof.analysis.totals.history import history_of, loss_of
from lightning_gpuprof.analysis.totals.job import find_straggler, job_of
from lightning_gpuprof.analysis.totals.rank_run import RankRun, RankTotal, known_flops
from lightning_gpuprof.analysis.totals.throughput import ALL_PHASES, MODEL_PHASES, Throughput
from lightning_gpuprof.garbage_collector import garbage_collection_paused
from lightning_gpuprof.schema.records import PHASES, Step, Work, total
from lightning_gpuprof.schema.summary import Device, Gradients, Summary, Workers


@garbage_collection_paused()
def summarize(run: RankRun, ranks: list[RankTotal]) -> Summary:
    """The summary of one rank, with its findings. `ranks` has the totals of every rank that the job's figures cover."""
    header, summed, costs = run.header, run.summed, CostCalculator(run)
    throughput = Throughput(run, costs)
    summary = Summary(
        format_version=header.format_version,
        name=header.name,
        stage=header.stage,
        timer=header.timer,
        rank=header.rank,
        steps=[step.step for step in run.steps],
        partial=run.progress.partial,
        step_time_s=throughput.step_time_s,
        step_time_range_s=throughput.step_time_range_s(),
        profiled_step_time_s=throughput.profiled_step_time_s(),
        data_wait_s=throughput.data_wait_s,
        samples_per_s=throughput.samples_per_s,
        tokens_per_s=throughput.tokens_per_s,
        mfu=throughput.utilization(MODEL_PHASES),
        hfu=throughput.utilization(ALL_PHASES),
        batch_size=max((step.samples for step in run.steps if step.samples), default=None),
        tokens_per_step=throughput.tokens_per_step(),
        padding_share=throughput.padding_share,
        unpadded_tokens_per_s=throughput.unpadded_tokens_per_s,
        steps_per_update=throughput.steps_per_update,
        update_time_s=throughput.update_time_s,
        idle_share=throughput.idle_share(),
        loss=loss_of(run),
        history=history_of(run),
        precision=header.precision,
        input_shapes=summed.input_shapes,
        trainable_params=tables.total_sizes(run)["trainable_params"],
        device=_device(run, costs),
        phases={phase: phase_cost(run, costs, phase) for phase in PHASES},
        gradients=_gradients(run.phase("backward")),
        exposed_communication_s=costs.seconds(summed.exposed_communication_ns),
        collectives=tables.collective_rows(run),
        copies=tables.copy_rows(run),
        workers=_workers(summed),
        layers=tables.layer_rows(run, costs),
        memory=tables.memory_of(run),
        ranges=tables.range_rows(run, costs),
        operators=tables.operator_rows(run, costs),
        kernels=tables.kernel_rows(run),
        fused=tables.fused_rows(run, costs),
        stalls=tables.stall_rows(run),
        timeline=tables.timeline_of(run),
        uncounted=tables.uncounted_rows(run, costs),
        findings=[],
        job=job_of(run, ranks),
    )
    advice = findings_for(summary, run, find_straggler(ranks), throughput.work_ratio())
    summary.findings = advice + notes_for(summary, run)
    return summary


def _device(run: RankRun, costs: CostCalculator) -> Device:
    dtype_flops = total(run.phase(phase) for phase in PHASES).dtype_flops
    return Device(
        name=run.header.device,
        gpu=run.header.gpu,
        peak_flops_per_s={dtype: peak for dtype in dtype_flops if (peak := costs.peaks.for_dtype(dtype))},
        peak_bytes_per_s=costs.peaks.bytes_per_s,
        dtype_flops=dtype_flops,
        busy_s=None if run.summed.losses else costs.seconds(run.summed.busy_ns),
    )


def _gradients(backward: Work) -> Gradients | None:
    """Backward's FLOPs, split into those for the gradients of inputs and of weights."""
    if known_flops(backward) is None:
        return None
    of_inputs, of_weights = backward.input_grad_flops, backward.weight_grad_flops
    return Gradients(of_inputs, of_weights, unsplit_flops=backward.flops - of_inputs - of_weights)


def _workers(summed: Step) -> Workers | None:
    if not summed.worker_batches:
        return None
    return Workers(count=summed.workers, batches=summed.worker_batches, time_s=(summed.worker_ns or 0) / 1e9)
