"""The sections of findings: advice on the model, and notes on how to read the figures."""

import os

from lightning_gpuprof.analysis.totals.rollup import label
from lightning_gpuprof.reports.document import Text
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import seconds


def advice(summary: Summary, view: View) -> Text:
    """Each piece of advice, with its saving and its place below it."""
    findings = of_level(summary, "advice")
    messages = [finding.message for finding in findings]
    return Text(messages, "Findings", bullets=True, follow_ups=[_gain_and_place(finding) for finding in findings])


def notes(summary: Summary, view: View) -> Text:
    """The notes on how to read the figures, which end a report."""
    return Text([finding.message for finding in of_level(summary, "note")], "Notes", bullets=True)


def of_level(summary: Summary, level: str) -> list[Finding]:
    """The findings of one level, "advice" or "note". The summary's order puts the largest saving first."""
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
    """A finding's saving in words."""
    return f"Can save about {seconds(finding.saves_s)} a step"


def short_source(source: str) -> str:
    """Shortens ``file:line`` to a path from the working directory, if the file is below that."""
    try:
        return source.removeprefix(os.getcwd() + os.sep)
    except OSError:  # it was deleted
        return source
