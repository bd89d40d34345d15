"""The findings: advice on the model, and notes on how to read the figures."""

import os

from lightning_gpuprof.analysis.totals.rollup import label
from lightning_gpuprof.reports.document import Text
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import seconds


def advice(summary: Summary, view: View) -> Text:
    findings = of_level(summary, "advice")
    messages = [finding.message for finding in findings]
    return Text(messages, "Findings", bullets=True, follow_ups=[_gain_and_place(finding) for finding in findings])


def notes(summary: Summary, view: View) -> Text:
    return Text([finding.message for finding in of_level(summary, "note")], "Notes", bullets=True)


def of_level(summary: Summary, level: str) -> list[Finding]:
    """In the summary's order, which puts the largest saving first."""
    return [finding for finding in summary.findings if finding.level == level]


def _gain_and_place(finding: Finding) -> str:
    parts = []
    if finding.saves_s:
        parts.append(f"{saving(finding)}.")
    if finding.layer is not None:
        parts.append(f"Layer: {label(finding.layer)}")
    if finding.source:
        parts.append(f"Line: {short_source(finding.source)}")
    return "  ".join(parts)


def saving(finding: Finding) -> str:
    return f"Can save about {seconds(finding.saves_s)} a step"


def short_source(source: str) -> str:
    """``file:line``, from the working directory if the file is below it."""
    try:
        return source.removeprefix(os.getcwd() + os.sep)
    except OSError:  # it was deleted
        return source
