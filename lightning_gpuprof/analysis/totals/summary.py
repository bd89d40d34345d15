"""From a rank's totals to the summary."""

from msgspec import structs

from lightning_gpuprof.analysis.findings.notes import notes_for
from lightning_gpuprof.analysis.findings.rules import findings_for
from lightning_gpuprof.analysis.totals import tables
from lightning_gpuprof.analysis.totals.costs import CostCalculator, phase_cost
from lightning_gpuprof.analysis.totals.history import history_of, loss_of
from lightning_gpuprof.analysis.totals.job import estimated_job, find_straggler, job_of
from lightning_gpuprof.analysis.totals.rank_run import RankRun, RankTotal, known_flops
from lightning_gpuprof.analysis.totals.tables import memory_of, stall_rows, timeline_of, total_sizes
from lightning_gpuprof.analysis.totals.throughput import ALL_PHASES, MODEL_PHASES, Throughput
from lightning_gpuprof.garbage_collector import garbage_collection_paused
from lightning_gpuprof.schema.records import PHASES, Copies, Step, Work, total
from lightning_gpuprof.schema.summary import CopyRow, Device, Gradients, Summary, Workers


@garbage_collection_paused()
def summarize(run: RankRun, ranks: list[RankTotal]) -> Summary:
    """The summary of one rank. `ranks` has the totals of every rank that the job figures cover."""
    header, tally, meter = run.header, run.tally, CostCalculator(run)
    summed = tally.sum
    pace = Throughput(run, meter)
    summary = Summary(
        format_version=header.format_version,
        name=header.name,
        stage=header.stage,
        timer=header.timer,
        rank=header.rank,
        steps=[step.step for step in tally.steps],
        partial=run.progress.partial,
        step_time_s=pace.step_time_s,
        step_time_range_s=pace.step_time_range_s(),
        profiled_step_time_s=pace.profiled_step_time_s(),
        data_wait_s=pace.data_wait_s,
        samples_per_s=pace.samples_per_s,
        tokens_per_s=pace.tokens_per_s,
        mfu=pace.utilization(MODEL_PHASES),
        hfu=pace.utilization(ALL_PHASES),
        batch_size=max((step.samples for step in tally.steps if step.samples), default=None),
        tokens_per_step=pace.tokens_per_step(),
        padding_share=pace.padding_share,
        unpadded_tokens_per_s=pace.unpadded_tokens_per_s,
        steps_per_update=pace.steps_per_update,
        update_time_s=pace.update_time_s,
        idle_share=pace.idle_share(),
        loss=loss_of(run),
        history=history_of(run),
        precision=header.precision,
        input_shapes=summed.input_shapes,
        trainable_params=total_sizes(run)["trainable_params"],
        device=_device(run, meter),
        phases={phase: phase_cost(run, meter, phase) for phase in PHASES},
        gradients=_gradients(run.phase("backward")),
        exposed_communication_s=meter.seconds(summed.exposed_communication_ns),
        collectives=tables.collective_rows(run),
        copies=[_copy_row(direction, copies, run) for direction, copies in summed.copies.items()],
        workers=_workers(summed),
        layers=tables.layer_rows(run, meter),
        memory=memory_of(run),
        ranges=tables.range_rows(run, meter),
        operators=tables.operator_rows(run, meter),
        kernels=tables.kernel_rows(run),
        fused=tables.fused_rows(run, meter),
        stalls=stall_rows(run),
        timeline=timeline_of(run),
        uncounted=tables.uncounted_rows(run, meter),
        findings=[],
        job=job_of(ranks, header.world_size, rates=run.gives_rates) if run.measures.ran else estimated_job(run),
    )
    summary.findings = [*findings_for(summary, run, find_straggler(ranks), pace.work_ratio()), *notes_for(summary, run)]
    return summary


def _device(run: RankRun, meter: CostCalculator) -> Device:
    dtype_flops = total(run.phase(phase) for phase in PHASES).dtype_flops
    return Device(
        name=run.header.device,
        gpu=run.header.gpu,
        peak_flops_per_s={dtype: peak for dtype in dtype_flops if (peak := meter.peaks.for_dtype(dtype))},
        peak_bytes_per_s=meter.peaks.bytes_per_s,
        dtype_flops=dtype_flops,
        busy_s=None if run.tally.sum.losses else meter.seconds(run.tally.sum.busy_ns),
    )


def _gradients(backward: Work) -> Gradients | None:
    if known_flops(backward) is None:
        return None
    of_inputs, of_weights = backward.input_grad_flops, backward.weight_grad_flops
    return Gradients(of_inputs, of_weights, unsplit_flops=backward.flops - of_inputs - of_weights)


def _copy_row(direction: str, copies: Copies, run: RankRun) -> CopyRow:
    """Where one step copies the batches of a whole update, each step has the copies of one batch."""
    if direction == "to_device" and (fetched := run.tally.sum.fetched_batches):
        copies = Copies(*(figure * len(run.tally.steps) // fetched for figure in structs.astuple(copies)))
    return CopyRow(
        direction=direction,
        count=copies.count,
        time_s=copies.time_ns / 1e9,
        bytes=copies.bytes or None,
        pageable=None if copies.maybe_pageable else copies.pageable,
        overlapped_s=copies.overlapped_ns / 1e9,
    )


def _workers(summed: Step) -> Workers | None:
    if not summed.worker_batches:
        return None
    return Workers(count=summed.workers, batches=summed.worker_batches, time_s=(summed.worker_ns or 0) / 1e9)
