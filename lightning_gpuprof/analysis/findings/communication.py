"""Rules for a job of several ranks: one rank that holds the others up, and collectives that are slow or needless."""

from collections.abc import Iterator
from math import inf
from statistics import fmean

from lightning_gpuprof.analysis.findings.evidence import NOISE_S, per_recorded_step
from lightning_gpuprof.analysis.findings.idle_time import without_outlier
from lightning_gpuprof.analysis.totals.job import RankLag
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.schema.collectives import DdpPass
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import percent, seconds, times

_EXPOSED_SHARE = 0.15  # of a step
# A pass has averaged the gradients if it reduced this share of their bytes. A hook may have halved them, and
# SyncBatchNorm reduces far fewer.
_ALL_GRADIENTS_SHARE = 0.45
_MORE_SAMPLES = "Use a larger batch on each GPU"
_NO_SYNC = {
    None: "Run forward and backward of all but the last under model.no_sync() (in Accelerate, accelerator.accumulate).",
    "lightning": (
        "Run forward and backward of all but the last under self.trainer.strategy.block_backward_sync(), or leave "
        "accumulation to the Trainer's accumulate_grad_batches."
    ),
}


def straggler(summary: Summary, lag: RankLag | None) -> Iterator[Finding]:
    """``straggler``: the job waits for one of its ranks, which `totals.job.find_straggler` has found."""
    if lag is None:
        return
    evidence, advice = _straggler_words(summary, lag)
    beside = f"{seconds(lag.usual_s + lag.lag_s)} a step, against {seconds(lag.usual_s)} on the usual rank"
    details = "" if lag.rank == summary.rank else f" 'report --rank {lag.rank}' shows that rank."
    message = f"Rank {lag.rank} holds the others up: {evidence} {beside}. {advice}{details}"
    yield Finding("straggler", message, saves_s=lag.lag_s)


def _straggler_words(summary: Summary, lag: RankLag) -> tuple[str, str]:
    """The start of the evidence, and the advice, for the cause of a lag."""
    if lag.cause == "data":
        return "it waits for data for", "Check its share of the data, its storage and its loader's workers."
    if lag.cause == "host":
        evidence = "its GPU waits for its host for" if summary.device.gpu else "its Python between operators takes"
        return evidence, "Look for logging or other work that only it does, and for other processes on its CPUs."
    evidence = "its kernels take" if summary.device.gpu else "its operators take"
    if lag.flops_ratio is not None:
        return evidence, f"It has {times(lag.flops_ratio)} the FLOPs: balance the batches, or the model's parts."
    device = "its GPU's clock and temperature" if summary.device.gpu else "what else runs on its CPUs"
    return evidence, f"Look for work that only it does, and check {device}."


def communication_bound(summary: Summary, run: RankRun, lag: RankLag | None) -> Iterator[Finding]:
    """``communication-bound``: collectives that no compute hides take much of a step.

    The saving is their time, and at most the step less its compute. Beside a straggler, only the collectives of the
    rank that waits least count, and only if they outweigh its lag.

    Where DDP averages the gradients more than once for an update, the finding is ``missing-no-sync`` instead. That
    saves the same time, less one pass's share.
    """
    exposed_s, usual_s = _exposed_s(summary, run, lag)
    saves_s = min(usual_s, _beside_compute_s(summary))
    if (passes := _reductions_per_update(summary, run)) > 1:
        yield _missing_no_sync(run, passes, saves_s)
        return
    step_s = summary.profiled_step_time_s
    if not step_s or saves_s < NOISE_S or (lag is not None and exposed_s <= lag.lag_s):
        return
    share = min(1.0, exposed_s / step_s)
    usual_share = usual_s / max(usual_s, step_s - exposed_s + usual_s)
    if usual_share < _EXPOSED_SHARE or saves_s < _EXPOSED_SHARE * (summary.step_time_s or 0):
        return
    waits = "waits for slower ranks included" if lag is None else f"without the wait for rank {lag.rank}"
    step = f"profiled step, {waits}" if run.measures.ran else "predicted step"
    sentences = [
        f"Communication-bound: collectives that no compute hides take {seconds(exposed_s)}, {percent(share)} of a "
        f"{seconds(step_s)} {step}."
    ]
    if percent(usual_share) != percent(share):
        sentences.append(f"Over a whole update cycle it is {percent(usual_share)}.")
    if run.measures.ran and seconds(saves_s) != seconds(usual_s):
        sentences.append(f"Of an unprofiled step they take about {seconds(saves_s)}.")
    if lag is None and run.measures.ran:
        sentences.append("Check that the ranks have equal work.")
    yield Finding("communication-bound", " ".join([*sentences, _communication_advice(summary, run)]), saves_s=saves_s)


def _exposed_s(summary: Summary, run: RankRun, lag: RankLag | None) -> tuple[float, float]:
    """The communication that no compute hides, in a recorded step and in a usual one.

    The two differ where accumulating steps skip it. One outlier is left out, as a first step also connects the ranks.
    """
    exposed_s, cost = per_recorded_step(summary, summary.exposed_communication_s), summary.phases["communication"]
    if not exposed_s or not cost.time_s or not cost.time_per_step_s:
        return 0.0, 0.0
    steps = run.steps
    if len({step.updated for step in steps}) == 1 and all(step.own for step in steps):
        exposed_s = fmean(without_outlier([step.own.waiting_s for step in steps if step.own]))
    if lag is not None:
        exposed_s = min(exposed_s, lag.communication_s)
    return exposed_s, exposed_s * cost.time_per_step_s * len(steps) / cost.time_s


