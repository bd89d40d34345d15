"""Comparing runs."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from lightning_gpuprof.analysis.side_by_side.ratios import SideBySide
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.reports import embedded, render_comparison
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.result import Profile, load

Source = Profile | str | os.PathLike[str]


class Comparison:
    """Runs side by side. ``print`` shows the table, and a notebook the HTML report."""

    def __init__(self, runs: SideBySide) -> None:
        self._runs = runs

    def to_dict(self) -> dict[str, Any]:
        """The comparison as plain data, as ``compare --format json`` prints it."""
        result: dict[str, Any] = msgspec.to_builtins(self._runs.result())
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


def compare(runs: Mapping[str, Source] | Iterable[Source]) -> Comparison:
    """Put two or more runs side by side. The first is the baseline.

    Args:
        runs: Profiles, estimates, or paths that `load` opens. A mapping names them; otherwise they keep their names.

    Raises:
        ValueError: If there are fewer than two runs, or one cannot be opened.
    """
    if isinstance(runs, Mapping):
        return compare_named([(str(name), source) for name, source in runs.items()])
    single = isinstance(runs, str | bytes) or not isinstance(runs, Iterable)
    return compare_named([(None, source) for source in ([runs] if single else runs)])


def compare_named(runs: Sequence[tuple[str | None, object]]) -> Comparison:
    if len(runs) < 2:
        raise InputError(f"a comparison needs two or more runs, the baseline first, and got {len(runs)}.")
    profiles = [_open(name, source) for name, source in runs]
    names = _names([name for name, _ in runs], profiles)
    return Comparison(SideBySide({name: it._summary for name, it in zip(names, profiles, strict=True)}))


def _open(name: str | None, source: object) -> Profile:
    if isinstance(source, Profile):
        return source
    if isinstance(source, str | os.PathLike):
        return load(source)
    which = "a run" if name is None else f"the run {name!r}"
    if source is None:
        raise InputError(f"{which} is None: its profiler recorded nothing. Did it reach its selected steps?")
    raise InputError(f"{which} is a {type(source).__name__}. Give a Profile, such as profiler.result, or a path.")


def _names(given: Sequence[str | None], profiles: Sequence[Profile]) -> list[str]:
    """Runs of one name are told apart by where their paths part, or else by a number."""
    names = [it._summary.name if name is None else name for name, it in zip(given, profiles, strict=True)]
    for name in [name for name, count in Counter(names).items() if count > 1]:
        paths = {
            index: profile.path.absolute().parts
            for index, profile in enumerate(profiles)
            if names[index] == name and given[index] is None and profile.path
        }
        for parts in zip(*paths.values(), strict=False):
            if len(set(parts)) == len(parts) > 1:
                for index, part in zip(paths, parts, strict=True):
                    names[index] = part
                break
    unique: list[str] = []
    for name in (it.encode(errors="backslashreplace").decode() for it in names):  # a path need not be UTF-8
        numbered = (f"{name} ({number})" for number in range(2, 2 * len(names) + 2))
        unique.append(next(it for it in numbered if it not in (*unique, *names)) if name in unique else name)
    return unique
