"""What every integration does with a finished session: merge the ranks, print and save the report, log its figures."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

from lightning_gpuprof.analysis.totals.job import choose_rank, rank_total
from lightning_gpuprof.analysis.totals.rank_run import RankRun, RankTotal
from lightning_gpuprof.analysis.totals.summary import summarize
from lightning_gpuprof.capture.faults import CannotProfile, warn_stopped
from lightning_gpuprof.capture.session import Session
from lightning_gpuprof.errors import InputError, warn
from lightning_gpuprof.formats.sources import read_ranks
from lightning_gpuprof.integrations.loggers import Loggers
from lightning_gpuprof.nsight.tools import attached_tool
from lightning_gpuprof.reports.document import without_empty
from lightning_gpuprof.reports.run import findings
from lightning_gpuprof.reports.text.cells import printable
from lightning_gpuprof.reports.text.markdown import to_markdown
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.result import Profile, profile_of, summary_of
from lightning_gpuprof.schema.records import Step, total
from lightning_gpuprof.schema.summary import Summary

_LoggedFigures = dict[str, float | None]


def conclude(session: Session, loggers: Loggers, error: BaseException | None = None) -> Profile | None:
    """Finish the session. Rank 0 then reports it and returns its profile, and the other ranks return None.

    The profile is read back from the run's folder, just as ``report`` would read it. After an `error` the other ranks
    may be dead, so none is waited for.
    """
    session.finish(error)
    folder, result = session.folder, None
    if folder is None or session.ranks.rank != 0:
        return None
    try:
        result = open_folder(folder, session.ranks.gather() if error is None else ())
        if result is not None:
            _present(result, folder)
            summary = summary_of(result)
            loggers.log(_without_unknown(_headline(summary) | _whole_run(summary)), _findings_as_markdown(summary))
        elif session.has_recorded:
            raise CannotProfile(f"the recorded steps cannot be read back from {folder}. Was it changed?")
    except Exception as fault:
        if not session.has_warned:
            warn_stopped(fault, folder)
    return result


def open_folder(folder: Path, others: Sequence[RankTotal] = ()) -> Profile | None:
    """Read a run's profile; None if nothing was recorded. `others` stand in for files on other nodes' disks."""
    try:
        run, ranks = choose_rank(read_ranks(folder), None, folder)
    except InputError:
        return None
    merged = {rank.rank: rank for rank in (*others, *ranks)}
    return profile_of(run, [merged[rank] for rank in sorted(merged)], folder)


def open_run(session: Session) -> Profile | None:
    """The profile for a rank that does not report. It never warns, as rank 0 has done so if the run does not open."""
    with contextlib.suppress(Exception):
        return None if session.folder is None else open_folder(session.folder)
    return None


def log_trend(loggers: Loggers, recent: RankRun, overall: Step) -> None:
    """Log the latest window's figures, and the FLOP rates over all windows so far."""
    values = _headline(summarize(recent, [rank_total(recent)]))
    for phase in ("forward", "backward"):
        work = total(overall.layers.get(phase, {}).values())
        if values.get(f"{phase}_flops_per_s") is not None and work.time_ns:
            values[f"running_{phase}_flops_per_s"] = work.flops / work.time_ns * 1e9
    loggers.log(_without_unknown(values))


def _present(result: Profile, folder: Path) -> None:
    """Print the report, and save it as a page in the run's folder."""
    place = printable(str(folder))
    if summary_of(result).timer == "nsight" and attached_tool() is not None:  # its kernels are not known yet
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


def _headline(summary: Summary) -> _LoggedFigures:
    """The figures per step that can be had from one window and the steps before it."""
    values: _LoggedFigures = {
        "step_time_s": summary.step_time_s,
        "samples_per_s": summary.samples_per_s,
        "saved_bytes": summary.memory.saved_bytes,
        "peak_bytes": summary.memory.peak_bytes,
        "data_wait_s": summary.data_wait_s,
        "tokens_per_s": summary.tokens_per_s,
        "mfu": summary.mfu,
        "hfu": summary.hfu,
        "padding_share": summary.padding_share,
        "unpadded_tokens_per_s": summary.unpadded_tokens_per_s,
        "idle_share": summary.idle_share,
    }
    for phase in ("forward", "backward", "recompute", "optimizer", "communication"):
        cost = summary.phases[phase]
        if cost.time_s or cost.flops:
            values[f"{phase}_time_s"] = cost.time_per_step_s
        if cost.flops:
            values[f"{phase}_flops"] = cost.flops_per_step
            values[f"{phase}_flops_per_s"] = cost.flops_per_s
            values[f"{phase}_peak_share"] = cost.peak_share
    return values


def _whole_run(summary: Summary) -> _LoggedFigures:
    """The figures that need all steps or all ranks, and so are logged only at the end."""
    values: _LoggedFigures = {
        "steps_per_update": summary.steps_per_update,
        "update_time_s": summary.update_time_s,
        "run_peak_bytes": summary.memory.run_peak_bytes,
    }
    for name in ("flops", "flops_per_s", "samples_per_s", "tokens_per_s"):
        values[f"job_{name}"] = getattr(summary.job, name)
    values |= {f"{collective.name}_bus_gb_per_s": collective.bus_gb_per_s for collective in summary.collectives}
    if (loss := summary.loss) is not None:
        values |= {"loss_first": loss.first, "loss_last": loss.last, "loss_finite": loss.finite}
    if (history := summary.history) is not None:
        values["wall_s"] = history.wall_s
        values |= {f"spent_{activity}_s": time_s for activity, time_s in history.spent_s.items()}
    return values


def _without_unknown(values: _LoggedFigures) -> dict[str, float]:
    return {name: float(value) for name, value in values.items() if value is not None}


def _findings_as_markdown(summary: Summary) -> str:
    """The report's sections of advice and of notes, for loggers that take text."""
    advice = findings.advice(summary, View())
    advice.lines = advice.lines or ["No findings in this run."]
    return to_markdown(without_empty([advice, findings.notes(summary, View())]))
