"""`compare` and its result: opening runs, and giving each a name of its own. `analysis.comparison` has the figures."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from lightning_gpuprof.analysis.comparison.ratios import RunComparison
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.reports import embedded, render_comparison
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.result import Profile, load, summary_of, summary_with_cupti
from lightning_gpuprof.schema.records import CUPTI_IN_STEP_TIME, encodable
from lightning_gpuprof.schema.summary import Summary

Source = Profile | str | os.PathLike[str]
_LOGGER_VERSION = re.compile(r"/version_\d+$")  # how a Lightning run's default name ends


class Comparison:
    """Runs side by side. ``print`` shows the table, and a notebook the HTML report."""

    def __init__(self, runs: RunComparison) -> None:
        self._runs = runs

    def to_dict(self) -> dict[str, Any]:
        """The comparison as plain data, as ``compare --format json`` prints it."""
        result: dict[str, Any] = msgspec.to_builtins(self._runs.result(self._runs.layers()))
        return result

    def to_html(self) -> str:
        """The HTML report: a whole page that needs no other file."""
        return render_comparison(self._runs, "html", View())

    def __str__(self) -> str:
        return render_comparison(self._runs, "table", View()).rstrip("\n")

    def __repr__(self) -> str:
        return f"<Comparison of {', '.join(repr(run.name) for run in self._runs.runs)}>"

    def _repr_html_(self) -> str:
        return embedded(self.to_html())


def compare(runs: Mapping[str, Source] | Iterable[Source], *, baseline: str | None = None) -> Comparison:
    """Put two or more runs side by side, with ratios to a baseline.

    Args:
        runs: Profiles, estimates, or paths that `load` opens. A mapping names them; otherwise they keep their names.
        baseline: A run's name. By default it is the first run, passing over any that do not fit their GPU.

    Raises:
        ValueError: If there are fewer than two runs, one cannot be opened, or none has the baseline's name.
    """
    named: list[tuple[str | None, object]]
    if isinstance(runs, Mapping):
        named = [(str(name), source) for name, source in runs.items()]
    elif isinstance(runs, str | bytes) or not isinstance(runs, Iterable):
        named = [(None, runs)]
    else:
        named = [(None, source) for source in runs]
    return Comparison(RunComparison(named_summaries(named), baseline))


def named_summaries(runs: Sequence[tuple[str | None, object]]) -> dict[str, Summary]:
    """Open the runs of a comparison, each given as (name, source). A run whose name is None keeps its own."""
    if len(runs) < 2:
        raise InputError(f"a comparison needs two or more runs, the baseline first, and got {len(runs)}.")
    return summaries_by_name(runs)


def summaries_by_name(runs: Sequence[tuple[str | None, object]]) -> dict[str, Summary]:
    """As `named_summaries`, for any number of runs."""
    profiles = [_open(name, source) for name, source in runs]
    names = _distinct_names(runs, profiles)
    summaries = list(map(summary_of, profiles))
    # Of several runs in one process, only the first has steps from before CUPTI came. They would flatter it.
    if any(finding.id == CUPTI_IN_STEP_TIME for summary in summaries for finding in summary.findings):
        summaries = list(map(summary_with_cupti, profiles))
    return dict(zip(names, summaries, strict=True))


def _open(name: str | None, source: object) -> Profile:
    if isinstance(source, Profile):
        return source
    if isinstance(source, str | os.PathLike):
        return load(source)
    which = "a run" if name is None else f"the run {name!r}"
    if source is None:
        raise InputError(f"{which} is None: its profiler recorded nothing. Did it reach its selected steps?")
    raise InputError(f"{which} is a {type(source).__name__}. Give a Profile, such as profiler.result, or a path.")


def _distinct_names(runs: Sequence[tuple[str | None, object]], profiles: Sequence[Profile]) -> list[str]:
    """Runs of one name are told apart by the folder in which their paths differ, or else by a number.

    A path that the user gave says more than a logger's version, so names that differ only in that count as one.
    """
    names: list[str] = []
    namesakes: dict[str, dict[int, Path]] = {}
    for index, ((name, source), profile) in enumerate(zip(runs, profiles, strict=True)):
        names.append(summary_of(profile).name if name is None else name)
        if name is None and profile.path is not None:
            stem = names[index] if source is profile else _LOGGER_VERSION.sub("", names[index])
            namesakes.setdefault(stem, {})[index] = profile.path.absolute()
    for paths in namesakes.values():
        for index, part in zip(paths, _differing_parts(list(paths.values())), strict=False):
            if not names[index].endswith(f"/{part}"):  # the logger's own folder says no more than the name
                names[index] = part
    return _numbered([encodable(name) for name in names])


def _differing_parts(paths: Sequence[Path]) -> tuple[str, ...]:
    """Each path's part at the first level where no two are alike. Empty if there is no such level."""
    levels = zip(*(path.parts for path in paths), strict=False)
    return next((parts for parts in levels if len(set(parts)) == len(parts) > 1), ())


def _numbered(names: Sequence[str]) -> list[str]:
    """``run, run`` becomes ``run, run (2)``."""
    unique: list[str] = []
    for name in names:
        if name in unique:
            candidates = (f"{name} ({number})" for number in itertools.count(2))
            unique.append(next(candidate for candidate in candidates if candidate not in (*unique, *names)))
        else:
            unique.append(name)
    return unique
