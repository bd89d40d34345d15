"""`Profile`, the result of a run as users see it, and `load`, which opens one from a file or a folder."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from lightning_gpuprof.analysis.totals.job import choose_rank
from lightning_gpuprof.analysis.totals.rank_run import RankRun, RankTotal
from lightning_gpuprof.analysis.totals.summary import summarize
from lightning_gpuprof.config import Options
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats.sources import read_ranks
from lightning_gpuprof.reports import embedded, render_run
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.schema.records import CUPTI_IN_STEP_TIME, Note
from lightning_gpuprof.schema.summary import Summary
from lightning_gpuprof.units import plural


class Profile:
    """The figures of one run. ``print`` shows the table, and a notebook the HTML report.

    Attributes:
        path: Where it was read from; None for an estimate.
    """

    def __init__(
        self,
        summary: Summary,
        path: Path | None = None,
        depth: int | None = None,
        with_cupti: Callable[[], Summary] | None = None,
    ) -> None:
        self.path = path
        self._summary = summary
        self._view = View(depth=depth)
        self._with_cupti = with_cupti

    def to_dict(self) -> dict[str, Any]:
        """The summary as plain data, as ``report --format json`` prints it."""
        result: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self._summary))
        return result

    def to_html(self) -> str:
        """The HTML report: a whole page that needs no other file."""
        return render_run(self._summary, "html", self._view)

    def __str__(self) -> str:
        return render_run(self._summary, "table", self._view).rstrip("\n")

    def __repr__(self) -> str:
        summary = self._summary
        return f"<Profile {summary.name!r}: {plural(len(summary.steps), 'step')}, timer {summary.timer}>"

    def _repr_html_(self) -> str:
        return embedded(self.to_html())


# Functions and not properties, since whatever a Profile shows is public for good.
def summary_of(profile: Profile) -> Summary:
    """The typed figures behind a profile, for the rest of the package."""
    return profile._summary


def summary_with_cupti(profile: Profile) -> Summary:
    """The figures over only the steps that CUPTI slowed, if it has any, to set beside a run that has no others."""
    return profile._summary if profile._with_cupti is None else profile._with_cupti()


def depth_of(profile: Profile) -> int | None:
    """The depth of the layer table that the run's own options asked for."""
    return profile._view.depth


def load(path: str | os.PathLike[str], *, rank: int | None = None, peak_tflops: float | None = None) -> Profile:
    """Open a saved profile, a torch.profiler trace or an Nsight Systems report.

    Args:
        path: A file, a folder of ranks, or a folder of runs, of which the newest is opened.
        rank: The rank to show in detail; by default the lowest. ``job`` always covers all of them.
        peak_tflops: Overrides the peak behind utilisation figures.

    Raises:
        ValueError: If the path is missing, empty, cut off or of another kind.
    """
    override = Options().updated({"peak_tflops": peak_tflops}).peak_tflops
    if path == "":  # as from an unset shell variable; Path would make the working directory of it
        raise InputError("the path is empty. Give a profile's folder or a trace, or '.' for the working directory.")
    source = Path(os.path.expanduser(path))
    run, ranks = choose_rank(read_ranks(source), rank, source)
    run.header.peak_tflops = override or run.header.peak_tflops
    return profile_of(run, ranks, source)


def profile_of(run: RankRun, ranks: list[RankTotal], path: Path) -> Profile:
    """Summarize one rank's run as a `Profile`. `ranks` has the totals of all ranks."""
    with_cupti = None
    if run.progress.slowdown is not None:
        notes = {Note(CUPTI_IN_STEP_TIME, "The step time is of the steps after the window."): None}
        slowed = [cycle for cycle in run.cycles if cycle.with_cupti]
        progress = msgspec.structs.replace(run.progress, slowdown=None)
        with_cupti = partial(summarize, replace(run, cycles=slowed, progress=progress, notes=run.notes | notes), ranks)
    return Profile(summarize(run, ranks), path, run.header.depth, with_cupti)
