"""What every integration does with a finished session: merge the ranks, print and save the report, log the headline."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path

from lightning_gpuprof.analysis.totals.build_summary import summarize
from lightning_gpuprof.analysis.totals.rank_run import RankTotal, Run, choose_rank
from lightning_gpuprof.capture.session import Session
from lightning_gpuprof.errors import InputError, warn
from lightning_gpuprof.formats.sources import read_ranks
from lightning_gpuprof.nsight.attached import attached_tool
from lightning_gpuprof.reports.text.cells import printable
from lightning_gpuprof.result import Profile
from lightning_gpuprof.schema.records import Step, total
from lightning_gpuprof.schema.summary import Summary

Log = Callable[[dict[str, float]], None]


def open_run(folder: Path, peers: list[RankTotal] | None = None) -> Profile | None:
    """The run's profile, or None if nothing was recorded. `peers` stand in for files on other nodes' disks."""
    try:
        run, ranks = choose_rank(read_ranks(folder), None, folder)
    except InputError:
        return None
    merged = {rank.rank: rank for rank in (*(peers or ()), *ranks)}
    return Profile(summarize(run, [merged[rank] for rank in sorted(merged)]), folder, run.header.depth)


def conclude(session: Session, log: Log | None, interrupted: bool = False) -> Profile | None:
    """On rank 0, report the run. After an error the other ranks may be dead, so nobody is waited for."""
    if session.setting.peers.rank != 0:
        return None
    result = None
    try:
        peers = [] if interrupted else session.setting.peers.gather()
        result = open_run(session.folder, peers)
        if result is not None:
            _present(result, session.folder)
        if log is not None and (values := {**(headline(result._summary) if result else {}), **_job(session, peers)}):
            log(values)
    except Exception as error:
        session.give_up(error)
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
        "data_wait_s": None if (wait := summary.phases["data"].wall_s) is None else wait / len(summary.steps),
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
    values = headline(summarize(recent, [recent.total()]))
    for phase in ("forward", "backward"):
        work = total(overall.layers.get(phase, {}).values())
        if f"{phase}_flops_per_s" in values and work.time_ns:
            values[f"running_{phase}_flops_per_s"] = work.flops / work.time_ns * 1e9
    return values


def _job(session: Session, peers: list[RankTotal]) -> dict[str, float]:
    """Reduce the ranks through the Metric, by merging states: its own synchronisation is a collective."""
    from lightning_gpuprof.integrations.metric import JobThroughput

    own = session.journal.total() if session.journal else None
    ranks = peers or ([own] if own else [])
    if not ranks or any(rank.flops is None for rank in ranks):
        return {}
    job = JobThroughput(sync_on_compute=False)
    job.update(0, 0)
    for rank in ranks:
        part = JobThroughput(sync_on_compute=False)
        part.update(rank.flops or 0, (rank.time_ns or 0) / 1e9, rank.communication_ns / 1e9)
        job.merge_state(part)
    reduced = job.compute()
    values = {"job_flops": float(reduced["flops"])}
    host_only = session.options.timer == "cpu" and session.setting.device.type != "cpu"
    if reduced["time_s"] > 0 and len({rank.steps for rank in ranks}) == 1 and not host_only:
        values["job_flops_per_s"] = float(reduced["flops_per_s"])
    return values
