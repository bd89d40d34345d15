"""``compare --methods``: a trial of each method."""

from pathlib import Path
from typing import NamedTuple

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.schema.trial import Request
from lightning_gpuprof.tuning.trials import Trials, sentence
from lightning_gpuprof.units import plural


class TriedMethods(NamedTuple):
    profiles: dict[str, Path]  # by method; they last as long as the `Trials`
    failures: dict[str, str]
    steps: int


def try_methods(trials: Trials, names: list[str], steps: int | None) -> TriedMethods:
    """By default, the first method that trains decides how long all do."""
    trials.progress.announce(f"There will be {len(names)} trials, one for each method: {', '.join(names)}.")
    profiles: dict[str, Path] = {}
    failed = {}
    for number, name in enumerate(names, start=1):
        request = Request(steps=steps, records=True, method=name, later_methods=names[number:])
        outcome = trials.run(f"trial {number} of {len(names)}, {name}", request)
        if outcome.failure is not None and outcome.failure.is_refusal:
            raise InputError(outcome.failure.message)
        if outcome.failure is not None:
            failed[name] = outcome
            continue
        if not profiles:
            steps = outcome.ranks[0].steps
        assert outcome.profile is not None
        if not any(outcome.profile.glob("*/*")):
            raise InputError(
                f"the script trained for {plural(outcome.ranks[0].steps, 'step')}, too few to profile. Train longer."
            )
        profiles[name] = outcome.profile
    if not profiles:
        trials.require(failed[names[0]])
    failures = {name: sentence(outcome.failure.message) for name, outcome in failed.items() if outcome.failure}
    return TriedMethods(profiles, failures, steps or 0)
