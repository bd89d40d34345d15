"""Decides which trials ``tune`` runs, and gives each change its verdict."""

import math
from collections.abc import Sequence
from statistics import median

from msgspec import structs

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.result import load, summary_of
from lightning_gpuprof.schema.trial import Proposal, Request, TriedChange, Tuning, UntriedChange
from lightning_gpuprof.tuning import verdicts
from lightning_gpuprof.tuning.trials import TrialOutcome, Trials, sentence
from lightning_gpuprof.units import percent, plural, seconds, times

_BASELINES = 3  # trials of the unchanged script
_TIGHT_MEMORY = 0.9  # of the capacity


def tune(trials: Trials, steps: int | None, only: Sequence[str]) -> Tuning:
    """Profile the script, try each change that promises a gain, and then try those that gained together.

    Args:
        steps: The length of each trial; None lets the first one decide.
        only: If not empty, just these changes are tried, whether or not the profile gives a reason.
    """
    trials.progress.announce("Profiling the script, to see which trials it needs.")
    profiled = trials.run("profile", Request(steps=steps, records=True, proposes=True))
    trials.require(profiled)
    assert profiled.profile is not None
    summary = summary_of(load(profiled.profile)) if profiled.ranks[0].proposals else None
    if summary is None or summary.step_time_s is None:
        raise InputError(_too_short(profiled.ranks[0].steps, steps))
    chosen, not_tried = _choose(profiled, only)
    tuning = Tuning(
        speedup=1.0,
        trials=[],
        not_tried=not_tried,
        name=summary.name.partition("/")[0],  # without its logger's version
        device=summary.device.name,
        gpu=summary.device.gpu,
        ranks=summary.job.world_size,
        steps=profiled.ranks[0].steps,
        noise=None,
        step_time_s=summary.step_time_s,
        peak_bytes=summary.memory.highest_bytes,
    )
    if chosen:
        _TrialSeries(trials, tuning, chosen, steps).run()
        tuning.notes += _notes(tuning, profiled.ranks[0].total_steps, summary.memory.capacity_bytes)
    if chosen and summary.loss is None:
        tuning.notes.append("The loop's loss could not be read, so only the samples of each trial were checked.")
    elif chosen and summary.loss is not None and not summary.loss.finite:
        tuning.notes.append("The script's own loss is not finite in some steps, and those could not be checked.")
    return tuning


def _too_short(steps: int, asked: int | None) -> str:
    remedy = "Raise --train-steps." if steps == asked else "Let the script train for longer."
    return f"a trial of {plural(steps, 'step')} is too short to time, as it needs a few whole updates. {remedy}"


def _choose(profiled: TrialOutcome, only: Sequence[str]) -> tuple[list[Proposal], list[UntriedChange]]:
    """Split the proposals into those to try and the rest. It is enough that one rank has a reason for a change."""
    chosen, not_tried = [], []
    for of_ranks in zip(*(rank.proposals for rank in profiled.ranks if rank.proposals), strict=True):
        proposal = min(of_ranks, key=lambda each: (bool(each.obstacle), bool(each.doubt)))
        if only and proposal.id not in only:
            continue
        if reason := proposal.obstacle or ("" if only else proposal.doubt):
            not_tried.append(UntriedChange(proposal.id, reason))
        else:
            chosen.append(proposal)
    return chosen, not_tried


