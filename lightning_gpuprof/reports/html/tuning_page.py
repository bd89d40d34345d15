"""The page of a tuning: what ``templates/tuning.html`` is filled with."""

from lightning_gpuprof.reports.document import WithCode
from lightning_gpuprof.reports.html.bars import Bar, stacked
from lightning_gpuprof.reports.html.environment import render
from lightning_gpuprof.reports.tuning import (
    TrialRow,
    facts,
    gain,
    kept_changes,
    not_tried,
    one_off_cost,
    rows_of,
    sentence,
    trials_table,
)
from lightning_gpuprof.schema.trial import Tuning

_TUNED, _OTHER = "step", "other"  # CSS classes


def tuning_page(tuning: Tuning) -> str:
    """The whole page as HTML."""
    edits = [(change, WithCode(change.edit), gain(change), one_off_cost(change)) for change in kept_changes(tuning)]
    return render(
        "tuning.html",
        tuning=tuning,
        facts=facts(tuning),
        sentence=sentence(tuning),
        edits=edits,
        bars=_step_times(rows_of(tuning)) if tuning.trials else [],
        trials=trials_table(tuning, "Trials"),
        not_tried=not_tried(tuning),
    )


def _step_times(rows: list[TrialRow]) -> list[tuple[TrialRow, Bar]]:
    times = [(row.name, {_TUNED if row.is_tuned else _OTHER: row.step_time_s}) for row in rows]
    drawn = stacked(times, dict.fromkeys((_TUNED, _OTHER), "step time"), "time_s")
    return list(zip(rows, drawn.bars, strict=True))
