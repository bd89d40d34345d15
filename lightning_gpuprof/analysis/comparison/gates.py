"""The limits of ``compare --fail-above``, which let CI fail on a regression."""

import difflib
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from lightning_gpuprof.analysis.comparison.ratios import KEYS, RunComparison
from lightning_gpuprof.errors import InputError


class Gate(NamedTuple):
    """The highest ratio to the baseline that passes, for one figure."""

    key: str
    limit: float


class GateVerdict(NamedTuple):
    """How one run did at one gate."""

    outcome: Literal["passed", "failed", "unknown"]
    message: str


def parse_gate(text: str) -> Gate:
    """Reads ``KEY=RATIO``."""
    key, _, number = (part.strip() for part in text.partition("="))
    if key not in KEYS:
        hint = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(key, KEYS, 1))
        raise InputError(f"--fail-above has no key {key!r}.{hint} The keys: {', '.join(KEYS)}.")
    try:
        limit = float(number)
    except ValueError:
        limit = math.nan
    if not 0 <= limit < math.inf:
        raise InputError(f"--fail-above {text}: give the highest ratio to the baseline that passes, as in {key}=1.10.")
    return Gate(key, limit)


def judge(comparison: RunComparison, gates: Sequence[Gate]) -> Iterator[GateVerdict]:
    """A verdict for each gate and each run but the baseline."""
    baseline, others = comparison.baseline, [comparison.runs[index] for index in comparison.others]
    for key, limit in gates:
        for run in others:
            ratio, value = run.ratio[key], run.per_step[key]
            if value is None or baseline.per_step[key] is None:
                yield GateVerdict("unknown", f"{key} is unknown for {run.name if value is None else baseline.name}")
            elif ratio is None and value:
                yield GateVerdict("failed", f"{key} of {run.name} is {value:g}, up from 0 in {baseline.name}")
            elif ratio is None:
                yield GateVerdict("passed", f"{key} has no ratio: it is 0 in both {run.name} and {baseline.name}")
            else:
                message = f"{key} of {run.name} is {ratio:.4g} times that of {baseline.name} (limit {limit:g})"
                if key in run.within_spread:
                    message += ", within the spread of their steps"
                if key in run.lower_bounds or key in baseline.lower_bounds:
                    missing = (
                        "some of the saved tensors" if key == "saved_bytes" else "the work that has no FLOP formula"
                    )
                    message += f", without {missing}"
                if key in run.unequal_batch:
                    message += ", with another batch"
                if run.fits is False:
                    message += ", and it does not fit"
                if run.diverged:
                    message += ", with a loss that is not finite"
                yield GateVerdict("failed" if ratio > limit else "passed", message)
