"""Advice about the model and the loop, each piece with its evidence and a next step.

A rule stays quiet unless this run's timer gives its evidence. ``docs/findings.md`` explains the thresholds.
"""

from lightning_gpuprof.analysis.findings.communication import communication, straggler
from lightning_gpuprof.analysis.findings.compilation import graph_breaks, recompiles
from lightning_gpuprof.analysis.findings.frozen_layers import backward_depth, frozen_statistics, unused_gradients
from lightning_gpuprof.analysis.findings.host_bound import host_work, input_bound, launch_bound
from lightning_gpuprof.analysis.findings.host_syncs import copy_bound, host_syncs, waits_s
from lightning_gpuprof.analysis.findings.idle_time import IdleTime
from lightning_gpuprof.analysis.findings.memory import needless_checkpointing, tight_memory
from lightning_gpuprof.analysis.findings.optimizer import unfused_optimizer
from lightning_gpuprof.analysis.findings.padding import padding
from lightning_gpuprof.analysis.findings.slow_kernels import (
    float32_matmuls,
    layout_conversions,
    unaligned_shapes,
    unfused_attention,
)
from lightning_gpuprof.analysis.findings.slow_layers import slow_layers
from lightning_gpuprof.analysis.findings.whole_run import (
    loss_not_finite,
    memory_growth,
    slow_between_steps,
    slowing_down,
)
from lightning_gpuprof.analysis.totals.job import RankLag
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import times

_FEEDS_THE_LOOP = ("input-bound", "straggler", "slowing-down", "padding")  # these can pay while workers set the pace
_SHORTENS_KERNELS = ("fp32-products", "unaligned-shapes")  # and leaves the host as many to launch
_IN_THE_PASSES = (
    *_SHORTENS_KERNELS,
    *("backward-depth", "layout-conversions", "needless-checkpointing", "unfused-attention", "unused-gradients"),
)
_ALIKE_WITHIN = 0.05
_HOST_BOUND_SHARE = 0.4  # of a step, for which the GPU idles


def findings_for(summary: Summary, run: RankRun, holdup: RankLag | None, work_ratio: float) -> list[Finding]:
    """What threatens the run comes first, and then what can save the most.

    Of equal or unknown savings, a cause comes before its symptom. `work_ratio` is a usual step's FLOPs over a
    recorded one's.
    """
    if not summary.steps:
        return []
    idle = IdleTime(summary, run)
    findings = [
        *tight_memory(summary, run),
        *slow_between_steps(summary, run),
        *recompiles(run),
        *slowing_down(summary, run),
        *graph_breaks(run),
        *straggler(summary, holdup),
        *input_bound(summary, run, idle),
        *communication(summary, run, holdup),
        *host_work(summary, idle),
        *copy_bound(summary, run, idle),
        *host_syncs(summary, run, idle),
        *padding(summary, run),
        *unused_gradients(run),
        *backward_depth(run),
        *needless_checkpointing(summary, run),
        *frozen_statistics(run),
        *float32_matmuls(summary, run),
        *unaligned_shapes(summary, run),
        *unfused_attention(summary, run),
        *unfused_optimizer(summary, run, idle),
        *layout_conversions(summary, run),
        *launch_bound(summary, run, idle),
        *slow_layers(summary, run),
    ]
    findings = _without_repeated_wait(findings, run)
    for finding in findings:
        _scale_to_a_usual_batch(finding, work_ratio)
        _complete(finding, run, idle.step_s or None)
    _defer_what_cannot_pay_yet(findings, summary, run, idle)
    findings.sort(key=lambda finding: (finding.saves_s is None, -(finding.saves_s or 0)))
    samples = run.memory_samples()  # by the last, the program may have let go of what it had piled up
    growth = list(memory_growth(samples)) or list(memory_growth(samples[:-1]))
    return [*loss_not_finite(run.periods), *growth, *findings, *idle.notes()]


def _without_repeated_wait(findings: list[Finding], run: RankRun) -> list[Finding]:
    """With no loader, slow Python after the update also counts as the wait for data, unless that has its own line."""
    if run.progress.has_loader or not any(finding.id == "host-work" for finding in findings):
        return findings
    return [finding for finding in findings if finding.id != "input-bound" or finding.source]


def _scale_to_a_usual_batch(finding: Finding, work_ratio: float) -> None:
    if finding.saves_s and finding.id in _IN_THE_PASSES and abs(work_ratio - 1) > _ALIKE_WITHIN:
        finding.saves_s *= work_ratio
        finding.message += f" A usual step has {times(work_ratio)} the work of a recorded one."


def _complete(finding: Finding, run: RankRun, step: float | None) -> None:
    """A layer's line is the one that calls it. No fix saves more than the step, which profiling may have stretched."""
    if finding.source is None and finding.layer in run.model.layers:
        finding.source = run.model.layers[finding.layer].source
    if finding.saves_s is not None and step is not None:
        finding.saves_s = min(finding.saves_s, step)


def _defer_what_cannot_pay_yet(findings: list[Finding], summary: Summary, run: RankRun, idle: IdleTime) -> None:
    """A step takes as long as the slowest of the loader's workers, the host and the GPU."""
    workers_set_the_pace = run.progress.workers and any(finding.id == "input-bound" for finding in findings)
    host_sets_the_pace = summary.idle_share is not None and idle.total_s >= _HOST_BOUND_SHARE * idle.step_s
    slack_s = waits_s(summary, run, idle)
    for finding in findings:
        if not finding.saves_s:
            continue
        if workers_set_the_pace and finding.id not in _FEEDS_THE_LOOP:
            finding.saves_s = None
            finding.message += " This pays only once the loader keeps up."
        elif host_sets_the_pace and finding.id in _SHORTENS_KERNELS and 2 * slack_s < finding.saves_s:
            finding.saves_s = None
            finding.message += " This pays only once the host keeps the GPU busy."
