"""Calls every rule, and ranks their advice.

A rule is a generator of `Finding`s. It stays quiet unless this run's timer gives its evidence, and its message has that
evidence and a next step. To add one, write it in the file of its subject and call it in `findings_for`. Its `saves_s`
is what one step gains if the fix removes the whole cause. The thresholds are judgement, not measurement, and
``docs/faster.md`` lists them.
"""

from lightning_gpuprof.analysis.findings import (
    communication,
    compilation,
    frozen_layers,
    host_bound,
    host_syncs,
    memory,
    optimizer,
    padding,
    slow_kernels,
    slow_layers,
    whole_run,
)
from lightning_gpuprof.analysis.findings.idle_time import IdleTime
from lightning_gpuprof.analysis.totals.job import RankLag
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import times

# Fixing these pays even while the loader's workers limit the speed.
_FEEDS_THE_LOOP = ("input-bound", "straggler", "slowing-down", "padding")
# Fixing these shortens kernels, and leaves the host as many to launch.
_SHORTENS_KERNELS = ("fp32-products", "unaligned-shapes")
# What these save grows with the batch.
_IN_THE_PASSES = (
    *_SHORTENS_KERNELS,
    *("backward-depth", "layout-conversions", "needless-checkpointing", "unfused-attention", "unused-gradients"),
)
_ALIKE_WITHIN = 0.05
_HOST_BOUND_SHARE = 0.4  # of a step, for which the GPU idles


def findings_for(summary: Summary, run: RankRun, lag: RankLag | None, work_ratio: float) -> list[Finding]:
    """The advice for a run: first what threatens it, and then what can save the most time.

    Findings with equal or unknown savings keep the order of the list below. `lag` is the job's straggler, and
    `work_ratio` a usual step's FLOPs over a recorded one's.
    """
    if not summary.steps:
        return []
    idle = IdleTime(summary, run)
    findings = [  # a cause comes before its symptom
        *memory.memory_tight(summary, run),
        *whole_run.slow_between_steps(summary, run),
        *compilation.recompiles(run),
        *whole_run.slowing_down(summary, run),
        *compilation.graph_breaks(run),
        *communication.straggler(summary, lag),
        *host_bound.input_bound(summary, run, idle),
        *communication.communication_bound(summary, run, lag),
        *host_bound.host_work(summary, idle),
        *host_syncs.copy_bound(summary, run, idle),
        *host_syncs.host_syncs(summary, run, idle),
        *padding.padding(summary, run),
        *frozen_layers.unused_gradients(run),
        *frozen_layers.backward_depth(run),
        *memory.needless_checkpointing(summary, run),
        *frozen_layers.frozen_statistics(run),
        *slow_kernels.float32_matmuls(summary, run),
        *slow_kernels.unaligned_shapes(summary, run),
        *slow_kernels.unfused_attention(summary, run),
        *optimizer.unfused_optimizer(summary, run, idle),
        *slow_kernels.layout_conversions(summary, run),
        *host_bound.launch_bound(summary, run, idle),
        *slow_layers.slow_layers(summary, run),
    ]
    findings = _without_repeated_wait(findings, run)
    for finding in findings:
        _scale_to_a_usual_batch(finding, work_ratio)
        if finding.source is None and finding.layer in run.model.layers:
            finding.source = run.model.layers[finding.layer].source  # the line that calls the layer
        if finding.saves_s is not None and idle.step_s:
            finding.saves_s = min(finding.saves_s, idle.step_s)  # profiling may have stretched the evidence
    _defer_what_cannot_pay_yet(findings, summary, run, idle)
    findings.sort(key=lambda finding: (finding.saves_s is None, -(finding.saves_s or 0)))
    samples = run.memory_samples()
    # By the last sample, the program may have let go of what it had piled up.
    growth = list(whole_run.memory_growth(samples)) or list(whole_run.memory_growth(samples[:-1]))
    return [*whole_run.loss_not_finite(run.periods), *growth, *findings, *idle.notes()]


def _without_repeated_wait(findings: list[Finding], run: RankRun) -> list[Finding]:
    """Drops ``input-bound`` where ``host-work`` names the same time.

    With no loader, slow Python after the update also counts as the wait for data, unless that wait has its own line.
    """
    if run.progress.has_loader or not any(finding.id == "host-work" for finding in findings):
        return findings
    return [finding for finding in findings if finding.id != "input-bound" or finding.source]


def _scale_to_a_usual_batch(finding: Finding, work_ratio: float) -> None:
    if finding.saves_s and finding.id in _IN_THE_PASSES and abs(work_ratio - 1) > _ALIKE_WITHIN:
        finding.saves_s *= work_ratio
        finding.message += f" A usual step has {times(work_ratio)} the work of a recorded one."


def _defer_what_cannot_pay_yet(findings: list[Finding], summary: Summary, run: RankRun, idle: IdleTime) -> None:
    """Takes the saving off a finding whose fix would not shorten the step while something else limits it.

    A step takes as long as the slowest of the loader's workers, the host and the GPU.
    """
    workers_set_the_pace = run.progress.workers and any(finding.id == "input-bound" for finding in findings)
    host_sets_the_pace = summary.idle_share is not None and idle.total_s >= _HOST_BOUND_SHARE * idle.step_s
    slack_s = host_syncs.waits_s(summary, run, idle)
    for finding in findings:
        if not finding.saves_s:
            continue
        if workers_set_the_pace and finding.id not in _FEEDS_THE_LOOP:
            finding.saves_s = None
            finding.message += " This pays only once the loader keeps up."
        elif host_sets_the_pace and finding.id in _SHORTENS_KERNELS and 2 * slack_s < finding.saves_s:
            finding.saves_s = None
            finding.message += " This pays only once the host keeps the GPU busy."