class _TrialSeries:
    """Runs the timed trials, and fills in a `Tuning`.

    The unchanged script runs before, among and after the changes, so that a drift of the machine's speed counts as
    noise.
    """

    def __init__(self, trials: Trials, tuning: Tuning, proposals: list[Proposal], asked_steps: int | None) -> None:
        self._trials, self._tuning, self._proposals, self._asked_steps = trials, tuning, proposals, asked_steps
        self._total, self._started = _BASELINES + len(proposals) + 1, 0
        self._baselines: list[TrialOutcome] = []

    def run(self) -> None:
        tuning, proposals = self._tuning, self._proposals
        self._trials.progress.announce(
            f"There will be {self._total} trials of {plural(tuning.steps, 'step')}: {_BASELINES} of the script as it "
            f"is, one for each change ({', '.join(each.id for each in proposals)}), and one with all that gain, if any."
        )
        outcomes, half = [], len(proposals) // 2
        self._measure_baseline()
        for group in (proposals[:half], proposals[half:]):
            outcomes += [self._run(proposal.id, [proposal]) for proposal in group]
            self._measure_baseline()
        tuning.step_time_s = median(verdicts.step_time_s(baseline) or 0 for baseline in self._baselines)
        tuning.peak_bytes = max(_peak_bytes(baseline) or 0 for baseline in self._baselines) or None
        tuning.noise = verdicts.noise_of(self._baselines, tuning.gpu)
        tuning.trials = [self._judge([each], outcome) for each, outcome in zip(proposals, outcomes, strict=True)]
        if kept := [change for change in tuning.trials if change.verdict == "kept"]:
            self._confirm(kept)

    def _run(self, name: str, changes: list[Proposal]) -> TrialOutcome:
        self._started += 1
        patience_s = sum(change.extra_patience_s for change in changes)
        request = Request(steps=self._tuning.steps, changes=changes)
        return self._trials.run(f"trial {self._started} of {self._total}, {name}", request, patience_s)

    def _measure_baseline(self) -> None:
        outcome = self._run("the script as it is", [])
        self._trials.require(outcome)
        if verdicts.step_time_s(outcome) is None:
            raise InputError(_too_short(outcome.ranks[0].steps, self._asked_steps))
        self._baselines.append(outcome)

    def _judge(self, changes: list[Proposal], outcome: TrialOutcome) -> TriedChange:
        """The verdict on a trial of these changes. Its row is named after the first of them."""
        baseline_s, noise, first = self._tuning.step_time_s or 0, self._tuning.noise or 0, changes[0]
        elsewhere = f" Also at {', '.join(first.sources[1:])}." if first.sources[1:] else ""
        row = TriedChange(id=first.id, verdict="failed", edit=first.edit + elsewhere, source=[*first.sources, None][0])
        if outcome.failure is not None:
            return structs.replace(row, reason=sentence(outcome.failure.message))
        if missed := [change.id for change in changes if change.id not in outcome.flags]:
            return structs.replace(row, reason=f"The script never came to where {missed[0]} applies.")
        row.step_time_s, row.peak_bytes = verdicts.step_time_s(outcome), _peak_bytes(outcome)
        if row.step_time_s:
            row.speedup, row.one_off_s = baseline_s / row.step_time_s, verdicts.one_off_s(outcome, self._baselines)
        adds_workers = any(change.workers for change in changes)
        if difference := verdicts.how_training_differs(outcome, self._baselines, adds_workers):
            return structs.replace(row, verdict="changes-training", reason=difference)
        if not row.step_time_s or not row.speedup:
            return structs.replace(row, reason="No step ran at a steady pace, as when each one compiles anew.")
        if row.speedup <= 1 + noise:
            if row.speedup < 1 / (1 + noise):
                reason = "It is slower."
            elif self._tuning.is_noisy:
                reason = "The machine was too noisy to tell."
            else:
                reason = "It differs by less than the noise."
            restarts = _costly_restarts(outcome, noise * baseline_s) if adds_workers else ""
            return structs.replace(row, verdict="no-gain", reason=reason + restarts)
        if row.one_off_s:
            row.pays_back_at_step = math.ceil(row.one_off_s / (baseline_s - row.step_time_s))
        return structs.replace(row, verdict="kept")

    def _confirm(self, kept: list[TriedChange]) -> None:
        """Measure the kept changes together. A single one is measured again too, as its time may have been lucky."""
        kept = sorted(kept, key=lambda change: change.speedup or 0, reverse=True)
        result = self._measure_together(kept)
        if len(kept) > 1 and not self._holds_up(result, against=kept[0]):
            result = self._add_one_by_one(kept)
        elif result.verdict != "kept":
            _drop(kept[0], result, "It gained at first, but not when it was tried again")
            return
        self._tuning.speedup = result.speedup or 1.0
        self._tuning.tuned_step_time_s, self._tuning.tuned_peak_bytes = result.step_time_s, result.peak_bytes

    def _add_one_by_one(self, kept: list[TriedChange]) -> TriedChange:
        """Start from the best change, and add each one that does no harm. Returns the result of the final set."""
        self._total += len(kept) - 1
        self._trials.progress.announce(
            f"They do not go together, so they are added one by one, in {plural(len(kept) - 1, 'more trial')}."
        )
        result, joined = kept[0], kept[:1]
        for change in kept[1:]:
            wider = self._measure_together([*joined, change])
            if self._holds_up(wider, against=result):
                result, joined = wider, [*joined, change]
            else:
                _drop(change, wider, f"It gains alone, but not beside {' and '.join(each.id for each in joined)}")
        return result

    def _measure_together(self, kept: list[TriedChange]) -> TriedChange:
        changes = [proposal for proposal in self._proposals if any(change.id == proposal.id for change in kept)]
        return self._judge(changes, self._run(" + ".join(change.id for change in changes), changes))

    def _holds_up(self, more: TriedChange, against: TriedChange) -> bool:
        """Whether a larger set of changes is kept, and is no slower than a smaller one, give or take the noise."""
        best_case = (more.speedup or 0) * (1 + (self._tuning.noise or 0))
        return more.verdict == "kept" and best_case >= (against.speedup or 0)


