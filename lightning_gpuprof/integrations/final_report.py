"""What every integration does with a finished session: merge the ranks, print and save the report, log the headline."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path

from lightning_gpuprof.analysis.totals.build_summary import summarize
from lightning_gpuprof.analysis.totals.job import choose_rank, job_of, rank_total
from lightning_gpuprof.analysis.totals.rank_run import RankTotal, Run
from lightning_gpuprof.capture.faults import CannotProfile, warn_stopped
from lightning_gpuprof.capture.session import Outcome
from lightning_gpuprof.errors import InputError, warn
from lightning_gpuprof.formats.sources import read_ranks
from lightning_gpuprof.nsight.attached import attached_tool
from lightning_gpuprof.reports.text.cells import printable
from lightning_gpuprof.result import Profile, profile_of
from lightning_gpuprof.schema.records import Step, total
from lightning_gpuprof.schema.summary import Summary

Log = Callable[[dict[str, float]], None]


def open_run(folder: Path, others: list[RankTotal] | None = None) -> Profile | None:
    """The run's profile, or None if nothing was recorded. `others` stand in for files on other nodes' disks."""
    try:
        run, ranks = choose_rank(read_ranks(folder), None, folder)
    except InputError:
        return None
    merged = {rank.rank: rank for rank in (*(others or ()), *ranks)}
    return profile_of(run, [merged[rank] for rank in sorted(merged)], folder)


def conclude(outcome: Outcome, log: Log | None, interrupted: bool = False) -> Profile | None:
    """On rank 0, report the run. After an error the other ranks may be dead, so nobody is waited for."""
    if outcome.ranks.rank != 0:
        return None
    result = None
    try:
        totals = [] if interrupted else outcome.ranks.gather()
        result = open_run(outcome.folder, totals)
        if result is not None:
            _present(result, outcome.folder)
        elif outcome.total is not None:
            raise CannotProfile(f"the recorded steps cannot be read back from {outcome.folder}. Was it changed?")
        values = {**(headline(result._summary) if result else {}), **_job_figures(outcome, totals)}
        if log is not None and values:
            log(values)
    except Exception as error:
        if not outcome.warned:
            warn_stopped(error, outcome.folder)
    return result


def _present(result: Profile, folder: Path) -> None:
    place = printable(str(folder))
    if result._summary.timer == "nsight" and attached_tool() is not None:  # its kernels are not known yet
        _print(
            f"\nFLOP counts saved in {place}. Nsight holds the kernel times: "
            "lightning-gpuprof report FILE.nsys-rep joins the two.\n"
        )
        return
    _print(f"\n{result}\n\nSaved in {place}\n")
    page = folder / "report.html"
    try:
        page.write_bytes(result.to_html().encode(errors="backslashreplace"))
    except Exception as error:  # the profile is saved and the loggers are still to be served
        with contextlib.suppress(OSError):
            page.unlink()
        cause = error.strerror if isinstance(error, OSError) and error.strerror else repr(error)
        warn(f"cannot write {page} ({cause}). The profile is saved, and the report command renders it.")
    else:
        _print(f"Open {printable(str(page))} for charts and every layer.\n")


def _print(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # a closed pipe is no reason to warn
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def headline(summary: Summary) -> dict[str, float]:
    """The figures for loggers, per step. Unknown ones are left out."""
    values: dict[str, float | None] = {
        "step_time_s": summary.step_time_s,
        "samples_per_s": summary.samples_per_s,
        "saved_bytes": summary.memory.saved_bytes,
        "peak_bytes": summary.memory.peak_bytes,
        "data_wait_s": summary.data_wait_s,
        "tokens_per_s": summary.tokens_per_s,
        "mfu": summary.mfu,
        "hfu": summary.hfu,
    }
    for phase in ("forward", "backward", "recompute", "optimizer", "communication"):
        cost = summary.phases[phase]
        if cost.time_s or cost.flops:
            values[f"{phase}_time_s"] = cost.time_per_step_s
        if cost.flops:
            values[f"{phase}_flops"] = cost.flops_per_step
            values[f"{phase}_flops_per_s"] = cost.flops_per_s
            values[f"{phase}_peak_share"] = cost.peak_share
    return {name: float(value) for name, value in values.items() if value is not None}


def trend(recent: Run, overall: Step) -> dict[str, float]:
    """The headline of the latest window, and the rates over all windows so far."""
    values = headline(summarize(recent, [rank_total(recent)]))
    for phase in ("forward", "backward"):
        work = total(overall.layers.get(phase, {}).values())
        if f"{phase}_flops_per_s" in values and work.time_ns:
            values[f"running_{phase}_flops_per_s"] = work.flops / work.time_ns * 1e9
    return values


def _job_figures(outcome: Outcome, others: list[RankTotal]) -> dict[str, float]:
    totals = others or ([outcome.total] if outcome.total else [])
    if not totals:
        return {}
    job = job_of(totals, outcome.ranks.world_size, rates=outcome.gives_rates)
    values = {"job_flops": job.flops, "job_flops_per_s": job.flops_per_s}
    return {name: float(value) for name, value in values.items() if value is not None}
