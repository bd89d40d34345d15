"""Reports of a run, a comparison, plans and a tuning, in each of `FORMATS`. The `render_` functions are the way in.

`run/`, `comparison/`, `plan/` and `tuning` decide what a report says, as the paragraphs and tables of a `document`.
`text/` lays that out for a terminal or as Markdown, `html/` adds charts to make a page, and `spreadsheet` writes CSV.
These take their numbers from the same `cell`s, and `view` chooses the rows that they show. JSON is the data itself.

Nothing here imports torch. Importing all formats takes longer than a small report does, so each loads on use.
"""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING

import msgspec

from lightning_gpuprof.garbage_collector import garbage_collection_paused

if TYPE_CHECKING:
    from lightning_gpuprof.analysis.comparison.ratios import RunComparison
    from lightning_gpuprof.reports.document import Block
    from lightning_gpuprof.reports.view import View
    from lightning_gpuprof.schema.plan import Answer, Question
    from lightning_gpuprof.schema.summary import Summary
    from lightning_gpuprof.schema.trial import Tuning

FORMATS = ("table", "json", "csv", "markdown", "html")


def to_json(value: object) -> str:
    """Indented JSON, with a final newline."""
    return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"


@garbage_collection_paused()
def render_run(summary: Summary, form: str, view: View) -> str:
    """One run's report in `form`, which is one of `FORMATS`."""
    from lightning_gpuprof.reports.run.sections import run_document

    if form == "json":
        return to_json(summary)
    if form == "csv":
        from lightning_gpuprof.reports.spreadsheet import run_csv

        return run_csv(summary, view)
    if form == "html":
        from lightning_gpuprof.reports.html.run_page import run_page

        return run_page(summary, view)
    return _as_text(run_document(summary, view), form)


@garbage_collection_paused()
def render_comparison(comparison: RunComparison, form: str, view: View) -> str:
    """A comparison's report in `form`, which is one of `FORMATS`."""
    from lightning_gpuprof.reports.comparison.layers import compared_layers
    from lightning_gpuprof.reports.comparison.sections import comparison_document

    if form == "json":
        return to_json(comparison.result(compared_layers(comparison, view)))
    if form == "csv":
        from lightning_gpuprof.reports.spreadsheet import comparison_csv

        return comparison_csv(comparison, view)
    if form == "html":
        from lightning_gpuprof.reports.html.comparison_page import comparison_page

        return comparison_page(comparison, view)
    return _as_text(comparison_document(comparison, view, terminal=form != "markdown"), form)


def render_plans(answer: Answer, question: Question, form: str, view: View) -> str:
    """The report of ``plan`` in `form`, which is one of `FORMATS`."""
    from lightning_gpuprof.reports.plan.sections import plan_document

    if form == "json":
        return to_json(answer)
    if form == "csv":
        from lightning_gpuprof.reports.spreadsheet import plans_csv

        return plans_csv(answer.plans)
    if form == "html":
        from lightning_gpuprof.reports.html.plan_page import plan_page

        return plan_page(answer, question, view)
    return _as_text(plan_document(answer, question, view), form)


def render_tuning(tuning: Tuning, form: str) -> str:
    """The report of ``tune`` in `form`, which is one of `FORMATS`."""
    from lightning_gpuprof.reports.tuning import tuning_document

    if form == "json":
        return to_json(tuning)
    if form == "csv":
        from lightning_gpuprof.reports.spreadsheet import tuning_csv

        return tuning_csv(tuning.trials)
    if form == "html":
        from lightning_gpuprof.reports.html.tuning_page import tuning_page

        return tuning_page(tuning)
    return _as_text(tuning_document(tuning), form)


def _as_text(document: Sequence[Block], form: str) -> str:
    from lightning_gpuprof.reports.text.markdown import to_markdown
    from lightning_gpuprof.reports.text.terminal import to_terminal

    return to_markdown(document) if form == "markdown" else to_terminal(document)


def embedded(page: str) -> str:
    """A page for a notebook's output. The frame keeps its styles, ids and scripts away from the notebook's."""
    return (
        f'<div><iframe title="lightning-gpuprof report" sandbox="allow-scripts" srcdoc="{escape(page)}" '
        'width="100%" height="760" style="border:1px solid #8884;border-radius:8px;resize:vertical"></iframe></div>'
    )
