"""The findings: advice on the model, and notes on how to read the figures."""

from lightning_gpuprof.reports.document import Text
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.schema.summary import Finding, Summary


def advice(summary: Summary, view: View) -> Text:
    return Text([finding.message for finding in of_level(summary, "advice")], "Findings", bullets=True)


def notes(summary: Summary, view: View) -> Text:
    return Text([finding.message for finding in of_level(summary, "note")], "Notes", bullets=True)


def of_level(summary: Summary, level: str) -> list[Finding]:
    return [finding for finding in summary.findings if finding.level == level]
