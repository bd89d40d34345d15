"""Advice about the model and the loop, each piece with its evidence and a next step.

A rule stays quiet unless this run's timer gives its evidence. ``docs/findings.md`` explains the thresholds.
"""

from lightning_gpuprof.analysis.findings.bottlenecks import bottlenecks
from lightning_gpuprof.analysis.findings.frozen_layers import backward_depth, frozen_statistics
from lightning_gpuprof.analysis.findings.memory import tight_memory
from lightning_gpuprof.analysis.findings.precision import float32_matmuls
from lightning_gpuprof.analysis.findings.slow_layers import slow_layers
from lightning_gpuprof.analysis.totals.rank_run import Run
from lightning_gpuprof.schema.summary import Finding, Summary


def findings_for(summary: Summary, run: Run) -> list[Finding]:
    """What holds up the whole step comes first, then the method, then single layers."""
    if not summary.steps:
        return []
    return [
        *tight_memory(summary, run),
        *bottlenecks(summary),
        *backward_depth(run),
        *frozen_statistics(run),
        *float32_matmuls(summary),
        *slow_layers(summary),
    ]