def _beside_compute_s(summary: Summary) -> float:
    """What an unprofiled step takes beyond the GPU's own work, which is the most that collectives can cost it.

    Profiling makes the ranks wait for longer than that.
    """
    busy_s, optimizer = per_recorded_step(summary, summary.device.busy_s), summary.phases["optimizer"]
    exposed_s = per_recorded_step(summary, summary.exposed_communication_s) or 0
    if not summary.step_time_s:
        return inf
    if not busy_s:  # on a CPU, profiling stretches the compute too
        return summary.step_time_s * min(1.0, exposed_s / (summary.profiled_step_time_s or inf))
    # Under accumulation, the recorded steps may hold more than their share of updates.
    recorded_updates_s, usual_updates_s = (
        per_recorded_step(summary, optimizer.time_s) or 0,
        optimizer.time_per_step_s or 0,
    )
    compute_s = busy_s - exposed_s - recorded_updates_s + usual_updates_s
    return max(0.0, summary.step_time_s - compute_s)


def _communication_advice(summary: Summary, run: RankRun) -> str:
    """The advice for the collective that takes longest."""
    longest = max(summary.collectives, key=lambda row: row.time_s, default=None)
    if longest is not None and (of_shards := _advice_for_shards(longest.name, summary, run)):
        return of_shards
    if longest is None or longest.name == "all_reduce":
        if (run.summed.ranks_per_batch or 2) > 1:
            return "These ranks exchange activations: keep each such group inside one node, or make it smaller."
        more = "more batches for each update" if run.accumulation > 1 else "gradient accumulation under no_sync()"
        return (
            f"{_MORE_SAMPLES} or {more}; either makes the global batch larger. DDP's bf16_compress_hook halves "
            "float32 gradients."
        )
    if longest.name in ("all_gather", "reduce_scatter"):
        return (
            f"Shards are exchanged for every batch. {_MORE_SAMPLES}, or where memory allows, keep the weights after "
            "forward (reshard_after_forward=False) or shard over fewer GPUs."
        )
    return f"Most of it is {longest.name}: start it earlier with async_op=True, or keep its ranks inside one node."


def _advice_for_shards(longest: str, summary: Summary, run: RankRun) -> str | None:
    """The advice for a predicted job that is sharded in another way than plain FSDP; None for any other.

    FSDP gathers each block for both passes, whereas ZeRO-1 and ZeRO-2 gather once an update.
    """
    calls = {row.name: row.count for row in summary.collectives}
    if not run.measures.predicts or "all_gather" not in calls:
        return None
    if "reduce_scatter" not in calls:
        return f"{_MORE_SAMPLES} or more batches for each update; either makes the global batch larger."
    if longest == "all_reduce":
        return f"The replicas average their shards for every batch. {_MORE_SAMPLES}, or faster links between them."
    if calls["all_gather"] < calls["reduce_scatter"]:
        return (
            f"Gradients are exchanged for every batch. {_MORE_SAMPLES}, or where memory allows, accumulate with "
            "whole gradients (zero=1)."
        )
    return None


def _missing_no_sync(run: RankRun, passes: float, exposed_s: float) -> Finding:
    often = f"after each of an update's {passes:g} backward passes" if passes % 1 == 0 else "twice for some updates"
    cost = f"Collectives hold up {seconds(exposed_s)} of a step." if exposed_s else "Compute hides them at present."
    advice = _NO_SYNC.get(run.header.trainer, _NO_SYNC[None])
    if run.summed.ddp == "static":
        advice += " With static_graph=True, the run's very first pass must stay outside it."
    message = f"DDP averages the gradients {often}, where once is enough. {cost} {advice}"
    saves_s = exposed_s * (1 - 1 / passes)
    return Finding("missing-no-sync", message, source=run.summed.update_source, saves_s=saves_s or None)


def _reductions_per_update(summary: Summary, run: RankRun) -> float:
    """How often DDP averages the gradients for one update.

    An update that a gradient scaler has skipped does not count as accumulation.
    """
    steps = run.steps if run.summed.ddp else []
    passes = [backward for step in steps for backward in step.ddp_passes]
    updating = [backward for backward in passes if backward.updated and backward.count]
    whole_bytes = max((backward.bytes or 0 for backward in updating), default=0) or summary.memory.grad_bytes

    def averages(backward: DdpPass) -> bool:
        if backward.bytes is not None and whole_bytes:
            return backward.bytes >= _ALL_GRADIENTS_SHARE * whole_bytes
        return bool(updating) and backward.count >= max(other.count for other in updating)

    without_update = [step for step in steps if not step.updated]
    averaging = sum(any(map(averages, step.ddp_passes)) for step in without_update)
    if 2 * averaging > len(without_update):
        if run.accumulation > 1:
            return run.accumulation
        if not run.cycles and 0 < len(updating) <= averaging:  # a trace has only its own steps to go by
            return 1 + averaging / len(updating)
    within_steps = sum(
        averages(backward) for step in steps if step.updated for backward in step.ddp_passes if not backward.updated
    )
    return 1 + within_steps / len(updating) if updating else 1
