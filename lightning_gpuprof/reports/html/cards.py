"""The few large figures at the top of a run's page."""

from typing import NamedTuple

from lightning_gpuprof.reports.run.headline import HeadlineFigure
from lightning_gpuprof.reports.run.phases import memory_totals
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import Summary

_SAVED = "saved for backward"


class Card(NamedTuple):
    title: str
    value: str  # a number, and after a space its unit
    note: str
    kind: str  # the CSS class of its colour


def cards(figures: list[HeadlineFigure], summary: Summary) -> list[Card]:
    """One for each figure of the headline that has a value, and one for what backward needs."""
    shown = [
        Card(title, value, rest.lstrip(",: "), kind=title.lower() if title.lower() in PASSES else "")
        for title, value, rest in figures
        if value
    ]
    if saved := memory_totals(summary).get(_SAVED):
        shown.append(Card(_SAVED.capitalize(), saved, "", kind="saved"))
    return shown
