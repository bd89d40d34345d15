"""Renderings of a summary. Nothing here imports torch."""

import msgspec

from lightning_gpuprof.reports.document import to_markdown, to_terminal
from lightning_gpuprof.reports.run_report import run_document
from lightning_gpuprof.reports.spreadsheet import run_csv
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.summary import Summary

FORMATS = ("table", "json", "csv", "markdown")


def to_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"


def render_run(summary: Summary, form: str, view: View) -> str:
    if form == "json":
        return to_json(summary)
    if form == "csv":
        return run_csv(summary, view)
    return (to_markdown if form == "markdown" else to_terminal)(run_document(summary, view))
