"""What the report of ``tune`` says: the answer, the edits, every trial, what was not tried, and the notes."""

from collections import Counter
from typing import NamedTuple

from lightning_gpuprof.reports.document import (
    Columns,
    Document,
    Table,
    Text,
    WithCode,
    cells_of,
    known_columns,
    without_empty,
)
from lightning_gpuprof.reports.run.findings import short_source
from lightning_gpuprof.schema.trial import TriedChange, Tuning
from lightning_gpuprof.units import UNKNOWN, duration, percent, plural, scaled, seconds, times

_AS_IT_IS, _ALL_KEPT = "script as it is", "all kept changes"


class TrialRow(NamedTuple):
    """A row of the table of trials: the script as it is, with one change, or with all that were kept."""

    name: str
    speedup: float | None
    step_time_s: float | None
    peak_bytes: int | None
    verdict: str = ""
    reason: str = ""
    one_off_s: float | None = None
    pays_back_at_step: int | None = None
    is_tuned: bool = False  # it has only changes that were kept

    @property
    def speedup_text(self) -> str:
        return UNKNOWN if self.speedup is None else times(self.speedup)


def tuning_document(tuning: Tuning) -> Document:
    """The report, before it is laid out for a terminal or as Markdown."""
    return without_empty(
        [
            Text([sentence(tuning)]),
            _edits(kept_changes(tuning)),
            trials_table(tuning, f"Trials of {', '.join([tuning.name, *facts(tuning)])}"),
            Text(not_tried(tuning), "Not tried", bullets=True),
            Text(tuning.notes, "Notes", bullets=True),
        ]
    )


def kept_changes(tuning: Tuning) -> list[TriedChange]:
    """The changes that made the script faster and left its training as it was."""
    return [change for change in tuning.trials if change.verdict == "kept"]


def sentence(tuning: Tuning) -> str:
    """The answer in one sentence: what was gained, or why nothing was."""
    kept = kept_changes(tuning)
    if not kept:
        return f"Nothing was kept: {_why_nothing(tuning)}."
    subject = "One change gives" if len(kept) == 1 else f"{len(kept)} changes together give"
    moves = []
    if tuning.step_time_s is not None and tuning.tuned_step_time_s is not None:
        moves.append(f"a step goes from {seconds(tuning.step_time_s)} to {seconds(tuning.tuned_step_time_s)}")
    if tuning.peak_bytes is not None and tuning.tuned_peak_bytes is not None:
        peak = "the peak memory" if tuning.gpu else "the peak of host memory"
        before, after = scaled(tuning.peak_bytes, "B"), scaled(tuning.tuned_peak_bytes, "B")
        moves.append(f"{peak} stays at {before}" if before == after else f"{peak} goes from {before} to {after}")
    gain = f"{subject} a measured speed-up of {times(tuning.speedup)}{'' if tuning.gpu else ' on the CPU'}"
    return f"{gain}: {', and '.join(moves)}." if moves else f"{gain}."


def _why_nothing(tuning: Tuning) -> str:
    if not tuning.trials:
        return "no change was tried"
    noise = "the noise" if tuning.noise is None else f"the noise of {percent(tuning.noise)}"
    counts = Counter(change.verdict for change in tuning.trials)
    if set(counts) == {"no-gain"}:
        too_noisy = "the machine was too noisy to tell, and " if tuning.is_noisy else ""
        return f"{too_noisy}no change beat {noise}"
    no_gain = f"did not beat {noise}" + (" (the machine was too noisy to tell)" if tuning.is_noisy else "")
    outcomes = {"no-gain": no_gain, "changes-training": "altered the training", "failed": "failed"}
    *others, last = (f"{count} {outcomes[verdict]}" for verdict, count in counts.items())
    listed = f"{', '.join(others)} and {last}" if others else last
    return f"of {plural(len(tuning.trials), 'change')} tried, {listed}"


def facts(tuning: Tuning) -> list[str]:
    """Where the trials ran, as short phrases for a title."""
    device = tuning.device or ("GPU" if tuning.gpu else "CPU")
    return [device, plural(tuning.ranks, "rank")] if tuning.ranks > 1 else [device]


