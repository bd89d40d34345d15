"""The answer of a tuning in words: what was gained, and the edits that give it."""

from collections import Counter

from lightning_gpuprof.schema.trial import TriedChange, Tuning
from lightning_gpuprof.units import duration, percent, plural, scaled, seconds, times


def kept_changes(tuning: Tuning) -> list[TriedChange]:
    return [change for change in tuning.trials if change.verdict == "kept"]


def sentence(tuning: Tuning) -> str:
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
        return f"no change beat {noise}"
    outcomes = {"no-gain": f"did not beat {noise}", "changes-training": "altered the training", "failed": "failed"}
    *others, last = (f"{count} {outcomes[verdict]}" for verdict, count in counts.items())
    listed = f"{', '.join(others)} and {last}" if others else last
    return f"of {plural(len(tuning.trials), 'change')} tried, {listed}"


def gain(change: TriedChange) -> str:
    """``1.85x as fast``. Empty where that is unknown."""
    return "" if change.speedup is None else f"{times(change.speedup)} as fast"


def one_off_cost(change: TriedChange) -> str:
    """A sentence, or nothing for a change with no such cost."""
    if change.one_off_s is None:
        return ""
    pays_back = "" if change.pays_back_at_step is None else f", and pays back at step {change.pays_back_at_step:,}"
    return f"It costs {duration(change.one_off_s)} once{pays_back}."
