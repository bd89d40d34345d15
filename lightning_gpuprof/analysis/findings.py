"""Advice about the model and the loop, each piece with its evidence and a next step."""

from lightning_gpuprof.analysis.run import Run
from lightning_gpuprof.summary import Finding, Summary


def findings_for(summary: Summary, run: Run) -> list[Finding]:
    return []