def _drop(change: TriedChange, later: TriedChange, occasion: str) -> None:
    """Withdraw the verdict "kept", because of a `later` trial."""
    is_slow = later.verdict in ("kept", "no-gain")
    change.verdict, change.pays_back_at_step = "no-gain" if is_slow else later.verdict, None
    what = f"That trial gave {times(later.speedup or 0)}." if is_slow else later.reason
    change.reason = f"{occasion}: {what[0].lower()}{what[1:]}"


def _costly_restarts(outcome: TrialOutcome, least_s: float) -> str:
    """Advice on persistent workers, if restarting them costs each step at least `least_s`; else an empty text."""
    restart = outcome.ranks[0].restart
    if restart is None or restart.time_s / restart.epoch_steps < least_s:
        return ""
    return (
        f" The workers take {seconds(restart.time_s)} to start in each epoch of {restart.epoch_steps:,} steps. "
        "persistent_workers=True saves that, if the dataset stays the same."
    )


def _peak_bytes(outcome: TrialOutcome) -> int | None:
    return max(rank.peak_bytes or 0 for rank in outcome.ranks) or None


def _notes(tuning: Tuning, total_steps: int | None, capacity_bytes: int | None) -> list[str]:
    notes = []
    kept = {change.id: change for change in tuning.trials if change.verdict == "kept"}
    for change in kept.values():
        if total_steps and (change.pays_back_at_step or 0) > total_steps:
            notes.append(f"The script trains for {total_steps:,} steps, too few for {change.id} to pay back.")
    if "workers" in kept and any(change.verdict == "no-gain" for change in tuning.trials):
        notes.append("A slow loader hides other gains. Run tune again after these edits.")
    if capacity_bytes and (tuning.tuned_peak_bytes or 0) > max(_TIGHT_MEMORY * capacity_bytes, tuning.peak_bytes or 0):
        share = percent((tuning.tuned_peak_bytes or 0) / capacity_bytes)
        notes.append(f"With these edits the peak takes {share} of the GPU, so a longer batch may not fit.")
    if tuning.is_noisy:
        notes.append("The script's own speed varied much, which hides gains. Free the machine, or raise --train-steps.")
    return notes