def _edits(kept: list[TriedChange]) -> Text:
    edits = [WithCode(f"{change.edit} {one_off_cost(change)}".strip()) for change in kept]
    return Text(list(map(_gain_and_place, kept)), "Edits to make", bullets=True, follow_ups=edits)


def _gain_and_place(change: TriedChange) -> str:
    place = f"at {short_source(change.source)}" if change.source else ""
    return ", ".join(filter(None, (change.id, gain(change), place))) + ":"


def gain(change: TriedChange) -> str:
    """A change's speed-up, such as ``1.85x as fast``. It is empty where that is unknown."""
    return "" if change.speedup is None else f"{times(change.speedup)} as fast"


def one_off_cost(change: TriedChange) -> str:
    """A sentence on what a change costs once, as compiling does. It is empty for a change with no such cost."""
    if change.one_off_s is None:
        return ""
    pays_back = "" if change.pays_back_at_step is None else f", and pays back at step {change.pays_back_at_step:,}"
    return f"It costs {duration(change.one_off_s)} once{pays_back}."


def rows_of(tuning: Tuning) -> list[TrialRow]:
    """The rows of the table of trials, which the page also draws as bars."""
    rows = [TrialRow(_AS_IT_IS, 1, tuning.step_time_s, tuning.peak_bytes), *map(_row, tuning.trials)]
    if kept_changes(tuning):
        rows.append(
            TrialRow(_ALL_KEPT, tuning.speedup, tuning.tuned_step_time_s, tuning.tuned_peak_bytes, is_tuned=True)
        )
    return rows


def _row(change: TriedChange) -> TrialRow:
    return TrialRow(
        name=change.id,
        speedup=change.speedup,
        step_time_s=change.step_time_s,
        peak_bytes=change.peak_bytes,
        verdict=change.verdict,
        reason=change.reason,
        one_off_s=change.one_off_s,
        pays_back_at_step=change.pays_back_at_step,
        is_tuned=change.verdict == "kept",
    )


def trials_table(tuning: Tuning, title: str) -> Table:
    """The table of every trial, with the reason for its verdict below each row."""
    rows = rows_of(tuning)
    names: Columns[TrialRow] = {"change": lambda row: row.name}
    if tuning.trials:
        names["verdict"] = lambda row: row.verdict
    figures: Columns[TrialRow] = {
        "speed-up": lambda row: row.speedup_text,
        "step\ntime": lambda row: seconds(row.step_time_s),
        "peak\nmemory" if tuning.gpu else "host\npeak": lambda row: scaled(row.peak_bytes, "B"),
    }
    costs: Columns[TrialRow] = {
        "one-off\ncost": lambda row: UNKNOWN if row.one_off_s is None else duration(row.one_off_s),
        "payback\nstep": lambda row: UNKNOWN if row.pays_back_at_step is None else f"{row.pays_back_at_step:,}",
    }
    columns = names | figures | known_columns(costs, rows)
    return Table(
        title,
        list(columns),
        cells_of(columns, rows),
        text_columns=len(names),
        follow_ups=[row.reason for row in rows],
        footer=_footer(tuning),
    )


def _footer(tuning: Tuning) -> str:
    applies = {
        f"Each trial ran {plural(tuning.steps, 'step')}.": True,
        f"The noise is {percent(tuning.noise)}: a change must gain more to be kept.": tuning.noise is not None,
        "Each change was measured alone, against the script as it is.": bool(tuning.trials),
        "The last row is a measurement too, not the product of the others.": len(kept_changes(tuning)) > 1,
        "Times are those of runs on the CPU.": not tuning.gpu,
        "A peak is the training process's host memory, without its loader's workers.": not tuning.gpu,
    }
    return " ".join(line for line, is_true in applies.items() if is_true)


def not_tried(tuning: Tuning) -> list[str]:
    """A line for each reason why changes were not tried, with their ids."""
    ids_by_reason: dict[str, list[str]] = {}
    for change in tuning.not_tried:
        ids_by_reason.setdefault(change.reason, []).append(change.id)
    return [f"{', '.join(ids)}: {reason}" for reason, ids in ids_by_reason.items()]
